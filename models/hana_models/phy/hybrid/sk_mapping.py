"""A 2:1 Shannon-Kotelnikov (SK) mapping: two coefficients in one high-SINR real symbol.

The first coefficient is quantized. The second is superposed as an offset between the levels. Its
sign alternates from level to level, so a level error costs the quantized coefficient one step and
the superposed coefficient nothing. Amplitudes in this module are in quantizer steps.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.power_allocation import POWER_FLOOR

OFFSET_BIN_COUNT = 32
"""Bins between a level and its decision boundary in the posterior tables."""
TABLE_NOISE_VARIANCES = 0.5 * 2.0 ** (np.arange(-23, 1) / 2)
"""Noise variances of the posterior tables. Above the last, the levels are unresolvable."""


class DemappedPairs(NamedTuple):
    """The posterior means and variances of the coefficient pairs, [n] each."""

    quantized_coefficients: Tensor  # with no prior of their own, so unbiased
    quantized_error_variances: Tensor
    superposed_coefficients: Tensor
    superposed_error_variances: Tensor


@dataclass(frozen=True)
class SkMapping:
    """The parameters of one SK mapping, and its performance at the design noise."""

    design_noise_std: float  # the noise for which the step is chosen
    superposed_std: float  # the amplitude of the superposed coefficient
    clip_limit: float  # of the offset, below the decision boundary at 0.5
    distortion_factor: float  # quantized error, including level errors, relative to 1/12
    recovered_fraction: float  # of the superposed coefficient's variance

    @property
    def power_overhead(self) -> float:
        """The power that quantization and the clipped offset add to a real symbol."""
        return 1 / 12 + 0.8 * self.superposed_std**2

    @functools.cached_property
    def posterior_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The posterior just above level 0, [noises, offset bins, 4], and its mean over the bins.

        The last axis holds the quantized coefficient's mean minus the received symbol, its variance
        minus the noise variance, and the superposed coefficient's mean and variance. They are sums
        over nearby levels and a grid of superposed values.
        """
        level, superposed_grid = (
            x.ravel() for x in np.meshgrid(np.arange(-3, 4), np.arange(-36, 37) / 10)
        )
        sent = level + (1 - 2 * (level % 2)) * np.clip(
            self.superposed_std * superposed_grid, -self.clip_limit, self.clip_limit
        )
        bin_centers = (np.arange(OFFSET_BIN_COUNT) + 0.5) / (2 * OFFSET_BIN_COUNT)
        exponents = (bin_centers[:, None] - sent) ** 2 / TABLE_NOISE_VARIANCES[
            :, None, None
        ] + superposed_grid**2
        weights = np.exp(-0.5 * exponents.clip(max=600))
        density = weights.sum(2)
        moments = (
            np.einsum("noi,i->no", weights, x)
            for x in (level, level**2, superposed_grid, superposed_grid**2)
        )
        level_mean, level_mean_square, mean, square = (moment / density for moment in moments)
        excess = 1 / 12 + level_mean_square - level_mean**2 - TABLE_NOISE_VARIANCES[:, None]
        table = np.stack([level_mean - bin_centers, excess, mean, square - mean**2], 2)
        mean_table = (table * density[..., None]).sum(1) / density.sum(1, keepdims=True)
        return table.astype(np.float32), mean_table


