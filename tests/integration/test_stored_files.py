"""Files that earlier releases wrote. Those in stored/ are never regenerated."""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from hana_channel.mimo import Channel
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import read_picture
from hana_models.checkpoint import load_checkpoint
from hana_models.cli import main
from hana_models.inference import transmit_pixels
from hana_models.registry import find_model
from training_helpers import interrupt_training

V1 = Path(__file__).parents[1] / "stored" / "v1"
WEIGHTS = V1 / "swinjscc.safetensors"
RECORDINGS = V1.with_name("v2") / "recordings"
RECORDING_PSNR_DB = json.loads((RECORDINGS / "psnr_db.json").read_text())


def run_cli(*arguments):
    return main([str(word) for word in arguments])


def test_stored_checkpoint_reproduces_its_stored_result(tmp_path, photo_directory):
    flags = ("--snr", 0, 12, "--sigma-e2", 0.055, "--no-ms-ssim", "-o", tmp_path / "actual.json")
    assert run_cli("eval", WEIGHTS, "--data", photo_directory, *flags) == 0
    expected, actual = (
        json.loads(path.read_text())["rows"] for path in (V1 / "result.json", flags[-1])
    )
    assert [row["weights"] for row in actual] == [row["weights"] for row in expected]
    # The result was stored under bfloat16. In float32 it is 0.035 dB lower.
    assert [row["psnr_db"] for row in actual] == pytest.approx(
        [row["psnr_db"] for row in expected], abs=0.05
    )


def test_stored_result_can_be_plotted(tmp_path):
    assert run_cli("plot", V1 / "result.json", "-o", tmp_path / "plot.png") == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("model", "last_stage"), [("swinjscc", "final"), ("hana", "stage2")])
def test_training_initializes_from_a_stored_checkpoint(
    tmp_path, photo_directory, model, last_stage
):
    flags = ("--preset", "tiny", "--steps", 4, "--init", WEIGHTS, "--out", tmp_path)
    assert run_cli("train", model, "--data", photo_directory, *flags) == 0
    stored, trained = (
        vars(load_checkpoint(path).system.config)
        for path in (WEIGHTS, tmp_path / f"{last_stage}.safetensors")
    )
    assert stored.items() <= trained.items()


def test_run_resumes_after_its_preset_has_changed(tmp_path, photo_directory, monkeypatch):
    arguments = ("train", "swinjscc", "--preset", "tiny", "--data", photo_directory, "--steps", 12)
    sizes = find_model("swinjscc").variants["photos"].sizes
    previous_config = replace(sizes["tiny"], gated_mlp=False, linear_pace=1.0)

    with monkeypatch.context() as patch:
        patch.setitem(sizes, "tiny", previous_config)
        interrupt_training(patch, 2)
        assert run_cli(*arguments, "--out", tmp_path) == 130
    assert run_cli(*arguments, "--out", tmp_path) == 0
    assert load_checkpoint(tmp_path / "final.safetensors").system.config == previous_config


@pytest.mark.parametrize("stored", sorted(V1.glob("untrained/*.xz")), ids=lambda path: path.name)
def test_every_system_class_reproduces_its_stored_pixels(tmp_path, photo, stored):
    """Tiny systems with random weights, and each one's stored float32 output for one crop."""
    path = tmp_path / stored.stem
    path.write_bytes(lzma.decompress(stored.read_bytes()))
    pixels = torch.tensor(photo[None, 100:132, 200:232])
    actual = transmit_pixels(
        load_checkpoint(path).system, pixels, Channel.draw([0], 12, 0.05)
    ).pictures[0]
    expected = np.load(stored.with_name("received.npz"))[path.stem]
    assert np.abs(actual.numpy().astype(int) - expected).mean() < 0.5  # bfloat16 rounds differently


@pytest.mark.parametrize("name", RECORDING_PSNR_DB)
def test_revision_1_recording_decodes_to_its_stored_psnr(
    tmp_path, photo, capsys, float32_precision, name
):
    """Crops of the sample image, and the PSNR that the release that wrote them gave in float32."""
    output = tmp_path / "out.png"
    assert run_cli("decode", RECORDINGS / f"{name}.sigmf-meta", "-o", output) == 0
    assert capsys.readouterr().err == ""
    received = read_picture(output)
    original = photo[100:, 200:][: received.shape[0], : received.shape[1]]
    assert compute_psnr_db(original, received) == pytest.approx(RECORDING_PSNR_DB[name], abs=0.01)
