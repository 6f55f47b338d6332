"""SOAP, and the optimizer of a stage."""

import copy

import pytest
import torch
from torch import nn

from hana_models.nn.layers import build_zero_linear
from hana_models.recipe import Preset, Recipe
from hana_models.registry import find_model
from hana_models.system import System
from hana_models.training.optimizer import StageOptimizer
from hana_models.training.soap import Soap


def create_parameters():
    return [nn.Parameter(torch.ones(shape)) for shape in ((4, 3), (5,), (4, 3), (2, 3, 3, 3))]


def apply_seeded_gradients(optimizer, step):
    generator = torch.Generator().manual_seed(step)
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.randn(parameter.shape, generator=generator)
    optimizer.step()


def test_recipe_scales_the_learning_rate_of_the_linear_layers():
    variant = find_model("hana").variants["photos"]
    system = variant.build_from_preset("tiny", seed=0)
    optimizer = StageOptimizer(system, variant.recipe, Preset())
    before = copy.deepcopy(system.state_dict())
    for parameter in system.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.prepare_step(101, 0, 1)
    optimizer.apply_gradients()
    updates = {name: (before[name] - after).mean() for name, after in system.state_dict().items()}
    default_update = updates["encoder.stages.0.0.block.qkv.weight"]
    assert default_update > 0
    for layer in ("compress", "decoder.splits.0", "to_symbols"):
        assert updates[f"{layer}.weight"] / default_update == pytest.approx(0.15, rel=0.03)


def test_soap_beats_adam_on_an_ill_conditioned_problem():
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(12, 12, generator=generator)).Q
    inputs = torch.randn(256, 12, generator=generator) * torch.logspace(0, -2, 12) @ rotation
    targets = inputs @ torch.randn(12, 6, generator=generator)
    losses = {}
    for name in ("soap", "adam"):
        system = System(None)
        system.layer = build_zero_linear(12, 6)
        optimizer = StageOptimizer(system, Recipe(), Preset(optimizer=name, learning_rate=0.05))
        for step in range(300):
            optimizer.prepare_step(step, step / 300, 1)
            losses[name] = (system.layer(inputs) - targets).square().mean()
            losses[name].backward()
            optimizer.apply_gradients()
    assert losses["soap"] < losses["adam"] / 2


def test_soap_resumes_from_its_state_dict():
    expected = create_parameters()
    original = Soap(expected, 0.1)
    for step in range(5):
        apply_seeded_gradients(original, step)
    actual = copy.deepcopy(expected)
    restored = Soap(actual, 0.5)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    for step in range(5, 10):
        apply_seeded_gradients(original, step)
        apply_seeded_gradients(restored, step)
    assert not torch.equal(expected[0], create_parameters()[0])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_soap_follows_a_learning_rate_scheduler():
    parameters = create_parameters()
    optimizer = Soap(parameters, 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0)
    apply_seeded_gradients(optimizer, 0)
    scheduler.step()
    expected = copy.deepcopy(parameters)
    apply_seeded_gradients(optimizer, 1)
    torch.testing.assert_close(parameters, expected, rtol=0, atol=0)


def test_capturable_soap_with_explicit_refreshes_takes_the_same_steps():
    expected = create_parameters()
    actual = create_parameters()
    automatic = Soap(expected, 0.1)
    capturable = Soap(actual, 0.1, capturable=True)
    for step in range(42):
        apply_seeded_gradients(automatic, step)
        capturable.refresh_bases_if_due(step)
        apply_seeded_gradients(capturable, step)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
