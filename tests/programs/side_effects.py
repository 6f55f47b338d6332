"""Import and call the library in a fresh process, and list the global state that it changed."""

import argparse
import json
import logging
import os
import random
import signal
import sys
import warnings
from contextlib import redirect_stdout

import numpy as np
import torch
from PIL import Image

allocator_calls = []
sys.addaudithook(
    lambda event, args: (
        event == "ctypes.dlsym" and "mallo" in str(args[1]) and allocator_calls.append(args[1])
    )
)


def capture_global_state():
    return {
        "allocator": list(allocator_calls),
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "torch's generator": torch.get_rng_state().tolist(),
        "NumPy's generator": np.random.get_state()[1].tolist(),
        "Python's generator": random.getstate(),
        "torch's modes": (
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
        ),
        "NumPy's errors": np.geterr(),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": [
            signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
        ],
        "import path": list(sys.path),
        "Pillow's limit": Image.MAX_IMAGE_PIXELS,
        "argparse": argparse.ArgumentParser.add_argument,
    }


def call_library():
    import hana_models
    from hana_channel import Channel

    images = torch.rand(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    channel = Channel.draw([0, 1], snr_db=10, error_variance=0.01)
    for name in ("hana-plus", "hana", "avif-ldpc"):
        codec = hana_models.load(name)
        for batch in (images, images[:, :, :32, :32]):
            codec(batch, channel)
    hana_models.evaluate([codec], images, snr_db=10, error_variance=0.01)


def call_training():
    import hana_models

    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with redirect_stdout(None):
        hana_models.train("deepjscc", images, steps=1, preset="tiny", shares=[0, 0, 1])


def list_changes(function):
    initial_state = capture_global_state()
    function()
    return [name for name, value in capture_global_state().items() if value != initial_state[name]]


changes = list_changes(call_library)
# The imports of PyTorch's first optimizer set TORCHINDUCTOR_CACHE_DIR and add a warning filter.
torch.optim.SGD([torch.zeros(1)])
print(json.dumps(changes + list_changes(call_training)))
