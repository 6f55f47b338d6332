"""Finding preambles in a capture.

An autocorrelation at the preamble's period proposes candidates at little cost. Each is then matched
against the known sequence over all delays and carrier offsets, which rejects noise, tones and other
periodic signals.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.fft

from hana_models.phy.waveform.ofdm.numerology import (
    OCCUPIED_FRACTION,
    PREAMBLE_LENGTH,
    PREAMBLE_PERIOD,
    PREAMBLE_REPEATS,
    compute_phasors,
    compute_power,
    get_preamble_spectrum,
)
from hana_models.phy.waveform.ofdm.sample_buffer import SampleBuffer
from hana_models.phy.waveform.ofdm.synchronization import find_window_shift

SCAN_PERIODS = 512  # for each pass, which then stays in the cache
MIN_AUTOCORRELATION = 0.12  # noise passes it once in 4e5 periods; a frame at -6 dB has 0.17
MAX_BIN_SHIFT = 12  # of 1/128 cycles a sample: the width of a guard band
PEAK_TAP_COUNT = 8
MIN_PEAK_FRACTION = 0.45  # of the delay profile in its strongest taps, where noise has about 0.25
_REPEAT_INDICES = np.arange(PREAMBLE_REPEATS)
_BIN_SHIFTS = np.arange(-MAX_BIN_SHIFT, MAX_BIN_SHIFT + 1)
_SHIFTED_BINS = (np.arange(PREAMBLE_PERIOD) + _BIN_SHIFTS[:, None]) % PREAMBLE_PERIOD


@dataclass(frozen=True)
class Detection:
    """One preamble.

    Attributes:
        start: The index at which it arrives over the strongest path.
        window_start: The start to assume for FFT windows, which puts all paths in the prefix.
        carrier_offset: In cycles a sample.
    """

    start: int
    window_start: int
    carrier_offset: float


def detect_preambles(buffer: SampleBuffer) -> Iterator[Detection]:
    """Yield every preamble in order, and discard the samples that the search has passed.

    Args:
        buffer: The capture. The caller may read ahead in it between detections.
    """
    scan_start = -PREAMBLE_LENGTH  # a capture may begin within a preamble
    resume_index = scan_start
    scan_length = SCAN_PERIODS * PREAMBLE_PERIOD
    while buffer.count_available(max(scan_start, 0) + 1) > max(scan_start, 0):
        buffer.discard(scan_start - 2 * PREAMBLE_LENGTH)
        samples = buffer.read(scan_start, scan_start + scan_length + 2 * PREAMBLE_LENGTH)
        correlation = _compute_autocorrelation(samples)
        magnitude = np.abs(correlation)
        is_candidate = magnitude > MIN_AUTOCORRELATION / math.sqrt(len(samples))
        candidate_starts = scan_start + PREAMBLE_PERIOD * np.flatnonzero(
            is_candidate[:SCAN_PERIODS]
        )
        while starts := _space_candidates(candidate_starts, resume_index):
            windows = (np.array(starts)[:, None] - scan_start) // PREAMBLE_PERIOD + _REPEAT_INDICES
            peaks = windows[:, 0] + magnitude[windows].argmax(1)
            carrier_offsets = np.angle(correlation[peaks]) / (2 * np.pi * PREAMBLE_PERIOD)
            match = _match_preambles(buffer, scan_start + peaks * PREAMBLE_PERIOD, carrier_offsets)
            if match is None:
                resume_index = starts[-1] + PREAMBLE_LENGTH
                break
            index, detection = match
            resume_index = max(starts[index], detection.start) + PREAMBLE_LENGTH
            yield detection
        scan_start += scan_length


def _space_candidates(starts: np.ndarray, min_start: int) -> list[int]:
    """Select ascending `starts` from `min_start` on, each a preamble's length after the last."""
    selected = []
    for start in starts.tolist():
        if start >= min_start:
            selected.append(start)
            min_start = start + PREAMBLE_LENGTH
    return selected


def _compute_autocorrelation(samples: np.ndarray) -> np.ndarray:
    """Return the correlation coefficient between consecutive periods, without DC, for every
    window of PREAMBLE_LENGTH that starts on a multiple of the period."""
    periods = samples.reshape(len(samples), -1, PREAMBLE_PERIOD)
    sums = np.vecdot(np.ones(PREAMBLE_PERIOD, np.complex64), periods).astype(complex)
    energies = np.vecdot(periods, periods).real.astype(float)
    # The factor covers float32's rounding, where DC is all that there is.
    energies = (energies * (1 + 1e-5) - compute_power(sums) / PREAMBLE_PERIOD).sum(0)
    products = np.vecdot(periods[:, :-1], periods[:, 1:])
    products = (products - sums[:, :-1].conj() * sums[:, 1:] / PREAMBLE_PERIOD).sum(0)
    coefficients = products / np.sqrt(np.abs(energies[:-1] * energies[1:]) + 1e-300)
    pair_count = PREAMBLE_REPEATS - 1
    return np.convolve(coefficients, np.full(pair_count, 1 / pair_count), "valid")


