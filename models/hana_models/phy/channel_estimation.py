"""Channel estimation from pilots and other known symbols, and LMMSE equalization.

Each of K blocks is y = G z + n on m streams. The CSI is only a prior for G: the samples may have
any scale and phase, and the true noise and CSI error variances may differ from the reported ones.
The receiver therefore fits G = α diag(gains) + E, with a complex α per block, and one variance each
for E and n.

The small matrices are complex128 on the host. Gradients flow through the estimate of G to the
samples; the two variances are treated as constants.

A batch of B frames adds a leading axis to every array, and to the shapes in the docstrings.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hana_models.phy.stream_statistics import PerFrame, StreamStatistics, to_per_frame

MIN_RESIDUAL_COUNT = 8
"""Fewest residual samples from which noise can be separated from CSI error."""
PRIOR_SAMPLE_COUNT = 2
"""Weight of the reported variances, in samples, when there are too few residual samples."""
MIN_ERROR_VARIANCE_FRACTION = 0.25
"""Lower bound on E's variance relative to the reported one. Lower estimates are likely chance."""
RELATIVE_NOISE_FLOOR = 1e-12
"""Minimum noise variance relative to the sample power, set by complex64 rounding."""
EPSILON = 1e-100
"""Denominator offset that avoids 0 / 0 on all-zero input."""


