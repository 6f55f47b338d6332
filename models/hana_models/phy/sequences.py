"""Deterministic sequences that both ends share: pseudorandom bits, scramblers and interleavers.

The pseudorandom ones use a bit generator's raw output, which is stable across NumPy releases.
"""

import functools
import math
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

GOLDEN_SECTION = (3 - math.sqrt(5)) / 2
"""Stride, as a fraction of a period, whose multiples are the most evenly spaced at any count."""
CACHED_WORD_COUNT = 4096
"""Words cached per sequence, since seeding a generator costs more than a small frame's draws."""


class SequenceId(IntEnum):
    """The seed of each pseudorandom sequence. A shorter sequence is a prefix of a longer one."""

    SCRAMBLER = 0
    CHANNEL_ERRORS = 1
    INTERLEAVER = 2
    LENGTH_WORDS = 3
    SIGNS = 4
    OFDM_PREAMBLE = 16
    OFDM_PILOT_ORDER = 17
    OFDM_PILOTS = 18
    OFDM_SCRAMBLER = 19


def generate_random_words(count: int, sequence_id: SequenceId) -> np.ndarray:
    """Generate pseudorandom words, uint64 [count], which the caller must not modify.

    Args:
        count: The number of words.
        sequence_id: The sequence to read.
    """
    return (
        _get_cached_words(sequence_id)[:count]
        if count <= CACHED_WORD_COUNT
        else np.random.PCG64(sequence_id).random_raw(count)
    )


def generate_prbs(count: int, sequence_id: SequenceId) -> np.ndarray:
    """Generate pseudorandom bits, uint8 [count], which the caller must not modify.

    Args:
        count: The number of bits.
        sequence_id: The sequence to read.
    """
    return (
        _get_cached_bits(sequence_id)[:count]
        if count <= 64 * CACHED_WORD_COUNT
        else _unpack_words(generate_random_words(math.ceil(count / 64), sequence_id))[:count]
    )


def scramble_bits(bits: np.ndarray) -> np.ndarray:
    """XOR bits with the scrambling sequence, so that padding has the power of data.

    Args:
        bits: uint8 [..., n].
    """
    return bits ^ generate_prbs(bits.shape[-1], SequenceId.SCRAMBLER)


def descramble_llrs(llrs: np.ndarray) -> np.ndarray:
    """Invert `scramble_bits` on soft bits.

    Args:
        llrs: Log-likelihood ratios, [..., n].
    """
    return llrs * (1 - 2 * generate_prbs(llrs.shape[-1], SequenceId.SCRAMBLER).view(np.int8))


def scramble_columns(frame: Tensor) -> Tensor:
    """Multiply each column by a sign of the Thue-Morse sequence. This is an involution.

    Unlike random signs, these cancel the component that adjacent tiles have in common, at any tile
    length that is a power of two.

    Args:
        frame: Symbols, [..., d].
    """
    return frame * torch.from_numpy(generate_column_signs(frame.shape[-1])).to(frame.device)


def generate_column_signs(count: int) -> np.ndarray:
    """Generate the Thue-Morse sequence as signs, float32 [count].

    Args:
        count: The number of columns.
    """
    return np.where(np.bitwise_count(np.arange(count)) % 2, -1, 1).astype(np.float32)


def build_stride_permutation(count: int, stride_fraction: float) -> np.ndarray:
    """Build a permutation of range(count) with a constant stride modulo `count`.

    Args:
        count: The length of the permutation.
        stride_fraction: The stride over `count`, increased until the two are coprime.
    """
    stride = round(count * stride_fraction)
    while math.gcd(stride, count) != 1:
        stride += 1
    multiples = np.arange(count) * stride
    return multiples - multiples // count * count  # NumPy vectorizes division, but not `%`


@functools.cache
def _get_cached_words(sequence_id: SequenceId) -> np.ndarray:
    return np.random.PCG64(sequence_id).random_raw(CACHED_WORD_COUNT)


@functools.cache
def _get_cached_bits(sequence_id: SequenceId) -> np.ndarray:
    bits = _unpack_words(_get_cached_words(sequence_id))
    bits.flags.writeable = False
    return bits


def _unpack_words(words: np.ndarray) -> np.ndarray:
    return np.unpackbits(words.astype("<u8", copy=False).view(np.uint8))
