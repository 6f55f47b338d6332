"""Generated code, the wheel, plugins and the deployment files."""

import json
import os
import re
import shutil
import zipfile

import kubernetes_validate
import pytest
import yaml

from hana.service.addresses import SERVICE_NAMES
from hana_client import Client
from helpers import ROOT, SAMPLE, LinkUnderTest, run_command

PACKAGES = ("proto", "imaging", "channel_sim", "models", "server", "client")


def test_generated_code_matches_the_proto_files(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protos = sorted(ROOT.glob("proto/hana/v1/*.proto"))
    assert (
        run_command(
            "python", "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *outputs, *protos
        ).returncode
        == 0
    )
    generated, committed = (
        {path.name: path.read_text() for path in root.glob("hana/v1/*_pb2*")}
        for root in (tmp_path, ROOT / "proto")
    )
    assert generated == committed and len(generated) == 3 * len(protos)


def install_wheel(source, site_directory):
    """Build a project's wheel, and unpack it."""
    script = f"import setuptools.build_meta as b; b.build_wheel({str(source)!r})"
    process = run_command("python", "-c", script, cwd=source)
    assert process.returncode == 0, process.stderr
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)


def test_wheel_is_complete_and_imports_outside_checkout(tmp_path, codecs):
    source = tmp_path / "source"
    site_directory = tmp_path / "site"
    build_artifacts = shutil.ignore_patterns("*.egg-info", "__pycache__")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=build_artifacts)
    files = {
        path.relative_to(source / name) for name in PACKAGES for path in source.glob(f"{name}/*/**")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install_wheel(source, site_directory)
    assert [file for file in files if not (site_directory / file).exists()] == []
    script = "import hana_models.model_loader as m; print(m.__file__, *m.load_all_codecs())"
    process = run_command(
        "python", "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site_directory)}
    )
    file, *names = process.stdout.split()
    assert file.startswith(str(site_directory)) and names == list(codecs)


def test_example_plugin_is_trained_evaluated_and_served(tmp_path, cifar_directory, monkeypatch):
    example = shutil.copytree(ROOT / "examples" / "own_system", tmp_path / "example")
    site_directory = tmp_path / "site"
    weights = site_directory / "linear.cifar10.safetensors"
    install_wheel(example, site_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
    data = ("--data", cifar_directory)
    assert (
        run_command("hana-models", "train", "linear", *data, "--steps", 40, cwd=tmp_path).returncode
        == 0
    )
    shutil.copy(tmp_path / "runs" / "linear.cifar10" / "final.safetensors", weights)
    assert (
        json.loads(
            run_command("hana-models", "eval", "linear", *data, "--json", cwd=tmp_path).stdout
        )["psnr_db"]
        > 13
    )
    with LinkUnderTest(tmp_path) as link, Client(link.get_address()) as client:
        link.start()
        result = client.send(SAMPLE, model="linear")
        assert not client.send(SAMPLE, model="cnn").tiled
    assert result.tiled and result.psnr_db > 12
    manual = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    assert all((example / f"{name}_jscc.py").read_text() in manual for name in ("cnn", "linear"))


def test_dashboard_queries_only_exported_metrics(link, client):
    client.send(SAMPLE)
    exported = {
        sample.name for service in SERVICE_NAMES for sample in link.fetch_metric_samples(service)
    }
    queried = set(
        re.findall(r"hana_\w+", (ROOT / "docker/grafana/dashboards/hana.json").read_text())
    )
    assert "hana_psnr_db_sum" in queried and queried <= exported


@pytest.mark.parametrize("name", ["shared", *SERVICE_NAMES])
def test_kubernetes_manifests_match_schema(name):
    documents = list(
        yaml.safe_load_all((ROOT / "docker" / "kubernetes" / f"{name}.yaml").read_text())
    )
    assert [
        kubernetes_validate.validate(document, "1.32", strict=True) for document in documents
    ] == ["1.32"] * 2
