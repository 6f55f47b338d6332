"""A rate-1/2 repeat-accumulate code of any length: an LDPC code that needs no tables.

Each of n data bits is repeated four times, under four permutations. Check j sums four of those
copies, and parity bit j is the running sum of the checks. The codeword is the data, then the
parity. With QPSK it needs about 1.6 dB at 4,000 bits, and 2.4 dB at 400.

The codewords of a batch may differ in length. The decoder joins them into one graph.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from hana_models.phy.sequences import build_stride_permutation

INTERLEAVER_STRIDES = (0.0, 2**0.5 - 1, 3**0.5 - 1.5, 7**0.5 - 2.5)
"""Stride of each permutation. Unrelated irrationals keep two bits from sharing many checks."""
REPETITION_COUNT = len(INTERLEAVER_STRIDES)
MAX_ITERATIONS = 40
"""Iteration limit. A codeword with a 3 dB margin needs only a few."""
MAX_LLR = 25
MESSAGE_DAMPING = np.float32(1 - 2e-6)
"""Together these keep the product of a bit's five likelihood ratios within float32."""
GROUP_BITS = 16384
"""Codewords are decoded together up to this many data bits, whose messages fit the cache."""


def encode_codeword(bits: np.ndarray) -> np.ndarray:
    """Encode data bits to a single codeword, uint8 [2 n].

    Args:
        bits: Data bits, uint8 [n].
    """
    return encode_codewords([bits])[0]


def decode_codeword(llrs: np.ndarray, accept: Callable[[np.ndarray], bool]) -> np.ndarray | None:
    """Decode a single codeword to its data bits, bool [n], or None.

    Args:
        llrs: Log-likelihood ratios, float32 [2 n].
        accept: As in `decode_codewords`.
    """
    return decode_codewords([llrs], accept)[0]


def encode_codewords(packets: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Encode data bits to codewords, uint8 [2 n] each.

    Args:
        packets: The data bits of each codeword, uint8 [n].
    """
    checks = (np.bitwise_xor.reduce(x.take(_build_check_indices(len(x)))) for x in packets)
    return [
        np.concatenate([bits, np.bitwise_xor.accumulate(sums)])
        for bits, sums in zip(packets, checks, strict=True)
    ]


def decode_codewords(
    llrs: Sequence[np.ndarray], accept: Callable[[np.ndarray], bool]
) -> list[np.ndarray | None]:
    """Decode by the sum-product algorithm with a flooding schedule.

    Args:
        llrs: The log-likelihood ratios of each codeword, float32 [2 n]. Positive values favor 0.
        accept: Validates a codeword's hard decisions in each iteration, typically with a CRC.

    Returns:
        For each codeword, the first accepted data bits, bool [n], or None.
    """
    group_size = max(1, 2 * GROUP_BITS // max(map(len, llrs)))
    groups = (llrs[start : start + group_size] for start in range(0, len(llrs), group_size))
    return [bits for group in groups for bits in _decode_group(group, accept)]


def _decode_group(
    llrs: Sequence[np.ndarray], accept: Callable[[np.ndarray], bool]
) -> list[np.ndarray | None]:
    """Iterate until every codeword has been accepted.

    Messages are likelihood ratios, not their logarithms, so no iteration needs tanh or log.
    """
    decoded: list[np.ndarray | None] = [None] * len(llrs)
    ends = list(itertools.accumulate(len(x) // 2 for x in llrs))
    starts = [0, *ends[:-1]]
    halves = np.concatenate([x.reshape(2, -1) for x in llrs], 1, dtype=np.float32)
    data, parity = np.exp(halves.clip(-MAX_LLR, MAX_LLR))
    edges = np.concatenate(
        [_build_check_indices(len(x) // 2) + start for x, start in zip(llrs, starts, strict=True)],
        1,
    )
    # One row per edge of a check: its data bits, its parity bit, and the previous parity bit.
    messages = np.ones((REPETITION_COUNT + 2, len(data)), np.float32)
    beliefs = messages.copy()
    posterior = data
    for _ in range(MAX_ITERATIONS):
        hard_bits = posterior < 1
        for index, bits in enumerate(decoded):
            if bits is None and accept(candidate := hard_bits[starts[index] : ends[index]]):
                decoded[index] = candidate
        if all(bits is not None for bits in decoded):
            break
        np.divide(posterior.take(edges), messages[:-2], out=beliefs[:-2])
        messages[-1, starts] = 1  # a codeword's first check has no previous parity bit
        beliefs[-2] = parity
        beliefs[-2, :-1] *= messages[-1, 1:]
        np.multiply(parity[:-1], messages[-2, :-1], out=beliefs[-1, 1:])
        soft_bits = (beliefs - 1) / (beliefs + 1)
        soft_bits += 1e-12  # an erased bit would give 0 / 0 below
        soft_bits[-1, starts] = 1  # the accumulator starts from a known 0
        product = MESSAGE_DAMPING * soft_bits.prod(0)
        messages = (soft_bits + product) / (soft_bits - product)
        posterior = data.copy()
        np.multiply.at(posterior, edges.ravel(), messages[:-2].ravel())
    return decoded


@functools.lru_cache(maxsize=16)
def _build_check_indices(count: int) -> np.ndarray:
    """Build the data bit indices [REPETITION_COUNT, count]. A permutation fills 1/4 of them."""
    permutations = np.concatenate(
        [build_stride_permutation(count, stride) for stride in INTERLEAVER_STRIDES]
    )
    return np.ascontiguousarray(permutations.reshape(count, REPETITION_COUNT).T)
