"""Checkpoint files: the shipped weights, round trips and invalid files."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from hana.errors import InvalidInput
from hana_models.checkpoint import load_checkpoint, read_tensors, save_checkpoint, write_tensors
from hana_models.model_loader import load_all_codecs
from hana_models.registry import SHIPPED_WEIGHTS_DIRECTORY, find_model
from hana_models.systems.paper.models import MODELS

PAPER_MODELS = list(MODELS)


def test_shipped_weights_are_complete_small_and_record_training_command():
    files = {path.stem: path for path in SHIPPED_WEIGHTS_DIRECTORY.iterdir()}
    assert {f"{name}.cifar10" for name in ("hana-plus", *PAPER_MODELS)} <= files.keys()
    photos = {name.removesuffix(".photos") for name in files if name.endswith(".photos")}
    assert photos == {"hana-plus", "hana-plus-large", "hana", "hana-no-distill", "swinjscc"}
    for name, path in files.items():
        command = read_tensors(path)[1]["training"]["command"]
        assert command.startswith(f"hana-models train {name.split('.')[0]} ")
        assert ("--sigma-e2 0 " in f"{command} ") == ("pretrained" in name)
    sizes = {name: path.stat().st_size for name, path in files.items()}
    assert sum(sizes.values()) < 50e6
    assert sum(size for name, size in sizes.items() if name.split(".")[0] in PAPER_MODELS) < 35e6


@pytest.mark.parametrize("dataset", ["cifar10", "photos"])
def test_paper_systems_have_equal_training_budgets(dataset):
    paths = [
        path
        for path in SHIPPED_WEIGHTS_DIRECTORY.glob(f"*.{dataset}.*")
        if path.name.split(".")[0] in PAPER_MODELS
    ]
    plans = [read_tensors(path)[1]["training"]["plan"] for path in paths]
    budgets = [[p["minutes"], p["steps"], p["preset"]] for p in plans]
    assert len(set(map(json.dumps, budgets))) == 1


def test_checkpoint_round_trip_preserves_fingerprint(tmp_path):
    system = find_model("hana").variants["cifar10"].build_from_preset("tiny", seed=0)
    paths = [tmp_path / f"{n}.safetensors" for n in "ab"]
    save_checkpoint(paths[0], system, "hana", "cifar10", {})
    save_checkpoint(paths[1], load_checkpoint(paths[0]).system, "hana", "cifar10", {})
    assert load_checkpoint(paths[0]).fingerprint == load_checkpoint(paths[1]).fingerprint


def test_invalid_checkpoint_error_names_file(tmp_path):
    path = tmp_path / "w.safetensors"
    tensors, metadata = read_tensors(SHIPPED_WEIGHTS_DIRECTORY / "hana.cifar10.safetensors")
    nan_tensors = tensors | {"recover.bias": tensors["recover.bias"] * torch.nan}
    for write_invalid_file, message in (
        (lambda: None, "cannot read"),
        (lambda: path.write_text("text"), "not a hana-jscc checkpoint"),
        (lambda: safetensors.torch.save_file(tensors, path), "not a hana-jscc checkpoint"),
        (lambda: write_tensors(path, tensors, metadata | {"model": "deepjscc"}), "do not match"),
        (lambda: write_tensors(path, tensors, metadata | {"model": "gone"}), "not installed"),
        (lambda: write_tensors(path, nan_tensors, metadata), "not finite"),
        (
            lambda: write_tensors(path, tensors, metadata | {"format_version": 9}),
            "format version 9",
        ),
    ):
        write_invalid_file()
        with pytest.raises(InvalidInput, match=message) as error:
            load_checkpoint(path)
        assert "w.safetensors" in str(error.value)


def test_user_checkpoint_is_registered_under_file_name(tmp_path, codecs):
    shutil.copy(
        SHIPPED_WEIGHTS_DIRECTORY / "deepjscc.cifar10.safetensors",
        tmp_path / "mine.cifar10.safetensors",
    )
    loaded = load_all_codecs(extra_models=[tmp_path])["mine"].get_loaded_model("cifar10")
    assert loaded.fingerprint == codecs["deepjscc"].get_loaded_model("cifar10").fingerprint
