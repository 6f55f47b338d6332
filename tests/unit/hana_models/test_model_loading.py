"""Checkpoints, the registry and the model loader."""

import shutil
from dataclasses import dataclass

import pytest
import torch

import hana_models
from hana.errors import InvalidInput, UnknownModel
from hana_models.checkpoint import (
    VERSION_1_CONFIG,
    load_checkpoint,
    read_tensors,
    save_checkpoint,
    write_tensors,
)
from hana_models.model_loader import get_served_codec, load_all_codecs
from hana_models.registry import (
    SHIPPED_WEIGHTS_DIRECTORY,
    Variant,
    find_model,
)
from hana_models.system import System
from helpers import EXAMPLE


def test_weights_are_loaded_when_first_used():
    codec = load_all_codecs()["hana-plus"]
    assert len(codec.systems) == 0
    codec.plan(512, 768)
    assert len(codec.systems) == 1


def test_checkpoint_records_its_dataset(tmp_path):
    system = find_model("deepjscc").variants["cifar10"].build_from_preset("tiny")
    save_checkpoint(tmp_path / "w.safetensors", system, "deepjscc", "photos", {})
    plan = hana_models.load(tmp_path / "w.safetensors").plan(128, 128)
    assert plan.weights.label.startswith("photos:") and plan.is_tiled


def test_checkpoint_does_not_run_the_plugin_that_it_names(tmp_path):
    source = tmp_path / "untrusted.py"
    path = tmp_path / "w.safetensors"
    source.write_text(EXAMPLE.read_text() + "\nPath(__file__).with_suffix('.ran').touch()\n")
    system = find_model(f"{EXAMPLE}:MODEL").variants["cifar10"].build_from_preset("tiny")
    save_checkpoint(path, system, f"{source}:MODEL", "cifar10", {})
    for call in (
        hana_models.load,
        load_checkpoint,
        lambda checkpoint_path: load_all_codecs(extra_models=[checkpoint_path]),
    ):
        with pytest.raises(InvalidInput, match=r"untrusted\.py:MODEL@.*w\.safetensors"):
            call(path)
    with pytest.raises(UnknownModel):
        get_served_codec(load_all_codecs(), f"{source}:MODEL")
    assert not source.with_suffix(".ran").exists()
    assert hana_models.load(f"{source}:MODEL@{path}").name == "untrusted"
    assert "untrusted" in load_all_codecs(extra_models=[f"{source}:MODEL@{path}"])
    with pytest.raises(UnknownModel, match="train it"):
        hana_models.load(f"{source}:MODEL")
    shutil.copy(path, tmp_path / "untrusted.cifar10.safetensors")
    assert list(hana_models.load(f"{source}:MODEL").weight_sources) == ["cifar10"]


def test_version_1_checkpoint_gets_its_implied_configuration(tmp_path, monkeypatch):
    path = tmp_path / "w.safetensors"
    tensors, metadata = read_tensors(SHIPPED_WEIGHTS_DIRECTORY / "hana-plus.photos.safetensors")
    config = {key: value for key, value in metadata["config"].items() if key != "fitting_rounds"}
    write_tensors(path, tensors, metadata | {"config": config, "format_version": 1})
    system = find_model("hana-plus").variants["photos"].system
    monkeypatch.setitem(VERSION_1_CONFIG, system.__name__, {"fitting_rounds": 7})
    assert load_checkpoint(path).system.config.fitting_rounds == 7


def test_building_a_system_preserves_the_global_generator():
    @dataclass(frozen=True)
    class Size:
        width: int = 4

    class Small(System):
        Config = Size

        def __init__(self, config):
            super().__init__(config)
            self.layer = torch.nn.Linear(config.width, 1)

    before = torch.get_rng_state()
    first, same, other = (
        Variant(Small).build_from_preset("tiny", seed=s).layer.weight for s in (1, 1, 2)
    )
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(first, same) and not torch.equal(first, other)
