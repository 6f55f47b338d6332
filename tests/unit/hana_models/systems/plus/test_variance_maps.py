"""The sparse selection of coefficients, against a stable sort of the whole variance map."""

import numpy as np
import torch

from hana_models.systems.plus.photo.block_transform import list_strip_indices
from hana_models.systems.plus.photo.header import get_dc_variance_indices
from hana_models.systems.plus.photo.source_coder import FrameBudget
from hana_models.systems.plus.photo.variance_maps import PhotoVarianceMaps


def build_dense_map(coder, side_information):
    symbols = side_information.partition_symbols.reshape(-1, coder.tree.node_count)
    superblocks = np.empty((len(symbols), 32, 32, 3), np.uint8)
    for shape, codebook in zip(coder.tree.shapes, coder.shape_codebooks, strict=True):
        tables = codebook.levels.numpy().reshape(-1, shape.height, shape.width, 3)
        for (index, node), symbol in np.ndenumerate(symbols[:, shape.node_slice]):
            if symbol >= 0:
                corner = superblocks[index, shape.top_offsets[node] :, shape.left_offsets[node] :]
                corner[: shape.height, : shape.width] = tables[symbol]
    return np.append(superblocks, get_dc_variance_indices([side_information]))


def test_selection_matches_stable_sort_of_dense_map(codecs, photo):
    coder = codecs["hana-plus"].get_loaded_model("photos").scheme.coder
    pixels = np.stack([photo[y : y + 64, 200:296] for y in (0, 100, 200)])
    budgets = [FrameBudget(5000, 1), FrameBudget(500, None), FrameBudget(20000, 0.5)]
    encoded = coder.encode_images(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, budgets)
    maps = PhotoVarianceMaps(coder.shape_codebooks, encoded.side_information)
    min_variance_indices = np.array([60, 0, 90])
    coefficient_count = encoded.coefficients.shape[1]
    selected = maps.select_largest(min_variance_indices, coefficient_count).numpy()
    assert selected.min() >= 0 and selected.max() < coefficient_count
    tensor_indices = np.arange(coefficient_count)
    ac_indices = tensor_indices[: pixels[0].size].reshape(-1, 3072)
    ac_indices[:] = ac_indices[:, list_strip_indices(coder.tree.strip_width)]
    for index, side_information in enumerate(encoded.side_information):
        dense = build_dense_map(coder, side_information)
        count = (dense >= min_variance_indices[index]).sum()
        assert count > 10
        expected = tensor_indices[np.argsort(~dense, kind="stable")[:count]]
        assert np.array_equal(selected[index, :count], expected)
        assert np.array_equal(maps.histograms[index], np.bincount(dense, minlength=256))
