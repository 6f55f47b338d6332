"""Isolation of the channel and the codecs from the caller's `torch.autocast`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Compute in the tensors' own dtypes, on the host as well as on an accelerator.

    Transforms, power allocation and the channel need float32. Networks enable autocast themselves.
    """
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, AUTOCAST_DEVICE_TYPES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
            # Cast weights are cached until the outermost autocast ends, across optimiser steps.
            stack.callback(torch.clear_autocast_cache)
        yield
