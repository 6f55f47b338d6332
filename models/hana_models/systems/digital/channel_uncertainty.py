"""Channel uncertainty beyond the CSI's error model, since too high a code rate loses the frame.

Shapes use K blocks and m streams. G is the combined channel, as in `phy.stream_statistics`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from hana_channel.mimo import Csi
from hana_channel.ofdm import SUBCARRIERS_PER_BLOCK, get_block_frequencies, get_subcarrier_offsets
from hana_models.phy.stream_statistics import StreamStatistics
from hana_models.systems.digital.gain_tracking import GAIN_DRIFT_VARIANCE

DEFAULT_VARIATION_VARIANCE = 0.0045
"""Within-block variance of H for TDL at 100 ns, assumed where the CSI cannot show it."""
MIN_VARIATION_BLOCK_COUNT = 4
LATE_PATH_FACTOR = 3.3
"""Allowance for late, weak paths, which barely show between blocks. Fitted at 100 ns.

The fit used the TDL and CDL models.
"""
VARIATION_CONCENTRATION = 0.3
"""Weight of the extra variation on streams that dominate the channel's power. Fitted to CDL."""
RESIDUAL_DRIFT_FRACTION = 0.1
"""Fraction of the drift between streams, which remains after the receiver tracks their gains."""
SCALE_ERROR_FACTOR = 0.9
"""Nine times the variance of a frame's power normalization gain, times its symbol count."""
HIGH_ERROR_VARIANCE_THRESHOLD = 0.5
"""Past this σe² the top singular values may be the error's, so gains are capped at Rayleigh's."""
MAX_LOW_RANK_FRACTION = 0.7
"""Largest fraction of significant streams at low rank. Rayleigh fading exceeds it."""
RANK_THRESHOLD = 0.003
"""The power gain, relative to the strongest stream's, from which a stream counts for the rank."""
SINGLE_BLOCK_MARGIN = 1.5
"""Multiplies the concentrated variation in a frame of one block, which cannot average it out."""
MAX_CONCENTRATION = 16
"""The most variation for each significant entry of G, relative to its mean: rank 4 of 16."""
SCATTERED_PER_VARIATION = 20
"""Under TDL at 100 ns, the least ratio of the scattered paths' power to their variation."""
LATE_CLUSTER_THRESHOLD = 0.003
"""The variation within a block over that between blocks: CDL-D and CDL-E exceed this ratio.

One or two late clusters then cause the interference, and their power varies by several dB.
"""
DISPERSION_MARGIN = 2
"""Multiplies the variation that the differences between blocks show, which may be too low."""
MAX_WHITE_FRACTION = 0.6
"""Of the power that differs between blocks. Subtracting more error would amplify its own noise."""
MAX_PROFILE_BLOCKS = 16
"""The blocks that are sampled for the variation's profile. The cost is linear in this count."""
MIN_GAIN_FRACTION = 0.3
"""Fraction of a stream's estimated gain that is assumed if its singular value is all error."""
MIN_MEAN_SHRINKAGE = 0.015
"""Below this mean excess shrinkage, the streams are consistent with Rayleigh fading."""
SHRINKAGE_TOLERANCE = 0.5
"""Rayleigh gains are rarely further below the Wiener estimate than this multiple of σe."""
OPEN_LOOP_STREAM_FRACTION = 1 / 16
OPEN_LOOP_POWER_FRACTION = 1 / 16
"""Fractions of the streams used, and of the mean power assumed, in open loop under OFDM.

Adjacent antennas of real arrays are so correlated that even two streams of 16 often fail.
"""


@dataclass(frozen=True)
class PlanningMargins:
    """The planner's safety margins in one frame revision. The defaults disable each margin.

    The receiver repeats the transmitter's plan, so a released revision's values must not change.
    """

    uses_reported_variation: bool = False
    """Whether `Csi.variation_variance`, if it is set, replaces the estimate from the blocks."""
    interference_scale: float = 0.0
    """Multiplies the estimated interference from the variation within an OFDM block."""
    late_cluster_backoff: float = 0.0
    """The fraction of the rate that is given up if few late clusters limit the SINR."""
    min_single_block_pilots: int = 0
    """Fewest pilots in a single long OFDM block, where they are adjacent and must span the band."""
    gain_backoff: float = 0.0
    """A stream's gain is reduced by the fraction (`gain_backoff` x its excess shrinkage)²."""
    rate_backoff: float = 0.0
    """The fraction of the rate that is given up for each unit of the largest excess shrinkage."""
    max_full_spread_streams: int = 0
    """Up to this array size, a stream with no estimated gain is still assumed to fade at random."""
    max_coherent_streams: int = 0
    """Up to this array size, a gain error that no pilot reveals counts as a fade, not as noise."""
    max_outage: float = 1.0
    """The highest outage probability that rate selection may accept on three or more streams."""
    max_outage_few_streams: float = 1.0
    """The same on one or two streams."""