SK_MAPPINGS = (
    SkMapping(
        design_noise_std=0.16,
        superposed_std=0.24,
        clip_limit=0.34,
        distortion_factor=1.43,
        recovered_fraction=0.62,
    ),
    SkMapping(
        design_noise_std=0.13,
        superposed_std=0.24,
        clip_limit=0.36,
        distortion_factor=1.29,
        recovered_fraction=0.71,
    ),
    SkMapping(
        design_noise_std=0.105,
        superposed_std=0.24,
        clip_limit=0.38,
        distortion_factor=1.2,
        recovered_fraction=0.8,
    ),
    SkMapping(
        design_noise_std=0.08,
        superposed_std=0.23,
        clip_limit=0.39,
        distortion_factor=1.09,
        recovered_fraction=0.86,
    ),
    SkMapping(
        design_noise_std=0.055,
        superposed_std=0.22,
        clip_limit=0.41,
        distortion_factor=1.03,
        recovered_fraction=0.92,
    ),
)
"""Mappings from coarse to fine. A finer one needs more SINR, and recovers more variance."""
_SELECTION_PARAMETERS = np.array(
    [
        [(x.distortion_factor / 12) ** 0.5 / x.design_noise_std for x in SK_MAPPINGS],
        [x.power_overhead / x.design_noise_std**2 for x in SK_MAPPINGS],
        [x.recovered_fraction for x in SK_MAPPINGS],
    ]
)[..., None, None]
"""Each mapping's factor on a run's term, its power cost, and its recovered fraction."""


