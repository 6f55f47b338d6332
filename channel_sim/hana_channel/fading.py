"""Flat fading. Every random number is sampled on the CPU from the image's seed.

A seed therefore gives the same channel on any device and in any batch.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from hana.settings import Fading
from hana_channel.seeding import iterate_generators


class RandomStream(IntEnum):
    """The independent random streams of one seed."""

    FADING = 0
    ERROR = 1
    NOISE = 2
    ANGLES = 3
    PATHS = 4


def sample_complex_normal(
    seeds: Sequence[int], stream: RandomStream, rows: int, columns: int
) -> Tensor:
    """Sample CN(0, 1) entries: complex64 [B, rows, columns].

    Args:
        seeds: One seed per image.
        stream: Which of each seed's random streams to use.
        rows: The number of rows per image.
        columns: The number of columns per image.
    """
    parts = np.empty((len(seeds), rows, columns, 2), np.float32)
    for generator, part in zip(iterate_generators(seeds, stream), parts, strict=True):
        generator.standard_normal(dtype=np.float32, out=part)
    return torch.view_as_complex(torch.from_numpy(parts).mul_(math.sqrt(0.5)))


@lru_cache(maxsize=1)  # all points of a grid use the same noise, up to its scale
@torch.inference_mode(False)
def sample_unit_noise(seeds: tuple[int, ...], n_rx: int, columns: int) -> Tensor:
    """Sample N at σn² = 1: complex64 [B, n_rx, d]. The result is cached; do not modify it.

    Args:
        seeds: One seed per image.
        n_rx: The number of receive antennas.
        columns: The frame length d, in channel uses.
    """
    return sample_complex_normal(seeds, RandomStream.NOISE, n_rx, columns)


def draw_fading(fading: Fading, seeds: Sequence[int]) -> Tensor:
    """Sample the true flat-fading channel H_p: complex64 [B, n_rx, n_tx].

    Args:
        fading: The fading model and antenna array.
        seeds: One seed per image.
    """
    if fading.matrices is not None:
        selected = fading.matrices[[seed % len(fading.matrices) for seed in seeds]]
        return torch.from_numpy(selected).to(torch.complex64)
    if fading.model == "awgn":
        # m streams share the total power n_tx. The scale gives each stream the nominal SNR.
        identity = torch.eye(fading.n_rx, fading.n_tx, dtype=torch.complex64)
        return identity.repeat(len(seeds), 1, 1) * math.sqrt(fading.stream_count / fading.n_tx)
    h = apply_correlation(
        sample_complex_normal(seeds, RandomStream.FADING, fading.n_rx, fading.n_tx), fading
    )
    if k := fading.rician_k:
        h = (
            math.sqrt(k / (k + 1)) * _sample_line_of_sight(fading, seeds)
            + math.sqrt(1 / (k + 1)) * h
        )
    return h


def apply_correlation(h: Tensor, fading: Fading) -> Tensor:
    """Apply the Kronecker correlation model, R_rx^½ H R_tx^½.

    Args:
        h: Uncorrelated matrices, [..., n_rx, n_tx].
        fading: The source of the array sizes and correlation coefficients.
    """
    if fading.rx_correlation:
        h = _compute_correlation_root(fading.n_rx, fading.rx_correlation) @ h
    if fading.tx_correlation:
        h = h @ _compute_correlation_root(fading.n_tx, fading.tx_correlation)
    return h


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # a tensor made in inference mode could not be used in training
def _compute_correlation_root(antennas: int, correlation: float) -> Tensor:
    """Compute the symmetric square root of R[i, j] = correlation^|i - j|."""
    index = torch.arange(antennas, dtype=torch.float64)
    values, vectors = torch.linalg.eigh(correlation ** (index[:, None] - index).abs())
    return ((vectors * values.clamp_min(0).sqrt()) @ vectors.T).to(torch.complex64)


def _sample_line_of_sight(fading: Fading, seeds: Sequence[int]) -> Tensor:
    """Sample one plane wave between half-wavelength linear arrays, at uniform angles."""
    angle_fractions = np.stack(
        [generator.random(2) for generator in iterate_generators(seeds, RandomStream.ANGLES)]
    )
    arrival, departure = (np.pi * np.sin(2 * np.pi * angle_fractions)).T[:, :, None, None]
    phase = arrival * np.arange(fading.n_rx)[:, None] - departure * np.arange(fading.n_tx)
    return torch.from_numpy(np.exp(1j * phase).astype(np.complex64))
