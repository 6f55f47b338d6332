"""The analog base layer: a low-resolution image for a receiver that has lost the header.

It consists of the lowest DCT frequencies of the superblock means. Their positions and gains depend
only on the image size and the CSI. The first real symbol is an amplitude reference, from which the
receiver estimates the scale factor that normalized the layer's power.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hana_models.nn.dct import build_dct_matrix
from hana_models.phy.channel_estimation import ChannelEstimate
from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.hybrid.planning import (
    BASE_LAYER_FRACTION,
    BASE_LAYER_STREAM_FRACTION,
    FrameAllocation,
)
from hana_models.phy.hybrid.subchannels import Subchannels

COLOR_VARIANCES = np.array([1.2, 0.25, 0.06])
"""The variance of a photograph's mean along each axis of the 3-point DCT of its colors."""
REFERENCE_ENERGY_FRACTION = 0.07
"""Fraction of the energy for the reference, which makes the scale error comparatively small."""
SCALE_PRIOR_VARIANCE = 0.25
"""The variance of the scale among photographs, whose mean is about 1."""
MIN_REFERENCE_SCALE = 0.1
"""Lower bound on the estimated scale. A flat, saturated color has about 0.3; less is noise."""


class AnalogBaseLayer:
    """The base layers of B images of `rows` x `columns` superblocks. Every frame must have one."""

    def __init__(self, allocations: Sequence[FrameAllocation], rows: int, columns: int) -> None:
        first = allocations[0]
        block_count, stream_count = first.sinr.shape
        is_strong = np.arange(stream_count) < BASE_LAYER_STREAM_FRACTION * stream_count
        strength = is_strong * np.array(
            [
                (x.stream_statistics.gains**2 + x.stream_statistics.error_variance)
                * x.active_streams
                for x in allocations
            ]
        )
        is_full = np.arange(block_count) < first.full_block_count
        self._end_column = max(x.pilot_count + x.base_layer_length for x in allocations)
        self._subchannels = Subchannels(
            np.array([[x.pilot_count] for x in allocations]) * is_full,
            np.array([[x.base_layer_length] for x in allocations]) * is_full,
            strength,
            math.ceil(max(BASE_LAYER_FRACTION.values()) * first.block_lengths[0]),
        )
        self._shape = (len(allocations), rows, columns, 3)
        order, variances = _compute_prior_spectrum(rows, columns)
        count = min(self._subchannels.max_real_symbol_count - 1, len(order))
        self._coefficient_indices = order[:count]
        self._variances = np.concatenate([[1], variances[:count]])  # the reference comes first

        # Each real symbol's subchannel, as a flat index, and its energy fraction, which is optimal
        # at high SINR. Both are [B, 1 + count], and the fraction is 0 beyond a frame's symbols.
        ends = np.minimum(self._subchannels.real_symbol_counts.cumsum(1), count + 1)
        is_sent = np.arange(count + 1) < ends[:, -1:]
        self._subchannel_indices = np.zeros(is_sent.shape, int)
        sizes = ends.copy()
        sizes[:, 1:] -= ends[:, :-1]
        self._subchannel_indices[is_sent] = np.arange(ends.size).repeat(sizes.ravel())
        sinr = self._subchannels.sinr.take(self._subchannel_indices)
        fractions = is_sent * np.sqrt(self._variances / sinr)
        fractions *= (1 - REFERENCE_ENERGY_FRACTION) / fractions[:, 1:].sum(1, keepdims=True)
        fractions[:, 0] = REFERENCE_ENERGY_FRACTION
        self._fractions = fractions
        self._powers = np.array([[x.base_layer_power] for x in allocations])  # [B, 1]
        self._total_energies = 2 * self._subchannels.complex_symbol_counts[:, None] * self._powers
        self._gains = np.sqrt(self._total_energies * fractions / self._variances).astype(np.float32)

    def modulate(self, means: Tensor) -> Tensor:
        """Map superblock means to the blocks' leading columns, [B, K, m, c], at the planned power.

        Args:
            means: The superblock means, [B, rows, columns, 3].
        """
        device = means.device
        indices = copy_to_device(self._coefficient_indices, device)
        values = _apply_normalized_dct(means).flatten(1).index_select(1, indices)
        real_symbols = F.pad(values, (1, 0), value=1) * copy_to_device(self._gains, device)
        norms = copy_to_device(np.sqrt(self._total_energies, dtype=np.float32), device)
        real_symbols = real_symbols * (norms / torch.linalg.vector_norm(real_symbols, 2, 1, True))
        symbols = self._subchannels.modulate_symbols(real_symbols)
        return self._subchannels.pad_spans(symbols, self._end_column)

    def demodulate(self, y: Tensor, estimate: ChannelEstimate) -> Tensor:
        """Compute the LMMSE estimate of the superblock means, [B, rows, columns, 3].

        Args:
            y: The whole received frames, [B, K, m, L].
            estimate: The receiver's channel estimate.
        """
        sinr = self._subchannels.sinr
        energies = np.bincount(self._subchannel_indices.ravel(), self._fractions.ravel(), sinr.size)
        powers = self._subchannels.compute_stream_powers(energies.reshape(sinr.shape))
        powers *= self._powers[..., None]
        equalizer, noise = estimate.compute_equalizer(powers)
        real_symbols = self._subchannels.demodulate_symbols(y, equalizer)
        # Beyond a frame's symbols the values are 0, and so are the estimates.
        gains = torch.from_numpy(np.where(self._gains > 0, self._gains, 1)).to(real_symbols)
        values = real_symbols[:, : gains.shape[1]] / gains
        noise = self._subchannels.gather_stream_values(noise)
        noise = noise.take(torch.from_numpy(self._subchannel_indices)).to(gains) / gains.square()
        scale = 1 + (values[:, :1] - 1) * SCALE_PRIOR_VARIANCE / (
            SCALE_PRIOR_VARIANCE + noise[:, :1]
        )
        scale = scale.clamp_min(MIN_REFERENCE_SCALE)
        signal = torch.from_numpy(self._variances).to(scale) * scale.square()
        estimates = values / scale * signal / (signal + noise)
        indices = torch.from_numpy(self._coefficient_indices).to(y.device)
        planes = (
            estimates.new_zeros(self._shape).flatten(1).index_copy(1, indices, estimates[:, 1:])
        )
        return _apply_normalized_dct(planes.view(self._shape), inverse=True)


