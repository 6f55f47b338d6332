"""`hana-models encode` and `decode`: frames as SigMF recordings and as raw samples."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import sigmf
import torch

from hana_channel import Channel
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import read_picture
from hana_imaging.write import write_image
from hana_models.cli import main
from hana_models.phy.waveform.recording import read_frame_info
from hana_models.phy.waveform.sample_reader import read_samples
from hana_models.registry import SHIPPED_WEIGHTS_DIRECTORY
from hana_models.scheme import FRAME_REVISION
from helpers import transmit_in_process

CHANNEL = ("--snr", 10, "--sigma-e2", 0.01, "--seed", 4)
COLUMNS = 192 * 256 * 3 // 48 // 16
REVISION_1 = Path(__file__).parents[1] / "stored/v2/recordings/hana-plus-1x1.sigmf-meta"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, photo):
    """Return a CLI runner in a directory with in.png. It returns the exit status and stderr."""
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "in.png", photo[:192, 200:456])

    def run_main(*arguments):
        status = main([str(word) for word in arguments])
        return status, capsys.readouterr().err

    return run_main


@pytest.fixture
def recordings(run_command):
    """Write tx.sigmf-meta, and rx.sigmf-meta with the simulated channel's output."""
    flags = ("-o", "tx.sigmf-meta", "--received", "rx.sigmf-meta")
    assert run_command("encode", "in.png", *flags, *CHANNEL) == (0, "")


def measure_psnr_db(directory):
    return float(
        compute_psnr_db(read_picture(directory / "in.png"), read_picture(directory / "out.png"))
    )


def test_recording_is_valid_sigmf_with_unit_power_and_exact_csi(recordings, tmp_path):
    recording = sigmf.fromfile("tx.sigmf-meta")
    recording.validate()
    samples = recording.read_samples()
    assert recording.get_global_field("core:datatype") == "cf32_le"
    assert samples.shape == (COLUMNS, 16)
    assert np.mean(abs(samples) ** 2) == pytest.approx(1, abs=1e-3)
    stored = read_frame_info(tmp_path / "tx.sigmf-meta").csi
    expected = Channel.draw([4], 10, 0.01).csi
    assert all(map(torch.equal, stored.tensors.values(), expected.tensors.values(), strict=True))


def test_decode_matches_in_process_transmission(recordings, run_command, tmp_path, codecs):
    assert run_command("decode", "rx.sigmf-meta", "-o", "out.png") == (0, "")
    expected = transmit_in_process(codecs, read_picture(tmp_path / "in.png"), 10, 0.01, 4)[0]
    assert np.array_equal(read_picture(tmp_path / "out.png"), expected)


@pytest.mark.parametrize("gain", [0.3j, 1e-12, -3e15, "ci16"])
def test_decode_is_invariant_to_scale_and_phase(recordings, run_command, tmp_path, gain):
    run_command("decode", "rx.sigmf-data", "-o", "out.png")
    reference = measure_psnr_db(tmp_path)
    y = np.fromfile("rx.sigmf-data", "<c8")
    name = "rx.cf32"
    if gain == "ci16":
        global_info = {"core:datatype": "ci16_le", "core:num_channels": 16, "core:version": "1.2.0"}
        name = "radio.sigmf-meta"
        (tmp_path / name).write_text(
            json.dumps({"global": global_info, "captures": [], "annotations": []})
        )
        (500 * y.view("<f4")).round().astype("<i2").tofile("radio.sigmf-data")
    else:
        (gain * y).astype("<c8").tofile(name)
    assert run_command("decode", name, "--frame", "tx.sigmf-meta", "-o", "out.png") == (0, "")
    assert measure_psnr_db(tmp_path) == pytest.approx(reference, abs=0.05)


