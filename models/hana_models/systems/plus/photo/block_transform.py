"""The block DCTs of a partition, as two matrix products whose shapes do not depend on it.

A superblock is cut into *strips* as wide as the shortest side of any block. Within a vertical
strip, all columns cross the same block edges, so their DCTs are one block-diagonal matrix, which
the strip's *pattern* of edges selects. The horizontal strips follow in the same way. The colors are
left to `color_transform.py`.

In *frame order*, [32, 32, 3], a block's coefficients replace its pixels: vertical frequency runs
down the block, and horizontal frequency across it. The tables and the frame's sort use that order.
Tensors hold the same values as the products give them, in *strip order*: [strips, 3, strip width,
32].
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hana_models.nn.dct import build_dct_matrix
from hana_models.nn.layers import apply_linear
from hana_models.phy.device_arrays import copy_to_device
from hana_models.systems.plus.photo.block_partition import PartitionTree
from hana_models.systems.plus.photo.superblocks import (
    SUPERBLOCK_LENGTH,
    SUPERBLOCK_SIZE,
    permute_rows,
)


@dataclass(frozen=True)
class BlockTransform:
    """The spatial DCTs of n superblocks. It holds only tensors and a number, to be picklable."""

    strip_width: int
    vertical_patterns: Tensor  # [n * strips]
    horizontal_patterns: Tensor

    @classmethod
    def from_partition(
        cls, tree: PartitionTree, partition_symbols: np.ndarray, device: torch.device
    ) -> BlockTransform:
        """Build the transform.

        Args:
            tree: The partition tree.
            partition_symbols: The partition symbols [..., nodes].
            device: The device of the result.
        """
        patterns = copy_to_device(tree.find_strip_patterns(partition_symbols), device)
        return cls(tree.strip_width, *patterns.unbind())

    def analyze_pixels(self, strips: Tensor) -> Tensor:
        """Transform pixels to coefficients in strip order, [n, 3072].

        Args:
            strips: The result of `cut_into_strips`, in any shape.
        """
        width = self.strip_width
        spectra = self._transform_strips(strips, self.vertical_patterns)  # [n, x, color, v]
        strips = permute_rows(
            spectra, (3 * SUPERBLOCK_SIZE, SUPERBLOCK_SIZE // width, width), (1, 0)
        )
        return self._transform_strips(strips, self.horizontal_patterns).view(-1, SUPERBLOCK_LENGTH)

    def synthesize_pixels(self, coefficients: Tensor) -> Tensor:
        """Invert `analyze_pixels`, giving vertical strips [n * strips, 32, strip width * 3].

        Args:
            coefficients: Coefficients in strip order, [..., 3072].
        """
        width = self.strip_width
        strips = self._transform_strips(coefficients, self.horizontal_patterns, inverse=True)
        spectra = permute_rows(
            strips, (SUPERBLOCK_SIZE // width, 3 * SUPERBLOCK_SIZE, width), (1, 0)
        )
        return self._transform_strips(spectra, self.vertical_patterns, inverse=True)

    def _transform_strips(self, values: Tensor, patterns: Tensor, inverse: bool = False) -> Tensor:
        """Map strips [32 positions, k] to their spectra [k, 32 frequencies], or back."""
        table = _build_pattern_matrices(self.strip_width, values.device, values.dtype)
        matrices = table.index_select(0, patterns)
        if inverse:
            return torch.bmm(matrices, values.reshape(len(patterns), -1, SUPERBLOCK_SIZE).mT)
        return torch.bmm(values.view(len(patterns), SUPERBLOCK_SIZE, -1).mT, matrices)


def cut_into_strips(superblocks: Tensor, strip_width: int) -> Tensor:
    """Rearrange pixels into vertical strips, [n, strips * 32, strip width * 3].

    Args:
        superblocks: Superblocks [..., 32, 32, 3].
        strip_width: The strip width in pixels.
    """
    shape = (SUPERBLOCK_SIZE, SUPERBLOCK_SIZE // strip_width, 3 * strip_width)
    return permute_rows(superblocks, shape, (1, 0))


@functools.cache
@torch.inference_mode(False)
def _build_pattern_matrices(strip_width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Build the block-diagonal DCT [position, frequency] of every pattern."""
    inner_edges = range(strip_width, SUPERBLOCK_SIZE, strip_width)
    matrices = []
    for pattern in range(2 ** len(inner_edges)):
        edges = [edge for bit, edge in enumerate(inner_edges) if pattern >> bit & 1]
        sizes = np.diff([0, *edges, SUPERBLOCK_SIZE]).tolist()
        blocks = (build_dct_matrix(size, torch.device("cpu")).T for size in sizes)
        matrices.append(torch.block_diag(*blocks))
    return torch.stack(matrices).to(device, dtype)


def list_strip_indices(strip_width: int) -> np.ndarray:
    """List the index in strip order of each coefficient in frame order, [3072].

    Args:
        strip_width: The strip width in pixels.
    """
    indices = np.arange(SUPERBLOCK_LENGTH).reshape(-1, 3, strip_width, SUPERBLOCK_SIZE)
    return np.moveaxis(indices, 1, 3).ravel()


def apply_block_dct(blocks: Tensor) -> Tensor:
    """Apply the spatial DCT and the fixed color axes to blocks of one shape, in frame order.

    Args:
        blocks: Blocks [height, n, width * 3]. In this layout, each axis takes one matrix product.
    """
    vertical_dct = build_dct_matrix(len(blocks), blocks.device, blocks.dtype)
    horizontal_dct = build_dct_matrix(
        blocks.shape[2] // 3, blocks.device, blocks.dtype, with_colors=True
    )
    return apply_linear((vertical_dct @ blocks.flatten(1)).view(blocks.shape), horizontal_dct)
