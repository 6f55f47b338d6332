"""From a detected frame's samples to its signal field and its equalized symbols."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from hana_models.phy.waveform.ofdm.channel_estimation import (
    ChannelEstimate,
    estimate_channel,
    estimate_mean_pilots,
)
from hana_models.phy.waveform.ofdm.detection import Detection
from hana_models.phy.waveform.ofdm.equalizer import equalize_cells, remove_bias
from hana_models.phy.waveform.ofdm.numerology import (
    FFT_SIZE,
    GROUP_SYMBOLS,
    PAYLOAD_OFFSET,
    PILOT_SYMBOL_INDICES,
    PREAMBLE_LENGTH,
    PREFIX_LENGTH,
    SUBCARRIERS,
    SYMBOL_LENGTH,
    compute_phasors,
    compute_power,
    count_payload_groups,
    generate_pilots,
)
from hana_models.phy.waveform.ofdm.resource_mapping import despread_symbols, get_data_cells
from hana_models.phy.waveform.ofdm.sample_buffer import SampleBuffer
from hana_models.phy.waveform.ofdm.signal_field import SignalField, combine_repeats
from hana_models.phy.waveform.ofdm.synchronization import (
    estimate_common_phase,
    estimate_offsets,
    find_window_shift,
)

SEGMENT_GROUPS = 16  # estimated together: 60,000 samples, which stay in the cache
MAX_WINDOW_ERROR = 2.5  # in samples; beyond it a segment is demodulated again
MIN_GROUP_SNR = 0.125  # -9 dB: a group under it has no signal, as the signal field needs -4 dB
MIN_GROUP_POWER = 1e-3  # of the signal field's: the same test for a capture without noise
_BIN_FREQUENCIES = scipy.fft.fftfreq(FFT_SIZE).astype(np.float32)


@dataclass(frozen=True)
class Timing:
    """The tracking loop's state at the start of an OFDM symbol.

    Attributes:
        position: The fractional index of the symbol's first sample.
        carrier_offset: In cycles a sample.
        clock_offset: The fraction by which the transmitter's sample clock is faster.
    """

    position: float
    carrier_offset: float
    clock_offset: float

    def locate_symbols(self, indices: np.ndarray | int) -> np.ndarray:
        """Return the positions of the symbols that are `indices` after this one."""
        return self.position + np.asarray(indices) * SYMBOL_LENGTH / (1 + self.clock_offset)


@dataclass(frozen=True)
class FieldReception:
    """A demodulated signal field.

    Attributes:
        field: None if its CRC fails.
        symbols: Its QPSK symbols after combining the repeats, complex [512].
        channel: From antenna 0.
    """

    field: SignalField | None
    symbols: np.ndarray
    channel: ChannelEstimate


@dataclass(frozen=True)
class Payload:
    """A demodulated payload. Offsets and powers are means over it.

    Attributes:
        symbols: The transmitted symbols plus white noise, complex64 [n_tx, d].
        noise_covariance: Of that noise, complex [n_tx, n_tx].
        carrier_offset: In cycles a sample.
        clock_offset: As a fraction.
        snr: The power of one antenna pair's channel over the noise on a subcarrier.
        lost_fraction: Of the groups, those in which the pilots are absent.
        spectrum: The power on each FFT bin in the first segment, [FFT_SIZE].
        response: The channel at the payload's start, complex [n_rx, n_tx, FFT_SIZE].
    """

    symbols: np.ndarray
    noise_covariance: np.ndarray
    carrier_offset: float
    clock_offset: float
    snr: float
    lost_fraction: float
    spectrum: np.ndarray
    response: np.ndarray


@dataclass(frozen=True)
class _Segment:
    """The FFTs of consecutive groups, and the phase error that is known to be on them."""

    spectra: np.ndarray  # [n_rx, symbols, FFT_SIZE]
    phases: np.ndarray  # [symbols], in cycles
    lags: np.ndarray  # [symbols]: the samples by which each FFT window is late
    snr_gain: float  # of combining the prefixes, which the reported SNR excludes

    def observe_pilots(self, pilots: np.ndarray) -> np.ndarray:
        """Return the corrected pilots over the transmitted `pilots`: [G, n_rx, ACTIVE_COUNT]."""
        rows = GROUP_SYMBOLS * np.arange(len(pilots))[:, None] + PILOT_SYMBOL_INDICES
        phasors = compute_phasors(-self.phases[rows] - self.lags[rows] * SUBCARRIERS / FFT_SIZE)
        cells = rows * FFT_SIZE + SUBCARRIERS % FFT_SIZE
        received = self.spectra.reshape(len(self.spectra), -1).take(cells, 1)
        return (received * (phasors * pilots.conj())).swapaxes(0, 1).astype(complex)

    def correct_spectra(self) -> np.ndarray:
        """Return the corrected spectra by group: [n_rx, G, GROUP_SYMBOLS, FFT_SIZE]."""
        cycles = np.multiply.outer(-self.lags.astype(np.float32), _BIN_FREQUENCIES)
        cycles -= (self.phases % 1).astype(np.float32)[:, None]
        corrected = self.spectra * compute_phasors(cycles)
        return corrected.reshape(len(corrected), -1, GROUP_SYMBOLS, FFT_SIZE)


def demodulate_signal_field(buffer: SampleBuffer, detection: Detection) -> FieldReception:
    """Demodulate the group after a preamble, combining all receive antennas.

    Args:
        buffer: The capture.
        detection: The preamble.
    """
    timing = Timing(detection.window_start + PREAMBLE_LENGTH, detection.carrier_offset, 0.0)
    segment = _transform_groups(buffer, timing, 1, 0.0)
    channel = estimate_channel(segment.observe_pilots(generate_pilots(1)), 1)
    response = channel.response[0]  # [n_rx, 1, FFT_SIZE]
    weights = response.conj() / channel.total_variances[:, None, None]
    cells = get_data_cells(1)
    matched = (segment.correct_spectra()[:, 0] * weights).sum(0).take(cells)
    cell_snr = (weights * response).real.sum(0).take(cells % FFT_SIZE)
    symbols, symbol_snr = combine_repeats(matched, cell_snr)
    return FieldReception(SignalField.decode(symbols, symbol_snr), symbols, channel)


def demodulate_payload(
    buffer: SampleBuffer, detection: Detection, field: SignalField, field_channel: ChannelEstimate
) -> Payload:
    """Track, equalize and despread a payload, one segment at a time.

    Args:
        buffer: The capture.
        detection: The frame's preamble.
        field: Its signal field.
        field_channel: The channel over the signal field.
    """
    field_power = float(field_channel.signal_power[0])
    group_count = count_payload_groups(field.column_count)
    pilots = generate_pilots(1 + group_count)[1:]
    grid = np.empty((field.n_tx, group_count, GROUP_SYMBOLS, FFT_SIZE), np.complex64)
    timing = Timing(detection.window_start + PAYLOAD_OFFSET, detection.carrier_offset, 0.0)
    error_covariance = np.zeros((field.n_tx, field.n_tx), complex)
    offsets = []
    signal_power = 0.0
    noise_variance = 0.0
    lost_fraction = 0.0

    segment_count = math.ceil(group_count / SEGMENT_GROUPS)
    for index in range(segment_count):
        groups = slice(
            index * group_count // segment_count, (index + 1) * group_count // segment_count
        )
        segment_pilots = pilots[groups]
        segment, channel, measured = _synchronize(
            buffer, timing, segment_pilots, field.n_tx, field_channel.noise_variance
        )
        is_lost = channel.signal_power < np.maximum(
            MIN_GROUP_SNR * channel.residual_power, MIN_GROUP_POWER * field_power
        )
        if index == 0:
            spectrum = compute_power(segment.spectra[:, : 4 * GROUP_SYMBOLS]).mean((0, 1))
            response = channel.response[0]
        if is_lost.mean() <= 0.5:  # otherwise the measurements are of noise
            timing = measured
            offsets.append((timing.carrier_offset, timing.clock_offset))

        fraction = len(segment_pilots) / group_count
        error_covariance += fraction * equalize_cells(
            segment.correct_spectra(), channel, grid[:, groups]
        )
        signal_power += fraction * float(channel.signal_power.mean()) / field.n_tx
        noise_variance += fraction * channel.noise_variance * segment.snr_gain
        lost_fraction += fraction * float(is_lost.mean())
        next_position = timing.locate_symbols(len(segment_pilots) * GROUP_SYMBOLS)
        timing = replace(timing, position=float(next_position))

    cells = grid.reshape(field.n_tx, -1).take(get_data_cells(group_count), 1)
    biased = despread_symbols(cells, field.column_count)
    symbols, noise_covariance = remove_bias(biased, error_covariance)
    carrier_offset, clock_offset = np.mean(offsets or [(detection.carrier_offset, 0.0)], 0)
    return Payload(
        symbols=symbols,
        noise_covariance=noise_covariance,
        carrier_offset=float(carrier_offset),
        clock_offset=float(clock_offset),
        snr=signal_power / noise_variance,
        lost_fraction=lost_fraction,
        spectrum=spectrum,
        response=response,
    )


def _transform_groups(
    buffer: SampleBuffer, timing: Timing, group_count: int, noise_variance: float
) -> _Segment:
    """Remove DC and the carrier offset within each symbol, combine its prefix, and take the FFT."""
    positions = timing.locate_symbols(np.arange(group_count * GROUP_SYMBOLS)) + PREFIX_LENGTH
    starts = np.rint(positions).astype(int)
    samples = buffer.read(int(starts[0]) - PREFIX_LENGTH, int(starts[-1]) + SYMBOL_LENGTH)
    offsets = starts - starts[0]
    indices = np.arange(-PREFIX_LENGTH, SYMBOL_LENGTH)
    windows = np.empty((len(samples), len(starts), len(indices)), np.complex64)
    for antenna_windows, antenna_samples in zip(windows, samples, strict=True):
        selected = sliding_window_view(antenna_samples, len(indices))[offsets]
        np.subtract(selected, selected[:, PREFIX_LENGTH:SYMBOL_LENGTH].mean(), out=antenna_windows)
    windows *= compute_phasors(-timing.carrier_offset * indices)
    snr_gain = _combine_prefixes(windows, noise_variance) if noise_variance else 1.0
    spectra = scipy.fft.fft(windows[..., PREFIX_LENGTH:SYMBOL_LENGTH], norm="ortho")
    return _Segment(spectra, timing.carrier_offset * offsets, starts - positions, snr_gain)


def _combine_prefixes(windows: np.ndarray, noise_variance: float) -> float:
    """Average the FFT window's ends with their cyclic copies outside it (Nyquist windowing).

    A copy differs from its sample by twice the noise plus the interference of the adjacent symbol.
    Its MMSE weight is the noise over that difference's power: 1/2 where no echo reaches.

    Args:
        windows: [n_rx, symbols, samples], each with PREFIX_LENGTH samples on either side of the
            FFT window. It is modified in place.
        noise_variance: An upper estimate, on each sample.

    Returns:
        The factor by which the SNR rises.
    """
    overlap = 2 * PREFIX_LENGTH
    differences = windows[..., :overlap] - windows[..., FFT_SIZE:]
    powers = np.maximum(compute_power(differences).mean(1, keepdims=True), 1e-37)
    min_powers = sliding_window_view(powers, 4, 2).mean(3).min(2, keepdims=True)
    weights = np.minimum(np.minimum(min_powers / 2, noise_variance) / powers, 0.5)
    uncorrelated_power = 2 * compute_power(windows[..., :overlap]).mean((1, 2), keepdims=True)
    interference = (powers - min_powers) / np.maximum(
        uncorrelated_power - min_powers, 1e-3 * powers
    )
    signal_loss = float((weights * interference.clip(0, 1)).sum(2).mean()) / FFT_SIZE
    noise_loss = float(weights.sum(2).mean()) / FFT_SIZE
    differences *= weights
    windows[..., FFT_SIZE:SYMBOL_LENGTH] += differences[..., :PREFIX_LENGTH]
    windows[..., PREFIX_LENGTH:overlap] -= differences[..., PREFIX_LENGTH:]
    return (1 - signal_loss) ** 2 / (1 - noise_loss)


def _synchronize(
    buffer: SampleBuffer,
    timing: Timing,
    pilots: np.ndarray,
    n_tx: int,
    noise_variance: float,
    *,
    may_retry: bool = True,
) -> tuple[_Segment, ChannelEstimate, Timing]:
    """Measure a segment's offsets, phase and channel. Also returns the corrected `timing`."""
    segment = _transform_groups(buffer, timing, len(pilots), noise_variance)
    carrier_error, clock_error = estimate_offsets(segment.observe_pilots(pilots))
    elapsed = SYMBOL_LENGTH * np.arange(len(segment.phases))
    segment = replace(
        segment,
        phases=segment.phases + carrier_error * elapsed,
        lags=segment.lags + clock_error * elapsed,
    )
    observations = segment.observe_pilots(pilots)
    common_phase = estimate_common_phase(observations, *estimate_mean_pilots(observations, n_tx))
    segment = replace(segment, phases=segment.phases + common_phase)
    channel = estimate_channel(segment.observe_pilots(pilots), n_tx)

    shift = find_window_shift(channel.delay_profile)
    clock_offset = timing.clock_offset + clock_error
    measured = Timing(timing.position + shift, timing.carrier_offset + carrier_error, clock_offset)
    window_error = max(abs(shift), abs(shift - clock_error * elapsed[-1]))
    if may_retry and window_error > MAX_WINDOW_ERROR:
        return _synchronize(buffer, measured, pilots, n_tx, noise_variance, may_retry=False)
    return segment, channel, measured
