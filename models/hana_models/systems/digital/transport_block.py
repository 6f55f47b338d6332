"""A transport block: CRC, LDPC coding, interleaving and scrambling of one payload."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from hana_models.phy.bit_loading import compute_qpsk_sinr
from hana_models.phy.fec.crc import Crc
from hana_models.phy.fec.ldpc import MAX_MESSAGE_BITS, LdpcCode, select_base_graph
from hana_models.phy.sequences import (
    GOLDEN_SECTION,
    build_stride_permutation,
    descramble_llrs,
    scramble_bits,
)

CODE_RATES = np.linspace(1 / 5, 948 / 1024, 400)
"""Candidate rates, from the lowest without repetition to the highest that 5G allows."""
TARGET_FRAME_ERROR_RATE = 0.002
"""Fraction of frames that the code may lose on a channel that matches the plan."""
CAPACITY_GAP = 0.031
DISPERSION_FACTOR = 0.9
"""The information per coded bit that a code of rate R and length n needs at error rate e is

R + 2 sqrt(R (1 - R)) (CAPACITY_GAP + DISPERSION_FACTOR Q⁻¹(e) / sqrt(n)).

Fitted to this decoder at 200 to 8,000 message bits, rates of 0.2 to 0.88, and QPSK to 256-QAM.
"""
UNEVEN_REPETITION_EFFICIENCY = 0.94
"""Fraction of the SINR that remains when some coded bits are repeated once more than others."""
MIN_MESSAGE_BITS = 24
"""One payload byte and its CRC."""
MAX_CRC16_MESSAGE_BITS = 3824
"""As in 5G, messages of up to this many bits have a CRC of 16 bits. Longer ones have 32 here."""


@dataclass(frozen=True)
class TransportBlock:
    """`codeword_count` codewords of one code, interleaved over `coded_bit_count` bits."""

    code: LdpcCode
    codeword_count: int
    coded_bit_count: int

    @classmethod
    def from_information(cls, coded_bits: int, information_per_bit: float) -> TransportBlock | None:
        """Build the largest decodable transport block, or return None if no payload byte fits.

        Args:
            coded_bits: The number of coded bits available.
            information_per_bit: Mutual information per coded bit, from 0 to 1.
        """
        rate = information_per_bit
        for _ in range(4):  # the rate sets the codewords' length, and that sets the rate
            k = max(1, int(rate * coded_bits))
            graph, count = _segment_message(coded_bits, rate)
            rate = _select_code_rate(
                information_per_bit, min(coded_bits, k / CODE_RATES[0]) / count, count
            )
        n = coded_bits // count
        k = min(int(rate * n), MAX_MESSAGE_BITS[graph])
        return cls(LdpcCode(k, n, graph), count, coded_bits) if k >= MIN_MESSAGE_BITS else None

    @classmethod
    def from_code_rate(cls, coded_bits: int, rate: float) -> TransportBlock | None:
        """Build the transport block of a fixed code rate, or return None if no payload byte fits.

        Args:
            coded_bits: The number of coded bits available.
            rate: Message bits, including the CRC, per coded bit.
        """
        graph, count = _segment_message(coded_bits, rate)
        n = coded_bits // count
        k = min(int(rate * n), MAX_MESSAGE_BITS[graph])
        return cls(LdpcCode(k, n, graph), count, coded_bits) if k >= MIN_MESSAGE_BITS else None

    @property
    def payload_capacity_bytes(self) -> int:
        """The maximum payload size."""
        return self.codeword_count * self.code.k // 8 - self._crc.byte_count

    def encode_payload(self, payload: bytes) -> np.ndarray:
        """Encode a payload to coded bits, uint8 [coded_bit_count].

        Args:
            payload: At most `payload_capacity_bytes` bytes. A shorter one is zero-padded.
        """
        body = payload + bytes(self.payload_capacity_bytes - len(payload))
        packet = np.frombuffer(self._crc.append_checksum(body), np.uint8)
        message = np.unpackbits(packet, count=self.codeword_count * self.code.k)
        bits = np.zeros(self.coded_bit_count, np.uint8)
        bits[self._build_interleaver()] = self.code.encode(message.reshape(self.codeword_count, -1))
        return scramble_bits(bits)

    def decode_payload(self, llrs: np.ndarray) -> bytes | None:
        """Decode `payload_capacity_bytes` bytes, returning None if the CRC fails.

        Args:
            llrs: Log-likelihood ratios, [coded_bit_count].
        """
        message = self.code.decode(descramble_llrs(llrs)[self._build_interleaver()])
        packet = np.packbits(message.ravel()[: message.size // 8 * 8]).tobytes()
        return self._crc.extract_body(packet)

    @property
    def _crc(self) -> Crc:
        return Crc(2 if self.codeword_count * self.code.k <= MAX_CRC16_MESSAGE_BITS else 4, "big")

    def _build_interleaver(self) -> np.ndarray:
        """Build the position of each codeword bit in the frame, [codeword_count, n].

        A golden-ratio stride spreads every part of a codeword evenly over all subchannels.
        """
        indices = build_stride_permutation(self.coded_bit_count, GOLDEN_SECTION)[
            : self.codeword_count * self.code.n
        ]
        return indices.reshape(self.codeword_count, -1)


def _segment_message(coded_bits: int, rate: float) -> tuple[int, int]:
    """Select the base graph and the codeword count for a code rate."""
    k = max(1, int(rate * coded_bits))
    # Under 1/3, the first graph would repeat bits where the second has new parity.
    graph = 2 if rate < 1 / 3 else select_base_graph(k, rate)
    return graph, -(-k // MAX_MESSAGE_BITS[graph])


def _select_code_rate(information_per_bit: float, n: float, count: int) -> float:
    """Select the highest rate for `count` codewords of `n` bits, not counting repetitions."""
    margin = CAPACITY_GAP - DISPERSION_FACTOR * NormalDist().inv_cdf(
        TARGET_FRAME_ERROR_RATE / count
    ) / math.sqrt(n)
    required_information = CODE_RATES + 2 * np.sqrt(CODE_RATES * (1 - CODE_RATES)) * margin
    if information_per_bit >= required_information[0]:
        return float(CODE_RATES[required_information <= information_per_bit].max())
    # Repetitions add their SINRs, not their information.
    return float(
        CODE_RATES[0]
        * UNEVEN_REPETITION_EFFICIENCY
        * compute_qpsk_sinr(information_per_bit)
        / compute_qpsk_sinr(required_information[0])
    )
