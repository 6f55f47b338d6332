"""Every frame in a capture of any length, with its measurements or the reason that it failed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from hana.settings import MAX_SYMBOLS
from hana_models.phy.waveform.ofdm.demodulator import demodulate_payload, demodulate_signal_field
from hana_models.phy.waveform.ofdm.detection import Detection, detect_preambles
from hana_models.phy.waveform.ofdm.numerology import (
    ANTENNA_COUNTS,
    PAYLOAD_OFFSET,
    PREFIX_LENGTH,
    SUBCARRIERS,
    WAVEFORM_REVISION,
    count_frame_samples,
)
from hana_models.phy.waveform.ofdm.sample_buffer import Capture, SampleBuffer
from hana_models.phy.waveform.ofdm.signal_field import SignalField
from hana_models.phy.waveform.ofdm.synchronization import MAX_CLOCK_OFFSET


class FailureReason(StrEnum):
    """Why a capture or a frame gives no output."""

    NO_FRAME = "no_frame"
    TRUNCATED = "truncated"
    SIGNAL_FIELD = "signal_field"
    UNSUPPORTED = "unsupported"
    MISSING_WEIGHTS = "missing_weights"


@dataclass(frozen=True)
class Failure:
    """A frame that gives no output, or a capture without any frame.

    Attributes:
        reason: The kind of failure.
        start: The index of the frame's first sample. None if there is no frame.
        message: One sentence for the user.
    """

    reason: FailureReason
    start: int | None
    message: str


@dataclass(frozen=True)
class FrameReport:
    """What the receiver measured of one frame. `dataclasses.asdict` gives JSON values.

    Attributes:
        start: The index of its first sample, over the strongest path.
        sample_count: Its length as transmitted.
        carrier_offset: In cycles a sample.
        clock_offset_ppm: Positive if the transmitter's sample clock is the faster.
        snr_db: The mean power of one antenna pair's channel over the noise, on a subcarrier.
        effective_snr_db: The SNR of an AWGN channel with the capacity that a stream has after
            equalization. Echoes, fading and estimation error lower it.
        lost_fraction: Of the payload, the part in which no signal was found.
    """

    start: int
    sample_count: int
    carrier_offset: float
    clock_offset_ppm: float
    snr_db: float
    effective_snr_db: float
    lost_fraction: float


@dataclass(frozen=True)
class ReceivedFrame:
    """One demodulated frame.

    Attributes:
        symbols: The transmitted symbols at their own scale plus white noise, complex64 [n_tx, d].
        noise_covariance: Of that noise, between the streams: complex [n_tx, n_tx].
        metadata: As transmitted, padded with zeros to METADATA_BYTES.
        report: The measurements.
        spectrum: The received power on each FFT bin, from -1/2 cycle a sample up: [FFT_SIZE].
        channel_response: On each of SUBCARRIERS, complex [n_rx, n_tx, ACTIVE_COUNT].
        field_symbols: The signal field's QPSK symbols after combining their repeats.
    """

    symbols: np.ndarray
    noise_covariance: np.ndarray
    metadata: bytes
    report: FrameReport
    spectrum: np.ndarray
    channel_response: np.ndarray
    field_symbols: np.ndarray


def receive_frames(capture: Capture) -> Iterator[ReceivedFrame | Failure]:
    """Find and demodulate every frame. Memory follows the longest frame, not the capture.

    Args:
        capture: Complex [n_rx, n], or [n] for one antenna, at any scale; or an iterable of
            consecutive chunks of that form and of any lengths. A memory map is read in parts.

    Yields:
        One result for each preamble, in order. A capture without any gives one Failure.

    Raises:
        InvalidInput: If the capture has another shape or dtype, or a sample that is NaN or huge.
    """
    buffer = SampleBuffer(capture)
    is_empty = True
    for detection in detect_preambles(buffer):
        is_empty = False
        yield _receive_frame(buffer, detection)
    if is_empty:
        message = (
            f"no OFDM frame was found in {buffer.sample_count:,} samples; check the frequency, "
            "the sample rate and the sample format"
        )
        yield Failure(FailureReason.NO_FRAME, None, message)


def _receive_frame(buffer: SampleBuffer, detection: Detection) -> ReceivedFrame | Failure:
    start = detection.start
    if failure := _check_length(buffer, start, start + PAYLOAD_OFFSET):
        return failure
    reception = demodulate_signal_field(buffer, detection)
    field = reception.field
    if field is None:
        field_power = float(reception.channel.signal_power[0])
        snr_db = _convert_to_db(field_power / reception.channel.noise_variance)
        message = (
            f"the signal field of the frame at sample {start:,} failed its CRC at a measured SNR "
            f"of {snr_db:.1f} dB; it needs about -3 dB and no interference"
        )
        return Failure(FailureReason.SIGNAL_FIELD, start, message)
    if failure := _check_field(field, start):
        return failure

    # The frame's length in the capture is known only once its clock offset has been measured.
    sample_count = count_frame_samples(field.column_count)
    max_drift = math.ceil(MAX_CLOCK_OFFSET * sample_count)
    if failure := _check_length(buffer, start, start + sample_count, max_drift):
        return failure
    payload = demodulate_payload(buffer, detection, field, reception.channel)
    stop = start + round(sample_count / (1 + payload.clock_offset))
    if failure := _check_length(buffer, start, stop):
        return failure

    stream_snr = 1 / np.linalg.eigvalsh(payload.noise_covariance)
    report = FrameReport(
        start=start,
        sample_count=sample_count,
        carrier_offset=payload.carrier_offset,
        clock_offset_ppm=1e6 * payload.clock_offset,
        snr_db=_convert_to_db(payload.snr),
        effective_snr_db=_convert_to_db(math.expm1(np.log1p(stream_snr).mean())),
        lost_fraction=payload.lost_fraction,
    )
    return ReceivedFrame(
        symbols=payload.symbols,
        noise_covariance=payload.noise_covariance,
        metadata=field.metadata,
        report=report,
        spectrum=np.fft.fftshift(payload.spectrum),
        channel_response=payload.response[..., SUBCARRIERS],
        field_symbols=reception.symbols,
    )


def _check_length(buffer: SampleBuffer, start: int, stop: int, slack: int = 0) -> Failure | None:
    """Return a Failure if the capture ends before `stop`, less `slack` and half a prefix."""
    available = buffer.count_available(stop)
    if available >= stop - slack - PREFIX_LENGTH // 2:
        return None
    message = (
        f"the frame at sample {start:,} is cut: the capture ends at sample {available:,}, "
        f"expected at least {stop:,}"
    )
    return Failure(FailureReason.TRUNCATED, start, message)


def _check_field(field: SignalField, start: int) -> Failure | None:
    if field.revision != WAVEFORM_REVISION:
        problem = f"waveform revision {field.revision}, expected {WAVEFORM_REVISION}"
    elif field.n_tx not in ANTENNA_COUNTS or not 0 < field.n_tx * field.column_count <= MAX_SYMBOLS:
        problem = (
            f"{field.n_tx} x {field.column_count} symbols, expected 1, 2 or 4 antennas and "
            f"1 to {MAX_SYMBOLS} symbols"
        )
    else:
        return None
    message = f"the frame at sample {start:,} has {problem}; upgrade the receiver"
    return Failure(FailureReason.UNSUPPORTED, start, message)


def _convert_to_db(ratio: float) -> float:
    return 10 * math.log10(max(ratio, 1e-6))
