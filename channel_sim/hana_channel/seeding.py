"""NumPy's seeding of `default_rng((stream, seed))`, vectorized over a batch of seeds.

Seeding a generator takes three times as long as sampling a 16 x 16 matrix from it. NumPy
guarantees the algorithms of `SeedSequence` and `PCG64`, so the generators here are bit-identical.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import numpy as np

MIN_VECTORIZED_SEED_COUNT = 16
"""With fewer seeds, the array operations' fixed cost exceeds that of NumPy's own seeding."""
POOL_SIZE = 4
"""The number of 32-bit words in a `SeedSequence`'s entropy pool."""
POOL_HASH_CONSTANTS = (0x43B0D7E5, 0x931E8875)
STATE_HASH_CONSTANTS = (0x8B51F9DD, 0x58F38DED)
"""The initial key and the key multiplier of `SeedSequence`'s two hash functions."""
MIX_MULTIPLIERS = (0xCA01F9DD, 0x4973F715)
PCG64_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def iterate_generators(seeds: Sequence[int], stream: int) -> Iterator[np.random.Generator]:
    """Yield a generator in the state of `default_rng((stream, seed))` for each seed.

    The generator object is reused, so each must be consumed before the next is requested.

    Args:
        seeds: Integers in [0, 2^64).
        stream: The index of a random stream, in [0, 2^32).
    """
    if len(seeds) < MIN_VECTORIZED_SEED_COUNT:
        yield from (np.random.default_rng((stream, seed)) for seed in seeds)
        return
    generator = np.random.default_rng(0)
    for state_high, state_low, sequence_high, sequence_low in _hash_seeds(seeds, stream).tolist():
        increment = (sequence_high << 65 | sequence_low << 1 | 1) % 2**128
        state = ((state_high << 64 | state_low) + increment) * PCG64_MULTIPLIER + increment
        generator.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": state % 2**128, "inc": increment},
            "has_uint32": 0,
            "uinteger": 0,
        }
        yield generator


def _hash_seeds(seeds: Sequence[int], stream: int) -> np.ndarray:
    """Compute `SeedSequence((stream, seed)).generate_state(4, uint64)`: uint64 [B, 4]."""
    entropy = np.zeros((POOL_SIZE, len(seeds)), np.uint32)
    entropy[0] = stream
    entropy[1:3] = np.array(seeds, "<u8").view("<u4").reshape(-1, 2).T
    hash_words = _build_hash_function(*POOL_HASH_CONSTANTS)
    pool = [hash_words(words) for words in entropy]
    for source, target in permutations(range(POOL_SIZE), 2):
        mixed = MIX_MULTIPLIERS[0] * pool[target] - MIX_MULTIPLIERS[1] * hash_words(pool[source])
        pool[target] = mixed ^ mixed >> 16
    hash_words = _build_hash_function(*STATE_HASH_CONSTANTS)
    return np.stack([hash_words(words) for words in 2 * pool], 1, dtype="<u4").view("<u8")


def _build_hash_function(key: int, multiplier: int) -> Callable[[np.ndarray], np.ndarray]:
    """Build a hash function of uint32 arrays, whose key advances with each call."""

    def hash_words(words: np.ndarray) -> np.ndarray:
        nonlocal key
        keyed = words ^ key
        key = key * multiplier % 2**32
        keyed *= key
        return keyed ^ keyed >> 16

    return hash_words
