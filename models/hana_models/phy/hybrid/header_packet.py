"""A short, variable-length digital packet in the first columns of K blocks.

Its coded bits, in column order, are a length word that gives the number of columns, and then the
codeword of: the payload, an end marker, zero padding and a CRC-32. Both are repeated to fill the
columns.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hana_models.phy.fec.crc import Crc
from hana_models.phy.fec.repeat_accumulate import decode_codewords, encode_codewords
from hana_models.phy.modulation import demodulate_pam, modulate_pam
from hana_models.phy.sequences import (
    SequenceId,
    descramble_llrs,
    generate_prbs,
    generate_random_words,
    scramble_bits,
)

PACKET_LENGTH_COUNT = 256
"""Number of possible packet lengths, evenly spaced up to the maximum."""
LENGTH_WORD_BITS = 64
"""Size of the length word. At its rate of 1/8 it is more robust than the codeword after it."""
FIRST_PASS_BITS = 2000
"""Bits demapped together with the length word, so that short packets need no second pass."""
END_MARKER = b"\x01"
CRC = Crc(4, "little")
OVERHEAD_BITS = LENGTH_WORD_BITS // 2 + 8 * (len(END_MARKER) + CRC.byte_count)
"""Packet overhead beyond the payload, in data bits."""
REQUIRED_SINR = 10 ** (np.array([1.6, 6.7, 11.2, 15.2, 19.5]) / 10)
"""Measured decoding thresholds of 4,000 repeat-accumulate bits, for QPSK to 1024-QAM."""
MAX_REPETITIONS = 64
"""Repetition limit for channels with no gain. A packet exceeds any frame long before it."""
_MIN_HEADROOM = np.array([0.1, 1e-9, 1e-9, 1e-9, 1e-9])
"""Floors that exclude constellations that distortion alone defeats, except repeatable QPSK."""
_ONE_HOT_BITS = np.eye(len(REQUIRED_SINR) + 1, len(REQUIRED_SINR), -1)
"""For each number of bits per axis, the selector of its entry in `REQUIRED_SINR`."""


@dataclass(frozen=True)
class HeaderBitLoading:
    """The header's bit loading on K blocks of m streams. Leading axes index candidates."""

    bits_per_axis: np.ndarray  # [..., K, m]: coded bits on each real axis; 0 is idle
    powers: np.ndarray  # [..., K, m]: with a mean of 1 in each block that carries anything
    repetition_count: np.ndarray  # [...]: copies of each coded bit, for links too weak for QPSK

    @classmethod
    def from_sinr(cls, sinr: np.ndarray, distortion: float | np.ndarray = 0.0) -> HeaderBitLoading:
        """Greedily load the bits of least incremental power, up to each block's power budget.

        Unused power becomes margin.

        Args:
            sinr: Linear SINRs at unit power, [..., K, m].
            distortion: Signal-proportional error, as a fraction of a symbol's power, [..., 1, 1].
        """
        required = REQUIRED_SINR / np.maximum(
            1 - np.multiply.outer(distortion, REQUIRED_SINR), _MIN_HEADROOM
        )
        streams = sinr.shape[-1]
        # With all of a block's power on one stream.
        max_sinr = streams * (sinr.max(-1, keepdims=True).sum(-2, keepdims=True) / sinr.shape[-2])
        repeats = np.minimum(np.ceil(required[..., 0] / max_sinr), MAX_REPETITIONS).astype(int)
        increments = required.copy()
        increments[..., 1:] -= required[..., :-1]
        costs = increments / (sinr * repeats)[..., None]
        # One row for each block, of every stream's bits. `order` has flat indices.
        rows = costs.reshape(-1, streams * len(REQUIRED_SINR))
        order = rows.argsort(kind="stable") + np.arange(0, rows.size, rows.shape[1])[:, None]
        selected = order[rows.take(order).cumsum(1) <= streams]
        bits = np.bincount(selected // len(REQUIRED_SINR), minlength=sinr.size).reshape(sinr.shape)
        powers = np.vecdot(required, _ONE_HOT_BITS[bits]) / sinr
        powers /= np.maximum(powers.sum(-1, keepdims=True) / streams, 1e-30)
        return cls(bits, powers, repeats[..., 0, 0])

    def __getitem__(self, index: int | tuple[int, ...]) -> HeaderBitLoading:
        return HeaderBitLoading(
            self.bits_per_axis[index], self.powers[index], self.repetition_count[index]
        )

    @property
    def bits_per_channel_use(self) -> np.ndarray:
        """Data bits in one column of all the blocks together: [...]."""
        return self.bits_per_axis.sum((-2, -1)) / self.repetition_count


@dataclass(frozen=True)
class HeaderPacketCodec:
    """The sizes and framing of one frame's packet of at most `max_length` columns."""

    bit_loading: HeaderBitLoading
    max_length: int

    @property
    def payload_capacity_bytes(self) -> int:
        """The maximum payload size."""
        return self.count_data_bytes(self.max_length) - len(END_MARKER) - CRC.byte_count

    @functools.cached_property
    def packet_lengths(self) -> np.ndarray:
        """The column count for each length word."""
        count = min(PACKET_LENGTH_COUNT, self.max_length)
        return np.arange(1, count + 1) * self.max_length // count

    @functools.cached_property
    def coded_bits_per_channel_use(self) -> int:
        """Coded bits in one column of all the blocks."""
        return 2 * int(self.bit_loading.bits_per_axis.sum())

    @functools.cached_property
    def repetition_count(self) -> int:
        """Copies of each coded bit."""
        return int(self.bit_loading.repetition_count)

    @property
    def first_pass_length(self) -> int:
        """The columns that are demapped to read the length word."""
        bit_count = max(LENGTH_WORD_BITS * self.repetition_count, FIRST_PASS_BITS)
        return min(-(-bit_count // self.coded_bits_per_channel_use), self.max_length)

    def get_packet_length(self, payload_bytes: int) -> int:
        """Return the number of columns that a payload occupies.

        Args:
            payload_bytes: The payload size, at most `payload_capacity_bytes`.
        """
        return int(self.packet_lengths[self._find_length_index(payload_bytes)])

    def pack_payload(self, payload: bytes) -> tuple[int, bytes]:
        """Return a packet's length index, and its data: the payload, marker, padding and CRC.

        Args:
            payload: At most `payload_capacity_bytes` bytes.
        """
        length_index = self._find_length_index(len(payload))
        body_size = self._data_byte_counts[length_index] - CRC.byte_count
        return length_index, CRC.append_checksum((payload + END_MARKER).ljust(body_size, b"\0"))

    def count_data_bytes[T: (int, np.ndarray)](self, column_count: T) -> T:
        """Count the data bytes of a packet, which is negative if its length word does not fit.

        Args:
            column_count: The packet's length.
        """
        coded_bits = column_count * self.coded_bits_per_channel_use
        return (coded_bits // self.repetition_count - LENGTH_WORD_BITS) // (2 * 8)

    @functools.cached_property
    def bit_positions(self) -> np.ndarray:
        """For each coded bit of a column: its stream among K m, its axis, and its bit there.

        The bits are interleaved, so that a weak stream's lie far apart in the codeword.
        """
        bits_per_axis = self.bit_loading.bits_per_axis.reshape(-1, 1, 1).repeat(2, 1)
        positions = np.empty((3, self.coded_bits_per_channel_use), int)
        interleaver = generate_random_words(positions.shape[1], SequenceId.INTERLEAVER).argsort()
        positions[:, interleaver] = (np.arange(len(REQUIRED_SINR)) < bits_per_axis).nonzero()
        return positions

    def _find_length_index(self, payload_bytes: int) -> int:
        required = payload_bytes + len(END_MARKER) + CRC.byte_count
        return int(self._data_byte_counts.searchsorted(required))

    @functools.cached_property
    def _data_byte_counts(self) -> np.ndarray:
        return self.count_data_bytes(self.packet_lengths)


class HeaderModem:
    """Modulator and demodulator of the packets of B frames, each with its own codec.

    The code and the constellations process the whole batch. Only the copies between a packet's
    coded bits and its columns are made frame by frame. Arrays of bits are [B, K m, 2 c, bits per
    axis] for c columns of I and Q, with the last axis slowest in memory.
    """

    def __init__(self, codecs: Sequence[HeaderPacketCodec], first_columns: np.ndarray) -> None:
        """Collect the streams' constellations and powers.

        Args:
            codecs: The codec of each frame.
            first_columns: The column at which each frame's packet starts, [B].
        """
        self._codecs = codecs
        self._first_columns: list[int] = first_columns.tolist()
        self.powers = np.array([codec.bit_loading.powers for codec in codecs])  # [B, K, m]
        self.max_end = max(self._get_end_columns([codec.max_length for codec in codecs]))
        bits_per_axis = np.array([codec.bit_loading.bits_per_axis for codec in codecs])
        # [B, K m, 1]. An idle stream counts as QPSK, of which no bit is read.
        self._bits_per_axis = np.maximum(bits_per_axis, 1).reshape(len(codecs), -1, 1)
        self._stream_powers = self.powers.reshape(self._bits_per_axis.shape)

    def modulate_payloads(self, payloads: Sequence[bytes]) -> np.ndarray:
        """Encode and modulate payloads to complex [B, K, m, columns], with zeros around a packet.

        Args:
            payloads: For each frame, at most its codec's `payload_capacity_bytes`.
        """
        length_indices, packets = zip(
            *map(HeaderPacketCodec.pack_payload, self._codecs, payloads, strict=True), strict=True
        )
        codewords = encode_codewords([np.unpackbits(np.frombuffer(x, np.uint8)) for x in packets])
        ends = self._get_end_columns(self._get_column_counts(length_indices))
        shape = (*self._bits_per_axis.shape[:2], max(ends), 2)
        bits = np.zeros((self._bits_per_axis.max(), *shape), np.uint8)
        is_in_packet = np.zeros((len(packets), 1, 2 * max(ends)))
        for index, codec in enumerate(self._codecs):
            start = self._first_columns[index]
            end = ends[index]
            bit_count = (end - start) * codec.coded_bits_per_channel_use
            parts = [_generate_length_words()[length_indices[index]]] * codec.repetition_count
            parts += [codewords[index]] * (bit_count // len(codewords[index]) + 1)
            coded = scramble_bits(np.concatenate(parts)[:bit_count])
            stream, axis, bit = codec.bit_positions
            bits[bit, index, stream, start:end, axis] = coded.reshape(end - start, -1).T
            is_in_packet[index, :, 2 * start : 2 * end] = 1
        bits = bits.reshape(*bits.shape[:3], -1).transpose(1, 2, 3, 0)
        reals = modulate_pam(bits, self._bits_per_axis)
        reals *= np.sqrt(self._stream_powers)
        reals *= is_in_packet
        return reals.view(complex).reshape(*self.powers.shape, -1)

    def demodulate_payloads(self, symbols: np.ndarray, noise: np.ndarray) -> list[bytes | None]:
        """Decode each frame's packet, returning None for those whose CRC fails.

        Args:
            symbols: Unbiased equalized symbols, complex [B, K, m, max_end].
            noise: Error variance of each stream, [B, K, m].
        """
        llrs = self._compute_llrs(symbols, noise, [x.first_pass_length for x in self._codecs])
        column_counts = self._get_column_counts(
            list(map(_decode_length_word, self._codecs, llrs, strict=True))
        )
        pairs = list(zip(self._codecs, column_counts, strict=True))
        if any(count > codec.first_pass_length for codec, count in pairs):
            llrs = self._compute_llrs(symbols, noise, column_counts)
        codewords = [_combine_codewords(*pair, x) for pair, x in zip(pairs, llrs, strict=True)]
        return [
            None if bits is None else _unpack_payload(bits)
            for bits in decode_codewords(codewords, _has_valid_crc)
        ]

    def _get_column_counts(self, length_indices: Sequence[int]) -> list[int]:
        pairs = zip(self._codecs, length_indices, strict=True)
        return [int(codec.packet_lengths[index]) for codec, index in pairs]

    def _get_end_columns(self, column_counts: list[int]) -> list[int]:
        return list(map(operator.add, self._first_columns, column_counts, strict=True))

    def _compute_llrs(
        self, symbols: np.ndarray, noise: np.ndarray, column_counts: list[int]
    ) -> list[np.ndarray]:
        """Compute the descrambled LLRs of each packet's first `column_counts` columns."""
        shape = self._bits_per_axis.shape
        aligned = np.zeros((*shape[:2], max(column_counts)), np.complex64)
        for index, count in enumerate(column_counts):
            start = self._first_columns[index]
            aligned[index, :, :count] = symbols[index, ..., start : start + count].reshape(
                -1, count
            )
        is_active = self._stream_powers > 0
        powers = np.where(is_active, self._stream_powers, 1)
        reals = aligned.view(np.float32) * (is_active / np.sqrt(powers)).astype(np.float32)
        llrs = demodulate_pam(reals, noise.reshape(shape) / powers, self._bits_per_axis)
        llrs = llrs.reshape(*aligned.shape, 2, -1)
        packets = []
        for index, codec in enumerate(self._codecs):
            stream, axis, bit = codec.bit_positions
            by_column = llrs[index, stream, : column_counts[index], axis, bit].T
            packets.append(descramble_llrs(by_column.ravel()))
        return packets


def _decode_length_word(codec: HeaderPacketCodec, llrs: np.ndarray) -> int:
    """Return a packet's most likely length index, from its leading `llrs`."""
    copies = llrs[: codec.repetition_count * LENGTH_WORD_BITS].reshape(-1, LENGTH_WORD_BITS)
    words = _generate_length_words()[: len(codec.packet_lengths)]
    return int(np.vecdot(words, copies.sum(0)).argmin())


def _combine_codewords(codec: HeaderPacketCodec, column_count: int, llrs: np.ndarray) -> np.ndarray:
    """Sum the `llrs` of the codeword's copies in a packet of `column_count` columns."""
    # A wrong length word may give a packet with no room for a CRC, which is never accepted.
    length = 2 * 8 * max(codec.count_data_bytes(column_count), 1)
    start = codec.repetition_count * LENGTH_WORD_BITS
    llrs = llrs[start : column_count * codec.coded_bits_per_channel_use]
    copies = np.zeros((len(llrs) // length + 1, length), np.float32)
    copies.ravel()[: len(llrs)] = llrs
    return np.asarray(copies.sum(0))


def _has_valid_crc(bits: np.ndarray) -> bool:
    return bool(CRC.extract_body(np.packbits(bits).tobytes()))


def _unpack_payload(bits: np.ndarray) -> bytes:
    return np.packbits(bits).tobytes()[: -CRC.byte_count].rstrip(b"\0").removesuffix(END_MARKER)


@functools.cache
def _generate_length_words() -> np.ndarray:
    """Generate the length words, [PACKET_LENGTH_COUNT, LENGTH_WORD_BITS].

    Random words of this length have nearly the optimal minimum distance.
    """
    return generate_prbs(PACKET_LENGTH_COUNT * LENGTH_WORD_BITS, SequenceId.LENGTH_WORDS).reshape(
        PACKET_LENGTH_COUNT, -1
    )
