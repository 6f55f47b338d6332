"""The gains that noisy singular values stand for, and the streams that are worth using.

Arrays are [K, m] for K blocks of m streams, with an optional leading batch axis. A variance is a
scalar, or [B, 1, 1] for a batch.
"""

import math

import numpy as np

type Variance = float | np.ndarray

MIN_GAIN_TO_LEAKAGE_RATIO = 0.2
"""Ratio of a stream's power gain to its leakage below which using it is a net loss."""
MIN_CANDIDATE_RELATIVE_GAIN = 0.1
"""Power relative to the strongest stream from which an error-dominated stream is a candidate."""
MAX_CANDIDATE_FRACTION = 0.75
"""Largest fraction of candidate streams. A linear equalizer needs the rest to separate them."""
MIN_RELATIVE_POWER_GAIN = 1e-4
"""Power gain relative to the strongest stream below which a pilot is wasted even at 30 dB."""
MIN_SHRINKAGE_FACTOR = 0.55
"""Shrinkage reduces a singular value that is pure CSI error to less than this fraction."""
SINGLE_STREAM_GAIN_MARGIN = 2.0
"""Gain margin of a single stream, in standard deviations of the CSI error.

One draw in 400 falls below it, and then relies on the packet's own margin.
"""
WEAK_STREAM_GAIN_MARGIN = 1.5
"""Gain margin of weak streams, in standard deviations. Pure error retains about 0.6."""


def compute_error_spectrum_edge(error_variance: Variance, n_tx: int, n_rx: int) -> Variance:
    """Compute the Marchenko-Pastur edge: about the error's largest squared singular value.

    Args:
        error_variance: The CSI error variance σe².
        n_tx: Transmit antennas.
        n_rx: Receive antennas.
    """
    return error_variance * (math.sqrt(n_tx) + math.sqrt(n_rx)) ** 2


def shrink_singular_values(
    s: np.ndarray, error_variance: Variance, edge: Variance, null_count: int
) -> np.ndarray:
    """Estimate the gains, descending, under any fading by Tweedie's formula.

    This undoes the repulsion that noise causes between singular values. Under Rayleigh fading it
    gives about s / (1 + σe²). Values spaced as densely as those of pure error shrink to near zero.

    Args:
        s: Singular values of H_est.
        error_variance: The CSI error variance σe².
        edge: The result of `compute_error_spectrum_edge`.
        null_count: The difference between the numbers of antennas at the two ends.
    """
    # The kernel width smooths over a few adjacent singular values.
    width = np.asarray(0.15 * np.sqrt(edge) + 1e-9)
    mirrored = np.concatenate([s, -s, np.zeros((*s.shape[:-1], null_count))], -1)
    gaps = s[..., None] - mirrored[..., None, :]
    gains = s - error_variance * (gaps / (gaps**2 + width[..., None] ** 2)).sum(-1)
    return np.minimum.accumulate(np.maximum(gains, 0), -1)


def compute_gain_lower_bound(
    s: np.ndarray, gains: np.ndarray, error_variance: Variance, edge: Variance
) -> np.ndarray:
    """Compute power gains after subtracting a margin in standard deviations of the error.

    The gain errors are independent, so a code averages them over many streams, but not over few.

    Args:
        s: Singular values of H_est.
        gains: The result of `shrink_singular_values`.
        error_variance: The CSI error variance σe².
        edge: The error's spectral edge, near which a singular value may be pure error.
    """
    stream_margin = SINGLE_STREAM_GAIN_MARGIN / s.shape[-1] ** 0.75
    margin = np.where(s**2 > 2 * edge, stream_margin, max(stream_margin, WEAK_STREAM_GAIN_MARGIN))
    return np.maximum(gains - margin * np.sqrt(error_variance), 0) ** 2 * (
        gains > MIN_SHRINKAGE_FACTOR * s
    )


def select_streams(
    s: np.ndarray, gains: np.ndarray, posterior_variance: Variance
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the reliable streams, and of those that are usable with enough pilots.

    Args:
        s: Singular values of H_est.
        gains: The result of `shrink_singular_values`.
        posterior_variance: The error variance of each entry of H, given H_est.
    """
    stream_count = s.shape[-1]
    powers = s**2
    is_strong = gains**2 >= MIN_GAIN_TO_LEAKAGE_RATIO * stream_count * posterior_variance
    is_near_strongest = powers >= MIN_CANDIDATE_RELATIVE_GAIN * powers[..., :1]
    is_significant = (gains > MIN_SHRINKAGE_FACTOR * s) & (
        powers > MIN_RELATIVE_POWER_GAIN * powers[..., :1]
    )
    is_reliable = np.logical_and.accumulate(is_strong & (is_significant | is_near_strongest), -1)
    is_reliable[..., 0] = True
    is_leading = np.arange(stream_count) < MAX_CANDIDATE_FRACTION * stream_count
    return is_reliable, is_near_strongest & is_leading
