"""A batch launches few more tensor operations than one image. See `benchmarks/batching.py`."""

import importlib
from pathlib import Path

import numpy as np
import torch

BENCHMARKS_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
MAX_OPERATION_RATIO = 1.15
"""The ratio exceeds 1 because a batch uses more block shapes than one image."""


def test_operation_count_is_nearly_independent_of_batch_size(codecs, photo, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)
    count_operations = importlib.import_module("batching").count_operations
    crops = [photo[y : y + 256, x : x + 256] for y in (0, 128) for x in (160, 0, 80, 240)]
    pixels = torch.tensor(np.stack(crops))
    codec = codecs["hana-plus"]
    ratio = count_operations(codec, pixels) / count_operations(codec, pixels[:1])
    assert 1 <= ratio <= MAX_OPERATION_RATIO
