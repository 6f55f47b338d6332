"""What the restoration network is told of the header and the channel, besides the coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.hybrid.variance_codebook import VARIANCE_CODEBOOK
from hana_models.systems.plus.photo.block_partition import MIN_BLOCK_SIZE, BlockShape, PartitionTree
from hana_models.systems.plus.photo.block_transform import BlockTransform
from hana_models.systems.plus.photo.color_transform import ColorTransform, ColorTransformSet
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_SIZE
from hana_models.systems.plus.photo.variance_tables import SpectrumCodebook, cache_by_codebooks

PATCH_SIZE = MIN_BLOCK_SIZE
"""The side of the network's patches, each of which lies within one block."""
PATCHES_PER_SIDE = SUPERBLOCK_SIZE // PATCH_SIZE
"""A superblock has this many patches along a side."""
TABLE_FEATURE_COUNT = 8
"""A pixel's variance, error variance and transmitted fraction, in luma and then in chroma, and two
flags for the block size.
"""
MIN_ERROR_VARIANCE = 1e-4
"""This floor on a block's error variance is about the 8-bit quantization noise, normalized."""


@dataclass(frozen=True)
class DecoderConditioning:
    """The network's conditioning for a batch. An *entry* is one table as used by one frame."""

    block_transform: BlockTransform
    color_transform: ColorTransform
    entry_indices: Tensor  # [B, H / 4, W / 4]: the entry of each patch's block
    # [B, H / 4, W / 4]: each patch's position in its block, over all shapes
    position_indices: Tensor
    table_indices: Tensor  # [entries]: the table's index, over all shapes
    features: Tensor  # [entries, TABLE_FEATURE_COUNT]
    error_stds: Tensor  # [entries, 1]: the standard deviation of a pixel's error

    @classmethod
    def from_side_information(
        cls,
        tree: PartitionTree,
        codebooks: list[SpectrumCodebook],
        partition_symbols: np.ndarray,
        transform_sets: list[ColorTransformSet],
        error_variances: np.ndarray,
        device: torch.device,
    ) -> DecoderConditioning:
        """Build the conditioning of B images.

        Args:
            tree: The partition tree.
            codebooks: The codebook of each block shape.
            partition_symbols: The partition symbols [B, rows, columns, nodes].
            transform_sets: The color transforms of each image.
            error_variances: [B, VARIANCE_CODEBOOK_SIZE]: the error variance per variance index.
            device: The device of the codebooks and of the result.
        """
        batch_size, rows, columns, node_count = partition_symbols.shape
        constants = _get_constants(codebooks, tree)
        blocks = tree.list_blocks(partition_symbols)
        keys = (
            codebooks[0].table_count * blocks.shapes + blocks.tables
        ) * batch_size + blocks.images
        entry_keys, block_entries = np.unique(keys, return_inverse=True)
        node_entries = np.full((batch_size * rows * columns, node_count), -1)
        node_entries.put(blocks.flat_indices, block_entries)
        statistics = np.empty((*error_variances.shape, 3), np.float32)
        statistics[..., 0] = VARIANCE_CODEBOOK
        statistics[..., 1] = error_variances
        statistics[..., 2] = 1 - error_variances / VARIANCE_CODEBOOK
        device_entries, table_indices, image_indices, device_statistics = (
            copy_to_device(array, device)
            for array in (node_entries, *np.divmod(entry_keys, batch_size), statistics)
        )

        nodes, positions = ((device_entries >= 0).float() @ constants.patch_terms).long()
        entry_indices, position_indices = (
            indices.view(-1, columns, PATCHES_PER_SIDE, PATCHES_PER_SIDE)
            .transpose(1, 2)
            .reshape(batch_size, rows * PATCHES_PER_SIDE, -1)
            for indices in (device_entries.gather(1, nodes), positions)
        )
        pixel_means = torch.bmm(
            constants.histograms.index_select(0, table_indices),
            device_statistics.index_select(0, image_indices),
        ).clamp_min_(0)
        log_means = (pixel_means.flatten(1) + 1e-3).log_().div_(3).add_(1)  # of about unit size
        return cls(
            BlockTransform.from_partition(tree, partition_symbols, device),
            ColorTransform.from_transform_sets(transform_sets, device),
            entry_indices,
            position_indices,
            table_indices,
            torch.cat([log_means, constants.size_flags.index_select(0, table_indices)], 1),
            pixel_means[..., 1:2].sum(1).div_(3).add_(MIN_ERROR_VARIANCE).sqrt_(),
        )

    def analyze_pixels(self, strips: Tensor) -> Tensor:
        """Apply the color and block transforms, giving coefficients [n, 3072] in strip order.

        Args:
            strips: The RGB residual in vertical strips, [B, rows, strips, 32, strip width * 3].
        """
        return self.block_transform.analyze_pixels(self.color_transform(strips))

    def synthesize_pixels(self, coefficients: Tensor) -> Tensor:
        """Invert `analyze_pixels`.

        Args:
            coefficients: Coefficients in strip order, [B, rows, columns, 3072].
        """
        strips = self.block_transform.synthesize_pixels(coefficients)
        shape = (*coefficients.shape[:2], -1, *strips.shape[1:])
        return self.color_transform(strips, inverse=True).view(shape)


def count_patches(shape: BlockShape) -> int:
    """Return the number of patches in one block.

    Args:
        shape: The block's shape.
    """
    return shape.height * shape.width // PATCH_SIZE**2


class _Constants(NamedTuple):
    # [2, nodes, 64]: a node's index and position index at each patch that it covers, and 0 at the
    # others. They are below 256, so their sums are exact in any precision.
    patch_terms: Tensor
    histograms: Tensor  # [all tables, 2, VARIANCE_CODEBOOK_SIZE]: luma and chroma, per pixel
    size_flags: Tensor  # [all tables, 2]


@cache_by_codebooks
def _get_constants(codebooks: Sequence[SpectrumCodebook], tree: PartitionTree) -> _Constants:
    first_positions = np.cumsum([0, *map(count_patches, tree.shapes)])[tree.shape_indices]
    patch_terms = np.broadcast_arrays(
        np.arange(tree.node_count)[:, None], first_positions[:, None] + tree.patch_indices
    ) * (tree.patch_indices >= 0)
    histograms = [
        item.host_tables.luma_chroma_histograms / (item.shape.height * item.shape.width)
        for item in codebooks
    ]
    min_sides = np.repeat([min(x.height, x.width) for x in tree.shapes], codebooks[0].table_count)
    arrays = (patch_terms, np.concatenate(histograms), np.c_[min_sides == 16, min_sides <= 8])
    device = codebooks[0].levels.device
    return _Constants(*(torch.tensor(x, dtype=torch.float32, device=device) for x in arrays))
