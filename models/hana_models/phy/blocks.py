"""Division of a frame into blocks, each with its own CSI.

Shapes use K blocks, m streams, d columns (channel uses) in total, and L columns in the longest
block. A flat-fading frame is one block. Tensors may have leading batch axes.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.sequences import (
    GOLDEN_SECTION,
    build_stride_permutation,
    generate_column_signs,
)

MIN_DC_NULL_COLUMNS = 8
"""Shortest block that reserves a column for a DC null. Shorter ones would lose over 0.3 dB."""


class FrameBlocks:
    """The mapping between a frame [m, d] and its blocks [K, m, L].

    The channel varies within a block, so the columns are permuted such that every prefix is spread
    over the whole block. Leading pilots then measure the block's mean channel.

    Radios remove or corrupt DC. With `is_dc_free` the columns are scrambled, and a Householder
    reflection swaps the DC direction with one null column. The block then has zero mean, and a DC
    offset affects only that column. `lengths` and `max_length` exclude the null column.
    """

    def __init__(self, lengths: Sequence[int], is_dc_free: bool = False) -> None:
        """Initialize the mapping.

        Args:
            lengths: Columns in each block. Only the last may be shorter than the first.
            is_dc_free: Whether blocks reserve a DC null.
        """
        self._is_dc_free = is_dc_free
        self._full_lengths = np.array(lengths)
        self._has_null = self._is_dc_free & (self._full_lengths >= MIN_DC_NULL_COLUMNS)
        self.lengths = self._full_lengths - self._has_null
        self.column_count = sum(lengths)
        self.max_length = int(self.lengths[0])

    def __len__(self) -> int:
        return len(self.lengths)

    def split_frame(self, frame: Tensor) -> Tensor:
        """Split a frame into blocks [K, m, L], zero-padding a short last block.

        Args:
            frame: Symbols, [m, d].
        """
        blocks = self._gather_blocks(frame)
        if not self._is_dc_free:
            return blocks
        gains = copy_to_device(self._column_gains[1], frame.device)
        return self._reflect_dc(blocks)[..., : self.max_length] * gains

    def gather_columns(self, values: Tensor) -> Tensor:
        """Reorder per-column values to [K, n, L], in the order of `split_frame`.

        Args:
            values: Values such as column positions, [n, d].
        """
        return self._gather_blocks(values)[..., : self.max_length]

    def join_blocks(self, blocks: Tensor) -> Tensor:
        """Invert `split_frame`, returning the frame [m, d].

        Args:
            blocks: Symbols, [K, m, L].
        """
        if self._is_dc_free:
            scrambled = blocks * copy_to_device(self._column_gains[0], blocks.device)
            blocks = self._reflect_dc(F.pad(scrambled, (0, int(self._has_null[0]))))
        if len(self) == 1:
            return blocks.squeeze(-3)
        ordered = blocks.transpose(-3, -2).flatten(-2)
        return ordered[..., copy_to_device(self._block_positions, blocks.device)]

    def _gather_blocks(self, frame: Tensor) -> Tensor:
        """Gather `frame` [m, d] into blocks that include their null columns."""
        if len(self) == 1:
            return frame.unsqueeze(-3)
        ordered = frame[..., copy_to_device(self._column_order, frame.device)]
        padded = F.pad(ordered, (0, len(self) * int(self._full_lengths[0]) - self.column_count))
        return padded.unflatten(-1, (len(self), -1)).transpose(-3, -2)

    def _reflect_dc(self, blocks: Tensor) -> Tensor:
        """Swap each block's DC direction with its null column. This is an involution."""
        axis = copy_to_device(self._reflection_axes, blocks.device)
        return blocks - (blocks * axis).sum(-1, keepdim=True) * axis

    @functools.cached_property
    def _column_gains(self) -> np.ndarray:
        """The signed power-restoring gains and their inverses, [2, K, 1, L]; 0 on padding."""
        is_inside = np.arange(self.max_length) < self.lengths[:, None]
        ratios = (self._full_lengths / self.lengths)[:, None]
        gains = (
            is_inside
            * generate_column_signs(self.max_length)
            * np.array([ratios**0.5, ratios**-0.5])
        )
        return gains[:, :, None].astype(np.complex64)

    @functools.cached_property
    def _reflection_axes(self) -> np.ndarray:
        """Each block's Householder vector, of norm sqrt(2), [K, 1, L + null columns]."""
        indices = np.arange(self._full_lengths[0])
        lengths = self._full_lengths[:, None]
        normal = (indices == lengths - 1) - (indices < lengths) / np.sqrt(lengths)
        normal *= self._has_null[:, None] / np.sqrt(np.maximum(1 - lengths**-0.5, 1e-9))
        return normal[:, None].astype(np.complex64)

    @functools.cached_property
    def _block_positions(self) -> np.ndarray:
        """The inverse permutation of `_column_order`."""
        return self._column_order.argsort()

    @functools.cached_property
    def _column_order(self) -> np.ndarray:
        """The frame column index of each block position, [d]."""
        starts = self._full_lengths[0] * np.arange(len(self))
        full_blocks = starts[:-1, None] + build_stride_permutation(
            int(self._full_lengths[0]), GOLDEN_SECTION
        )
        last_block = starts[-1] + build_stride_permutation(
            int(self._full_lengths[-1]), GOLDEN_SECTION
        )
        return np.concatenate([full_blocks.ravel(), last_block])
