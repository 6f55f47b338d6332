"""The division of a frame into blocks."""

import pytest
import torch

from hana_models.phy.blocks import FrameBlocks


@pytest.mark.parametrize("lengths", [[50], [168, 168, 168], [168, 168, 1], [168, 24]], ids=str)
def test_split_is_invertible_and_spreads_leading_columns(lengths):
    frame = torch.arange(1.0, sum(lengths) + 1).expand(2, -1)
    blocks = FrameBlocks(lengths)
    split = blocks.split_frame(frame)
    assert torch.equal(blocks.join_blocks(split), frame)
    for index, length in enumerate(lengths):
        columns = split[index, 0, :length].sort().values - lengths[0] * index
        assert columns.tolist() == list(range(1, length + 1))
    if len(lengths) > 1:
        assert split[0, 0, :12].sort().values.diff().max() < 2 * 168 / 12