@pytest.mark.parametrize("blocks", [1, 2])
def test_encode_accepts_channel_estimate_file(run_command, tmp_path, blocks):
    h = 1e-3 * Channel.draw(range(blocks), 0, 0).h_true.numpy()
    np.save("h.npy", h)
    assert run_command("encode", "in.png", "-o", "tx.sigmf-meta", "--estimate", "h.npy")[0] == 0
    x = np.fromfile("tx.sigmf-data", "<c8").reshape(-1, 16)
    np.concatenate([x[:168] @ h[0].T, x[168:] @ h[-1].T]).tofile("rx.cf32")
    assert run_command("decode", "rx.cf32", "--frame", "tx.sigmf-meta", "-o", "out.png") == (0, "")
    assert measure_psnr_db(tmp_path) > 27


@pytest.mark.parametrize("name", ["rx.cf32", "rx.sigmf-data"])
@pytest.mark.parametrize("missing", [1, 32, 16 * COLUMNS])
def test_decode_rejects_wrong_length_with_both_lengths(
    recordings, run_command, tmp_path, name, missing
):
    np.fromfile("rx.sigmf-data", "<c8")[:-missing].tofile(name)
    status, stderr = run_command("decode", name, "--frame", "tx.sigmf-meta", "-o", "out.png")
    assert status == 1 and f" {16 * COLUMNS - missing} " in stderr and f" {16 * COLUMNS} " in stderr
    assert not (tmp_path / "out.png").exists()


def test_frame_without_pilots_warns_about_scale(run_command):
    flags = ("-o", "tx.sigmf-meta", "--received", "rx.sigmf-meta", "--model", "hana")
    assert "true scale" in run_command("encode", "in.png", *flags)[1]
    assert run_command("decode", "rx.sigmf-meta", "-o", "out.png") == (0, "")
    (np.fromfile("rx.sigmf-data", "<c8") / 100).tofile("rx.sigmf-data")
    assert "needs its true scale" in run_command("decode", "rx.sigmf-meta", "-o", "out.png")[1]


def test_metadata_cannot_select_weights_or_plugin_file(run_command, tmp_path):
    shutil.copy(SHIPPED_WEIGHTS_DIRECTORY / "deepjscc.cifar10.safetensors", "own.safetensors")
    run_command("encode", "in.png", "-o", "tx.sigmf-meta", "--model", "own.safetensors")
    decode = ("decode", "tx.sigmf-meta", "-o", "out.png")
    meta = tmp_path / "tx.sigmf-meta"
    assert run_command(*decode, "--model", "own.safetensors")[0] == 0
    (tmp_path / "mine.py").write_text("open('ran', 'w').close()")
    text = meta.read_text()
    for name in ("own", "own.safetensors", "mine.py:MODEL"):
        meta.write_text(text.replace('"own"', f'"{name}"'))
        status, stderr = run_command(*decode)
        assert status == 1 and "give --model" in stderr
    assert not (tmp_path / "ran").exists()


def test_invalid_input_is_rejected_without_data_loss(recordings, run_command, tmp_path):
    (tmp_path / "capture.sigmf-data").write_bytes(b"a night's recording")
    (tmp_path / "bare.sigmf-meta").write_text('{"global": {}}')
    np.full(16 * COLUMNS, np.nan, "<c8").tofile("nan.cf32")
    np.save("h.npy", np.ones((5, 16, 16), complex))
    encode = ("encode", "in.png", "-o")
    frame = ("--frame", "tx.sigmf-meta")
    for arguments, cause in (
        ((*encode, "capture.sigmf-meta"), "--force"),
        ((*encode, "tx.cf32"), ".sigmf-meta"),
        ((*encode, "a.sigmf-meta", "--received", "a.sigmf-meta"), "another output"),
        ((*encode, "a.sigmf-meta", "--estimate", "h.npy"), "holds 5 matrices"),
        ((*encode, "a.sigmf-meta", "--estimate", "h.npy", "--no-csi"), "excludes"),
        ((*encode, "a.sigmf-meta", "--no-csi", "--pilots", 0), "pilots"),
        (("decode", "rx.sigmf-meta", "-o", "in.png"), "--force"),
        (("decode", "nan.cf32", "-o", "out.png"), "need --frame"),
        (("decode", "nan.cf32", *frame, "-o", "out.png"), "NaN"),
        (("decode", "gone.cf32", *frame, "-o", "out.png"), "cannot read"),
        (("decode", "gone.sigmf-meta", *frame, "-o", "out.png"), "cannot read"),
        (("decode", "bare.sigmf-meta", *frame, "-o", "out.png"), "cannot read"),
        (("decode", "bare.sigmf-meta", "-o", "out.png"), "does not describe a frame"),
    ):
        status, stderr = run_command(*arguments)
        assert status and cause in stderr, arguments
    assert (tmp_path / "capture.sigmf-data").read_bytes() == b"a night's recording"
    assert not [*tmp_path.glob("a.*"), *tmp_path.glob("out.*")]
    assert run_command(*encode, "tx.sigmf-meta") == (0, "")  # an earlier output may be replaced


