"""Fingerprints of `propagate` callables."""

import threading
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import torch

from hana_models.evaluation.fingerprint import compute_fingerprint


def attenuate(channel, x, gain):
    return channel.propagate(gain * x)


class Attenuator(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def forward(self, channel, x):
        return attenuate(channel, x, self.gain)


@dataclass(frozen=True)
class AttenuatorConfig:
    gain: float

    def __call__(self, channel, x):
        return attenuate(channel, x, self.gain)


def make_module(**attributes):
    module = ModuleType("user_config")
    vars(module).update(attributes)
    return module


PROPAGATE_FACTORIES = {
    "closure": lambda gain: lambda channel, x: attenuate(channel, x, gain),
    "partial": lambda gain: partial(attenuate, gain=gain),
    "default": lambda gain: lambda channel, x, gain=gain: attenuate(channel, x, gain),
    "array": lambda gain: partial(attenuate, gain=np.array([gain], "f")),
    "module": Attenuator,
    "dataclass": AttenuatorConfig,
    "method": lambda gain: Attenuator(gain).forward,
    "constant": lambda gain: eval(f"lambda channel, x: {gain} * x"),
    "global": lambda gain: eval("lambda channel, x: GAIN * x", {"GAIN": gain}),
    "helper": lambda gain: eval("lambda channel, x: get() * x", {"get": lambda: gain}),
    "config": lambda gain: eval("lambda _, x: c.GAIN * x", {"c": make_module(GAIN=gain)}),
    "class": lambda gain: type("Gain", (), {"gain": gain, "__call__": Attenuator.forward})(),
}


@pytest.mark.parametrize("kind", PROPAGATE_FACTORIES)
def test_propagate_fingerprint_covers_code_and_state(kind):
    functions = map(PROPAGATE_FACTORIES[kind], (0.5, 0.5, 0.25))
    first, same, different = map(compute_fingerprint, functions)
    assert first == same != different


def test_unserializable_propagate_gets_a_unique_fingerprint():
    function = partial(attenuate, gain=threading.Lock())
    assert compute_fingerprint(function) != compute_fingerprint(function)
