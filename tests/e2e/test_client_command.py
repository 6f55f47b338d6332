"""End-to-end tests of the `hana-client` command."""

import json
import os
import resource
import shutil

import numpy as np
import psutil
import pytest

from hana_client.cli import main
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import read_picture
from hana_imaging.write import write_image
from hana_models.cli import main as models_main
from helpers import ROOT, SAMPLE, build_png, find_free_ports, run_command


@pytest.fixture
def run_cli(link, tmp_path, monkeypatch, capsys, photo):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HANA_SERVER", link.get_address())
    write_image(tmp_path / "a.png", photo[::5, ::5])

    def run_main(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as system_exit:
            status = system_exit.code
        out, err = capsys.readouterr()
        return status, out.splitlines(), err.splitlines()

    return run_main


def test_send_writes_image_comparison_trace_and_json(run_cli, tmp_path, photo):
    status, [line], _ = run_cli(
        "send",
        SAMPLE,
        "--snr",
        5,
        "--sigma-e",
        0.05,
        "--json",
        "--compare",
        "c.png",
        "--trace",
        "t.npz",
    )
    metadata = json.loads(line)
    received = read_picture(tmp_path / "coffee.received.png")
    expected = {
        "input": str(SAMPLE),
        "output": "coffee.received.png",
        "width": 600,
        "height": 400,
        "model": "hana-plus",
        "snr_db": 5,
        "sigma_e": 0.05,
        "sigma_e2": 0.0025,
        "symbols": 14992,
    }
    assert status == 0 and expected.items() <= metadata.items()
    assert metadata["psnr_db"] == pytest.approx(float(compute_psnr_db(photo, received)))
    assert metadata["bandwidth_ratio"] == 14992 / 720_000 and metadata["latency_ms"] > 0
    images, captions = np.split(read_picture(tmp_path / "c.png"), [400])
    assert np.array_equal(images, np.concatenate([photo, received], 1))
    assert captions[:, :600].min() < 50 and captions[:, 600:].min() < 50
    with np.load("t.npz") as trace:
        assert set(trace) >= {"tx", "rx", "h_true", "h_est"}


def test_send_directory_with_invalid_files_and_unusual_names(run_cli, tmp_path):
    directory = tmp_path / "in"
    directory.mkdir()
    valid_names = [
        "a.jpg",
        "a.png",
        "new\nline \x1b[31m.png",
        os.fsdecode(b"\xff.png"),
        "é" * 125 + ".png",
    ]
    for name in valid_names:
        shutil.copy("a.png", directory / name)
    (directory / "empty.png").touch()
    (directory / "notes.txt").write_text("not sent")
    status, lines, errors = run_cli(
        "send", directory, "gone.png", "-o", "out", "--json", "--seed", 1
    )
    metadata = [json.loads(line) for line in lines]
    assert status == 1 and [entry["input"] for entry in metadata] == sorted(
        str(directory / name) for name in valid_names
    )
    assert (
        len({entry["seed"] for entry in metadata}) == len(list((tmp_path / "out").iterdir())) == 5
    )
    assert len(errors) == 3
    assert "found 6 images, skipped 1 file" in errors[0]
    assert "empty.png: the file is empty" in errors[1]
    assert "gone.png: no such file" in errors[2]
    assert (
        run_cli("send", metadata[3]["input"], "--seed", metadata[3]["seed"], "-o", "again.png")[0]
        == 0
    )
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / metadata[3]["output"]).read_bytes()
    lines = run_cli("send", directory, "-o", "out")[1]
    assert len(lines) == 5 and all(line.isprintable() for line in lines)


def test_send_never_overwrites_an_input(run_cli, tmp_path):
    original = (tmp_path / "a.png").read_bytes()
    shutil.copy("a.png", "a.received.png")
    os.symlink(tmp_path, "alias")
    for flag in ("-o", "--compare", "--trace"):
        for spelling in ("alias/a.png", "new/../a.png"):
            assert run_cli("send", "a.png", flag, spelling, "--force")[0] == 2
    assert run_cli("send", "a.png", "a.received.png")[0] == 0
    assert (
        (tmp_path / "a.png").read_bytes() == (tmp_path / "a.received.png").read_bytes() == original
    )
    assert (tmp_path / "a-2.received.png").exists()


