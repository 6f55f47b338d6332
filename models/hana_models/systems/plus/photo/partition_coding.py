"""Range coding of the block partition and its table indices, with contexts from adjacent blocks.

The superblocks are visited row by row, and each one's nodes depth first. A node's symbol is a table
index or, after those, a split type. Its context is the mean activity class of the blocks at both
ends of its left and top edges. Each symbol decides the next context, so this is a Python loop over
every node, and everything else is tabulated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from constriction import stream

from hana_models.systems.plus.photo.block_partition import SPLIT, PartitionTree
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_SIZE
from hana_models.systems.plus.photo.variance_tables import (
    CONTEXT_COUNT,
    SpectrumCodebook,
    cache_by_codebooks,
)

BORDER_ACTIVITY_CLASS = 4
"""Neighbors outside the image are assumed to have this activity class."""
_CONTEXTS = [(activity_sum + 2) // 4 for activity_sum in range(4 * CONTEXT_COUNT - 3)]
"""The context for each sum of four activity classes."""


class PartitionCoder:
    """The entropy coder of partition symbols, for one state of the codebooks."""

    def __init__(self, codebooks: Sequence[SpectrumCodebook], tree: PartitionTree) -> None:
        """Tabulate the nodes.

        Args:
            codebooks: The codebook of each block shape.
            tree: The partition tree.
        """
        host_tables = [codebook.host_tables for codebook in codebooks]
        unit = tree.strip_width  # of the edges
        self._border = [BORDER_ACTIVITY_CLASS] * (SUPERBLOCK_SIZE // unit)
        self._table_count = codebooks[0].table_count
        # By shape index, then by the sum of the four activity classes.
        self._models = [[tables.entropy_models[x] for x in _CONTEXTS] for tables in host_tables]
        # Plain tuples, which unpack faster than named ones. `_traverse_nodes` names their fields.
        nodes: dict[int, tuple[Any, ...]] = {}
        for shape_index, shape in reversed(list(enumerate(tree.shapes))):
            height = shape.height // unit
            width = shape.width // unit
            activities = host_tables[shape_index].activity_classes
            edge_values = [[_fill_edge(x, size) for x in activities] for size in (height, width)]
            corners = np.transpose([shape.top_offsets, shape.left_offsets]) // unit
            for offset, (y, x) in enumerate(corners.tolist()):
                node = shape.node_slice.start + offset
                ends = y, y + height - 1, x, x + width - 1
                edges = slice(y, y + height), slice(x, x + width)
                splits = [[nodes[i] for i in split[offset, ::-1]] for split in shape.split_children]
                nodes[node] = (node, shape_index, *ends, *edges, *edge_values, splits)
        self._root = nodes[0]

    def encode_partition(
        self, encoder: stream.queue.RangeEncoder, partition_symbols: np.ndarray
    ) -> None:
        """Append a partition to the range-coded data.

        Args:
            encoder: The range encoder.
            partition_symbols: The partition symbols [rows, columns, nodes].
        """
        self._traverse_nodes(partition_symbols, self._models, encode=encoder.encode)

    def decode_partition_(
        self, decoder: stream.queue.RangeDecoder, partition_symbols: np.ndarray
    ) -> None:
        """Invert `encode_partition` in place.

        Args:
            decoder: The range decoder.
            partition_symbols: Contiguous [rows, columns, nodes], in which the coded nodes are set.

        Raises:
            IndexError: If the data splits a shape that has no such split type.
            AssertionError: If the range decoder rejects the data.
        """
        self._traverse_nodes(partition_symbols, self._models, decode=decoder.decode)

    def visit_symbols(
        self, partition_symbols: np.ndarray, visitor: Callable[[int, int, int], object]
    ) -> None:
        """Call `visitor` for each entropy-coded symbol, in the header's order.

        Args:
            partition_symbols: The partition symbols [rows, columns, nodes].
            visitor: A function of the shape index, the context and the symbol.
        """
        labels = [[(index, x) for x in _CONTEXTS] for index in range(len(self._models))]
        self._traverse_nodes(
            partition_symbols, labels, encode=lambda symbol, x: visitor(x[0], x[1], symbol)
        )

    def _traverse_nodes(
        self,
        partition_symbols: np.ndarray,
        models: list[list[Any]],
        encode: Any = None,
        decode: Any = None,
    ) -> None:
        """Call `encode(symbol, model)` for each node, or set its symbol to `decode(model)`."""
        _, column_count, node_count = partition_symbols.shape
        symbols = partition_symbols.ravel().data
        table_count = self._table_count
        # A split's partition symbol and its coded symbol add up to this.
        split_sum = table_count + SPLIT
        # The activity classes along the last coded edges.
        above_edges = [self._border.copy() for _ in range(column_count)]
        stack: list[tuple[Any, ...]] = []
        for row_start in range(0, len(symbols), column_count * node_count):
            left = self._border.copy()
            for column, above in enumerate(above_edges):
                offset = row_start + column * node_count
                stack.append(self._root)
                while stack:
                    node, shape, y0, y1, x0, x1, ys, xs, y_values, x_values, splits = stack.pop()
                    model = models[shape][left[y0] + left[y1] + above[x0] + above[x1]]
                    if decode:
                        symbol = decode(model)
                        symbols[offset + node] = (
                            symbol if symbol < table_count else split_sum - symbol
                        )
                    else:
                        symbol = symbols[offset + node]
                        symbol = symbol if symbol >= 0 else split_sum - symbol
                        encode(symbol, model)
                    if symbol < table_count:
                        left[ys] = y_values[symbol]
                        above[xs] = x_values[symbol]
                    else:
                        stack += splits[symbol - table_count]


@functools.cache
def _fill_edge(activity_class: int, length: int) -> tuple[int, ...]:
    """Return an edge's values. The tables share them, so that they stay in the CPU's cache."""
    return (activity_class,) * length


get_partition_coder = cache_by_codebooks(PartitionCoder)
