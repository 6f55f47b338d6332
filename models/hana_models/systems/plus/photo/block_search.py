"""The transmitter's search for the block partition and the variance tables of minimum cost.

It takes a batch. Products that involve an image's own costs have the image as their batch axis, so
their rounding, and with it each decision, does not depend on the other images.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hana_models.nn.chunking import MIN_CHUNK_SIZE
from hana_models.nn.dct import build_dct_matrix
from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.hybrid.variance_codebook import (
    VARIANCE_CODEBOOK,
    VARIANCE_CODEBOOK_SIZE,
    quantize_variances,
)
from hana_models.systems.plus.photo.block_partition import ABSENT, SPLIT, BlockList, PartitionTree
from hana_models.systems.plus.photo.block_transform import list_strip_indices
from hana_models.systems.plus.photo.rate_distortion import LAGRANGE_FACTOR, AffineCosts, CostModel
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_LENGTH, SUPERBLOCK_SIZE
from hana_models.systems.plus.photo.variance_tables import SpectrumCodebook, cache_by_codebooks

MAX_SPLIT_TYPES = 2
MAX_CHILDREN = 4


class _TreeLevel(NamedTuple):
    """The nodes of one area, whose children are all in later levels."""

    nodes: slice
    children: np.ndarray  # [nodes, split types, children], padded with the node count
    split_bits: np.ndarray  # [nodes, split types]: infinite for a type that the node lacks


class PartitionSearch:
    """The search for block partitions, which evaluates every table at every node."""

    def __init__(
        self, codebooks: Sequence[SpectrumCodebook], tree: PartitionTree, include_chroma: bool
    ) -> None:
        """Derive the search's constants, on the codebooks' device.

        Args:
            codebooks: The codebook of each block shape.
            tree: The partition tree.
            include_chroma: Whether chroma counts, which takes three times as long.
        """
        self.tree = tree
        self.color_count = 3 if include_chroma else 1
        spectra = [  # [tables, width, height, colors]
            codebook.get_spectra().swapaxes(1, 2)[..., : self.color_count] for codebook in codebooks
        ]
        variance_indices = [spectrum.reshape(len(spectrum), -1) for spectrum in spectra]
        self.cost_model = _build_cost_model(codebooks, variance_indices, variance_indices)
        self._levels = _list_levels(tree, codebooks)

    def select_partitions(
        self, superblocks: Tensor, costs: list[AffineCosts], lagrange_multipliers: np.ndarray
    ) -> np.ndarray:
        """Return the partition symbols [B, n, nodes], with table index 0 for every block.

        Args:
            superblocks: The AC residual in luma and chroma, [B, n, 32, 32, 3].
            costs: The result of `cost_model.build_affine_costs`.
            lagrange_multipliers: The cost of one header bit [B], in bits of analog capacity.
        """
        batch_size, count = superblocks.shape[:2]
        node_costs = self._compute_node_costs(superblocks, costs).float().cpu().numpy()
        bit_costs = (LAGRANGE_FACTOR * lagrange_multipliers).astype(np.float32).repeat(count)
        symbols = self._prune_tree(node_costs.swapaxes(0, 1).reshape(-1, len(bit_costs)), bit_costs)
        return np.ascontiguousarray(symbols.T).reshape(batch_size, count, -1)

    def _compute_node_costs(self, superblocks: Tensor, costs: list[AffineCosts]) -> Tensor:
        """Compute each node's cost as one block, [B, nodes, n]."""
        batch_size, count = superblocks.shape[:2]

        def apply_dct(x: Tensor) -> Tensor:
            """Apply the DCT along the second of three axes."""
            batch, size, _ = x.shape
            return torch.bmm(build_dct_matrix(size, x.device, x.dtype).expand(batch, -1, -1), x)

        # With the superblocks last, every step below works on long contiguous rows.
        # Separate copies are faster than one, since PyTorch transposes a matrix block by block.
        pixels = superblocks[..., : self.color_count].reshape(batch_size * count, -1).contiguous()
        pixels = pixels.T.contiguous().view(-1, batch_size, count).transpose(0, 1).contiguous()
        vertical_spectra = {
            height: apply_dct(pixels.view(-1, height, SUPERBLOCK_SIZE * self.color_count * count))
            for height in {shape.height for shape in self.tree.shapes}
        }
        node_costs = []
        for shape, (weights, offsets) in zip(self.tree.shapes, costs, strict=True):
            blocks_per_row = SUPERBLOCK_SIZE // shape.width
            axes = (shape.height, blocks_per_row, shape.width, self.color_count, count)
            # [B, width, height, colors, block row, block column, n]
            columns = (
                vertical_spectra[shape.height]
                .view(batch_size, -1, *axes)
                .permute(0, 4, 2, 5, 1, 3, 6)
            )
            energy = apply_dct(columns.reshape(batch_size, shape.width, -1)).square_()
            energy = energy.view(batch_size, weights.shape[2], -1)  # [B, features, nodes * n]
            node_costs.append(torch.baddbmm(offsets[..., None], weights, energy).amin(1))
        return torch.cat(node_costs, 1).view(batch_size, -1, count)

    def _prune_tree(self, costs: np.ndarray, bit_costs: np.ndarray) -> np.ndarray:
        """Split the nodes whose children cost less, bottom-up. Both arrays are [nodes, n]."""
        costs = np.concatenate([costs, np.zeros_like(costs[:1])])  # the padding's cost
        symbols = np.zeros(costs.shape, np.int16)
        for nodes, children, split_bits in reversed(self._levels):
            split_costs = costs[children].sum(2) + split_bits[..., None] * bit_costs
            min_costs = split_costs.min(1)
            split_types = split_costs[:, 0] > min_costs
            symbols[nodes] = (min_costs < costs[nodes]) * (SPLIT - split_types)
            np.minimum(costs[nodes], min_costs, out=costs[nodes])
        is_reached = np.zeros(costs.shape, bool)
        is_reached[0] = True
        for nodes, children, _ in self._levels:
            parents, columns = (is_reached[nodes] & (symbols[nodes] < 0)).nonzero()
            split_types = SPLIT - symbols[nodes][parents, columns]
            is_reached[children[parents, split_types], columns[:, None]] = True
        return np.where(is_reached, symbols, ABSENT)[:-1]