@pytest.mark.parametrize("flag", ["-o", "--compare", "--trace"])
def test_glob_after_output_flag_overwrites_no_image(run_cli, tmp_path, flag):
    shutil.copy("a.png", "b.png")
    status, _, [error] = run_cli("send", flag, "a.png", "b.png")
    assert status == 2 and "a.png" in error and sorted(os.listdir()) == ["a.png", "b.png"]
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_send_is_repeatable_and_force_overwrites_named_outputs(run_cli):
    command = ("send", "a.png", "--compare", "c.jpg", "--trace", "t.npz")
    assert [run_cli(*command, "-o", "r.webp")[0] for _ in range(2)] == [0, 0]
    assert [run_cli(*command, "-o", "r.bmp")[0] for _ in range(2)] == [0, 2]
    assert run_cli(*command, "-o", "r.bmp", "--force")[0] == 0


@pytest.mark.parametrize("arguments", [["send"], ["sweep", "--snr", 5, "--sigma-e", 0]])
def test_images_with_equal_names_get_distinct_outputs(run_cli, tmp_path, arguments):
    for directory in "xy":
        os.mkdir(directory)
        shutil.copy("a.png", f"{directory}/IMG.png")
    for directory in "xyy":
        assert run_cli(arguments[0], f"{directory}/IMG.png", *arguments[1:], "-o", "out/")[0] == 0
    suffixes = (
        ["received.png"] if arguments == ["send"] else ["sweep.png", "sweep.csv", "sheet.png"]
    )
    assert set(os.listdir("out")) == {
        f"{n}.{suffix}" for n in ("IMG", "IMG-2") for suffix in suffixes
    }
    status, _, [error] = run_cli("send", "out")
    assert status == 1 and "found 0 images" in error


def test_send_applies_csi_feedback_and_amplifier_flags(run_cli):
    flags = ("--snr", 0, "--assume-snr", 10, "--clip-db", 6, "--feedback-bits", 4, "--json")
    metadata = json.loads(run_cli("send", "a.png", *flags)[1][0])
    keys = ("snr_db", "assumed_snr_db", "clip_db", "feedback_bits")
    assert [metadata[key] for key in keys] == [0, 10, 6, 4]


@pytest.mark.parametrize(
    ("flags", "status", "expected_text"),
    [
        (["--snr", "nan"], 2, "SNR"),
        (["--sigma-e", "-0.1"], 2, "deviation"),
        (["--sigma-e2", "inf"], 2, "variance"),
        (["--sigma-e", "0.1", "--sigma-e2", "0.1"], 2, "not allowed"),
        (["--ratio", "1/0"], 2, "ratio"),
        (["--pilots", "-1"], 2, "pilots"),
        (["--seed", "-1"], 2, "seed"),
        (["--antennas", "0x1"], 2, "antennas"),
        (["-o", "x.gif"], 2, "must end in"),
        (["--model", "nope"], 1, "unknown model 'nope'"),
        (["--matrices", "gone.npy"], 1, "gone.npy"),
        (["--model", "hana", "--antennas", "4x4"], 1, "tied to a 16x16"),
        (["-o", "a.png/inside/"], 1, "cannot write"),
    ],
)
def test_invalid_flags_print_one_error_line(run_cli, flags, status, expected_text):
    actual_status, lines, [error] = run_cli("send", "a.png", *flags)
    assert (actual_status, lines) == (status, []) and expected_text in error


def test_unavailable_server_is_reported(run_cli):
    address = f"127.0.0.1:{find_free_ports(1)[0]}"
    for command in (["send", "a.png"], ["health"]):
        status, _, [error] = run_cli(*command, "--server", address)
        assert status == 1 and f"the transmitter at {address} is down" in error


