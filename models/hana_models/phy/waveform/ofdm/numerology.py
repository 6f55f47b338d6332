"""The OFDM frame's dimensions and known sequences, which both ends share.

A frame is a preamble, one group of signal field, and two or more groups of payload. A group is
13 OFDM symbols, in which every active subcarrier is a pilot exactly once.
"""

import functools
import math

import numpy as np

from hana_models.phy.modulation import modulate_pam
from hana_models.phy.sequences import SequenceId, generate_prbs, generate_random_words

WAVEFORM_REVISION = 1  # raise it with any change to what is transmitted
ANTENNA_COUNTS = (1, 2, 4)  # with more, each antenna's pilots would alias within the prefix

FFT_SIZE = 256
PREFIX_LENGTH = 32
SYMBOL_LENGTH = FFT_SIZE + PREFIX_LENGTH
ACTIVE_COUNT = 208  # 81% of the band, which stays inside a radio's anti-aliasing filter
OCCUPIED_FRACTION = ACTIVE_COUNT / FFT_SIZE
PILOTS_PER_SYMBOL = 16
DATA_PER_SYMBOL = ACTIVE_COUNT - PILOTS_PER_SYMBOL
GROUP_SYMBOLS = ACTIVE_COUNT // PILOTS_PER_SYMBOL
GROUP_LENGTH = GROUP_SYMBOLS * SYMBOL_LENGTH
DATA_PER_GROUP = GROUP_SYMBOLS * DATA_PER_SYMBOL
MIN_PAYLOAD_GROUPS = 2  # the offsets are measured between consecutive groups

PREAMBLE_PERIOD = 128  # not FFT_SIZE, at which lag every cyclic prefix correlates too
PREAMBLE_REPEATS = 8
PREAMBLE_LENGTH = PREAMBLE_PERIOD * PREAMBLE_REPEATS
PAYLOAD_OFFSET = PREAMBLE_LENGTH + GROUP_LENGTH

# Signed indices, ascending and without DC. As array indices they address an FFT's output.
SUBCARRIERS = np.r_[-ACTIVE_COUNT // 2 : 0, 1 : ACTIVE_COUNT // 2 + 1]
PREAMBLE_SUBCARRIERS = SUBCARRIERS[SUBCARRIERS % 2 == 0] // 2  # in an FFT of PREAMBLE_PERIOD

# For each subcarrier, the symbol of a group in which it is a pilot. The order is pseudorandom,
# since a regular one would alias a varying channel into false echoes.
PILOT_SYMBOL_INDICES = (
    generate_random_words(ACTIVE_COUNT, SequenceId.OFDM_PILOT_ORDER)
    .reshape(-1, GROUP_SYMBOLS)
    .argsort()
    .ravel()
)
_QPSK_LEVELS = modulate_pam(np.array([[0], [1]])).astype(np.float32)  # on each axis, by bit


def count_payload_groups(column_count: int) -> int:
    """Return the number of groups that hold `column_count` symbols on each antenna."""
    return max(math.ceil(column_count / DATA_PER_GROUP), MIN_PAYLOAD_GROUPS)


def count_frame_samples(column_count: int) -> int:
    """Return the length in samples of a frame of `column_count` symbols on each antenna."""
    return PAYLOAD_OFFSET + count_payload_groups(column_count) * GROUP_LENGTH


def modulate_qpsk(bits: np.ndarray) -> np.ndarray:
    """Map bits [2 n] to unit-power QPSK symbols, complex64 [n]."""
    return _QPSK_LEVELS.take(bits).view(np.complex64)


@functools.lru_cache(maxsize=8)
def generate_qpsk(count: int, sequence_id: SequenceId) -> np.ndarray:
    """Return the first `count` symbols of a known QPSK sequence, as read-only complex64."""
    symbols = modulate_qpsk(generate_prbs(2 * count, sequence_id))
    symbols.flags.writeable = False
    return symbols


def generate_pilots(group_count: int) -> np.ndarray:
    """Return the pilots of a frame's first groups, complex64 [group_count, ACTIVE_COUNT].

    Row 0 is the signal field's. No row repeats, so a capture that skips samples fails to match.
    """
    return generate_qpsk(group_count * ACTIVE_COUNT, SequenceId.OFDM_PILOTS).reshape(
        group_count, -1
    )


def get_pilot_antennas(n_tx: int) -> np.ndarray:
    """Return the antenna that sends each subcarrier's pilot, at power `n_tx`: [ACTIVE_COUNT]."""
    return SUBCARRIERS % n_tx


@functools.cache
def get_preamble_spectrum() -> np.ndarray:
    """Return the orthonormal FFT of one preamble period, at the payload's mean power."""
    spectrum = np.zeros(PREAMBLE_PERIOD, np.complex64)
    spectrum[PREAMBLE_SUBCARRIERS] = generate_qpsk(
        len(PREAMBLE_SUBCARRIERS), SequenceId.OFDM_PREAMBLE
    )
    return spectrum


def compute_phasors(cycles: np.ndarray) -> np.ndarray:
    """Return exp(2πj `cycles`) as complex64, several times faster than `np.exp` does."""
    radians = (cycles - np.rint(cycles)).astype(np.float32, copy=False) * np.float32(2 * np.pi)
    phasors = np.empty(radians.shape, np.complex64)
    phasors.real = np.cos(radians)
    phasors.imag = np.sin(radians)
    return phasors


def compute_power(values: np.ndarray) -> np.ndarray:
    """Return the squared magnitude of each of the complex `values`."""
    return np.square(np.abs(values))
