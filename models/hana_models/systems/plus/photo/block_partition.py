"""The block partition of a superblock.

A block of h x w pixels lies at multiples of h and w. Each such position in a superblock is a
*node*, and nodes are indexed shape by shape, then row by row. A node is either a block, or is
split: into two halves if the tree has their shape, and otherwise into four quarters.

An image's *partition symbols* are int16 [rows, columns, nodes]. Each is a block's variance table
index, or `SPLIT - k` for a node's split type k, or ABSENT for a node outside the partition.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_SIZE

SPLIT = -1
ABSENT = -3
MIN_BLOCK_SIZE = 4
"""No side of a block is shorter than this, in pixels."""


@dataclass(frozen=True)
class BlockShape:
    """One shape of block, and its nodes."""

    height: int
    width: int
    node_slice: slice
    top_offsets: np.ndarray  # [nodes]: each node's offset in the superblock, in pixels
    left_offsets: np.ndarray
    # for each split type, the children of every node: [nodes, 2 or 4]
    split_children: list[np.ndarray]

    def index_values(self) -> np.ndarray:
        """Index each node's values in a flattened superblock: [nodes, height * width * 3]."""
        row_length = 3 * SUPERBLOCK_SIZE
        corners = row_length * self.top_offsets + 3 * self.left_offsets
        offsets = np.add.outer(row_length * np.arange(self.height), np.arange(3 * self.width))
        return np.add.outer(corners, offsets.ravel())


class BlockList(NamedTuple):
    """The blocks of a batch, in the order of its partition symbols. Every field is [blocks]."""

    flat_indices: np.ndarray  # into the partition symbols
    images: np.ndarray
    superblocks: np.ndarray  # within the image
    nodes: np.ndarray
    shapes: np.ndarray  # the index of the shape in the tree, and of its codebook
    tables: np.ndarray  # within the codebook


class PartitionTree:
    """The block shapes in order of decreasing area, so that a node precedes its children."""

    def __init__(self, shapes: str) -> None:
        sizes = _parse_shapes(shapes)
        counts = [SUPERBLOCK_SIZE**2 // (height * width) for height, width in sizes]
        first_nodes = dict(zip(sizes, np.cumsum([0, *counts]).tolist(), strict=False))
        self.node_count = sum(counts)
        self.shapes = [_build_shape(*size, first_nodes) for size in sizes]
        self.shape_indices = np.arange(len(sizes)).repeat(counts)  # [nodes]
        self.node_ranks = np.concatenate([np.arange(n) for n in counts])  # within their shapes
        self.strip_width = min(map(min, sizes))  # see block_transform.py
        # [nodes, 64]: each patch's index within the node, row by row, or -1 outside the node
        self.patch_indices = np.concatenate([_index_patches(shape) for shape in self.shapes])
        # [2, nodes, strips]: what each node, as a block, adds to the strips' patterns
        self._pattern_terms = np.concatenate(
            [_compute_pattern_terms(shape, self.strip_width) for shape in self.shapes], 1
        )

    def list_blocks(self, partition_symbols: np.ndarray) -> BlockList:
        """List the blocks of B images.

        Args:
            partition_symbols: The partition symbols [B, ..., nodes].
        """
        symbols = partition_symbols.reshape(len(partition_symbols), -1, self.node_count)
        flat_indices = np.flatnonzero(symbols >= 0)
        images, superblocks, nodes = np.unravel_index(flat_indices, symbols.shape)
        tables = symbols.take(flat_indices)
        return BlockList(
            flat_indices, images, superblocks, nodes, self.shape_indices[nodes], tables
        )

    def find_strip_patterns(self, partition_symbols: np.ndarray) -> np.ndarray:
        """Return the patterns of the vertical and the horizontal strips, [2, n * strips].

        Bit i of a pattern is set if a block starts i + 1 strip widths along the strip.

        Args:
            partition_symbols: The partition symbols of n superblocks, [..., nodes].
        """
        is_block = partition_symbols.reshape(-1, self.node_count) >= 0
        return (is_block.astype(np.float32) @ self._pattern_terms).reshape(2, -1).astype(np.int32)


def _compute_pattern_terms(shape: BlockShape, strip_width: int) -> np.ndarray:
    starts = np.array([shape.top_offsets, shape.left_offsets])[..., None]  # [2, nodes, 1]
    offsets = np.arange(0, SUPERBLOCK_SIZE, strip_width) - starts[::-1]
    is_crossed = (offsets >= 0) & (offsets < np.reshape([shape.width, shape.height], (2, 1, 1)))
    return np.asarray(is_crossed * (2 ** (starts // strip_width) // 2), np.float32)


def _index_patches(shape: BlockShape) -> np.ndarray:
    ys, xs = np.mgrid[:SUPERBLOCK_SIZE:MIN_BLOCK_SIZE, :SUPERBLOCK_SIZE:MIN_BLOCK_SIZE]
    ys = ys.ravel() - shape.top_offsets[:, None]
    xs = xs.ravel() - shape.left_offsets[:, None]
    is_inside = (ys >= 0) & (ys < shape.height) & (xs >= 0) & (xs < shape.width)
    return np.where(is_inside, (ys * shape.width // MIN_BLOCK_SIZE + xs) // MIN_BLOCK_SIZE, -1)


def _parse_shapes(shapes: str) -> list[tuple[int, int]]:
    tokens = str(shapes).split()
    if "32x32" not in tokens or not all(re.fullmatch("(4|8|16|32)x(4|8|16|32)", w) for w in tokens):
        raise ValueError(
            "shapes must list HEIGHTxWIDTH with sides of 4, 8, 16 or 32, and include 32x32, "
            f"got {shapes!r}"
        )
    sizes = {(int(height), int(width)) for height, width in (token.split("x") for token in tokens)}
    for h, w in sizes - {(SUPERBLOCK_SIZE, SUPERBLOCK_SIZE)}:
        if not any((h, w) in _list_child_sizes(*size, sizes) for size in sizes):
            raise ValueError(f"shapes is {shapes!r}, but no larger shape splits into {h}x{w}")
    return sorted(sizes, key=lambda size: (-size[0] * size[1], size))


def _list_child_sizes(
    height: int, width: int, sizes: set[tuple[int, int]]
) -> list[tuple[int, int]]:
    """List the (height, width) of each shape in `sizes` that the given shape splits into."""
    halves = [size for size in ((height // 2, width), (height, width // 2)) if size in sizes]
    return halves or list({(height // 2, width // 2)} & sizes)


def _build_shape(height: int, width: int, first_nodes: dict[tuple[int, int], int]) -> BlockShape:
    tops, lefts = np.mgrid[:SUPERBLOCK_SIZE:height, :SUPERBLOCK_SIZE:width].reshape(2, -1)
    splits = []
    for h, w in _list_child_sizes(height, width, set(first_nodes)):
        row_offsets, column_offsets = np.mgrid[:height:h, :width:w].reshape(2, -1)
        row = (tops[:, None] + row_offsets) // h
        column = (lefts[:, None] + column_offsets) // w
        splits.append(first_nodes[h, w] + row * (SUPERBLOCK_SIZE // w) + column)
    offset = first_nodes[height, width]
    return BlockShape(height, width, slice(offset, offset + len(tops)), tops, lefts, splits)
