"""`encode`, `decode` and `eval` with --waveform ofdm."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import sigmf
import torch

import hana_models
from hana.errors import InvalidInput
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import read_picture
from hana_imaging.write import write_image
from hana_models import radio
from hana_models.cli import main
from hana_models.phy.waveform.ofdm.receiver import receive_frames
from hana_models.phy.waveform.ofdm.transmitter import modulate_frame


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, photo):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    write_image(Path("images/a.png"), photo[100:196, 200:328])


@pytest.fixture
def run_command(capsys):
    """A function that runs a command with the waveform, and returns its stdout and stderr."""

    def run_line(line, expected_status=0):
        status = main([*line.split(), "--waveform", "ofdm"])
        output = capsys.readouterr()
        assert status == expected_status, output.err
        return output

    return run_line


@pytest.fixture(scope="module")
def frame_samples(codecs, photo):
    image = torch.tensor(photo[100:196, 200:328]).permute(2, 0, 1)[None] / 255
    return radio.transmit_image(codecs["hana-plus"], image, 20).samples[0]


def measure_psnr_db(path):
    original = read_picture(Path("images/a.png"))
    return compute_psnr_db(original[None], read_picture(Path(path))[None])[0]


@pytest.mark.parametrize(
    ("sample_format", "dtype", "full_scale"),
    [("cf32", "<f4", 1), ("ci16", "<i2", 32767), ("ci8", "i1", 127)],
)
def test_each_sample_format_decodes_as_sigmf_and_raw(run_command, sample_format, dtype, full_scale):
    flags = f"--snr 20 --sample-format {sample_format} --sample-rate 2e6 --json"
    summary = json.loads(run_command(f"encode images/a.png -o tx.sigmf-meta {flags}").out)

    components = np.fromfile("tx.sigmf-data", dtype)
    power = np.square(components / full_scale).reshape(-1, 2).sum(1)
    assert power.max() == pytest.approx(0.81, abs=0.02)
    assert summary["papr_db"] == pytest.approx(10 * np.log10(power.max() / power.mean()), abs=0.1)
    assert summary["overhead"] == len(power) / summary["columns"] - 1
    metadata = json.loads(Path("tx.sigmf-meta").read_text())["global"]
    assert metadata["core:sample_rate"] == 2e6
    assert not any(key.startswith("hana:") for key in metadata)

    # The frame spans two of the reader's chunks, and the file ends within a sample.
    np.pad(components, (120_000, 501)).tofile(f"rx.{sample_format}")
    for name, start in [("tx.sigmf-meta", 0), (f"rx.{sample_format}", 60_000)]:
        output = run_command(f"decode {name} -o out.png --json")
        assert json.loads(output.out)["start"] == start
        assert not output.err
        assert measure_psnr_db("out.png") > 27


def test_a_collection_has_one_recording_for_each_antenna(run_command):
    line = (
        "encode images/a.png -o tx.sigmf-collection --antennas 2x2 --snr 25 --sample-rate 1e6 "
        "--received rx.sigmf-collection --carrier-offset 0.005 --delay 300 --sample-format ci16"
    )
    run_command(line)
    run_command(line)  # replaces its own files without --force
    collection = sigmf.fromfile("tx.sigmf-collection")  # verifies the hashes
    assert collection.get_stream_names() == ["tx-0", "tx-1"]
    Path("archive").mkdir()
    for path in Path().glob("rx*"):
        shutil.copy(path, "archive")
    shutil.make_archive("rx.sigmf", "zip", "archive")
    antennas = [np.fromfile(f"rx-{index}.sigmf-data", "<i4") for index in range(2)]
    np.stack(antennas, 1).tofile("rx.bin")

    for source in (
        "rx.sigmf-collection",
        "rx.sigmf.zip",
        "rx.bin --antennas 2 --sample-format ci16 --sample-rate 1e6",
    ):
        summary = json.loads(run_command(f"decode {source} -o out.png --json").out)
        assert (summary["start"], summary["n_tx"], summary["n_rx"]) == (300, 2, 2)
        assert summary["carrier_offset_hz"] == pytest.approx(5000, abs=5)
        assert measure_psnr_db("out.png") > 24


def test_each_frame_gets_its_own_files_and_no_other_file_is_replaced(run_command, frame_samples):
    np.tile(np.pad(frame_samples, 100), 3).tofile("rx.cf32")
    Path("out-2.png").write_text("the user's")

    for _ in range(2):
        lines = run_command("decode rx.cf32 -o out.png --json --force").out.splitlines()
        paths = [json.loads(line)["output"] for line in lines]
        assert paths == ["out.png", "out-2-2.png", "out-3.png"]

    assert min(map(measure_psnr_db, paths)) > 27
    assert Path("out-2.png").read_text() == "the user's"


def test_a_cut_frame_fails_after_the_complete_ones_are_written(run_command, frame_samples):
    np.concatenate([frame_samples, frame_samples[:8000]]).tofile("rx.cf32")

    output = run_command("decode rx.cf32 -o out.png --plot plot.svg", 1)

    assert output.out.startswith("wrote out.png and plot.svg: 128 x 96 pixels from sample 0, ")
    assert f"the frame at sample {len(frame_samples):,} is cut" in output.err
    assert "Spectrum" in Path("plot.svg").read_text()


def test_a_damaged_frame_gives_an_image_and_a_warning(run_command, frame_samples):
    np.pad(frame_samples[:-3744], (0, 5000)).tofile("rx.cf32")

    output = run_command("decode rx.cf32 -o out.png --json")

    assert output.err == f"hana-models: out.png: {json.loads(output.out)['warning']}\n"
    assert "may be wrong" in output.err


@pytest.mark.parametrize("reason", ["no_frame", "signal_field", "missing_weights"])
def test_a_failure_gets_one_sentence_and_no_image(run_command, frame_samples, draw_symbols, reason):
    samples = frame_samples.copy()
    if reason == "no_frame":
        samples = draw_symbols(1, 5000)
    elif reason == "signal_field":
        samples[1024:4768] = 0.3 * draw_symbols(1, 3744)
    else:
        (frame,) = receive_frames(samples)
        metadata = frame.metadata[:20] + bytes(8) + b"\x1b[2J\n"
        samples = modulate_frame(frame.symbols, metadata).samples
    samples.tofile("rx.cf32")

    output = run_command("decode rx.cf32 -o out.png --json", 1)

    assert json.loads(output.out)["failure"] == reason
    assert output.err.removesuffix("\n").isprintable()
    assert not Path("out.png").exists()


def test_a_capture_is_read_in_bounded_memory():
    with open("rx.ci8", "wb") as file:
        file.truncate(1 << 23)  # 32 MiB as complex64
    tracemalloc.start()
    try:
        with radio.open_capture("rx.ci8") as capture:
            sample_count = sum(chunk.shape[1] for chunk in capture)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert sample_count == 1 << 22
    assert peak_bytes < 1 << 22


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("encode images/a.png -o tx.sigmf-meta --antennas 8x8", "is 8, expected 1, 2 or 4"),
        ("encode images/a.png -o tx.sigmf-meta --clip-db 3", "needs --received"),
        ("encode images/a.png -o tx.cf32", "must end in one of .sigmf-meta"),
        ("decode rx.cf32 -o out.png --frame tx.sigmf-meta", "--frame conflicts"),
        ("decode rx.cf32 -o images/a.png --plot images/a.png --force", "another output"),
        ("eval --data images --fading tdl-a", "expected flat fading"),
        ("eval --data images --sigma-e2 0.1", "has no CSI feedback"),
        ("eval --data images --antennas 2x1", "at least as many receive"),
        ("eval --data images --carrier-offset 5000", "carrier_offset must be between"),
    ],
)
def test_conflicting_flags_are_rejected(run_command, line, message):
    assert message in run_command(line, 2).err


def test_the_modem_flags_need_the_waveform(capsys):
    assert main(["encode", "images/a.png", "-o", "tx.sigmf-meta", "--sample-rate", "1e6"]) == 2
    assert "--sample-rate needs --waveform ofdm" in capsys.readouterr().err
    with pytest.raises(InvalidInput, match="delay needs the waveform"):
        hana_models.evaluate("hana-plus", "images", delay=3)


def test_eval_records_the_impairments_and_applies_them(run_command):
    flags = "--fading awgn --snr 10 --carrier-offset 0.005 0.4 --clock-offset-ppm 40 --delay 7.5"
    output = run_command(f"eval --data images --no-ms-ssim {flags}")

    within_range, out_of_range = json.loads(Path("results.json").read_text())["rows"]
    keys = ("waveform", "fading", "carrier_offset", "clock_offset_ppm", "delay", "outage_rate")
    assert [within_range[key] for key in keys] == ["ofdm", "1x1 awgn", 0.005, 40, 7.5, 0]
    assert out_of_range["outage_rate"] == 1
    assert "carrier_offset 0.4" in output.out


def test_evaluate_matches_awgn_and_clips_the_time_samples(codecs):
    options = {"fading": "awgn", "snr_db": 20, "metrics": (), "draws": 2}
    codec = codecs["hana-plus"]

    [baseline] = hana_models.evaluate(codec, "images", n_tx=1, n_rx=1, sigma_e2=0, **options)
    linear, clipped = hana_models.evaluate(
        codec, "images", waveform="ofdm", clip_db=[None, 2], **options
    )

    assert "waveform" not in baseline
    assert linear["psnr_db"] == pytest.approx(baseline["psnr_db"], abs=0.4)
    assert linear["bandwidth_ratio"] == baseline["bandwidth_ratio"]
    assert 8 < linear["papr_db"] < 12
    assert clipped["psnr_db"] < linear["psnr_db"] - 1
