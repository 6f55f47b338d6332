"""Applying a network in bounded memory."""

import torch

from hana_models.nn.chunking import apply_in_overlapping_tiles


def test_overlapping_tiles_match_untiled_result():
    def blur(x):
        return torch.nn.functional.avg_pool2d(x.permute(0, 3, 1, 2), 5, 1, 2).permute(0, 2, 3, 1)

    x = torch.rand(2, 46, 34, 3)
    assert torch.allclose(apply_in_overlapping_tiles(blur, [x], (23, 17), 5, 1), blur(x))