def _match_preambles(
    buffer: SampleBuffer, starts: np.ndarray, carrier_offsets: np.ndarray
) -> tuple[int, Detection] | None:
    """Return the index and the detection of the first candidate that is a preamble, if any.

    A narrowband interferer makes every window a candidate, so the C candidates are one batch.
    `starts` ascend by whole periods. `carrier_offsets` are known modulo 1 / PREAMBLE_PERIOD.
    """
    period_indices = (starts[:, None] - starts[0]) // PREAMBLE_PERIOD + _REPEAT_INDICES
    periods = _read_periods(buffer, int(starts[0]), int(period_indices[-1, -1]) + 1)
    folded = _remove_carrier_offset(periods[:, period_indices], carrier_offsets).sum(2)
    spectra = scipy.fft.fft(folded).take(_SHIFTED_BINS, 2) * get_preamble_spectrum().conj()
    responses = scipy.fft.ifft(spectra, overwrite_x=True)  # [n_rx, C, shifts, delays]
    profiles = compute_power(responses).sum(0)
    peak_taps = np.sort(profiles)[..., -PEAK_TAP_COUNT:]
    peak_energies = peak_taps.sum(2)
    total_energies = profiles[np.arange(len(starts)), peak_energies.argmax(1)].sum(1)
    is_preamble = peak_energies.max(1) > MIN_PEAK_FRACTION * total_energies
    if not is_preamble.any():
        return None

    index = int(is_preamble.argmax())
    best = int(peak_energies[index].argmax())
    delay = int(profiles[index, best].argmax())
    is_peak = profiles[index, best] >= peak_taps[index, best, 0]
    response = np.roll(responses[:, index, best] * is_peak, -delay, 1)
    carrier_offset = float(carrier_offsets[index] + _BIN_SHIFTS[best] / PREAMBLE_PERIOD)
    return index, _refine_detection(buffer, int(starts[index]) + delay, carrier_offset, response)


def _refine_detection(
    buffer: SampleBuffer, start: int, carrier_offset: float, response: np.ndarray
) -> Detection:
    """Resolve `start`, which is known modulo the period, by a filter matched to `response`."""
    search_start = start - PREAMBLE_LENGTH
    periods = _read_periods(buffer, search_start, 3 * PREAMBLE_REPEATS)
    periods = _remove_carrier_offset(periods, np.array(carrier_offset))
    template = scipy.fft.ifft(scipy.fft.fft(response) * get_preamble_spectrum())
    scores = np.vecdot(template[:, None], periods).sum(0, complex)
    window = np.ones(PREAMBLE_REPEATS)
    matches = np.abs(np.convolve(scores, window, "valid"))
    # Each period within the capture costs half a match, which locates a preamble that is cut.
    counts = np.convolve(periods.any((0, 2)), window, "valid")
    first = int((matches - counts * matches.max() / (2 * PREAMBLE_REPEATS)).argmax())
    inside = slice(first, first + PREAMBLE_REPEATS)

    times = _REPEAT_INDICES - (PREAMBLE_REPEATS - 1) / 2
    aligned = scores[inside] * scores[inside].sum().conj()
    weights = np.abs(aligned) * times
    slope = float((weights * np.angle(aligned)).sum() / ((weights * times).sum() + 1e-300))
    carrier_offset += slope / (2 * np.pi * PREAMBLE_PERIOD)

    spectrum = scipy.fft.fft(periods[:, inside].sum(1)) * _get_tapered_reference()
    profile = compute_power(scipy.fft.ifft(spectrum)).sum(0)
    start = search_start + first * PREAMBLE_PERIOD
    return Detection(start, start + find_window_shift(profile), carrier_offset)


def _read_periods(buffer: SampleBuffer, start: int, period_count: int) -> np.ndarray:
    """Return complex64 [n_rx, period_count, PREAMBLE_PERIOD], without DC.

    Each period has unit energy, so that a strong signal next to a preamble cannot outweigh it.
    """
    samples = buffer.read(start, start + period_count * PREAMBLE_PERIOD)
    periods = samples.reshape(len(samples), period_count, PREAMBLE_PERIOD).astype(complex)
    periods -= periods.mean(2, keepdims=True)
    periods *= (np.vecdot(periods, periods).real.sum(0)[:, None] + 1e-300) ** -0.5
    return periods.astype(np.complex64)


def _remove_carrier_offset(periods: np.ndarray, carrier_offsets: np.ndarray) -> np.ndarray:
    """Derotate `periods` [n_rx, ..., count, PREAMBLE_PERIOD] by `carrier_offsets` [...]."""
    cycles = -carrier_offsets[..., None, None]
    period_starts = PREAMBLE_PERIOD * np.arange(periods.shape[-2])[:, None]
    within_period = compute_phasors(cycles * np.arange(PREAMBLE_PERIOD))
    return periods * compute_phasors(cycles * period_starts) * within_period


@functools.cache
def _get_tapered_reference() -> np.ndarray:
    """Return the conjugate sequence under a Hann window, which lowers a delay's sidelobes."""
    frequencies = scipy.fft.fftfreq(PREAMBLE_PERIOD)
    return get_preamble_spectrum().conj() * np.cos(np.pi * frequencies / OCCUPIED_FRACTION) ** 2
