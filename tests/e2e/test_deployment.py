"""The Compose file, container images and dashboard, tested without a container engine."""

import json
import os
import re
import signal
import subprocess
import tomllib
from statistics import fmean

import pytest
import yaml

from hana.service.addresses import SERVICE_NAMES
from hana.service.observability import STATUS_NAMES
from hana_models.cli import main as run_models_command
from helpers import ROOT, find_free_ports

COMPOSE_SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
APPLICATION_SERVICES = (*SERVICE_NAMES, "web", "client")
PANELS = json.loads((ROOT / "docker/grafana/dashboards/hana.json").read_text())["panels"]


def test_published_ports_are_loopback_only_and_configurable():
    assert set(COMPOSE_SERVICES) == {*APPLICATION_SERVICES, "prometheus", "grafana"}
    ports = [port for service in COMPOSE_SERVICES.values() for port in service.get("ports", [])]
    matches = [re.fullmatch(r"127\.0\.0\.1:\$\{(HANA_\w+_PORT):-\d+\}:\d+", port) for port in ports]
    assert len(ports) == 5 and all(matches)
    assert all(match[1] in (ROOT / "docs/deployment.md").read_text() for match in matches)
    assert all(
        "healthcheck" in service and "deploy" not in service
        for service in COMPOSE_SERVICES.values()
    )


def test_image_platform_and_versions_match_package():
    assert {COMPOSE_SERVICES[name]["platform"] for name in APPLICATION_SERVICES} == {"linux/amd64"}
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    torch_pin = next(
        requirement for requirement in requirements if requirement.startswith("torch>=")
    ).replace(">=", "==")
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    assert f"python:{(ROOT / '.python-version').read_text().strip()}-" in dockerfile
    assert torch_pin in dockerfile and torch_pin in (ROOT / "docker/compose.gpu.yaml").read_text()


@pytest.mark.parametrize("name", ["prometheus", "grafana"])
def test_monitoring_config_does_not_depend_on_host_file_modes(name):
    assert not any("./" in volume for volume in COMPOSE_SERVICES[name].get("volumes", []))
    dockerfile = (ROOT / COMPOSE_SERVICES[name]["build"]["context"] / "Dockerfile").read_text()
    assert dockerfile.count("\nCOPY ") == dockerfile.count("\nCOPY --chmod=") > 0


def test_health_check_detects_absent_or_frozen_service_without_python(link):
    _, *command = COMPOSE_SERVICES["channel"]["healthcheck"]["test"]
    command = [argument.replace("$$", "$").replace("-t 5", "-t 1") for argument in command]

    def is_healthy(port):
        environment = os.environ | {"HANA_PORT": str(port)}
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    assert (
        command[0] == "bash"
        and is_healthy(link.ports["channel"])
        and not is_healthy(find_free_ports(1)[0])
    )
    link.processes["channel"].send_signal(signal.SIGSTOP)
    try:
        assert not is_healthy(link.ports["channel"])
    finally:
        link.processes["channel"].send_signal(signal.SIGCONT)


def test_client_entrypoint_writes_as_directory_owner(tmp_path):
    (directory := tmp_path / "my images").mkdir(0o700)
    if os.getuid() == 0:
        os.chown(directory, 1234, 4321)
    # Use a file descriptor, because only the test's user can traverse the parent directories.
    descriptor = os.open(directory, os.O_RDONLY)
    script = ROOT / "docker" / COMPOSE_SERVICES["client"]["entrypoint"][0]
    command = ["sh", script, f"/proc/self/fd/{descriptor}/", "touch", "a b"]
    subprocess.run(command, check=True, pass_fds=[descriptor])
    os.close(descriptor)
    file_stat = (directory / "a b").stat()
    directory_stat = directory.stat()
    assert (file_stat.st_uid, file_stat.st_gid) == (directory_stat.st_uid, directory_stat.st_gid)


def test_every_error_code_is_exported_before_its_first_event(link):
    for service, metric in [(name, "hana_requests_total") for name in SERVICE_NAMES] + [
        ("transmitter", "hana_pictures_total")
    ]:
        codes = {
            sample.labels["code"]
            for sample in link.fetch_metric_samples(service)
            if sample.name == metric
        }
        assert codes == set(STATUS_NAMES) > {"OK", "INTERNAL", "OUT_OF_RANGE", "RESOURCE_EXHAUSTED"}


def test_bar_gauge_names_use_query_labels():
    gauges = [panel for panel in PANELS if panel["type"] == "bargauge"]
    assert len(gauges) == 2
    for gauge in gauges:
        display_name = gauge["fieldConfig"]["defaults"]["displayName"]
        query_labels = re.search(r"sum by \((.*?)\)", gauge["targets"][0]["expr"])[1].split(", ")
        assert re.findall(r"__field\.labels\.(\w+)", display_name) == query_labels


@pytest.mark.parametrize("snr_values", [[5], [-5.5], [-10, 20]])
def test_dashboard_shows_mean_measured_snr(link, client, photo, snr_values):
    """Evaluate the panel's PromQL, with each rate as the counter's increase during the test."""
    [panel] = [panel for panel in PANELS if panel["title"].startswith("Measured SNR")]
    query = panel["targets"][0]["expr"]
    rate_pattern = re.compile(r'sum\(rate\((\w+)(?:\{(\w+)="(\w+)"\})?\[1m\]\)\)')

    def read_counter(match):
        return link.sum_metric("channel", match[1], **({match[2]: match[3]} if match[2] else {}))

    initial_values = {match[0]: read_counter(match) for match in rate_pattern.finditer(query)}
    for snr_db in snr_values:
        client.send(photo[:128, :128], snr_db=snr_db, ratio=1 / 12, seed=1)
    increases = {m[0]: read_counter(m) - initial_values[m[0]] for m in rate_pattern.finditer(query)}
    assert min(increases.values()) >= 0  # rate() reads a decrease as a restart
    arithmetic = rate_pattern.sub(lambda match: str(increases[match[0]]), query)
    assert eval(arithmetic.replace(" > 0", "")) == pytest.approx(fmean(snr_values), abs=0.2)


def test_documented_client_commands_keep_the_replica_count():
    paths = [ROOT / "compose.yaml", ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    commands = [
        command
        for path in paths
        for command in re.findall(r"docker compose run .*client", path.read_text())
    ]
    assert commands and all("--no-deps" in command for command in commands)


def test_gpu_override_reports_an_unusable_gpu_once(monkeypatch, capsys):
    services = yaml.safe_load((ROOT / "docker" / "compose.gpu.yaml").read_text())["services"]
    check = services.pop("gpu-check")
    assert check["restart"] == "no"
    assert [service["depends_on"] for service in services.values()] == 2 * [
        {"gpu-check": {"condition": "service_completed_successfully"}}
    ]
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert run_models_command(check["command"][1:]) != 0
    [message] = capsys.readouterr().err.splitlines()
    assert "Turing" in message and "driver 580" in message