def write_metadata(name, captures=(), **core):
    global_info = {"core:datatype": "cf32_le", "core:version": "1.2.0"}
    global_info |= {f"core:{key}": value for key, value in core.items()}
    captures = [{f"core:{key}": value for key, value in capture.items()} for capture in captures]
    Path(name).write_text(json.dumps({"global": global_info, "captures": captures}))


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def read_signals(path):
    return read_samples(Path(path), 16, COLUMNS).signals.numpy()


def add_drift(samples, degrees):
    """Rotate samples [d, antennas] by a phase that grows linearly from 0 to `degrees`."""
    phases = np.linspace(0, np.radians(degrees), len(samples), endpoint=False)
    return (samples * np.exp(1j * phases)[:, None]).astype("<c8")


def test_header_and_trailing_bytes_are_skipped_in_every_capture(recordings):
    data = Path("rx.sigmf-data").read_bytes()
    split = 50 * 16 * 8
    Path("radio.dat").write_bytes(b"h" * 16 + data[:split] + b"h" * 5 + data[split:] + b"end")
    captures = [{"sample_start": 7, "header_bytes": 16}, {"sample_start": 57, "header_bytes": 5}]
    layout = {"dataset": "radio.dat", "num_channels": 16, "offset": 7, "trailing_bytes": 3}
    write_metadata("radio.sigmf-meta", captures, **layout)
    assert np.array_equal(read_signals("radio.sigmf-meta"), read_signals("rx.sigmf-meta"))


@pytest.mark.parametrize(
    ("datatype", "dtype", "zero_level"), [("cu8", "u1", 127.4), ("cu16_be", ">u2", 32768)]
)
def test_unsigned_samples_cost_under_0_2_db(
    recordings, run_command, tmp_path, datatype, dtype, zero_level
):
    run_command("decode", "rx.sigmf-meta", "-o", "out.png")
    expected = measure_psnr_db(tmp_path)
    components = np.fromfile("rx.sigmf-data", "<f4")
    scaled = components * (126 / abs(components).max()) + zero_level
    scaled.round().astype(dtype).tofile("radio.sigmf-data")
    write_metadata("radio.sigmf-meta", datatype=datatype)
    flags = ("--frame", "tx.sigmf-meta", "-o", "out.png")
    assert run_command("decode", "radio.sigmf-meta", *flags) == (0, "")
    assert measure_psnr_db(tmp_path) == pytest.approx(expected, abs=0.2)


def test_revision_1_frame_warns_of_uncertain_dc(run_command):
    samples = np.fromfile(REVISION_1.with_suffix(".sigmf-data"), "<c8")
    (samples - samples.mean()).tofile("centered.cf32")
    (samples.view("<f4") * 20 + 127.4).round().astype("u1").tofile("radio.sigmf-data")
    write_metadata("radio.sigmf-meta", datatype="cu8")
    for name, cause in (("centered.cf32", "mean"), ("radio.sigmf-meta", "unsigned")):
        status, stderr = run_command("decode", name, "--frame", REVISION_1, "-o", "out.png")
        assert status == 0 and cause in stderr and "at DC" in stderr