MARGINS_BY_REVISION = {
    1: PlanningMargins(),
    2: PlanningMargins(
        uses_reported_variation=True,
        interference_scale=1.9,
        min_single_block_pilots=SUBCARRIERS_PER_BLOCK,
        late_cluster_backoff=0.14,
        gain_backoff=1.9,
        rate_backoff=0.2,
        max_full_spread_streams=1,
        max_coherent_streams=8,
        max_outage=0.005,
        max_outage_few_streams=0.06,
    ),
}


@dataclass(frozen=True)
class ChannelUncertainty:
    """The channel uncertainty of one frame, from which both ends plan it."""

    stream_statistics: StreamStatistics  # its noise includes the variation within a block
    entry_variances: np.ndarray  # [K, m, m]: the variance of each entry of G
    variation_variance: float  # of H within a block, as far as the CSI shows it
    drift_variance: float  # of a stream's gain due to motion, relative to its power
    max_drift_variance: float  # the same, as the receiver assumes it until it tracks the gains
    symbol_count: int  # in the frame
    white_interference: float  # the variation's part of `stream_statistics.noise_variance`
    has_late_clusters: bool  # the rest of the interference then varies widely between draws
    coupling_variances: np.ndarray  # [K, m, m]: the variance of each entry of G within a block
    conservative_gains: np.ndarray  # [K, m]: the diagonal of G that the code rate assumes
    rate_fraction: float  # of the estimated outage capacity, for the uncertainty of those gains
    margins: PlanningMargins

    @classmethod
    def from_csi(cls, csi: Csi, column_count: int, margins: PlanningMargins) -> ChannelUncertainty:
        """Derive the uncertainty from CSI.

        Args:
            csi: The CSI feedback, as a batch of one.
            column_count: Channel uses in the frame.
            margins: The safety margins of the frame revision.
        """
        statistics = StreamStatistics.from_csi(csi)
        if margins.uses_reported_variation and statistics.variation_variance:
            variation = statistics.variation_variance
            # At full rank, the white part of the variation already covers the drift.
            max_drift = min(variation, GAIN_DRIFT_VARIANCE)
            drift = max_drift * (
                1 - float((statistics.reliable_streams & _find_significant_streams(csi)).mean())
            )
        else:
            variation = _estimate_variation_variance(csi)
            max_drift = GAIN_DRIFT_VARIANCE
            drift = (
                0 if csi.flat else min(csi.error_variance.item() - variation, GAIN_DRIFT_VARIANCE)
            )
        statistics = replace(
            statistics, noise_variance=statistics.noise_variance + csi.n_tx * variation
        )
        if csi.is_open_loop and not csi.flat:
            open_loop_streams = statistics.candidate_streams & (
                np.arange(csi.stream_count) < OPEN_LOOP_STREAM_FRACTION * csi.stream_count
            )
            statistics = replace(
                statistics,
                candidate_streams=open_loop_streams,
                error_variance=OPEN_LOOP_POWER_FRACTION * statistics.error_variance,
            )
        elif not csi.is_open_loop:
            is_significant = _find_significant_streams(csi)
            statistics = replace(
                statistics,
                reliable_streams=statistics.reliable_streams & is_significant,
                candidate_streams=statistics.candidate_streams & is_significant,
            )
            if (error := csi.error_variance.item()) > HIGH_ERROR_VARIANCE_THRESHOLD:
                wiener_gains = _compute_nominal_gains(csi) / (1 + error)
                statistics = replace(statistics, gains=np.minimum(statistics.gains, wiener_gains))
        shrinkage = _compute_excess_shrinkage(csi, statistics)
        backoff = (margins.gain_backoff * shrinkage) ** 2
        conservative_gains = statistics.gains * np.maximum(1 - backoff, MIN_GAIN_FRACTION)
        entry_variances = _compute_entry_variances(
            csi, replace(statistics, gains=conservative_gains)
        )
        if csi.stream_count <= margins.max_full_spread_streams:
            entry_variances = np.full_like(entry_variances, statistics.error_variance)
        # The receiver tracks the part of the variation that motion causes, and `drift` covers it.
        dispersion = min(variation, DISPERSION_MARGIN * _estimate_variation_variance(csi))
        return cls(
            statistics,
            entry_variances,
            variation,
            drift,
            max_drift,
            csi.stream_count * column_count,
            csi.n_tx * variation,
            _has_late_clusters(csi, dispersion),
            dispersion * _estimate_variation_profile(csi, statistics.active_streams, variation),
            conservative_gains,
            1 - margins.rate_backoff * float(shrinkage.max()) / csi.blocks,
            margins,
        )

    def compute_interference(self, powers: np.ndarray) -> np.ndarray:
        """Compute the power that within-block variation adds to each output, [K, m].

        Args:
            powers: Transmit power of each stream, [K, m].
        """
        return (self.coupling_variances * powers[:, None]).sum(2)

    def compute_excess_noise(self, powers: np.ndarray) -> np.ndarray:
        """Compute the interference in excess of `white_interference`, with its margin, [K, m].

        Args:
            powers: Transmit power of each stream, [K, m].
        """
        excess = np.maximum(self.compute_interference(powers) - self.white_interference, 0)
        return self.margins.interference_scale * excess

    def compute_rate_fraction(self, powers: np.ndarray) -> float:
        """Compute the fraction of the estimated outage capacity that the code rate may use.

        Args:
            powers: Transmit power of each stream, [K, m].
        """
        if not self.has_late_clusters:
            return self.rate_fraction
        excess = float(self.compute_excess_noise(powers)[powers > 0].mean())
        backoff = (
            self.margins.late_cluster_backoff
            * excess
            / (excess + self.stream_statistics.noise_variance)
        )
        return self.rate_fraction * (1 - backoff)

    def compute_self_interference(
        self, pilots: int, powers: np.ndarray, is_tracked: bool
    ) -> np.ndarray:
        """Compute the signal-proportional error, as a fraction of a symbol's power, [K, 1].

        Args:
            pilots: Pilot columns per block.
            powers: Transmit power of each stream, [K, m].
            is_tracked: Whether the receiver tracks the streams' gains within a block.
        """
        strengths = self.stream_statistics.gains**2 + self.stream_statistics.error_variance
        relative_gain = (strengths * powers).sum(1, keepdims=True) / strengths.sum(1, keepdims=True)
        # Without pilots, the receiver cannot know what the frame was scaled by.
        scale = 0 if pilots else SCALE_ERROR_FACTOR / self.symbol_count
        # Untracked drift distorts the data, and the pilots equally, hence the factor of 2.
        drift = self.drift_variance * (RESIDUAL_DRIFT_FRACTION if is_tracked else 2)
        return (
            VARIATION_CONCENTRATION * self.variation_variance * np.maximum(relative_gain - 1, 0)
            + drift
            + scale
        )


