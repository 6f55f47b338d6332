"""From complex symbols to the time samples of one OFDM frame."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import scipy.fft

from hana.errors import InvalidInput
from hana.settings import require_frame_fits
from hana_models.phy.waveform.ofdm.numerology import (
    ANTENNA_COUNTS,
    FFT_SIZE,
    GROUP_SYMBOLS,
    PILOT_SYMBOL_INDICES,
    PREAMBLE_LENGTH,
    PREAMBLE_REPEATS,
    PREFIX_LENGTH,
    SUBCARRIERS,
    SYMBOL_LENGTH,
    count_frame_samples,
    count_payload_groups,
    generate_pilots,
    get_pilot_antennas,
    get_preamble_spectrum,
)
from hana_models.phy.waveform.ofdm.resource_mapping import get_data_cells, spread_symbols
from hana_models.phy.waveform.ofdm.signal_field import METADATA_BYTES, SignalField

PEAK_AMPLITUDE = 0.9  # leaves 0.9 dB for the overshoot of a radio's interpolation filter
MAX_SYMBOL_POWER = 2.0  # the pilots have power 1, and the equalizer assumes that of the data


@dataclass(frozen=True)
class Transmission:
    """One frame, ready for a radio.

    Attributes:
        samples: Complex64 [n_tx, n]. The largest magnitude is PEAK_AMPLITUDE.
        column_count: d, the number of payload symbols on each antenna.
        symbol_power: What the peak normalization made of a unit-power symbol. White noise of
            this variance on each sample is an SNR of 0 dB.
    """

    samples: np.ndarray
    column_count: int
    symbol_power: float

    @property
    def overhead(self) -> float:
        """The samples beyond one for each payload symbol, as a fraction of the latter."""
        return self.samples.shape[1] / self.column_count - 1

    @property
    def mean_power(self) -> float:
        """The mean power of a sample, over all antennas."""
        return float(np.square(np.abs(self.samples)).mean(dtype=np.float64))

    @property
    def papr_db(self) -> float:
        """The largest sample power over `mean_power`."""
        return 10 * math.log10(PEAK_AMPLITUDE**2 / self.mean_power)


def modulate_frame(symbols: np.ndarray, metadata: bytes = b"") -> Transmission:
    """Build one frame.

    Args:
        symbols: Complex [n_tx, d], at a mean power of about 1. n_tx is 1, 2 or 4.
        metadata: Up to METADATA_BYTES, which the signal field carries.

    Returns:
        The samples, scaled to their peak and never clipped.

    Raises:
        InvalidInput: If an argument is outside those limits.
    """
    _validate_arguments(symbols, metadata)
    n_tx, column_count = symbols.shape
    grid = _build_grid(symbols, SignalField(n_tx, column_count, metadata))
    bodies = scipy.fft.ifft(grid, norm="ortho", overwrite_x=True)
    preamble = _get_preamble()
    gain = PEAK_AMPLITUDE / max(float(np.abs(bodies).max()), float(np.abs(preamble).max()))

    samples = np.empty((n_tx, count_frame_samples(column_count)), np.complex64)
    samples[0, :PREAMBLE_LENGTH] = preamble
    samples[1:, :PREAMBLE_LENGTH] = 0
    ofdm_symbols = samples[:, PREAMBLE_LENGTH:].reshape(n_tx, -1, SYMBOL_LENGTH, copy=False)
    ofdm_symbols[..., :PREFIX_LENGTH] = bodies[..., -PREFIX_LENGTH:]
    ofdm_symbols[..., PREFIX_LENGTH:] = bodies
    samples.view(np.float32)[:] *= gain
    return Transmission(samples, column_count, gain**2)


def validate_antenna_count(name: str, count: int) -> None:
    """Raise InvalidInput, naming the parameter `name`, unless the waveform has `count` antennas."""
    if count not in ANTENNA_COUNTS:
        raise InvalidInput(f"{name} is {count}, expected 1, 2 or 4 for the OFDM waveform")


def _build_grid(symbols: np.ndarray, field: SignalField) -> np.ndarray:
    """Return [n_tx, OFDM symbols, FFT_SIZE]. Antenna 0 alone sends the signal field."""
    group_count = count_payload_groups(field.column_count)
    grid = np.zeros((field.n_tx, 1 + group_count, GROUP_SYMBOLS, FFT_SIZE), np.complex64)
    pilots = generate_pilots(1 + group_count)
    grid[0, 0, PILOT_SYMBOL_INDICES, SUBCARRIERS] = pilots[0]
    grid[0, 0].ravel()[get_data_cells(1)] = field.modulate()

    payload_pilots = pilots[1:].T * math.sqrt(field.n_tx)
    grid[get_pilot_antennas(field.n_tx), 1:, PILOT_SYMBOL_INDICES, SUBCARRIERS] = payload_pilots
    for antenna_grid, cells in zip(grid, spread_symbols(symbols), strict=True):
        antenna_grid[1:].ravel()[get_data_cells(group_count)] = cells
    return grid.reshape(field.n_tx, -1, FFT_SIZE)


@functools.cache
def _get_preamble() -> np.ndarray:
    return np.tile(scipy.fft.ifft(get_preamble_spectrum(), norm="ortho"), PREAMBLE_REPEATS)


def _validate_arguments(symbols: np.ndarray, metadata: bytes) -> None:
    if not isinstance(symbols, np.ndarray):
        raise InvalidInput(f"symbols is a {type(symbols).__name__}, expected a NumPy array")
    if symbols.ndim != 2 or not symbols.size or symbols.dtype.kind != "c":
        raise InvalidInput(
            f"symbols is {symbols.dtype} {list(symbols.shape)}, expected complex [n_tx, d], d > 0"
        )
    validate_antenna_count("symbols.shape[0]", len(symbols))
    require_frame_fits(*symbols.shape)
    power = float(np.square(np.abs(symbols)).mean())
    if not power <= MAX_SYMBOL_POWER:
        raise InvalidInput(
            f"symbols has a mean power of {power:.4g}, expected about 1 and at most "
            f"{MAX_SYMBOL_POWER:g}"
        )
    if len(metadata) > METADATA_BYTES:
        raise InvalidInput(f"metadata has {len(metadata)} bytes, expected at most {METADATA_BYTES}")
