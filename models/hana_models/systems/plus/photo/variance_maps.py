"""Variance maps: the variance index of every coefficient, by which both ends sort them.

Only a few percent of the coefficients are sent, so a map is never built in full. Each table lists
its entries by descending variance, and a block contributes a prefix of that list. One sort of
integer keys then orders the prefixes of a whole batch, identically on every device.

A key holds, from its most significant bits: the image, the variance index counted down from the
largest, and the coefficient index in frame order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hana_models.phy.device_arrays import RunExpander, copy_to_device
from hana_models.phy.hybrid.variance_codebook import VARIANCE_CODEBOOK_SIZE
from hana_models.systems.plus.photo.block_partition import PartitionTree
from hana_models.systems.plus.photo.block_transform import list_strip_indices
from hana_models.systems.plus.photo.header import SideInformation, get_dc_variance_indices
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_LENGTH
from hana_models.systems.plus.photo.variance_tables import SpectrumCodebook, cache_by_codebooks

VARIANCE_STRIDE = 1 << 32
IMAGE_STRIDE = VARIANCE_CODEBOOK_SIZE * VARIANCE_STRIDE
"""The weights of a key's fields."""


@dataclass(frozen=True)
class _SortedTables:
    """The T variance tables of all block shapes, shape after shape."""

    keys: Tensor  # [entries]: each table's keys in ascending order, for a block at coefficient 0
    key_starts: np.ndarray  # [T]: each table's first index into `keys`
    histograms: np.ndarray  # float64 [T, VARIANCE_CODEBOOK_SIZE]
    prefix_lengths: np.ndarray  # [T, VARIANCE_CODEBOOK_SIZE]: entries of at least each index
    node_offsets: np.ndarray  # [nodes]: each node's first coefficient in a superblock
    order_shifts: Tensor  # [3072]: a coefficient's index in strip order, minus that in frame order


class PhotoVarianceMaps:
    """The variance maps of B images, in the order of `EncodedImages.coefficients`."""

    def __init__(
        self,
        codebooks: list[SpectrumCodebook],
        side_information: Sequence[SideInformation],
    ) -> None:
        """List the images' blocks, and count their coefficients by variance index.

        Args:
            codebooks: The codebook of each block shape, on the coefficients' device.
            side_information: The side information of each image.
        """
        tree = side_information[0].tree
        tables = _sort_tables(codebooks, tree)
        symbols = np.array([item.partition_symbols for item in side_information])
        batch_size, rows, columns, _ = symbols.shape
        blocks = tree.list_blocks(symbols)
        images = blocks.images
        self._tables = tables
        self._block_images = images
        self._block_tables = codebooks[0].table_count * blocks.shapes + blocks.tables
        self._block_keys = (
            IMAGE_STRIDE * images
            + SUPERBLOCK_LENGTH * blocks.superblocks
            + tables.node_offsets[blocks.nodes]
        )

        dc_variance_indices = get_dc_variance_indices(side_information)
        self._ac_count = SUPERBLOCK_LENGTH * rows * columns
        dc_indices = self._ac_count + np.arange(dc_variance_indices.shape[1])
        image_indices = np.arange(batch_size)[:, None]
        self._dc_keys = IMAGE_STRIDE * image_indices + _build_keys(dc_variance_indices, dc_indices)

        use_counts = _count_by_image(images, self._block_tables, batch_size, len(tables.histograms))
        [used] = use_counts.any(0).nonzero()
        # The product is exact in float64. It is PyTorch's, whose threads do not spin afterwards.
        factors = use_counts[:, used].astype(float), tables.histograms[used]
        ac_histograms = torch.mm(*map(torch.from_numpy, factors)).numpy().astype(np.int64)
        self.histograms = ac_histograms + _count_by_image(
            image_indices, dc_variance_indices, batch_size, VARIANCE_CODEBOOK_SIZE
        )

    def select_largest(self, min_variance_indices: np.ndarray, count: int) -> Tensor:
        """Implement `VarianceMaps.select_largest`.

        Args:
            min_variance_indices: The lowest variance index that is needed of each image, [B].
            count: The number of coefficient indices for each image.
        """
        tables = self._tables
        device = tables.keys.device
        lengths = tables.prefix_lengths[
            self._block_tables, min_variance_indices[self._block_images]
        ].astype(np.int64)
        prefixes = RunExpander(lengths, device)
        entries = prefixes.concatenate_ranges(tables.key_starts[self._block_tables])
        ac_keys = tables.keys.index_select(0, entries).add_(
            prefixes.repeat_values(self._block_keys)
        )
        # The DC coefficients are few, so all are included.
        keys = torch.cat([ac_keys, copy_to_device(self._dc_keys.ravel(), device)]).sort().values
        key_counts = (
            np.bincount(self._block_images, lengths).astype(np.int64) + self._dc_keys.shape[1]
        )
        starts = copy_to_device((key_counts.cumsum() - key_counts)[:, None], device)
        indices = (starts + torch.arange(count, device=device)).clamp_max_(keys.shape[0] - 1)
        selected = keys.index_select(0, indices.view(-1)).view(-1, count)
        selected.bitwise_and_(VARIANCE_STRIDE - 1)
        shifts = tables.order_shifts.index_select(0, selected.view(-1) % SUPERBLOCK_LENGTH)
        return selected + shifts.view_as(selected) * (selected < self._ac_count)


def _count_by_image(
    image_indices: np.ndarray, values: np.ndarray, batch_size: int, bin_count: int
) -> np.ndarray:
    """Compute each image's histogram of `values`, [batch_size, bin_count]."""
    bins = (image_indices * bin_count + values).ravel()
    return np.bincount(bins, minlength=batch_size * bin_count).reshape(batch_size, bin_count)


def _build_keys(variance_indices: np.ndarray, coefficient_indices: np.ndarray) -> np.ndarray:
    countdown = VARIANCE_CODEBOOK_SIZE - 1 - variance_indices.astype(np.int64)
    return np.asarray(VARIANCE_STRIDE * countdown + coefficient_indices)


@cache_by_codebooks
def _sort_tables(codebooks: Sequence[SpectrumCodebook], tree: PartitionTree) -> _SortedTables:
    value_indices = [shape.index_values() for shape in tree.shapes]
    keys = [
        np.sort(_build_keys(codebook.levels.cpu().numpy(), indices[0]))
        for codebook, indices in zip(codebooks, value_indices, strict=True)
    ]
    histograms = np.concatenate([x.host_tables.luma_chroma_histograms for x in codebooks])
    histograms = histograms.sum(1, float)
    prefix_lengths = histograms[:, ::-1].cumsum(1)[:, ::-1].astype(np.int16)
    table_sizes = prefix_lengths[:, 0]
    order_shifts = list_strip_indices(tree.strip_width) - np.arange(SUPERBLOCK_LENGTH)
    device = codebooks[0].levels.device
    return _SortedTables(
        torch.from_numpy(np.concatenate(keys, axis=None)).to(device),
        table_sizes.cumsum() - table_sizes,
        histograms,
        prefix_lengths,
        np.concatenate([indices[:, 0] for indices in value_indices]),
        torch.from_numpy(order_shifts).to(device),
    )