def _compute_nominal_gains(csi: Csi) -> np.ndarray:
    """Compute the gains that the streams would have with perfect CSI, [K, m]."""
    s = csi.s.detach().double().numpy().reshape(-1, csi.stream_count)
    return s * math.sqrt(csi.n_tx / csi.stream_count)


def _find_significant_streams(csi: Csi) -> np.ndarray:
    """Find the streams above the CSI error, bool [K, m]. At high rank, all streams qualify.

    At low rank the others are mixtures of these, which no equalizer can separate. Each singular
    value is compared with the largest that the error alone would have in the remaining dimensions.
    """
    powers = _compute_nominal_gains(csi) ** 2 * csi.stream_count / csi.n_tx
    stream_indices = np.arange(csi.stream_count)
    edges = (
        np.sqrt(csi.n_tx - stream_indices) + np.sqrt(csi.n_rx - stream_indices)
    ) ** 2 * csi.error_variance.item()
    is_significant = np.logical_and.accumulate((powers > edges) | (stream_indices == 0), 1)
    return is_significant | (is_significant.mean() > MAX_LOW_RANK_FRACTION)


def _compute_entry_variances(csi: Csi, statistics: StreamStatistics) -> np.ndarray:
    """Compute the variance of each entry of G, [K, m, m], small between error-dominated streams.

    A stream whose gain is a fraction w of its singular value has w / (1 - w) times the error's
    power. An entry has the geometric mean of its row's and column's, and a Wiener estimate's error.
    """
    shape = (*statistics.gains.shape, csi.stream_count)
    if csi.is_open_loop:
        return np.full(shape, statistics.error_variance)
    gain_fractions = (statistics.gains / np.maximum(_compute_nominal_gains(csi), 1e-30)).clip(
        0, 0.99
    )
    roots = np.sqrt(gain_fractions / (1 - gain_fractions))
    odds = roots[:, :, None] * roots[:, None]
    return statistics.error_variance * np.minimum(
        (1 + csi.error_variance.item()) * odds / (1 + odds), 1
    )


def _has_late_clusters(csi: Csi, dispersion: float) -> bool:
    """Return whether H varies much within a block relative to its variance between blocks."""
    if csi.blocks == 1 or csi.is_open_loop:
        return False
    h = csi.h_est[0].detach().to(torch.complex128)
    return bool(dispersion > LATE_CLUSTER_THRESHOLD * h.var(0).mean())


