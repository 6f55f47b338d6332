"""The costs that the transmitter's searches minimize, and the water level that sets them.

A coefficient of variance λ costs its Gaussian code length, f(λ) = log(1 + λ / water_level). That is
linear in λ below the water level, where the coefficient is not transmitted, and logarithmic above
it. A table that assigns λ to a coefficient of energy e costs the tangent, f(λ) + f'(λ) (e - λ).
That is minimal at λ = e and linear in e, so one matrix product evaluates every table for every
block. The constants were tuned on validation photographs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.hybrid.variance_codebook import VARIANCE_CODEBOOK
from hana_models.systems.plus.photo.block_transform import apply_block_dct
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_SIZE, sample_superblocks

BITS_PER_LOG_VARIANCE = 0.5 / math.log(2)
"""A real Gaussian's code length grows by this many bits per nat of its variance."""
WATER_LEVEL_FACTOR = 1.6
"""Analog transmission falls short of capacity, so its water level is higher than in theory."""
LAGRANGE_FACTOR = 0.7
"""For the same reason, a header bit costs less than in theory."""
TANGENT_INTERSECTIONS = np.sqrt(VARIANCE_CODEBOOK[1:] * VARIANCE_CODEBOOK[:-1])
"""The cost tangents of adjacent codebook variances intersect at these energies."""
SAMPLED_SUPERBLOCK_COUNT = 61
COEFFICIENT_SAMPLE_STRIDE = 5
"""The water level is estimated from a sample. Its size and stride are primes, to avoid aliasing."""
WATER_STEPS_PER_OCTAVE = 4
"""The water level is quantized to this many steps per octave."""
WATER_RANGE_OCTAVES = 12
"""The water level lies within this many octaves of 1."""

WATER_LEVELS = 2 ** (
    WATER_RANGE_OCTAVES
    - np.arange(2 * WATER_RANGE_OCTAVES * WATER_STEPS_PER_OCTAVE + 2) / WATER_STEPS_PER_OCTAVE
)
"""The possible water levels, as descending variances."""


class CostParameters(NamedTuple):
    """What the costs of B images depend on."""

    water_indices: np.ndarray  # [B]: indices into WATER_LEVELS
    lagrange_multipliers: np.ndarray  # [B]: the cost of a header bit, in bits of analog capacity


class AffineCosts(NamedTuple):
    """The costs of one shape's tables in B images, as an affine map of a block's energies."""

    weights: Tensor  # [B, tables, features]
    offsets: Tensor  # [B, tables]


@dataclass(frozen=True)
class CostModel:
    """The costs of all shapes' tables. A *feature* is the energy of one or more coefficients."""

    feature_counts: list[int]  # for each shape
    # [1, all tables' features]: the part of each slope's inverse that is due to the variance
    inverse_slopes: Tensor
    intercepts: np.ndarray  # [water levels, shapes, tables]: summed over a block's coefficients
    code_lengths: np.ndarray  # [shapes, tables]: the mean length of each table index, in bits

    @classmethod
    def from_tables(
        cls,
        variance_indices: Sequence[np.ndarray],
        histograms: np.ndarray,
        code_lengths: np.ndarray,
        device: torch.device,
    ) -> CostModel:
        """Compute what does not depend on the image.

        Args:
            variance_indices: For each shape, the features' variance indices [tables, features].
            histograms: The number of coefficients with each variance index, [shapes, tables,
                VARIANCE_CODEBOOK_SIZE].
            code_lengths: The mean length of each table index in bits, [shapes, tables].
            device: The device of the search.
        """
        slopes = BITS_PER_LOG_VARIANCE / (
            VARIANCE_CODEBOOK + WATER_LEVEL_FACTOR * WATER_LEVELS[:, None]
        )
        intercepts = np.cumulative_sum(
            -np.diff(slopes) * TANGENT_INTERSECTIONS, axis=1, include_initial=True
        )
        variances = VARIANCE_CODEBOOK[np.concatenate(variance_indices, axis=None)]
        return cls(
            [indices.shape[1] for indices in variance_indices],
            torch.tensor(variances[None] / BITS_PER_LOG_VARIANCE, dtype=torch.float32).to(device),
            np.tensordot(intercepts, histograms, (1, 2)),
            code_lengths,
        )

    def build_affine_costs(
        self, parameters: CostParameters, dtype: torch.dtype
    ) -> list[AffineCosts]:
        """Build the costs of each shape.

        Args:
            parameters: The water level and the Lagrange multiplier of each image.
            dtype: The data type of the result.
        """
        water_indices, lagrange_multipliers = parameters
        water_terms = WATER_LEVEL_FACTOR / BITS_PER_LOG_VARIANCE * WATER_LEVELS[water_indices]
        offsets = self.intercepts[water_indices] + np.multiply.outer(
            LAGRANGE_FACTOR * lagrange_multipliers, self.code_lengths
        )
        device = self.inverse_slopes.device
        water_terms = copy_to_device(water_terms[:, None].astype(np.float32), device)
        weights = (self.inverse_slopes + water_terms).reciprocal_().to(dtype)
        table_count = self.code_lengths.shape[1]
        return [
            AffineCosts(shape_weights.view(len(weights), table_count, -1), shape_offsets)
            for shape_weights, shape_offsets in zip(
                weights.split_with_sizes([table_count * n for n in self.feature_counts], 1),
                copy_to_device(torch.from_numpy(offsets).to(dtype), device).unbind(1),
                strict=True,
            )
        ]


def estimate_water_indices(superblocks: Tensor, capacity_bits: np.ndarray) -> np.ndarray:
    """Find the entries [B] of WATER_LEVELS at which reverse water-filling uses the capacities.

    Args:
        superblocks: The AC residual [B, rows, columns, 32, 32, 3].
        capacity_bits: The capacity of each frame's analog symbols [B], in bits.
    """
    batch_size, rows, columns = superblocks.shape[:3]
    indices = sample_superblocks(rows * columns, SAMPLED_SUPERBLOCK_COUNT)
    sample = superblocks.flatten(1, 2).index_select(1, copy_to_device(indices, superblocks.device))
    blocks = sample.view(-1, SUPERBLOCK_SIZE, 3 * SUPERBLOCK_SIZE).transpose(0, 1).contiguous()
    spectra = apply_block_dct(blocks).view(SUPERBLOCK_SIZE, batch_size, -1).transpose(0, 1)
    energy = spectra.flatten(1)[:, ::COEFFICIENT_SAMPLE_STRIDE].float().square()
    log_energy = energy.clamp_(2**-WATER_RANGE_OCTAVES, 2**WATER_RANGE_OCTAVES).log2_()
    step_indices = (WATER_RANGE_OCTAVES - log_energy).mul_(WATER_STEPS_PER_OCTAVE).ceil_().long()
    counts = energy.new_zeros(batch_size, len(WATER_LEVELS) - 1).scatter_add_(
        1, step_indices, energy.new_ones(()).expand_as(energy)
    )
    counts_above = counts.cpu().numpy().cumsum(1, dtype=float)
    # Lowering the water level by an octave costs half a bit for each coefficient above it.
    bits_per_count = superblocks.numel() / energy.numel() / (2 * WATER_STEPS_PER_OCTAVE)
    is_affordable = bits_per_count * counts_above.cumsum(1) < capacity_bits[:, None]
    return np.asarray(is_affordable.sum(1))
