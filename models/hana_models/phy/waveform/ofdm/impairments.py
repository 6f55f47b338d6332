"""A simulated pair of radios and the channel between them, on time samples."""

import cmath
import functools
import math
from dataclasses import dataclass

import numpy as np
import scipy.fft  # scipy.ndimage loads on first use, so an evaluation without the modem skips it
import torch

from hana.errors import InvalidInput
from hana.settings import SNR_RANGE_DB, require_range
from hana_channel.mimo import clip_amplitude
from hana_models.phy.waveform.ofdm.numerology import compute_phasors, compute_power
from hana_models.phy.waveform.ofdm.transmitter import Transmission

TAIL_LENGTH = 64  # samples of the capture after the last echo
ADC_FULL_SCALE = 4.0  # in standard deviations of I or Q, as a gain control would set it
OVERSAMPLING = 4  # before cubic interpolation, whose error is then under -70 dB
LOWPASS_RADIUS = 16 * OVERSAMPLING  # in taps, at the oversampled rate
MAX_DELAY = 1e7


@dataclass(frozen=True)
class Echo:
    """One further path.

    Attributes:
        delay: After the direct path, in samples. It may be fractional.
        gain_db: Relative to the direct path.
        phase_deg: Relative to the direct path. None draws it for each antenna pair.
    """

    delay: float
    gain_db: float
    phase_deg: float | None = None

    def __post_init__(self) -> None:
        _validate_range("an echo's delay", self.delay, 0, MAX_DELAY)
        _validate_range("an echo's gain_db", self.gain_db, -200, 200)
        _validate_range("an echo's phase_deg", self.phase_deg, -360, 360)


@dataclass(frozen=True)
class Impairments:
    """What happens to a frame between the two ends. The defaults leave it unchanged.

    Attributes:
        snr_db: A unit-power symbol over the noise on its subcarrier. On one antenna, that is the
            mean received power over the noise within the occupied 208/256 of the band.
        delay: In samples. It may be fractional.
        gain_db: Of the receiver, on signal and noise alike.
        phase_deg: Of the carrier. None draws it.
        carrier_offset: In cycles a sample.
        clock_offset_ppm: Positive if the transmitter's sample clock is the faster.
        echoes: Further paths. All paths together keep a mean power gain of 1.
        dc_db: The receiver's DC offset, relative to the received signal's mean power.
        clip_db: The amplifier's limit on the magnitude, over the mean power. The power that it
            removes is lost, and the noise stays as it is.
        sample_bits: The resolution of I and Q in both converters.
    """

    snr_db: float | None = None
    delay: float = 0.0
    gain_db: float = 0.0
    phase_deg: float | None = 0.0
    carrier_offset: float = 0.0
    clock_offset_ppm: float = 0.0
    echoes: tuple[Echo, ...] = ()
    dc_db: float | None = None
    clip_db: float | None = None
    sample_bits: int | None = None

    def __post_init__(self) -> None:
        _validate_range("snr_db", self.snr_db, *SNR_RANGE_DB)
        _validate_range("delay", self.delay, 0, MAX_DELAY)
        _validate_range("gain_db", self.gain_db, -200, 200)
        _validate_range("phase_deg", self.phase_deg, -360, 360)
        _validate_range("carrier_offset", self.carrier_offset, -0.5, 0.5)
        _validate_range("clock_offset_ppm", self.clock_offset_ppm, -10_000, 10_000)
        _validate_range("dc_db", self.dc_db, -200, 60)
        _validate_range("clip_db", self.clip_db, -40, 100)
        _validate_range("sample_bits", self.sample_bits, 2, 24)


