"""Fitting the variance tables by online k-means, under the transmitter's rate-distortion cost.

Under that cost, the best table for a set of blocks is their mean energy.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from hana_models.data.images import convert_to_float, crop_image
from hana_models.phy.hybrid.variance_codebook import quantize_variances
from hana_models.systems.plus.photo.block_transform import apply_block_dct, list_strip_indices
from hana_models.systems.plus.photo.coefficients import SourceImages
from hana_models.systems.plus.photo.config import PhotoConfig
from hana_models.systems.plus.photo.header import (
    DEFAULT_TABLE_INDEX,
    HeaderCoder,
    SideInformation,
)
from hana_models.systems.plus.photo.partition_coding import get_partition_coder
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_LENGTH, SUPERBLOCK_SIZE
from hana_models.systems.plus.photo.synthetic_images import sample_synthetic_crop
from hana_models.systems.plus.photo.variance_tables import CONTEXT_COUNT, SpectrumCodebook

CROP_SIZE = 384
CROPS_PER_ROUND = 20
LOG2_RATE_RANGE = (-5, -2)
"""Fitting samples log2 of the bits per coefficient from this range: about -6 to 18 dB at 1/48."""
LAGRANGE_MULTIPLIER = 2.0
MIN_USAGE_FRACTION = 0.04
"""A table used less than this fraction of the mean is reseeded from a frequently used one."""
RESEED_ROUND_FRACTION = 0.6
"""Tables are reseeded only in this first fraction of the rounds."""
COUNT_SCALE = 8
"""The header's symbol frequencies are integers, in which one occurrence counts this much."""


class _ClusterStatistics:
    """Running sums for one codebook."""

    def __init__(
        self, codebook: SpectrumCodebook, ac_residual: Tensor, rng: np.random.Generator
    ) -> None:
        """Initialize the clusters from all blocks of `ac_residual`, by quantiles of their energy.

        Args:
            codebook: The codebook of one block shape.
            ac_residual: The AC residual, as superblocks [..., 32, 32, 3].
            rng: The random number generator.
        """
        self.codebook = codebook
        self.rng = rng
        shape = codebook.shape
        pixels = ac_residual.view(-1, SUPERBLOCK_LENGTH)[:, torch.from_numpy(shape.index_values())]
        blocks = pixels.view(-1, shape.height, 3 * shape.width).transpose(0, 1).contiguous()
        energy = apply_block_dct(blocks).transpose(0, 1).flatten(1).float().square_()
        initial_tables = energy.sum(1).argsort().argsort() * codebook.table_count // len(energy)
        self.sums = energy.new_zeros(codebook.levels.shape).index_add_(0, initial_tables, energy)
        self.counts = initial_tables.bincount(minlength=codebook.table_count).float()
        self.frequencies = np.zeros(codebook.frequencies.shape)
        self.frequencies[:, codebook.table_count :] = codebook.table_count / CONTEXT_COUNT

    def accumulate_blocks(self, coefficients: Tensor, side_information: SideInformation) -> None:
        """Add the blocks of this codebook's shape to the clusters of their tables.

        Args:
            coefficients: An image's AC coefficients in strip order, [superblocks, 3072].
            side_information: Its side information.
        """
        shape = self.codebook.shape
        strip_indices = list_strip_indices(side_information.tree.strip_width)
        partition_symbols = side_information.partition_symbols
        symbols = torch.from_numpy(partition_symbols[..., shape.node_slice]).flatten(0, 1).long()
        blocks = coefficients[:, torch.from_numpy(strip_indices[shape.index_values()])][
            symbols >= 0
        ]
        table_indices = symbols[symbols >= 0]
        self.sums.index_add_(0, table_indices, blocks.float().square_())
        self.counts += table_indices.bincount(minlength=len(self.counts))

    def reseed_unused_clusters(self) -> None:
        """Split the most used clusters into the unused ones, and perturb the new spectra."""
        counts = self.counts
        sums = self.sums
        unused = (counts < MIN_USAGE_FRACTION * counts.mean()).nonzero()[:, 0]
        most_used = (
            (counts * (sums.sum(1) / counts.clamp_min(1e-6)).log1p()).topk(len(unused)).indices
        )
        counts[most_used] = counts[most_used] / 2
        sums[most_used] = sums[most_used] / 2
        perturbation = torch.from_numpy(self.rng.lognormal(0, 0.3, sums[most_used].shape)).float()
        counts[unused] = counts[most_used]
        sums[unused] = sums[most_used] * perturbation
        self.frequencies[:, unused.numpy()] = self.frequencies[:, most_used.numpy()]

    def update_codebook(self, decay: float) -> None:
        """Write the codebook, and decay the running sums.

        Args:
            decay: The factor on the sums, from 0 to 1.
        """
        codebook = self.codebook
        mean_spectrum = self.sums.sum(0) / self.counts.sum()
        variances = self.sums / self.counts.clamp_min(1e-6)[:, None]
        if codebook.shape.height == codebook.shape.width == SUPERBLOCK_SIZE:
            variances[DEFAULT_TABLE_INDEX] = mean_spectrum
        codebook.levels.copy_(torch.from_numpy(quantize_variances(variances.numpy())))
        codebook.compared.copy_(mean_spectrum.topk(len(codebook.compared)).indices.sort().values)
        smoothed = self.frequencies + self.frequencies.mean(0) / CONTEXT_COUNT
        codebook.frequencies.copy_(torch.from_numpy(np.rint(COUNT_SCALE * smoothed) + 1))
        codebook.clear_caches()
        self.sums = self.sums * decay
        self.counts = self.counts * decay
        self.frequencies *= decay