def _apply_normalized_dct(planes: Tensor, inverse: bool = False) -> Tensor:
    """Apply the 3-D DCT to each of `planes` [B, rows, columns, 3], normalized for its size."""
    count, rows, columns, _ = planes.shape
    vertical = build_dct_matrix(rows, planes.device).expand(count, -1, -1)
    horizontal = build_dct_matrix(columns, planes.device, with_colors=True).expand(count, -1, -1)
    norm = math.sqrt(rows * columns)
    if inverse:
        return (vertical.mT.bmm(planes.flatten(2)).bmm(horizontal) * norm).view(planes.shape)
    return (vertical.bmm(planes.flatten(2)).bmm(horizontal.mT) / norm).view(planes.shape)


@functools.lru_cache(maxsize=8)
def _compute_prior_spectrum(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the DCT coefficients' indices by descending prior variance, and the variances.

    A photograph's power spectrum decays with about the 2.5th power of the frequency.
    """
    squares = np.add.outer(
        np.arange(rows) ** 2 * columns / rows, np.arange(columns) ** 2 * rows / columns
    )
    frequency = 1 + np.sqrt(squares)
    variances = (COLOR_VARIANCES / (frequency**2 * np.sqrt(frequency))[..., None]).ravel()
    order = np.argsort(-variances, kind="stable")
    return order, variances[order]