def test_info_and_health_describe_the_link(run_cli, capsys):
    assert run_cli("health") == (
        0,
        ["transmitter: serving", "channel: serving", "receiver: serving"],
        [],
    )
    served = json.loads(run_cli("info", "--json")[1][0])["models"]
    assert models_main(["list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert served == [
        {key: entry[key] for key in ("name", "dataset", "parameters", "fingerprint")}
        for entry in listed
    ]


def test_sweep_writes_csv_plot_and_contact_sheet(run_cli, tmp_path):
    status, lines, _ = run_cli(
        "sweep", "a.png", "--snr", -5, 5, 15, "--sigma-e", 0.1, "--json", "-o", "s"
    )
    psnr_values = [json.loads(line)["psnr_db"] for line in lines]
    assert status == 0 and len(psnr_values) == 3 and psnr_values == sorted(psnr_values)
    assert len((tmp_path / "s" / "a.sweep.csv").read_text().splitlines()) == 4
    assert all(
        read_picture(tmp_path / "s" / f"a.{kind}.png").std() > 10 for kind in ("sweep", "sheet")
    )


def test_sweep_uses_the_varying_setting_as_x_axis(run_cli):
    flags = ("--snr", 10, "--sigma-e", 0, "--feedback-bits", 1, 8, "--seed", 1, "--json")
    coarse, fine = map(json.loads, run_cli("sweep", "a.png", *flags)[1])
    assert (coarse["feedback_bits"], fine["feedback_bits"]) == (1, 8)
    assert coarse["psnr_db"] < fine["psnr_db"]
    height, width, _ = read_picture("a.sheet.png").shape
    assert width > 3 * 320 > 3 * height  # one row


def test_full_disk_leaves_no_partial_file(link, tmp_path):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    process = run_command(
        "hana-client",
        "send",
        SAMPLE,
        "--server",
        link.get_address(),
        cwd=tmp_path,
        preexec_fn=set_resource_limits,
    )
    assert (
        process.returncode == 1
        and "cannot write" in process.stderr
        and not list(tmp_path.iterdir())
    )


def test_oversized_input_is_rejected_without_allocation(link, tmp_path):
    (tmp_path / "bomb.png").write_bytes(build_png(60_000, 60_000))
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(20 << 30)
    transmitter = psutil.Process(link.processes["transmitter"].pid)

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    rss_before = transmitter.memory_info().rss
    process = run_command(
        "hana-client",
        "send",
        tmp_path,
        "--server",
        link.get_address(),
        cwd=tmp_path,
        preexec_fn=set_resource_limits,
    )
    assert (
        process.returncode == 1
        and "64 megapixels" in process.stderr
        and "128 MiB" in process.stderr
    )
    assert transmitter.memory_info().rss < rss_before + 20e6


def test_send_starts_a_private_link_without_importing_torch(tmp_path):
    script = f"""if True:
        import sys, psutil, hana_client.cli, hana_client.commands.connection
        hana_client.commands.connection.DEFAULT_PORT = {find_free_ports(1)[0]}
        hana_client.cli.main(sys.argv[1:])
        print("torch" in sys.modules, psutil.Process().children())
    """
    environment = {key: value for key, value in os.environ.items() if key != "HANA_SERVER"}
    process = run_command("python", "-c", script, "send", SAMPLE, cwd=tmp_path, env=environment)
    assert "starting one for this command" in process.stderr and "PSNR" in process.stdout
    assert process.stdout.endswith("False []\n") and (tmp_path / "coffee.received.png").exists()


def test_checkpoint_model_requires_a_private_link(run_cli, monkeypatch):
    checkpoint_path = ROOT / "models" / "hana_models" / "weights" / "deepjscc.cifar10.safetensors"
    command = (
        "send",
        "a.png",
        "--json",
        "--model",
        shutil.copy(checkpoint_path, "mine.safetensors"),
    )
    status, _, [error] = run_cli(*command)
    assert status == 2 and "a running link cannot load" in error
    monkeypatch.setenv("HANA_SERVER", "")
    assert json.loads(run_cli(*command)[1][0])["model"] == "mine"
