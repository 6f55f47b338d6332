import numpy as np
import pytest
import torch

from hana.settings import MAX_SEED
from hana_channel import Channel
from hana_channel.fading import RandomStream
from hana_channel.seeding import iterate_generators

SEEDS = [*range(10), 2**32 - 1, 2**32, 2**53, MAX_SEED, *(3**power for power in range(15, 39))]


@pytest.mark.parametrize("stream", RandomStream)
def test_generators_equal_numpys_for_each_seed(stream):
    for seed, generator in zip(SEEDS, iterate_generators(SEEDS, stream), strict=True):
        expected = np.random.default_rng((stream, seed))
        # An odd count of 32-bit samples leaves half a word buffered in the generator.
        assert np.array_equal(generator.random(3, np.float32), expected.random(3, np.float32))


def test_batched_draw_is_bit_identical_to_single_draws():
    options = {"error_variance": 0.1, "n_tx": 3, "n_rx": 2, "rician_k": 2}
    batched = Channel.draw(SEEDS, **options)
    expected = Channel.cat([Channel.draw([seed], **options) for seed in SEEDS])
    assert torch.equal(batched.csi.h_est, expected.csi.h_est)
    assert torch.equal(batched.noise(5)[-1:], expected[-1:].noise(5))
