"""Validation of the seeds, numbers and tensors that a caller passes to the channel."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.settings import (
    MAX_ANTENNAS,
    MAX_MAGNITUDE,
    MAX_SEED,
    MAX_SYMBOLS,
    Fading,
    require_frame_fits,
    require_range,
    require_type,
)

PerImage = float | Sequence[float] | Tensor


def validate_seeds(seeds: Any) -> list[int]:
    """Validate seeds and return them as a list of integers.

    Args:
        seeds: A non-empty iterable or tensor, with one seed per image.
    """
    seeds = seeds.tolist() if isinstance(seeds, Tensor) else seeds
    require_type("the seeds", seeds, Iterable, "a list with one for each image")
    if not (seeds := list(seeds)):
        raise InvalidInput("seeds must have one seed for each image, not be empty")
    for seed in {type(seed): seed for seed in seeds}.values():  # one of each type
        require_type("a seed", seed, Integral, "a whole number")
    for seed in (min(seeds), max(seeds)):
        require_range("a seed", seed, 0, MAX_SEED)
    return [int(seed) for seed in seeds]


def validate_column_count(fading: Fading, columns: Any) -> int:
    """Validate a frame length against the size limit, and return it as an integer.

    Args:
        fading: The fading model and antenna array.
        columns: The frame length d, in channel uses.
    """
    if columns is None:
        raise InvalidInput(f"{fading.model} has CSI for each block, so it needs `columns`")
    require_type("the number of columns", columns, Integral, "a whole number")
    require_frame_fits(max(fading.n_tx, fading.n_rx), int(columns))
    require_range("the number of columns", columns, 1, MAX_SYMBOLS)
    return int(columns)


def broadcast_per_image(
    name: str, value: PerImage, batch_size: int, bounds: tuple[float, float]
) -> Tensor:
    """Validate a parameter and broadcast it to float32 [batch_size] on the CPU.

    Args:
        name: The parameter's name in error messages.
        value: A scalar, or one number per image.
        batch_size: The number of images.
        bounds: The inclusive minimum and maximum.
    """

    def build_input_error() -> InvalidInput:  # on demand: a tensor's repr takes a millisecond
        return InvalidInput(f"{name} must be a number, or {batch_size} of them, not {value!r:.40}")

    try:
        values = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise build_input_error() from error
    if (
        values.is_complex()
        or values.dtype == torch.bool
        or values.shape not in ((), (1,), (batch_size,))
    ):
        raise build_input_error()
    for number in values.tolist() if values.ndim else [values.item()]:
        require_range(name, number, *bounds)
    return values.to("cpu", torch.float32).expand(batch_size)


def validate_estimate(h_est: Any) -> Tensor:
    """Validate a channel estimate and return it as a complex64 tensor.

    Args:
        h_est: A complex tensor or array, [B, n_rx, n_tx] or [B, K, n_rx, n_tx].
    """
    require_type("h_est", h_est, Tensor | np.ndarray, "a tensor or an array")
    if isinstance(h_est, np.ndarray) and h_est.dtype.kind == "c":
        h_est = torch.from_numpy(np.array(h_est, np.complex64, order="C"))
    if not torch.is_tensor(h_est) or not h_est.is_complex():
        raise InvalidInput(f"h_est must have a complex dtype, not {h_est.dtype}")
    if h_est.ndim not in (3, 4) or not h_est.numel():
        raise InvalidInput(
            "h_est must have shape [B, n_rx, n_tx], or [B, blocks, n_rx, n_tx], "
            f"not {list(h_est.shape)}"
        )
    require_range("the number of antennas in h_est", max(h_est.shape[-2:]), 1, MAX_ANTENNAS)
    if not h_est.detach().abs().max() <= MAX_MAGNITUDE:
        raise InvalidInput(f"h_est holds NaN, infinity or values past {MAX_MAGNITUDE:g}")
    return h_est.to(torch.complex64)


def validate_signals(name: str, signals: Any, like: Tensor, rows: int) -> Tensor:
    """Validate complex signals and return them as complex64.

    Args:
        name: The parameter's name in error messages.
        signals: The signals, [B, rows, d].
        like: A tensor with the expected batch size and device.
        rows: The expected number of antennas or streams.
    """
    require_type(name, signals, Tensor, "a tensor")
    if not signals.is_complex():
        raise InvalidInput(f"{name} must have a complex dtype, not {signals.dtype}")
    if signals.ndim != 3 or signals.shape[:2] != (len(like), rows) or not signals.shape[2]:
        raise InvalidInput(
            f"{name} must have shape [{len(like)}, {rows}, d], not {list(signals.shape)}"
        )
    if signals.device != like.device:
        raise InvalidInput(
            f"{name} is on the device {signals.device}, and the channel on {like.device}; "
            "move one of them with .to()"
        )
    return signals.to(torch.complex64)