def test_collections_and_archives_hold_same_frame(recordings, run_command):
    expected = read_signals("rx.sigmf-meta")
    Path("array").mkdir()
    metadata = json.loads(Path("rx.sigmf-meta").read_text())
    metadata["global"]["core:num_channels"] = 1
    del metadata["global"]["core:sha512"]
    names = [f"antenna.{index}.sigmf-meta" for index in range(16)]  # not in alphabetical order
    for name, samples in zip(names, expected, strict=True):
        Path("array", name).write_text(json.dumps(metadata))
        samples.tofile(Path("array", name).with_suffix(".sigmf-data"))
    shutil.make_archive("unordered.sigmf", "zip", "array")
    sigmf.SigMFCollection(names, base_path="array").tofile("array/all.sigmf-collection")
    shutil.make_archive("array.sigmf", "zip", base_dir="array")
    archives = ("one.sigmf", "one.sigmf.gz", "one.sigmf.xz", "one.sigmf.zip")
    for name in archives:
        sigmf.fromfile("rx.sigmf-meta").tofile(name)
    for name in (*archives, "array/all.sigmf-collection", "array.sigmf.zip"):
        assert np.array_equal(read_signals(name), expected)
    for name in ("one.sigmf", "array/all.sigmf-collection"):
        assert run_command("decode", name, "-o", "out.png") == (0, "")
    Path("cut.sigmf.gz").write_bytes(Path("one.sigmf.gz").read_bytes()[:3000])
    for name, cause in (("unordered.sigmf.zip", "16 recordings"), ("cut.sigmf.gz", "cannot read")):
        status, stderr = run_command("decode", name, "-o", "out.png")
        assert status == 1 and cause in stderr


def test_frame_revision_is_stored_and_defaults_to_1(recordings):
    assert read_frame_info(Path("tx.sigmf-meta")).frame_revision == FRAME_REVISION
    assert read_frame_info(REVISION_1).frame_revision == 1


def test_malformed_metadata_error_names_key(recordings, run_command):
    text = Path("rx.sigmf-meta").read_text()
    frame = ("global", "hana:frame")
    csi_path = ("global", "hana:report")
    gap = [{"core:global_index": 0}, {"core:sample_start": 9, "core:global_index": 12}]
    cases = [((*frame, "pilot_columns"), value) for value in ([], None, [-1], [1, 2], "16")]
    cases += [((*frame, "frame_revision"), value) for value in (FRAME_REVISION + 1, 0, "2")]
    cases += [
        ((*frame, "height"), -1),
        ((*frame, "model"), 5),
        ((*frame, "ratio"), "1/48"),
        ((*csi_path, "s"), []),
        ((*csi_path, "u"), [[1], [1, 2]]),
        ((*csi_path, "noise_variance"), None),
        (frame, []),
        (csi_path, None),
        (("global", "core:datatype"), "rf32_le"),
        (("global", "core:num_channels"), 0),
        (("global", "core:dataset"), 5),
        (("global", "core:trailing_bytes"), "4"),
        (("captures", 0, "core:header_bytes"), -1),
        (("captures",), 5),
        (("captures",), gap),
        (("global",), []),
    ]
    for (*parents, key), value in cases:
        section = metadata = json.loads(text)
        for parent in parents:
            section = section[parent]
        section[key] = value
        Path("rx.sigmf-meta").write_text(json.dumps(metadata))
        status, stderr = run_command("decode", "rx.sigmf-meta", "-o", "out.png")
        assert status == 1 and key in stderr, (key, value)
    assert not Path("out.png").exists()