class SkMapper:
    """Maps the n coefficient pairs of a batch, in which each frame has its own SK mapping."""

    def __init__(self, mappings: Sequence[SkMapping], pair_counts: np.ndarray) -> None:
        """Initialize the mapper.

        Args:
            mappings: The mapping of each frame.
            pair_counts: The number of pairs in each frame, [B]. Pairs are ordered by frame.
        """
        self.mappings = mappings
        self._pair_counts = pair_counts

    def map_pairs(self, quantized: Tensor, superposed: Tensor) -> Tensor:
        """Map coefficient pairs to real symbols [n], in steps.

        Only `quantized` receives a gradient, straight through the quantizer.

        Args:
            quantized: The coefficients to quantize, in steps, [n].
            superposed: The coefficients to superpose, of unit variance, [n].
        """
        levels = quantized.detach().round()
        parameters = np.array([(x.superposed_std, x.clip_limit) for x in self.mappings], np.float32)
        stds, limits = (
            copy_to_device(x.repeat(self._pair_counts), levels.device) for x in parameters.T
        )
        offsets = (superposed.detach() * stds).clamp(-limits, limits)
        return levels.addcmul(offsets, _compute_offset_signs(levels)) + (
            quantized - quantized.detach()
        )

    def demap_pairs(self, real_symbols: Tensor, noise: Tensor) -> DemappedPairs:
        """Compute the posterior of the coefficient pairs.

        Args:
            real_symbols: Received symbols, in steps, [n].
            noise: Their noise variances, [n].
        """
        levels = real_symbols.detach().round()
        offsets = real_symbols.detach() - levels
        rows = (noise.detach() / TABLE_NOISE_VARIANCES[0]).square_().log2_().round_()
        rows = rows.clamp_(0, len(TABLE_NOISE_VARIANCES) - 1)
        bins = (2 * OFFSET_BIN_COUNT * offsets.abs()).floor_().clamp_max_(OFFSET_BIN_COUNT - 1)
        tables = np.concatenate([x.posterior_tables[0].reshape(-1, 4) for x in self.mappings])
        table_starts = np.arange(0, len(tables), len(tables) // len(self.mappings))
        indices = copy_to_device(table_starts.repeat(self._pair_counts), levels.device)
        indices = indices + bins.add_(rows, alpha=OFFSET_BIN_COUNT).nan_to_num_().long()
        entries = copy_to_device(tables, levels.device).index_select(0, indices)
        shifts, excess, superposed, superposed_errors = entries.unbind(1)
        signs = offsets.sign()
        return DemappedPairs(
            real_symbols.addcmul(signs, shifts),
            noise + excess,
            signs * _compute_offset_signs(levels) * superposed,
            superposed_errors,
        )

    def compute_error_variances(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the mean error variances of the quantized and the superposed coefficients.

        Args:
            noise: Noise variances, in squared steps, [B, runs].
        """
        tables = np.array([mapping.posterior_tables[1] for mapping in self.mappings])
        last_row = len(TABLE_NOISE_VARIANCES) - 1
        positions = np.interp(noise, TABLE_NOISE_VARIANCES, np.arange(last_row + 1))
        rows = np.fmin(positions, last_row - 1).astype(int)
        frames = np.arange(len(noise))[:, None]
        lower = tables[frames, rows]
        entries = lower + (positions - rows)[..., None] * (tables[frames, rows + 1] - lower)
        return noise + entries[..., 1], entries[..., 3]


class SkSelection(NamedTuple):
    """The SK mapping selected for each frame, and the runs that use it."""

    sk_mappings: list[SkMapping]
    is_mapped: np.ndarray  # bool [B, runs]
    powers: np.ndarray  # [B, runs]


def select_sk_mappings(
    variance: np.ndarray,
    sinr: np.ndarray,
    sizes: np.ndarray,
    powers: np.ndarray,
    ranks: np.ndarray,
    energies: np.ndarray,
) -> SkSelection:
    """Select each frame's SK mapping, the runs that use it, and the resulting powers.

    Under optimal powers the error is (Σ sqrt(λ / g))² / (power + Σ 1 / g). The mapping multiplies a
    run's term by a constant, costs some power, and recovers part of the largest unsent variances.
    The runs with the smallest terms are therefore mapped first, and only their number is optimized.

    Args:
        variance: The coefficient variance λ of each run, [B, runs].
        sinr: The linear SINR g of each run at unit power, [B, runs].
        sizes: Real symbols in each run, which are 0 for padding, [B, runs].
        powers: The optimal powers without the mapping, [B, runs].
        ranks: Ascending coefficient counts from 0 to all, [B, n].
        energies: Entry i is the total variance of the `ranks[i]` largest coefficients, [B, n].
    """
    term = np.sqrt(variance / sinr)
    is_active = (powers > POWER_FLOOR) & (sizes > 0)
    frames = np.arange(len(sizes))[:, None]
    run_order = np.where(is_active, term, np.inf).argsort(kind="stable")

    # Sums over the real symbols of the first 0, 1, 2, ... active runs, [B, runs + 1] each. Unlike
    # pairwise sums, their rounding does not depend on the padding.
    noise = 1 / sinr
    active_sizes = sizes * is_active
    summands = np.array([term, noise, powers + noise, is_active]) * active_sizes
    sums = np.zeros((len(summands), len(sizes), sizes.shape[1] + 1))
    sums[..., 1:] = summands[:, frames, run_order].cumsum(-1)
    term_sums, noise_sums, budget_sums, mapped_counts = sums

    # The candidates are [mappings, B, number of mapped runs].
    penalty, power_cost, recovered = _SELECTION_PARAMETERS
    terms = term_sums[:, -1:] + (penalty - 1) * term_sums
    budget = budget_sums[:, -1:] - (power_cost + 1) * noise_sums
    sent = sizes.sum(1, keepdims=True) + mapped_counts
    offsets = (ranks.max() + 1) * frames  # make the frames' ranks one ascending sequence
    sent_energy = np.interp(sent + offsets, (ranks + offsets).ravel(), energies.ravel())
    error = terms**2 / np.maximum(budget, 1e-30) - recovered * (sent_energy - sent_energy[:, :1])
    error = np.where(sent <= ranks[:, -1:], error, np.inf).swapaxes(0, 1).reshape(len(sizes), -1)
    mapping_indices, counts = np.divmod(error.argmin(1, keepdims=True), sent.shape[1])

    is_mapped = np.empty(sizes.shape, bool)
    is_mapped[frames, run_order] = np.arange(sizes.shape[1]) < counts
    best = (mapping_indices, frames, counts)
    allocated = budget[best] / np.maximum(terms[best], 1e-30) * term
    powers = np.where(
        is_mapped,
        penalty.take(mapping_indices) * allocated + power_cost.take(mapping_indices) / sinr,
        np.maximum(allocated - noise, POWER_FLOOR),
    )
    return SkSelection([SK_MAPPINGS[index] for index in mapping_indices.flat], is_mapped, powers)


def _compute_offset_signs(levels: Tensor) -> Tensor:
    return (math.pi * levels).cos_()  # (-1) ** level, in two operations
