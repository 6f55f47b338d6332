"""The channel on every subcarrier, from the pilots: LMMSE under a measured power-delay profile.

`observations` are received pilots over transmitted ones: complex [G groups, n_rx, ACTIVE_COUNT].
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import scipy.fft

from hana_models.phy.waveform.ofdm.numerology import (
    ACTIVE_COUNT,
    FFT_SIZE,
    OCCUPIED_FRACTION,
    PREFIX_LENGTH,
    SUBCARRIERS,
    compute_power,
    get_pilot_antennas,
)

DELAY_MARGIN = 8  # taps on each side of the prefix, for fractional delays and timing error
MIN_TAP_PRIOR = 0.03  # of a tap's noise, so that paths too weak to detect are partly estimated
MIN_VARIATION = 5.0  # the power over noise from which a Doppler component is estimated
MIN_NOISE = 1e-7  # of the signal's power: about float32's rounding in the FFTs
_DELAYS = np.arange(-DELAY_MARGIN, PREFIX_LENGTH + DELAY_MARGIN + 1)
# A path between two taps needs the sinc's tails, which the taper has removed from the profile.
_TAP_LEAKAGE = np.eye(len(_DELAYS)) + 0.05 * np.exp(-np.abs(_DELAYS[:, None] - _DELAYS) / 1.5)
_TAPER = np.cos(np.pi * SUBCARRIERS / (ACTIVE_COUNT + 2)) ** 2
_TAPER /= np.linalg.norm(_TAPER)


@dataclass(frozen=True)
class ChannelEstimate:
    """The channel over G groups.

    Attributes:
        response: Complex [G, n_rx, n_tx, FFT_SIZE]. G is 1 if the channel is static.
        noise_variance: On a subcarrier, including any interference.
        total_variances: The noise and the error of `response`, at each antenna: [n_rx].
        delay_profile: The power at each delay, circular, [FFT_SIZE / n_tx].
        signal_power: The mean power of a pilot in each group, [G].
        residual_power: The mean power that `response` leaves unexplained in each group, [G].
    """

    response: np.ndarray
    noise_variance: float
    total_variances: np.ndarray
    delay_profile: np.ndarray
    signal_power: np.ndarray
    residual_power: np.ndarray


def estimate_channel(observations: np.ndarray, n_tx: int) -> ChannelEstimate:
    """Estimate a channel that may vary from group to group.

    The groups go through a DCT. Its constant term is always estimated, and further terms as far
    as they stand out of the noise, so that a static channel is averaged over all the groups.

    Args:
        observations: Of one or more groups.
        n_tx: The number of transmit antennas that share the pilots.
    """
    group_count = len(observations)
    terms = scipy.fft.dct(observations, axis=0, norm="ortho")
    profiles = _compute_delay_profiles(terms, n_tx)
    profile = profiles.mean(0)
    noise_floor = _measure_noise_floor(profile)
    response, parameter_count = _smooth_terms(terms[:1], profiles[0], noise_floor, n_tx)

    path_weights = np.maximum(profile[_DELAYS] - noise_floor, 0)
    path_powers = np.vecdot(profiles[1:, _DELAYS], path_weights)
    varying = np.flatnonzero(path_powers > MIN_VARIATION * noise_floor * path_weights.sum())
    if len(varying):
        kept = slice(1, varying[-1] + 2)
        variation, count = _smooth_terms(terms[kept], profiles[kept].mean(0), noise_floor, n_tx)
        parameter_count += count
        all_terms = np.concatenate([response, variation])
        response = scipy.fft.idct(all_terms, n=group_count, axis=0, norm="ortho")
    else:
        response /= math.sqrt(group_count)

    fitted = select_pilot_response(response)
    residuals = compute_power(observations - fitted).mean(2)
    signal_power = np.broadcast_to(compute_power(fitted).mean((1, 2)), group_count)
    fitted_fraction = parameter_count / (group_count * ACTIVE_COUNT)
    min_variance = max(MIN_NOISE * float(signal_power.mean()), 1e-60)
    noise_variances = np.maximum(residuals.mean(0) / (1 - fitted_fraction), min_variance)
    return ChannelEstimate(
        response=response,
        noise_variance=float(noise_variances.mean()),
        total_variances=noise_variances * (1 + fitted_fraction),
        delay_profile=profile,
        signal_power=signal_power,
        residual_power=residuals.mean(1),
    )


def estimate_mean_pilots(observations: np.ndarray, n_tx: int) -> tuple[np.ndarray, float]:
    """Estimate the observations' mean over time.

    Args:
        observations: Of one or more groups.
        n_tx: The number of transmit antennas that share the pilots.

    Returns:
        The mean without noise, complex [n_rx, ACTIVE_COUNT], and an observation's noise variance.
    """
    mean = observations.mean(0, keepdims=True)
    profile = _compute_delay_profiles(mean, n_tx)[0]
    noise_floor = _measure_noise_floor(profile)
    response, _ = _smooth_terms(mean, profile, noise_floor, n_tx)
    return select_pilot_response(response)[0], noise_floor * len(observations)


def select_pilot_response(response: np.ndarray) -> np.ndarray:
    """Return the observations [G, n_rx, ACTIVE_COUNT] that a `response` gives without noise."""
    n_tx = response.shape[2]
    return response[:, :, get_pilot_antennas(n_tx), SUBCARRIERS] * math.sqrt(n_tx)


def _correlate_delays(values: np.ndarray, n_tx: int) -> np.ndarray:
    """Sum each antenna's share of [..., ACTIVE_COUNT] at every delay: [..., n_tx, FFT_SIZE]."""
    spectra = np.zeros((*values.shape[:-1], n_tx, FFT_SIZE), complex)
    spectra[..., get_pilot_antennas(n_tx), SUBCARRIERS] = values
    return scipy.fft.ifft(spectra, norm="forward", overwrite_x=True)


