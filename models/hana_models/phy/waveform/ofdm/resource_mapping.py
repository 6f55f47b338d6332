"""From a codec's symbols to the data cells of the OFDM grid, and back.

Symbols are scrambled, spread by a DFT in blocks of 192, and interleaved over the whole frame.
Each then meets every part of the band and of the frame, so that the equalized channel has the
white Gaussian noise that the codecs expect, whatever the echoes and the fading. All antennas share
one scrambler and one interleaver, so that a matrix between the streams commutes with both.
"""

import functools
import math

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from hana_models.phy.sequences import GOLDEN_SECTION, SequenceId, build_stride_permutation
from hana_models.phy.waveform.ofdm.numerology import (
    DATA_PER_GROUP,
    DATA_PER_SYMBOL,
    FFT_SIZE,
    GROUP_SYMBOLS,
    PILOT_SYMBOL_INDICES,
    SUBCARRIERS,
    count_payload_groups,
    generate_qpsk,
)


@functools.lru_cache(maxsize=4)
def get_data_cells(group_count: int) -> np.ndarray:
    """Return the data cells in interleaved order, as flat indices of a grid [symbols, FFT_SIZE].

    Consecutive cells go to different groups. Each group starts further along one strided order of
    its cells, so that any DATA_PER_SYMBOL consecutive cells cover the band evenly.
    """
    symbol_indices, subcarrier_indices = np.nonzero(
        np.arange(GROUP_SYMBOLS)[:, None] != PILOT_SYMBOL_INDICES
    )
    group_cells = symbol_indices * FFT_SIZE + SUBCARRIERS[subcarrier_indices] % FFT_SIZE
    order = np.tile(group_cells[build_stride_permutation(DATA_PER_GROUP, GOLDEN_SECTION)], 2)
    rotations = np.arange(group_count) * math.ceil(DATA_PER_SYMBOL / group_count) % DATA_PER_GROUP
    cells = np.ascontiguousarray(sliding_window_view(order, DATA_PER_GROUP)[rotations].T)
    cells += build_stride_permutation(group_count, GOLDEN_SECTION) * GROUP_SYMBOLS * FFT_SIZE
    return cells.ravel()


def spread_symbols(symbols: np.ndarray) -> np.ndarray:
    """Pad, scramble and spread the payload.

    Args:
        symbols: Complex [n_tx, d].

    Returns:
        Complex64 [n_tx, cells], in the order of `get_data_cells`. Padding has unit power.
    """
    n_tx, column_count = symbols.shape
    cell_count = count_payload_groups(column_count) * DATA_PER_GROUP
    scrambler = generate_qpsk(cell_count, SequenceId.OFDM_SCRAMBLER)
    padded = np.empty((n_tx, cell_count), np.complex64)
    np.multiply(symbols, scrambler[:column_count], out=padded[:, :column_count])
    for antenna in range(n_tx):  # equal padding on all antennas would form a beam
        padded[antenna, column_count:] = np.roll(scrambler[column_count:], antenna)
    blocks = padded.reshape(n_tx, -1, DATA_PER_SYMBOL)
    return scipy.fft.fft(blocks, norm="ortho", overwrite_x=True).reshape(n_tx, -1)


def despread_symbols(cells: np.ndarray, column_count: int) -> np.ndarray:
    """Invert `spread_symbols`.

    Args:
        cells: Complex64 [n_tx, cells], which is overwritten.
        column_count: d, the number of symbols on each antenna without padding.

    Returns:
        Complex64 [n_tx, d].
    """
    n_tx, cell_count = cells.shape
    blocks = cells.reshape(n_tx, -1, DATA_PER_SYMBOL)
    padded = scipy.fft.ifft(blocks, norm="ortho", overwrite_x=True).reshape(n_tx, -1)
    scrambler = generate_qpsk(cell_count, SequenceId.OFDM_SCRAMBLER)
    return padded[:, :column_count] * scrambler[:column_count].conj()
