"""The run directory: locking, resuming, and the files in it."""

import csv
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from filelock import FileLock

from hana_imaging.write import write_image
from hana_models.checkpoint import load_checkpoint, read_tensors, save_checkpoint
from hana_models.cli import main
from hana_models.registry import find_model
from hana_models.training.trainer import StageTrainer
from helpers import BIN, ROOT
from training_helpers import are_tensors_equal, read_progress, read_weights, run_training

STORED = ROOT / "tests" / "stored" / "v2"


def test_locked_directory_is_rejected(tmp_path, cifar_directory, capsys):
    with FileLock(tmp_path / ".lock"):
        assert run_training("deepjscc", cifar_directory, tmp_path, steps=3) == 1
    assert "another command is training" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.safetensors"))
    assert run_training("deepjscc", cifar_directory, tmp_path, steps=3) == 0


def test_run_killed_between_its_first_weights_and_their_state_resumes(
    tmp_path, cifar_directory, monkeypatch
):
    def save_weights_and_interrupt(self):
        self.directory.save_weights(self.stage, self.system, "", 0.0)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(StageTrainer, "_validate_and_checkpoint", save_weights_and_interrupt)
        assert run_training("deepjscc", cifar_directory, tmp_path, steps=3) == 130
    assert (tmp_path / "pretrain.safetensors").exists()
    assert run_training("deepjscc", cifar_directory, tmp_path, steps=3) == 0


@pytest.mark.precision
@pytest.mark.usefixtures("float32_precision")
def test_unfinished_run_of_4c1c40e_resumes_to_the_weights_of_4c1c40e(
    tmp_path, cifar_directory, capsys
):
    """The stored run was interrupted at step 6 of `finetune`, and then finished, in float32."""
    directory = shutil.copytree(STORED / "unfinished_run", tmp_path / "run")
    assert run_training("deepjscc", cifar_directory, directory) == 0
    assert "pretrain:" not in capsys.readouterr().out
    assert [stage["steps"] for stage in read_progress(directory).values()] == [2, 12, 6]
    expected, expected_metadata = read_tensors(STORED / "finished_run.safetensors")
    actual, metadata = read_tensors(directory / "final.safetensors")
    for key in ("plan", "identity"):  # --reuse compares the identity
        assert metadata["training"][key] == expected_metadata["training"][key]
    interrupted = read_weights(STORED / "unfinished_run" / "resume.state")

    def compute_distance(tensors):
        differences = [(tensors[key].float() - expected[key]).flatten() for key in expected]
        return torch.cat(differences).norm()

    assert compute_distance(actual) < 0.02 * compute_distance(interrupted)


@pytest.mark.parametrize("name", ["history.csv", "final.safetensors", "resume.state"])
def test_unrelated_files_are_not_overwritten(tmp_path, cifar_directory, capsys, name):
    (tmp_path / name).write_text("mine")
    assert run_training("deepjscc", cifar_directory, tmp_path, steps=3) == 1
    assert name in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("changed_key", ["data", "init", "conditions"])
def test_changed_file_contents_prevent_resuming_and_reuse(tmp_path, photo, changed_key, capsys):
    data = tmp_path / "data"
    init = tmp_path / "init.safetensors"
    matrices = tmp_path / "h.npy"

    def write_input(key, seed):
        if key == "data":
            for index in range(2):
                write_image(data / f"{index}.png", photo[seed + index :][:32, :32])
        elif key == "init":
            system = find_model("deepjscc").variants["cifar10"].build_from_preset("tiny", seed=seed)
            save_checkpoint(init, system, "deepjscc", "cifar10", {})
        else:
            np.save(matrices, np.random.default_rng(seed).normal(size=(3, 16, 16)) + 1j)

    for key in ("data", "init", "conditions"):
        write_input(key, 0)
    flags = ("--init", init, "--matrices", matrices)
    assert run_training("deepjscc", data, tmp_path / "run", *flags, steps=3) == 0
    write_input(changed_key, 1)
    capsys.readouterr()
    assert run_training("deepjscc", data, tmp_path / "run", *flags, steps=3) == 1
    assert f"differs in {changed_key};" in capsys.readouterr().err
    flags += ("--reuse", tmp_path / "run")
    assert run_training("deepjscc", data, tmp_path / "other", *flags, steps=3) == 0
    assert "pretrain:" in capsys.readouterr().out


def test_checkpoint_records_its_training_dataset(tmp_path, photo_directory):
    assert run_training("deepjscc", photo_directory, tmp_path, steps=3) == 0
    assert load_checkpoint(tmp_path / "final.safetensors").dataset == "photos"


def test_history_counts_epochs_and_can_be_plotted(tmp_path, cifar_directory, capsys):
    assert run_training("deepjscc", cifar_directory, tmp_path, steps=90) == 0
    assert "4 epochs in all" in capsys.readouterr().out  # 90 steps of 4 crops, over 90 images
    with (tmp_path / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 9 + 50 + 27 and all(float(row["loss"]) > 0 for row in rows)
    best_db = read_tensors(tmp_path / "final.safetensors")[1]["training"]["validation_db"]
    assert float(rows[-1]["validation_db"]) == pytest.approx(best_db, abs=1e-3)
    assert main(["plot", str(tmp_path / "history.csv"), "-o", str(tmp_path / "loss.png")]) == 0


def test_workers_produce_the_same_batches(tmp_path, cifar_directory):
    for worker_count in "02":
        flags = ("--workers", worker_count, "--shares", 0, 0, 1)
        assert (
            run_training("deepjscc", cifar_directory, tmp_path / worker_count, *flags, steps=6) == 0
        )
    expected = read_weights(tmp_path / "0" / "resume.state")
    assert are_tensors_equal(read_weights(tmp_path / "2" / "resume.state"), expected)


def test_output_is_line_buffered_on_a_pipe(tmp_path, cifar_directory):
    arguments = [
        "train",
        "deepjscc",
        "--minutes",
        "5",
        "--data",
        cifar_directory,
        "--out",
        tmp_path,
    ]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    command = [BIN / "hana-models", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout.readline().startswith(b"found 90 images")
            assert process.poll() is None
        finally:
            process.kill()