def _compute_excess_shrinkage(csi: Csi, statistics: StreamStatistics) -> np.ndarray:
    """Compute each gain's deficit to its Rayleigh estimate over its singular value, [K, m].

    It is large where a singular value is mostly estimation error. The gain is then the difference
    of two similar numbers, and is biased upwards for the streams that are selected.
    """
    strengths = _compute_nominal_gains(csi)
    error = csi.error_variance.item()
    tolerance = SHRINKAGE_TOLERANCE * math.sqrt(error * csi.n_tx / csi.stream_count)
    excess = strengths / (1 + error) - statistics.gains - tolerance
    shrinkage = statistics.active_streams * np.maximum(excess, 0) / np.maximum(strengths, 1e-30)
    return np.asarray(
        shrinkage * (shrinkage.sum() > MIN_MEAN_SHRINKAGE * statistics.active_streams.sum())
    )


def _estimate_variation_profile(
    csi: Csi, active_streams: np.ndarray, variation: float
) -> np.ndarray:
    """Estimate the within-block variance of each entry of G, relative to that of H, [K, m, m].

    The scattered paths that vary within a block also differ between blocks. On a channel of low
    rank they span few dimensions, which are those of the active streams.
    """
    boost = csi.n_tx / csi.stream_count
    shape = (csi.blocks, csi.stream_count, csi.stream_count)
    if csi.flat or csi.is_open_loop:
        return np.full(shape, boost)
    if csi.blocks == 1:
        return boost * _estimate_single_block_profile(csi, active_streams, variation)
    h, u, v = (matrix[0].detach().to(torch.complex128) for matrix in (csi.h_est, csi.u, csi.v))
    step = math.ceil(csi.blocks / MAX_PROFILE_BLOCKS)
    deviations = (h - h.mean(0))[::step]
    profile = np.sum([(u.mH @ matrix @ v).abs().square().numpy() for matrix in deviations], 0)
    total = float(deviations.abs().square().mean((1, 2)).sum())
    # The estimation error is white, and would flatten the profile.
    white = len(deviations) * (1 - 1 / csi.blocks) * (csi.error_variance.item() - variation)
    white = min(white, MAX_WHITE_FRACTION * total)
    return boost * np.maximum(profile - white, 0) / max(total - white, 1e-30)


def _estimate_single_block_profile(
    csi: Csi, active_streams: np.ndarray, variation: float
) -> np.ndarray:
    """Estimate the profile [1, m, m], assuming that the paths fill the significant streams.

    Power in the remaining dimensions shows that they are white, as beside TDL's line of sight.
    """
    powers = _compute_nominal_gains(csi) ** 2 * csi.stream_count / csi.n_tx
    is_significant = _find_significant_streams(csi) & (powers >= RANK_THRESHOLD * powers[:, :1])
    rank = int(is_significant.sum())
    entry_count = max((csi.n_tx - rank) * (csi.n_rx - rank), 1)
    # The estimation error's power there, plus two standard deviations.
    max_error = (csi.error_variance.item() - variation) * (1 + 2 / math.sqrt(entry_count))
    white_power = max(powers[~is_significant].sum() / entry_count - max_error, 0)
    concentrated = max(1 - white_power / (SCATTERED_PER_VARIATION * variation + 1e-30), 0)
    concentration = min(csi.n_tx * csi.n_rx / rank**2, MAX_CONCENTRATION)
    mask = active_streams[:, :, None] & active_streams[:, None]
    return 1 + SINGLE_BLOCK_MARGIN * concentrated * (concentration - 1) * mask


def _estimate_variation_variance(csi: Csi) -> float:
    """Estimate the part of σe² by which H varies within a block, which acts as noise.

    Under an exponential delay profile, the delay spread follows from the power that varies across
    the carrier and the part of it that differs between adjacent blocks.
    """
    if csi.flat:
        return 0.0
    error = csi.error_variance.item()
    frequencies = get_block_frequencies(csi.blocks)[0]
    if csi.is_open_loop or len(frequencies) < MIN_VARIATION_BLOCK_COUNT:
        return min(error, DEFAULT_VARIATION_VARIANCE)
    h = csi.h_est[0, : len(frequencies)].detach().numpy().astype(complex)
    total_variance = h.var(0, ddof=1).mean()
    neighbor_variance = np.mean(abs(np.diff(h, axis=0)) ** 2) / 2
    # (2π x delay spread x block spacing)²
    phase_variance = neighbor_variance / max(
        total_variance - neighbor_variance, neighbor_variance / 10, 1e-30
    )
    offset_ratio = float(get_subcarrier_offsets().square().mean() / frequencies.diff().mean() ** 2)
    # The square root allows for line-of-sight channels, which vary less but have later paths.
    return min(error, LATE_PATH_FACTOR * math.sqrt(total_variance) * phase_variance * offset_ratio)
