"""Estimators of the FFT window's position, the carrier and clock offsets, and the common phase.

`observations` are received pilots over transmitted ones: complex [G groups, n_rx, ACTIVE_COUNT].
"""

import functools

import numpy as np
import scipy.fft

from hana_models.phy.waveform.ofdm.numerology import (
    FFT_SIZE,
    GROUP_LENGTH,
    GROUP_SYMBOLS,
    PILOT_SYMBOL_INDICES,
    PREFIX_LENGTH,
    SUBCARRIERS,
    compute_phasors,
    compute_power,
)

MAX_CLOCK_OFFSET = 250e-6
MIN_PATH_POWER = 4.0  # over the delay profile's median, which is noise
PREFIX_EDGE_WIDTH = 1.5  # in samples: a band-limited path has precursors and a tail
_CLOCK_GRID = np.linspace(-MAX_CLOCK_OFFSET, MAX_CLOCK_OFFSET, 21)
_CYCLES_PER_CLOCK_OFFSET = SUBCARRIERS * GROUP_LENGTH / FFT_SIZE  # from one group to the next
_CLOCK_STEERING = compute_phasors(_CLOCK_GRID[:, None] * _CYCLES_PER_CLOCK_OFFSET)
_PILOTS_BY_SYMBOL = PILOT_SYMBOL_INDICES.argsort(kind="stable").reshape(GROUP_SYMBOLS, -1)


def find_window_shift(profile: np.ndarray) -> int:
    """Find the shift of the FFT window that leaves the least inter-symbol interference.

    Args:
        profile: The power at each delay, circular, of 64 or more taps.

    Returns:
        The samples by which to delay the window. A single path ends up in the prefix's middle.
    """
    median = np.sort(profile)[len(profile) // 2]
    paths = np.where(profile > MIN_PATH_POWER * median, profile, 0)
    if not paths.any():
        return 0
    shifts, costs = _get_interference_costs(len(profile))
    return int(shifts[np.vecdot(costs, paths).argmin()])


def estimate_offsets(observations: np.ndarray) -> tuple[float, float]:
    """Estimate the remaining offsets from each subcarrier's rotation between consecutive groups.

    Args:
        observations: Of two or more groups.

    Returns:
        The carrier offset in cycles a sample, and the clock offset as a fraction.
    """
    rotations = (observations[1:] * observations[:-1].conj()).sum((0, 1))
    matches = np.vecdot(_CLOCK_STEERING, rotations)
    best = int(np.abs(matches).argmax())
    if not matches[best]:
        return 0.0, 0.0
    # One Newton step from the grid point, about the centroid of the subcarriers' power.
    aligned = rotations * (_CLOCK_STEERING[best] * matches[best] / abs(matches[best])).conj()
    weights = np.abs(aligned)
    slopes = 2 * np.pi * _CYCLES_PER_CLOCK_OFFSET
    slopes = slopes - (weights * slopes).sum() / weights.sum()
    curvature = float((aligned.real * slopes**2).sum())
    step = float((aligned.imag * slopes).sum()) / curvature if curvature > 0 else 0.0
    spacing = float(_CLOCK_GRID[1] - _CLOCK_GRID[0])
    clock_offset = float(_CLOCK_GRID[best]) + min(max(step, -spacing), spacing)
    common = np.vecdot(compute_phasors(clock_offset * _CYCLES_PER_CLOCK_OFFSET), rotations)
    return float(np.angle(common)) / (2 * np.pi * GROUP_LENGTH), clock_offset


def estimate_common_phase(
    observations: np.ndarray, reference: np.ndarray, noise_variance: float
) -> np.ndarray:
    """Track the phase that all subcarriers and antennas share.

    Each symbol's measurement is low-pass filtered, at the bandwidth with the least risk by Stein's
    unbiased estimate. A stable oscillator therefore costs no SNR, and a noisy one is followed.

    Args:
        observations: Of G groups.
        reference: Their mean over time without noise, complex [n_rx, ACTIVE_COUNT].
        noise_variance: Of an observation.

    Returns:
        The phase of each OFDM symbol in cycles, [G x GROUP_SYMBOLS].
    """
    energies = compute_power(reference).sum(0)[_PILOTS_BY_SYMBOL].sum(1)
    energies += 1e-6 * noise_variance
    matches = (observations * reference.conj()).sum(1)[:, _PILOTS_BY_SYMBOL].sum(2)
    coefficients = scipy.fft.dct((matches / energies).ravel(), norm="ortho")
    variance = noise_variance * float((1 / energies).mean())
    filters = _get_lowpass_filters(len(coefficients))
    risks = np.vecdot((1 - filters) ** 2, compute_power(coefficients))
    risks += 2 * variance * filters.sum(1)
    gains = scipy.fft.idct(coefficients * filters[risks.argmin()], norm="ortho")
    return np.angle(gains) / (2 * np.pi)


@functools.cache
def _get_interference_costs(tap_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the shifts [S], and the samples by which each leaves a tap outside: [S, taps]."""
    shifts = np.arange(-PREFIX_LENGTH - 8, PREFIX_LENGTH + 1)
    from_center = np.arange(tap_count) - shifts[:, None] - PREFIX_LENGTH // 2
    if tap_count < 4 * PREFIX_LENGTH:  # a shift and its alias must not both be candidates
        is_near = np.abs(shifts) < PREFIX_LENGTH // 2
        shifts = shifts[is_near]
        from_center = from_center[is_near]
    distances = np.abs((from_center + tap_count // 2) % tap_count - tap_count // 2)
    excess = (distances - PREFIX_LENGTH // 2) / PREFIX_EDGE_WIDTH
    return shifts, np.logaddexp(0, excess)


@functools.lru_cache(maxsize=32)
def _get_lowpass_filters(length: int) -> np.ndarray:
    """Return the gains on DCT coefficients, [cutoffs, length], from a constant to no filter."""
    cutoffs = np.geomspace(0.25, 4 * length, 16)
    return 1 / (1 + (np.arange(length) / cutoffs[:, None]) ** 4)
