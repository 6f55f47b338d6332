"""The layers that the systems share."""

from itertools import product

import torch

from hana_models.nn.layers import SwinBlock


def test_position_bias_is_indexed_by_query_minus_key_offset():
    block = SwinBlock(6, 2, 6, 3, False)
    table = block.position_bias.detach().copy_(torch.arange(50).view(2, 25)).view(2, 5, 5)
    positions = list(product(range(3), repeat=2))
    expected = [
        [[head[y - key_y + 2, x - key_x + 2] for key_y, key_x in positions] for y, x in positions]
        for head in table
    ]
    assert torch.equal(block._expand_position_bias()[0], torch.tensor(expected))