@pytest.mark.parametrize(
    ("flags", "degrees"),
    [
        ("--antennas 1x1 --fading awgn --snr 15", 36),
        ("--antennas 1x1 --fading awgn --snr 15", -5000),
        ("--antennas 4x4 --no-csi --snr 15", 36),
        ("--snr 10 --sigma-e2 0.05", -20),
        ("--antennas 2x2 --fading tdl-a --snr 15", 2000),
        ("--antennas 2x2 --snr 15 --model avif-ldpc", 200),
    ],
)
def test_phase_drift_is_corrected_and_reported(run_command, tmp_path, flags, degrees):
    run_command(
        "encode", "in.png", "-o", "tx.sigmf-meta", "--received", "rx.sigmf-meta", *flags.split()
    )
    assert run_command("decode", "rx.sigmf-meta", "-o", "out.png") == (0, "")
    expected = measure_psnr_db(tmp_path)
    samples = sigmf.fromfile("rx.sigmf-meta").read_samples()
    add_drift(samples.reshape(len(samples), -1), degrees).tofile("rx.sigmf-data")
    status, stderr = run_command("decode", "rx.sigmf-meta", "-o", "out.png")
    assert status == 0
    assert int(re.findall(r"phase drift of (\S+) degrees", stderr)[0]) == pytest.approx(
        degrees, abs=6
    )
    assert measure_psnr_db(tmp_path) > expected - 0.5


@pytest.mark.parametrize(
    "flags",
    [
        "--antennas 1x1 --snr -6",
        "--antennas 1x1 --snr 40 --sigma-e2 0.1 --clip-db 3",
        "--antennas 4x4 --snr 0 --assume-snr 15",
        "--fading cdl-d --snr 30 --speed 120",
        "--antennas 2x2 --fading tdl-a --snr 30 --speed 120 --csi-delay 1",
    ],
)
def test_driftless_channel_reports_no_drift(run_command, flags):
    run_command(
        "encode", "in.png", "-o", "tx.sigmf-meta", "--received", "rx.sigmf-meta", *flags.split()
    )
    assert run_command("decode", "rx.sigmf-meta", "-o", "out.png") == (0, "")


def test_chart_outside_analog_prior_reports_no_drift(run_command):
    chart = np.full((192, 256, 3), 200, np.uint8)
    chart[40:90, 30:200] = 0
    chart[::16] = 90
    write_image(Path("chart.png"), chart)
    flags = ("--antennas", "8x2", "--snr", 0, "--assume-snr", 8, "--seed", 9)
    run_command("encode", "chart.png", "-o", "tx.sigmf-meta", "--received", "rx.sigmf-meta", *flags)
    assert run_command("decode", "rx.sigmf-meta", "-o", "out.png") == (0, "")


@pytest.mark.parametrize("is_checksum_updated", [False, True])
def test_capture_under_generated_metadata_is_not_replaced(
    recordings, run_command, is_checksum_updated
):
    metadata = json.loads(Path("rx.sigmf-meta").read_text())
    Path("rx.sigmf-data").write_bytes(capture := b"a night's recording")
    if is_checksum_updated:
        metadata["global"]["core:sha512"] = hashlib.sha512(capture).hexdigest()
        Path("rx.sigmf-meta").write_text(json.dumps(metadata))
    before = read_directory()
    for flags in (("tx.sigmf-meta", "--received", "rx.sigmf-meta"), ("rx.sigmf-meta",)):
        status, stderr = run_command("encode", "in.png", "-o", *flags)
        assert status == 2 and "--force" in stderr
    assert read_directory() == before


def test_failed_write_keeps_both_previous_recordings(recordings, run_command, monkeypatch):
    def rename_or_fail(source, target, rename=os.replace):
        if Path(target).name == "rx.sigmf-meta":
            raise OSError(28, "No space left on device")
        rename(source, target)

    before = read_directory()
    monkeypatch.setattr(os, "replace", rename_or_fail)
    status, stderr = run_command(
        "encode", "in.png", "-o", "tx.sigmf-meta", "--received", "rx.sigmf-meta"
    )
    assert status == 1 and "No space left" in stderr
    assert read_directory() == before
