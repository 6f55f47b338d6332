"""Stream gains and SINRs, which both ends derive from the CSI alone.

After precoding and combining, each of K blocks is y = G z + n, for m streams z of mean power 1. G
is diag(gains) plus independent errors. The receiver estimates part of those errors from pilots and
equalizes them; the residual acts as noise.

Every discrete planning decision depends on these values, so they are computed on the host in
float64, with no random draw and no matrix decomposition. Machines then differ only in the last
digits.

A batch of B frames adds a leading axis to every array, and to the shapes in the docstrings.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hana_channel.mimo import Csi
from hana_models.phy.power_allocation import MIN_NOISE_VARIANCE
from hana_models.phy.stream_gains import (
    compute_error_spectrum_edge,
    compute_gain_lower_bound,
    select_streams,
    shrink_singular_values,
)

type PerFrame = Any
"""A Python scalar for a single frame, or an array [B, 1, 1] for a batch."""
type PilotCount = int | np.ndarray
"""Pilot columns in a block. An array [C, 1, 1] or [C, B, 1, 1] gives results a leading axis C."""
type SymbolEnergy = float | np.ndarray
"""Energy of the known symbols other than pilots, per stream, [K, m]."""

MIN_SINR = 1e-9
"""Lower bound on an SINR, which keeps divisions finite for streams with zero gain."""
DEEP_FADE_FRACTION = 0.05
"""Fraction of its mean power that a stream rarely falls below, even without CSI."""
GAIN_ERROR_TAIL_FACTOR = 6
"""Multiple of its variance that a packet's constant gain error exceeds in one draw of 400."""
MIN_STATIC_FRACTION = 0.05
"""Minimum fraction of the error that is constant over a block, as its mean is not its center."""
VARIATION_EXPONENT = 0.7
"""Exponent from stream power to variation: between that of motion (1) and late echoes (0.5)."""
MULTIPATH_FADE_FRACTION = 0.3
"""Fraction of its mean power that one antenna can assume in open loop with few clusters."""
SINR_ITERATIONS = 3
"""Fixed-point iterations in `compute_expected_sinr`."""
OPEN_LOOP_SINR_ITERATIONS = 8
"""Iterations when the CSI error is as strong as the gains, which slows convergence."""