@dataclass(frozen=True)
class ChannelEstimate:
    """The receiver's channel estimate, at the scale of the received samples."""

    channel_matrix: Tensor  # complex [K, m, m]: the estimate of G
    error_variance: np.ndarray  # [K, m]: of each entry in a stream's column of the estimate
    noise_variance: PerFrame
    power_gain: PerFrame = 1.0  # the samples' power gain over the CSI's, |α|²

    def select_blocks(self, blocks: slice) -> ChannelEstimate:
        """Return the estimate for a subset of the blocks.

        Args:
            blocks: The block indices.
        """
        return ChannelEstimate(
            self.channel_matrix[..., blocks, :, :],
            self.error_variance[..., blocks, :],
            self.noise_variance,
            self.power_gain,
        )

    def equalize_streams(
        self, y: Tensor, powers: np.ndarray, noise_floor: np.ndarray | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Separate the streams with an unbiased LMMSE equalizer.

        Args:
            y: Received symbols, [K, m, n].
            powers: Transmit power of each stream, [K, m].
            noise_floor: Minimum noise variance of each output, at the CSI's scale, [K, m].

        Returns:
            The symbols [K, m, n] and, on the host, their error variances [K, m].
        """
        matrix, noise = self.compute_equalizer(powers, noise_floor)
        return matrix.to(y) @ y, noise

    def compute_equalizer(
        self, powers: np.ndarray, noise_floor: np.ndarray | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Compute the unbiased LMMSE matrices [K, m, m] and their error variances [K, m].

        Args:
            powers: Transmit power of each stream, [K, m].
            noise_floor: Minimum noise variance of each output, at the CSI's scale, [K, m].
        """
        powers = np.maximum(powers, 1e-9)  # keeps idle streams nonsingular
        noise = np.maximum(self.noise_variance, self.power_gain * noise_floor)
        disturbance = noise + (self.error_variance * powers).sum(-1, keepdims=True)
        channel = self.channel_matrix
        matched = channel.mH * torch.from_numpy(1 / disturbance[..., None, :] + 0j)
        precisions = 1 / powers
        prior = torch.from_numpy(precisions[..., None] * _get_identity(powers.shape[-1]))
        covariance, _ = torch.linalg.inv_ex(prior + matched @ channel)  # never singular
        errors = covariance.diagonal(0, -2, -1).real
        # The fraction of each stream's variance that the biased estimate retains.
        signal_fractions = (1 - errors * torch.from_numpy(precisions)).clamp_min(1e-12)
        return covariance @ matched / signal_fractions[..., None], errors / signal_fractions


def estimate_channel(
    statistics: StreamStatistics, known_symbols: np.ndarray, received: Tensor
) -> ChannelEstimate:
    """Compute the LMMSE estimate of G from known symbols.

    All-zero columns of `known_symbols` are skipped. If none remains, the estimate is the CSI
    itself, and the samples must be at their true scale.

    Args:
        statistics: The prior, derived from the CSI.
        known_symbols: Transmitted pilots or re-encoded data, complex [K, m, c].
        received: The corresponding received symbols, complex [K, m, c].
    """
    gains = statistics.gains
    diagonal = gains[..., None] * _get_identity(statistics.stream_count)
    is_known = known_symbols.any(-2)
    column_count = _sum_frames(is_known)
    has_known = np.greater(column_count, 0)
    if not has_known.any():
        return ChannelEstimate(
            torch.from_numpy(diagonal),
            np.full(gains.shape, statistics.error_variance),
            statistics.noise_variance,
        )
    # The samples enter only through their energy and their correlation with the known symbols.
    # The products are PyTorch's, since NumPy's BLAS threads spin on every core for 0.1 s.
    received = received.cpu().to(torch.complex128)
    adjoint = torch.from_numpy(_compute_adjoint(known_symbols))
    gram = (torch.from_numpy(known_symbols) @ adjoint).numpy()
    correlation = received @ adjoint
    received_energy = _sum_frames(_compute_column_energies(received) * is_known)

    # α by least squares. It is 1 in a frame that has no known symbols.
    expected_energy = (gains**2 * gram.diagonal(0, -2, -1).real).sum(-1, keepdims=True)
    ls_weights = torch.from_numpy(diagonal / (expected_energy[..., None] + EPSILON))
    alpha = (correlation * ls_weights).sum((-2, -1), keepdim=True)
    if not has_known.all():
        alpha = alpha + torch.from_numpy(np.asarray(1.0 - has_known)[..., None])
    power_gains = _compute_energy(alpha.numpy(force=True)[..., 0])

    # E is observable only along the directions that the known symbols span.
    energies, directions = np.linalg.eigh(gram)
    is_spanned = energies > 1e-9 * energies[..., -1:]
    energies = energies * is_spanned
    innovation = correlation - alpha * torch.from_numpy(gains[..., None] * gram)
    projected = innovation @ torch.from_numpy(directions * is_spanned[..., None, :])
    projected_energies = _compute_column_energies(projected)
    explained = _sum_frames(projected_energies / np.maximum(energies, EPSILON))
    innovation_statistics = _InnovationStatistics(
        explained_energy=explained,
        residual_energy=received_energy - _sum_frames(power_gains * expected_energy) - explained,
        power_gain=_sum_frames(power_gains) / gains.shape[-2],
        column_count=column_count,
        rank=np.maximum(_sum_frames(is_spanned), 1),
        symbol_energy=_sum_frames(energies) + EPSILON,
    )
    sample_power = received_energy / (statistics.stream_count * np.maximum(column_count, 1))
    noise = np.maximum(
        innovation_statistics.estimate_noise_variance(statistics),
        RELATIVE_NOISE_FLOOR * sample_power + EPSILON,
    )
    # The posterior variance of E along each direction.
    posterior_variances = 1 / (
        1 / innovation_statistics.estimate_error_variance(statistics, noise) + energies / noise
    )

    update = torch.from_numpy(
        (posterior_variances / noise)[..., None] * _compute_adjoint(directions)
    )
    error_variances = (_compute_energy(directions) * posterior_variances[..., None, :]).sum(-1)
    return ChannelEstimate(
        alpha * torch.from_numpy(diagonal) + projected @ update,
        np.where(has_known, error_variances, statistics.error_variance),
        to_per_frame(np.where(has_known, noise, statistics.noise_variance)),
        innovation_statistics.power_gain,
    )


@dataclass(frozen=True)
class _InnovationStatistics:
    """The energy by which the samples differ from the scaled CSI, summed over the blocks."""

    explained_energy: PerFrame  # in the span; mean m (error variance x energy + noise x rank)
    residual_energy: PerFrame  # outside the span; mean m x noise x (columns - rank)
    power_gain: PerFrame  # the mean of |α|²
    column_count: PerFrame
    rank: PerFrame  # of the known symbols
    symbol_energy: PerFrame  # of the known symbols

    def estimate_noise_variance(self, statistics: StreamStatistics) -> PerFrame:
        """Estimate the noise from the residual, or by scaling the CSI's if it is too short."""
        residual_count = statistics.stream_count * (self.column_count - self.rank)
        measured = self.residual_energy / np.maximum(residual_count, 1)
        is_measured = np.greater_equal(residual_count, MIN_RESIDUAL_COUNT)
        if is_measured.all():
            return measured
        sample_variance = (
            statistics.error_variance * self.symbol_energy / self.rank + statistics.noise_variance
        )
        # Each α uses one degree of freedom.
        sample_count = statistics.stream_count * self.rank - statistics.gains.shape[-2]
        ratio = (self.explained_energy / sample_variance + PRIOR_SAMPLE_COUNT * self.power_gain) / (
            np.maximum(sample_count, 0) + PRIOR_SAMPLE_COUNT
        )
        return np.where(is_measured, measured, ratio * statistics.noise_variance)

    def estimate_error_variance(self, statistics: StreamStatistics, noise: PerFrame) -> PerFrame:
        """Estimate the variance of E's entries from the energy that noise does not explain."""
        measured = (
            self.explained_energy / statistics.stream_count - noise * self.rank
        ) / self.symbol_energy
        return np.maximum(
            measured,
            MIN_ERROR_VARIANCE_FRACTION * statistics.error_variance * self.power_gain
            + 1e-9 * noise,
        )


@functools.cache
def _get_identity(size: int) -> np.ndarray:
    return np.eye(size, dtype=complex)


def _sum_frames(values: np.ndarray) -> PerFrame:
    """Sum `values` [K, n] over each frame."""
    return to_per_frame(values.sum((-2, -1), keepdims=True))


def _compute_energy(x: np.ndarray) -> np.ndarray:
    return (x * x.conj()).real


def _compute_column_energies(matrices: Tensor) -> np.ndarray:
    values = matrices.numpy(force=True)
    return np.asarray(np.vecdot(values, values, axis=-2).real)


def _compute_adjoint(x: np.ndarray) -> np.ndarray:
    return x.conj().swapaxes(-2, -1)