@torch.no_grad()
def fit_variance_tables(
    config: PhotoConfig,
    header_coder: HeaderCoder,
    select_side_information: Callable[
        [SourceImages, np.ndarray, np.ndarray], tuple[list[SideInformation], Tensor]
    ],
    images: Sequence[Tensor],
) -> None:
    """Fit the codebooks in place to random crops, over a range of rates.

    Args:
        config: The codec's configuration.
        header_coder: The holder of the codebooks, which must be on the CPU.
        select_side_information: The transmitter's search, given source images, their capacities
            in bits and their Lagrange multipliers.
        images: Training images, uint8 [H, W, 3] each.
    """
    rng = np.random.default_rng(0)
    round_count = config.fitting_rounds

    def sample_source() -> SourceImages:
        pixels = crop_image(
            images[int(rng.integers(len(images)))].numpy(), CROP_SIZE, rng.random(4)
        )
        pixels = sample_synthetic_crop(pixels, config.drawings, int(rng.integers(2**62)))
        return SourceImages.from_images(convert_to_float(torch.from_numpy(pixels.copy())[None]))

    def count_symbol(shape_index: int, context: int, symbol: int) -> None:
        clusters[shape_index].frequencies[context, symbol] += 1

    initial_residuals = torch.cat(
        [sample_source().ac_residual for _ in range(min(2 * round_count, CROPS_PER_ROUND))]
    )
    clusters = [
        _ClusterStatistics(codebook, initial_residuals, rng) for codebook in header_coder.codebooks
    ]
    for index in trange(round_count, desc="tables", disable=None, leave=False):
        progress = index / round_count
        for cluster in clusters:
            if progress < RESEED_ROUND_FRACTION:
                cluster.reseed_unused_clusters()
            # Early rounds decay quickly, so that the tables adapt. The last ones only average.
            cluster.update_codebook(decay=min(0.5 + 0.55 * progress, 1))
        for _ in range(min(2 * round_count, CROPS_PER_ROUND)):
            source = sample_source()
            capacity_bits = source.ac_residual.numel() * 2 ** rng.uniform(*LOG2_RATE_RANGE, size=1)
            [side_information], coefficients = select_side_information(
                source, capacity_bits, np.array([LAGRANGE_MULTIPLIER])
            )
            for cluster in clusters:
                cluster.accumulate_blocks(coefficients[0], side_information)
            get_partition_coder(header_coder.codebooks, header_coder.tree).visit_symbols(
                side_information.partition_symbols, count_symbol
            )
    for cluster in clusters:
        cluster.update_codebook(decay=1)