def simulate_capture(
    transmission: Transmission,
    impairments: Impairments,
    generator: np.random.Generator,
    matrix: np.ndarray | None = None,
) -> np.ndarray:
    """Simulate what a receiver records of one frame.

    Args:
        transmission: The frame.
        impairments: The radios and the paths.
        generator: For the noise and the phases that are drawn.
        matrix: The direct path's gains, complex [n_rx, n_tx]. The default is the identity.

    Returns:
        Complex64 [n_rx, n], from the moment of transmission until after the last echo.

    Raises:
        InvalidInput: If `matrix` has another shape, or an entry that is not finite.
    """
    samples = transmission.samples
    matrix = np.eye(len(samples)) if matrix is None else np.asarray(matrix)
    if matrix.ndim != 2 or matrix.shape[1] != len(samples) or not np.isfinite(matrix).all():
        raise InvalidInput(
            f"matrix has shape {list(matrix.shape)}, expected finite [n_rx, {len(samples)}]"
        )
    if impairments.sample_bits:
        samples = _quantize(samples, 1.0, impairments.sample_bits)
    if impairments.clip_db is not None:
        power = torch.tensor([transmission.mean_power], device="cpu")
        samples = clip_amplitude(torch.from_numpy(samples)[None], power, impairments.clip_db)[
            0
        ].numpy()

    capture = _propagate(samples, impairments, matrix, generator)
    phase = float(_draw_phases(impairments.phase_deg, (), generator))
    capture *= compute_phasors(phase + impairments.carrier_offset * np.arange(capture.shape[1]))

    signal_power = transmission.mean_power * float(compute_power(matrix).sum(1).mean())
    total_power = signal_power
    if impairments.snr_db is not None:
        noise_variance = transmission.symbol_power * 10 ** (-impairments.snr_db / 10)
        noise = generator.standard_normal((len(capture), 2 * capture.shape[1]), np.float32)
        capture += math.sqrt(noise_variance / 2) * noise.view(np.complex64)
        total_power += noise_variance
    if impairments.dc_db is not None:
        dc_power = signal_power * 10 ** (impairments.dc_db / 10)
        capture += cmath.rect(math.sqrt(dc_power), generator.uniform(0, 2 * math.pi))
        total_power += dc_power
    if impairments.sample_bits and total_power:
        full_scale = ADC_FULL_SCALE * math.sqrt(total_power / 2)
        capture = _quantize(capture, full_scale, impairments.sample_bits)
    return capture * 10 ** (impairments.gain_db / 20)


def _propagate(
    samples: np.ndarray,
    impairments: Impairments,
    matrix: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """Sum the paths, as the receiver's clock samples them: complex64 [n_rx, n]."""
    paths = (Echo(0.0, 0.0, 0.0), *impairments.echoes)
    total_gain = sum(10 ** (path.gain_db / 10) for path in paths)
    rate = 1 + 1e-6 * impairments.clock_offset_ppm
    duration = (samples.shape[1] + max(path.delay for path in paths)) / rate
    length = math.ceil(impairments.delay + duration) + TAIL_LENGTH
    times = (np.arange(length) - impairments.delay) * rate

    splines = _compute_spline_coefficients(np.pad(samples, ((0, 0), (TAIL_LENGTH, TAIL_LENGTH))))

    capture = np.zeros((len(matrix), length), np.complex64)
    for path in paths:
        gains = matrix * compute_phasors(_draw_phases(path.phase_deg, matrix.shape, generator))
        gains *= math.sqrt(10 ** (path.gain_db / 10) / total_gain)
        coordinates = [(times - path.delay + TAIL_LENGTH) * OVERSAMPLING]
        for antenna_gains, spline in zip(gains.T, splines, strict=True):
            delayed = scipy.ndimage.map_coordinates(spline, coordinates, prefilter=False)
            capture += antenna_gains[:, None] * delayed
    return capture


def _compute_spline_coefficients(samples: np.ndarray) -> np.ndarray:
    """Oversample complex [n_tx, n], which has TAIL_LENGTH zeros at each end, for a cubic spline.

    The lowpass filter and the spline's prefilter are one circular convolution.
    """
    length = scipy.fft.next_fast_len(samples.shape[1])
    spectra = np.tile(scipy.fft.fft(samples, length), OVERSAMPLING)
    spectra *= _compute_interpolation_response(OVERSAMPLING * length)
    return scipy.fft.ifft(spectra, overwrite_x=True)


@functools.lru_cache(maxsize=1)
def _compute_interpolation_response(length: int) -> np.ndarray:
    """Compute the frequency response on `length` bins at the oversampled rate, float32."""
    # The filter passes the occupied band, to 0.41 cycles a sample, and stops its images from 0.59.
    offsets = np.arange(-LOWPASS_RADIUS, LOWPASS_RADIUS + 1)
    lowpass = np.zeros(length)
    lowpass[offsets] = np.sinc(offsets / OVERSAMPLING) * np.kaiser(len(offsets), 8.0)
    response = scipy.fft.fft(lowpass).real * (OVERSAMPLING / lowpass.sum())
    spline_response = (2 + np.cos(2 * np.pi * scipy.fft.fftfreq(length))) / 3
    return (response / spline_response).astype(np.float32)


def _draw_phases(
    phase_deg: float | None, shape: tuple[int, ...], generator: np.random.Generator
) -> np.ndarray:
    """Return `phase_deg` in cycles, or uniform draws if it is None."""
    return generator.uniform(size=shape) if phase_deg is None else np.full(shape, phase_deg / 360)


def _quantize(samples: np.ndarray, full_scale: float, bit_count: int) -> np.ndarray:
    max_level = 2 ** (bit_count - 1) - 1
    step = full_scale / max_level
    levels = np.rint(samples.view(np.float32) / step).clip(-max_level - 1, max_level)
    return (levels * step).view(np.complex64)


def _validate_range(name: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None:
        require_range(name, value, minimum, maximum)