@dataclass(frozen=True, eq=False)
class StreamStatistics:
    """The stream statistics of a frame or a batch. Streams descend in strength in each block."""

    gains: np.ndarray  # [K, m]: the expected diagonal of G
    gain_lower_bound: np.ndarray  # [K, m]: power gains that hold under any fading
    reliable_streams: np.ndarray  # bool [K, m]: streams well above the CSI error
    candidate_streams: np.ndarray  # bool [K, m]: streams that are usable with enough pilots
    error_variance: PerFrame  # the variance of each entry of G
    noise_variance: PerFrame
    variation_variance: PerFrame = 0.0  # of H within a block, which pilots cannot remove
    power_boost: float = 1.0  # n_tx / m: fewer streams than antennas share all the power

    @classmethod
    def from_csi(cls, csi: Csi) -> StreamStatistics:
        """Derive the statistics from CSI.

        Args:
            csi: The CSI feedback, as a batch of one.
        """
        s = csi.s.detach().cpu().double().numpy().reshape(-1, csi.s.shape[-1])
        n_rx, n_tx = csi.h_est.shape[-2:]
        error_variance = csi.error_variance.item()
        noise = csi.noise_variance.item()
        return cls.from_spectrum(
            s, n_tx, n_rx, error_variance, noise, csi.variation_variance.item()
        )

    @classmethod
    def from_spectrum(
        cls,
        s: np.ndarray,
        n_tx: int,
        n_rx: int,
        error_variance: PerFrame,
        noise: PerFrame,
        variation_variance: PerFrame = 0.0,
    ) -> StreamStatistics:
        """Derive the statistics from the singular values of the channel estimate.

        Args:
            s: Singular values of H_est, [K, m]. All zeros mean open loop.
            n_tx: Transmit antennas.
            n_rx: Receive antennas.
            error_variance: The CSI error variance σe².
            noise: The noise variance σn².
            variation_variance: The part of σe² that is variation within a block.
        """
        stream_count = s.shape[-1]
        boost = n_tx / stream_count  # fewer streams than antennas share all the power
        # The LMMSE error of a unit-power channel. Open loop has no estimate to shrink.
        posterior_variance = error_variance / (1 + error_variance * s.any((-2, -1), keepdims=True))
        edge = compute_error_spectrum_edge(error_variance, n_tx, n_rx)
        gains = shrink_singular_values(s, error_variance, edge, abs(n_tx - n_rx))
        return cls(
            gains * math.sqrt(boost),
            compute_gain_lower_bound(s, gains, error_variance, edge) * boost,
            *select_streams(s, gains, posterior_variance),
            to_per_frame(np.maximum(posterior_variance * boost, 1e-12)),
            to_per_frame(np.maximum(noise, MIN_NOISE_VARIANCE)),
            to_per_frame(np.minimum(variation_variance, error_variance)),
            boost,
        )

    def select_frames(self, index: int | np.ndarray | None) -> StreamStatistics:
        """Index the batch axis as NumPy does.

        Args:
            index: An integer for a single frame, an array for a smaller batch, or None to turn a
                single frame into a batch of one.
        """
        variances = (self.error_variance, self.noise_variance, self.variation_variance)
        error, noise, variation = (to_per_frame(np.array(x, ndmin=2)[index]) for x in variances)
        return StreamStatistics(
            self.gains[index],
            self.gain_lower_bound[index],
            self.reliable_streams[index],
            self.candidate_streams[index],
            error,
            noise,
            variation,
            self.power_boost,
        )

    @property
    def stream_count(self) -> int:
        return self.gains.shape[-1]

    @functools.cached_property
    def snr_db(self) -> PerFrame:
        """The SNR of an average stream, including the array gain."""
        return to_per_frame(
            10 * np.log10((self._mean_power_gain + self.error_variance) / self.noise_variance)
        )

    @functools.cached_property
    def _mean_power_gain(self) -> PerFrame:
        return _average_streams(self.gains**2)

    @property
    def active_streams(self) -> np.ndarray:
        """The leading streams that are usable with enough pilots, bool [K, m]."""
        return self.reliable_streams | self.candidate_streams

    @functools.cached_property
    def max_active_stream_count(self) -> PerFrame:
        """The largest number of active streams in any block."""
        return to_per_frame(self.active_streams.sum(-1, keepdims=True).max(-2, keepdims=True))

    @functools.cached_property
    def has_gains(self) -> PerFrame:
        """Whether the CSI gives any stream a gain, which it does not in open loop."""
        return to_per_frame(self.gains.any((-2, -1), keepdims=True))

    @functools.cached_property
    def has_variation(self) -> bool:
        """Whether any frame's channel varies within a block."""
        return bool(np.count_nonzero(self.variation_variance))

    @property
    def is_open_loop_multipath(self) -> PerFrame:
        """Whether the channel's rank is unknown, and may be as low as 1."""
        if not self.has_variation:
            return False
        return to_per_frame((self.variation_variance > 0) & np.logical_not(self.has_gains))

    def with_variation_as_noise(self, factor: PerFrame = 1.0) -> StreamStatistics:
        """Return the statistics with the within-block variation counted as noise.

        Pilots measure a block's mean, so that part of the error remains at any SNR.

        Args:
            factor: Multiplies the variation's power.
        """
        if not self.has_variation:
            return self
        variance = self.variation_variance * self.power_boost
        return replace(
            self,
            noise_variance=self.noise_variance + factor * self.stream_count * variance,
            error_variance=to_per_frame(
                np.maximum(
                    self.error_variance - variance, MIN_STATIC_FRACTION * self.error_variance
                )
            ),
        )

    @functools.cached_property
    def reliable_fraction(self) -> PerFrame:
        """The fraction of the streams that are reliable."""
        return _average_streams(self.reliable_streams)

    @functools.cached_property
    def variation_concentration(self) -> PerFrame:
        """The fraction of the variation that follows the streams' gains; the rest is white.

        It is near 0 where the channel has full rank, and near 1 where a few clusters make it.
        """
        return 1 - self.reliable_fraction

    def compute_variation_noise(self, powers: np.ndarray) -> np.ndarray:
        """Compute the noise that within-block variation adds to each output, [..., K, m].

        Args:
            powers: Transmit power of each stream, [..., K, m].
        """
        if not self.has_variation:
            return np.zeros(powers.shape)
        strengths = self.gains[..., : powers.shape[-2], :] ** 2 + self.error_variance
        profile = (strengths / strengths.sum(-1, keepdims=True)) ** VARIATION_EXPONENT
        profile = profile / profile.sum(-1, keepdims=True)
        weights = (
            self.variation_concentration * profile
            + (1 - self.variation_concentration) / self.stream_count
        )
        weighted_power = (weights * powers).sum(-1, keepdims=True)
        return (
            self.variation_variance
            * self.power_boost
            * self.stream_count**2
            * weights
            * weighted_power
        )

    def select_active_streams(self, pilot_count: PilotCount) -> np.ndarray:
        """Select the usable streams, bool [K, m]. Each candidate stream needs one pilot.

        Args:
            pilot_count: Pilot columns per block.
        """
        return self.reliable_streams | (
            self.candidate_streams & (np.arange(self.stream_count) < pilot_count)
        )

    def compute_gain_error_variance(self, known_count: PilotCount) -> np.ndarray:
        """Compute the relative variance that noise causes in the receiver's gain estimate.

        Args:
            known_count: Known columns per block.
        """
        received_power = self.stream_count * (
            self._mean_power_gain + self.stream_count * self.error_variance
        )
        return self.noise_variance / (received_power * np.maximum(known_count, 1))

    def compute_residual_variance(
        self, pilot_count: PilotCount, known_energy: SymbolEnergy = 0.0
    ) -> np.ndarray:
        """Compute the channel error variance that remains after estimation, [K, m].

        Fewer pilots than streams measure only that many directions. A receiver with pilots also
        estimates its gain and phase from them, and that error is spread over the m² entries.

        Args:
            pilot_count: Pilot columns per block.
            known_energy: Energy of the other known symbols, [K, m].
        """
        active = self.select_active_streams(pilot_count).sum(-1, keepdims=True)
        pilots_per_stream = pilot_count / active
        measured_fraction = np.minimum(pilots_per_stream, 1)
        unmeasured_fraction = 1 - measured_fraction
        pilot_term = np.maximum(pilots_per_stream, 1) * self.stream_count
        known_energy = np.zeros(self.stream_count) + known_energy
        precision = 1 / self.error_variance + known_energy / self.noise_variance
        residual_variance = (
            measured_fraction / (precision + pilot_term / self.noise_variance)
            + unmeasured_fraction / precision
        )
        known_count = (
            np.maximum(pilot_count, 1) + known_energy.sum(-1, keepdims=True) / self.stream_count
        )
        # The strongest stream, with about four times the mean power gain, bears most of it.
        disturbance = (
            self.noise_variance + 4 * self.stream_count * self.error_variance * unmeasured_fraction
        )
        return residual_variance + (pilot_count > 0) * disturbance / (
            known_count * self.stream_count**2
        )

    def compute_nominal_sinr(self, pilot_count: PilotCount) -> np.ndarray:
        """Compute g_i = (s_i² + v - v_r) / (σn² + m v_r), [K, m].

        v_r is the residual of the error variance v. This assumes pilots on all streams and lossless
        stream separation.

        Args:
            pilot_count: Pilot columns per block.
        """
        measured_fraction = np.minimum(pilot_count / self.stream_count, 1)
        pilot_term = 1 / (
            1 / self.error_variance
            + np.maximum(pilot_count, self.stream_count) / self.noise_variance
        )
        residual_variance = (
            measured_fraction * pilot_term + (1 - measured_fraction) * self.error_variance
        )
        signal = self.gains**2 + self.error_variance - residual_variance
        return np.maximum(
            signal / (self.noise_variance + self.stream_count * residual_variance), MIN_SINR
        )

    def compute_expected_sinr(
        self,
        pilot_count: PilotCount,
        powers: np.ndarray,
        known_energy: SymbolEnergy = 0.0,
        noise_floor: SymbolEnergy = 0.0,
    ) -> np.ndarray:
        """Compute the LMMSE equalizer's SINR per unit of stream power, [K, m].

        This is the large-array limit for a known diagonal plus independent entries. Each stream is
        received on its own output, and through the estimated errors on all outputs, subject to the
        other streams' interference.

        Args:
            pilot_count: Pilot columns per block.
            powers: Transmit power of each stream, [K, m].
            known_energy: Energy of the other known symbols, [K, m].
            noise_floor: Minimum noise variance of each output, [K, m].
        """
        residual_variance = self.compute_residual_variance(pilot_count, known_energy)
        estimated_variance = np.maximum(self.error_variance - residual_variance, 0)
        noise = np.maximum(self.noise_variance, noise_floor) + (residual_variance * powers).sum(
            -1, keepdims=True
        )
        direct = self.gains**2
        leakage_power = estimated_variance * powers
        signal_power = direct * powers
        output_noise = noise
        leakage_sinr = 0.0
        is_slow = self.error_variance >= 0.2 * self._mean_power_gain / self.stream_count
        iterates = []
        for _ in range(OPEN_LOOP_SINR_ITERATIONS if np.count_nonzero(is_slow) else SINR_ITERATIONS):
            output_precision = 1 / (output_noise + signal_power / (1 + powers * leakage_sinr))
            leakage_sinr = estimated_variance * (
                output_precision.sum(-1, keepdims=True) - output_precision + 1 / output_noise
            )
            sinr = direct / output_noise + leakage_sinr
            unresolved = leakage_power / (1 + powers * sinr)
            output_noise = noise + (unresolved.sum(-1, keepdims=True) - unresolved)
            iterates.append(sinr)
        return np.maximum(np.where(is_slow, sinr, iterates[SINR_ITERATIONS - 1]), MIN_SINR)

    def compute_sinr_lower_bound(self, pilot_count: PilotCount) -> np.ndarray:
        """Compute an SINR that a short packet can assume under any fading, at equal powers.

        The gain from channel estimation is counted for only a quarter of the streams, as real
        arrays often have no higher rank. They keep the receive dimensions not needed to separate
        them. In open loop under multipath one stream is counted, since adjacent antennas may be
        inseparable.

        Args:
            pilot_count: Pilot columns per block.

        Returns:
            Linear SINRs, [K, m].
        """
        residual_variance = self.compute_residual_variance(pilot_count)
        is_rank_unknown = self.is_open_loop_multipath
        counted_stream_count = np.where(is_rank_unknown, 1, math.ceil(self.stream_count / 4))
        fade = np.where(is_rank_unknown, MULTIPATH_FADE_FRACTION, 1.0)
        is_counted = self.candidate_streams & (
            np.arange(self.stream_count) < np.minimum(counted_stream_count, pilot_count)
        )
        estimated_variance = (
            np.maximum(self.error_variance - residual_variance, 0)
            * (self.stream_count - counted_stream_count)
            * fade
            * is_counted
        )
        # The leakage on an output is a sum of m random terms: allow for its tail when m is small.
        tail_factor = max(
            1, (1 + 3.7 / math.sqrt(self.stream_count) + 4.3 / self.stream_count) / 2.2
        )
        noise = self.noise_variance + tail_factor * self.stream_count * residual_variance
        deep_fade_power = DEEP_FADE_FRACTION * (self.gains**2 + self.error_variance) * is_counted
        signal = np.maximum(
            self.gain_lower_bound + estimated_variance, deep_fade_power
        ) * self.select_active_streams(pilot_count)
        noise = (
            noise
            + (pilot_count > 0)
            * GAIN_ERROR_TAIL_FACTOR
            * self.compute_gain_error_variance(pilot_count)
            * signal
        )
        return np.maximum(signal / noise, MIN_SINR)


def to_per_frame(values: np.ndarray | np.generic) -> PerFrame:
    """Convert a single frame's value to a Python scalar, and return a batch's unchanged.

    Args:
        values: A NumPy scalar or [1, 1] for a single frame, or [B, 1, 1] for a batch.
    """
    return values.item() if values.ndim < 3 else values


def _average_streams(values: np.ndarray) -> PerFrame:
    """Average `values` [K, m] over the blocks and streams of each frame."""
    return to_per_frame(values.sum((-2, -1), keepdims=True) / math.prod(values.shape[-2:]))