def _list_levels(tree: PartitionTree, codebooks: Sequence[SpectrumCodebook]) -> list[_TreeLevel]:
    """List the levels that have a split, from the root down."""
    children = np.full((tree.node_count, MAX_SPLIT_TYPES, MAX_CHILDREN), tree.node_count)
    split_bits = np.full(children.shape[:2], np.inf, np.float32)
    for shape, codebook in zip(tree.shapes, codebooks, strict=True):
        code_lengths = codebook.compute_code_lengths()[codebook.table_count :]
        for split_type, indices in enumerate(shape.split_children):
            children[shape.node_slice, split_type, : indices.shape[1]] = indices
            split_bits[shape.node_slice, split_type] = code_lengths[split_type]
    levels = []
    for _, group in groupby(tree.shapes, lambda shape: shape.height * shape.width):
        shapes = list(group)
        nodes = slice(shapes[0].node_slice.start, shapes[-1].node_slice.stop)
        if child_count := (children[nodes] < tree.node_count).sum(2).max():
            levels.append(_TreeLevel(nodes, children[nodes, :, :child_count], split_bits[nodes]))
    return levels


class TableSearch:
    """The search for each block's table, in luma and chroma.

    Its features are the codebook's compared coefficients, and then the sum of the others.
    """

    def __init__(self, codebooks: Sequence[SpectrumCodebook], tree: PartitionTree) -> None:
        """Derive the search's constants, on the codebooks' device.

        Args:
            codebooks: The codebook of each block shape.
            tree: The partition tree.
        """
        self.tree = tree
        device = codebooks[0].levels.device
        feature_variances = []
        coefficient_variances = []
        # For each shape, [nodes, features]: indices into a superblock's energies and node sums.
        self._feature_indices = []
        strip_indices = list_strip_indices(tree.strip_width)
        node_masks = np.zeros((tree.node_count, SUPERBLOCK_LENGTH), np.float32)
        for shape, codebook in zip(tree.shapes, codebooks, strict=True):
            spectra = codebook.get_spectra().reshape(codebook.table_count, -1)
            compared = codebook.compared.cpu().numpy()
            others = np.delete(spectra, compared, 1)
            mean_indices = quantize_variances(VARIANCE_CODEBOOK[others].mean(1, keepdims=True))
            feature_variances.append(np.c_[spectra[:, compared], mean_indices])
            coefficient_variances.append(
                np.c_[spectra[:, compared], np.broadcast_to(mean_indices, others.shape)]
            )
            nodes = np.arange(tree.node_count)[shape.node_slice, None]
            indices = strip_indices[shape.index_values()]
            node_masks[nodes, indices] = 1
            indices = np.c_[indices[:, compared], SUPERBLOCK_LENGTH + nodes]
            self._feature_indices.append(torch.tensor(indices, dtype=torch.int32, device=device))
        self.cost_model = _build_cost_model(codebooks, feature_variances, coefficient_variances)
        # [strips * 32, nodes]: the rows of a horizontal strip belong to the same nodes.
        rows = node_masks.reshape(tree.node_count, -1, 3 * tree.strip_width, SUPERBLOCK_SIZE)
        self._strip_masks = torch.tensor(rows[:, :, 0].reshape(len(rows), -1).T, device=device)

    def assign_tables_(
        self, partition_symbols: np.ndarray, coefficients: Tensor, costs: list[AffineCosts]
    ) -> None:
        """Write the index of each block's minimum-cost table into the partition symbols.

        Args:
            partition_symbols: The result of `PartitionSearch.select_partitions`, [B, n, nodes].
            coefficients: The coefficients in strip order, [B, n, 3072].
            costs: The result of `cost_model.build_affine_costs`, in float32.
        """
        batch_size, count = coefficients.shape[:2]
        energy = coefficients.float().square()
        strip_sums = energy.view(-1, 3 * self.tree.strip_width, SUPERBLOCK_SIZE).sum(1)
        node_sums = torch.bmm(
            strip_sums.view(batch_size, count, -1), self._strip_masks.expand(batch_size, -1, -1)
        )
        energy = torch.cat([energy, node_sums], 2)

        blocks = self.tree.list_blocks(partition_symbols)
        slots, group_sizes = self._group_blocks(blocks, batch_size)
        padded = np.zeros((2, sum(group_sizes)), np.int32)
        padded[0, slots] = (blocks.images * count + blocks.superblocks) * energy.shape[2]
        padded[1, slots] = self.tree.node_ranks[blocks.nodes]
        starts, ranks = copy_to_device(padded, energy.device).unbind()
        energy = energy.flatten()
        table_costs = []
        for size, group_starts, group_ranks, feature_indices, (weights, offsets) in zip(
            group_sizes,
            starts[:, None].split_with_sizes(group_sizes),
            ranks.split_with_sizes(group_sizes),
            self._feature_indices,
            costs,
            strict=True,
        ):
            if size:
                indices = feature_indices.index_select(0, group_ranks).add_(group_starts)
                features = energy.index_select(0, indices.flatten())
                features = features.view(batch_size, size // batch_size, -1)
                features[..., -1].sub_(features[..., :-1].sum(2))
                table_costs.append(
                    torch.baddbmm(offsets[:, None], features, weights.mT).flatten(0, 1)
                )
        table_indices = torch.cat(table_costs).min(1).indices.cpu().numpy()
        partition_symbols.put(blocks.flat_indices, table_indices[slots])

    def _group_blocks(self, blocks: BlockList, batch_size: int) -> tuple[np.ndarray, list[int]]:
        """Group the blocks by shape and then by image, padding a shape's images to one count.

        Returns:
            Each block's index in the concatenated groups, and the size of each shape's group.
        """
        keys = batch_size * blocks.shapes + blocks.images
        counts = np.bincount(keys, minlength=batch_size * len(self.tree.shapes))
        sizes = counts.reshape(-1, batch_size).max(1)
        sizes = np.maximum(sizes, MIN_CHUNK_SIZE) * (sizes > 0)
        paddings = sizes.repeat(batch_size) - counts
        slots = (paddings.cumsum() - paddings)[keys]
        slots[keys.argsort(kind="stable")] += np.arange(len(keys))
        return slots, (batch_size * sizes).tolist()


def _build_cost_model(
    codebooks: Sequence[SpectrumCodebook],
    feature_variances: list[np.ndarray],
    coefficient_variances: list[np.ndarray],
) -> CostModel:
    """Both lists have variance indices [tables, ...] for each shape."""
    histograms = [
        [np.bincount(table, minlength=VARIANCE_CODEBOOK_SIZE) for table in tables]
        for tables in coefficient_variances
    ]
    code_lengths = [item.compute_code_lengths()[: item.table_count] for item in codebooks]
    return CostModel.from_tables(
        feature_variances, np.array(histograms), np.array(code_lengths), codebooks[0].levels.device
    )


get_partition_search = cache_by_codebooks(PartitionSearch)
get_table_search = cache_by_codebooks(TableSearch)