def _compute_delay_profiles(terms: np.ndarray, n_tx: int) -> np.ndarray:
    """Return [terms, FFT_SIZE / n_tx], scaled so that noise alone gives its own variance."""
    taps = _correlate_delays(terms * _TAPER, n_tx)[..., : FFT_SIZE // n_tx]
    return compute_power(taps).sum(2).mean(1)


def _measure_noise_floor(profile: np.ndarray) -> float:
    outside = profile[PREFIX_LENGTH + DELAY_MARGIN : -DELAY_MARGIN]
    return max(float(outside.mean()), MIN_NOISE * float(profile.mean()), 1e-60)


def _smooth_terms(
    terms: np.ndarray, profile: np.ndarray, noise_variance: float, n_tx: int
) -> tuple[np.ndarray, float]:
    """Return the LMMSE response [terms, n_rx, n_tx, FFT_SIZE], and the number of parameters that
    it fits for each receive antenna."""
    path_snr = np.maximum(profile[_DELAYS] / noise_variance - 1, 0)
    tap_snr = np.vecdot(_TAP_LEAKAGE, path_snr) + MIN_TAP_PRIOR
    matrices = _get_gram_matrices(n_tx) + np.diag(FFT_SIZE / tap_snr)
    matched = _correlate_delays(terms, n_tx)[..., _DELAYS] * math.sqrt(n_tx)
    solved = np.linalg.solve(matrices, matched.reshape(-1, n_tx, len(_DELAYS)).transpose(1, 2, 0))
    taps = np.zeros((*matched.shape[:-1], FFT_SIZE), complex)
    taps[..., _DELAYS] = solved.transpose(2, 0, 1).reshape(matched.shape)
    tap_count = OCCUPIED_FRACTION * float((tap_snr / (1 + tap_snr)).sum())
    return scipy.fft.fft(taps, overwrite_x=True), len(terms) * n_tx * tap_count


@functools.cache
def _get_gram_matrices(n_tx: int) -> np.ndarray:
    """Return A^H A for each antenna, where A maps the taps at _DELAYS to its pilots."""
    correlation = _correlate_delays(np.full(ACTIVE_COUNT, n_tx), n_tx)
    return correlation[:, _DELAYS[:, None] - _DELAYS]
