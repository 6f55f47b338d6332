"""The photo codec's source coder. See docs/hana-plus.md.

The transmitter calls `encode_images`. The receiver calls `decode_header` and `reconstruct_images`.
Both sort the coefficients by `PhotoVarianceMaps`. The unit of work is a batch of images of one
size: only the range coder takes them one by one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hana_models.nn.chunking import apply_in_overlapping_tiles
from hana_models.systems.plus.photo.block_partition import PartitionTree
from hana_models.systems.plus.photo.block_search import get_partition_search, get_table_search
from hana_models.systems.plus.photo.codebook_fitting import fit_variance_tables
from hana_models.systems.plus.photo.coefficients import (
    BatchEstimate,
    ImageEstimate,
    SourceImages,
    compute_ac_coefficients,
    compute_dc_error_variances,
    get_chunk_superblocks,
    join_chunks,
)
from hana_models.systems.plus.photo.color_search import select_color_transforms
from hana_models.systems.plus.photo.color_transform import ColorTransformSet
from hana_models.systems.plus.photo.conditioning import DecoderConditioning, count_patches
from hana_models.systems.plus.photo.config import PhotoConfig
from hana_models.systems.plus.photo.deblocking import deblock_dc_
from hana_models.systems.plus.photo.header import (
    HeaderCoder,
    SideInformation,
    get_min_header_bytes,
)
from hana_models.systems.plus.photo.rate_distortion import (
    WATER_LEVELS,
    CostParameters,
    estimate_water_indices,
)
from hana_models.systems.plus.photo.restoration import RestorationNetwork
from hana_models.systems.plus.photo.superblocks import (
    SUPERBLOCK_SIZE,
    add_means_,
    get_grid_shape,
    permute_rows,
    restore_image_size,
)
from hana_models.systems.plus.photo.variance_tables import (
    SpectrumCodebook,
)

WINDOW_SUPERBLOCKS = 32
"""One call of the network covers this many superblocks per side, plus a margin of one."""
MIN_IMAGE_SUPERBLOCKS = 16
"""An image's table costs take about as much memory as this many superblocks."""
NOMINAL_NETWORK_WIDTH = 48
"""A wider network takes proportionally fewer images at once."""
LAGRANGE_RETRY_FACTORS = (1, 2, 5, 20)
"""The Lagrange multiplier is scaled by each factor in turn, until the header fits its capacity."""


@dataclass(frozen=True)
class FrameBudget:
    """What the search needs to know of one image's frame."""

    analog_capacity_bits: float
    lagrange_multiplier: float | None  # the cost of a header bit; None for a frame without a header
    header_capacity_bytes: float = math.inf


@dataclass(frozen=True)
class EncodedImages:
    """What the frames of B images carry."""

    side_information: list[SideInformation]
    headers: list[bytes]
    coefficients: Tensor  # float32 [B, coefficients]
    dc_planes: Tensor  # [B, rows, columns, 3]


class SourceCoder:
    """The source coder. Its owner registers `codebooks` and `restorer`, which hold all weights."""

    typical_bits_per_superblock = 12
    """A frame is planned for this many header bits per superblock, before its image is known."""

    def __init__(self, config: PhotoConfig) -> None:
        self.config = config
        self.tree = PartitionTree(config.shapes)
        self.shape_codebooks = [
            SpectrumCodebook(shape, config.tables) for shape in self.tree.shapes
        ]
        self.codebooks = nn.ModuleList(self.shape_codebooks)
        position_count = sum(map(count_patches, self.tree.shapes))
        self.restorer = RestorationNetwork(
            config, len(self.shape_codebooks) * config.tables, position_count
        )
        self.header_coder = HeaderCoder(self.tree, self.shape_codebooks, config.colour_axes)

    def fit_codebooks(self, images: Sequence[Tensor]) -> None:
        """Fit the variance tables.

        Args:
            images: Training images, uint8 [H, W, 3] each.
        """
        fit_variance_tables(self.config, self.header_coder, self.select_side_information, images)

    def encode_images(
        self, images: Tensor, budgets: Sequence[FrameBudget], luma_only: bool = False
    ) -> EncodedImages:
        """Select the best header that fits each image's frame, and transform the images.

        Args:
            images: Images [B, 3, H, W] in [0, 1].
            budgets: The budget of each image's frame.
            luma_only: See `select_side_information`.
        """
        side_information: list[SideInformation] = []
        headers: list[bytes] = []
        coefficients: list[Tensor] = []
        dc_planes = []
        height, width = images.shape[2:]
        for chunk in self._list_chunks(len(images), height, width, images.device):
            source = SourceImages.from_images(images[chunk])
            selections = self._select_headers(source, budgets[chunk], luma_only)
            selected, selected_headers, ac_coefficients = zip(*selections, strict=True)
            side_information += selected
            headers += selected_headers
            colors = np.stack([item.mean_color for item in selected])
            dc_coefficients = source.compute_dc_coefficients(colors).unbind()
            coefficients += chain(*zip(ac_coefficients, dc_coefficients, strict=True))
            dc_planes.append(source.dc_planes)
        joined = torch.cat(coefficients).view(len(images), -1)
        return EncodedImages(side_information, headers, joined, join_chunks(dc_planes))

    def _select_headers(
        self, source: SourceImages, budgets: Sequence[FrameBudget], luma_only: bool
    ) -> list[tuple[SideInformation, bytes, Tensor]]:
        """Return each image's side information, its header and its flat AC coefficients.

        The search is repeated for the images whose header is too long. The last resort is the
        shortest header.
        """
        selections = {}
        capacity_bits = np.array([budget.analog_capacity_bits for budget in budgets])
        multipliers = np.array([budget.lagrange_multiplier or 0 for budget in budgets])
        pending = [i for i, budget in enumerate(budgets) if budget.lagrange_multiplier is not None]
        if headerless := [i for i in range(len(budgets)) if i not in pending]:
            defaults = [self.get_default_side_information(*source.grid_shape)] * len(headerless)
            coefficients = source.select_images(headerless).apply_transforms(defaults)
            for index, values in zip(headerless, coefficients.flatten(1).unbind(), strict=True):
                selections[index] = defaults[0], b"", values
        for factor in (*LAGRANGE_RETRY_FACTORS, None):
            if not pending:
                break
            images = source.select_images(pending)
            if factor is None:
                selected = self.select_minimal_side_information(images)
                coefficients = images.apply_transforms(selected)
            else:
                selected, coefficients = self.select_side_information(
                    images, capacity_bits[pending], factor * multipliers[pending], luma_only
                )
            rows = coefficients.flatten(1).unbind()
            for index, item, values in zip(pending, selected, rows, strict=True):
                selections[index] = item, self.encode_header(item), values
            pending = [
                i for i in pending if len(selections[i][1]) > budgets[i].header_capacity_bytes
            ]
        return [selections[index] for index in range(len(budgets))]

    def get_default_side_information(self, rows: int, columns: int) -> SideInformation:
        """Return the side information that both ends assume when no header is transmitted.

        Args:
            rows: The number of superblock rows.
            columns: The number of superblock columns.
        """
        return SideInformation.build_default(self.tree, rows, columns)

    def select_minimal_side_information(self, source: SourceImages) -> list[SideInformation]:
        """Select the shortest headers, which have the default table for every superblock.

        Args:
            source: The decomposed images.
        """
        default = self.get_default_side_information(*source.grid_shape)
        return [
            replace(default, mean_color=color, band_variance_indices=band_variance_indices)
            for color, band_variance_indices in zip(*source.dc_statistics, strict=True)
        ]

    def select_side_information(
        self,
        source: SourceImages,
        capacity_bits: np.ndarray,
        lagrange_multipliers: np.ndarray,
        luma_only: bool = False,
    ) -> tuple[list[SideInformation], Tensor]:
        """Select each image's side information of minimum rate-distortion cost.

        Args:
            source: The decomposed images.
            capacity_bits: The capacity of each frame's analog symbols [B], in bits.
            lagrange_multipliers: The cost of one header bit [B], in bits of analog capacity.
            luma_only: Whether to select the block partition by luma alone, which is faster and
                accurate enough for training.

        Returns:
            The side information, and what `source.apply_transforms` would return for it.
        """
        ac_residual = source.ac_residual.detach()
        transform_sets = [ColorTransformSet.build_identity(*source.grid_shape)] * len(source)
        water_indices = estimate_water_indices(ac_residual, capacity_bits)
        if self.config.colour_axes:
            transform_sets = select_color_transforms(
                ac_residual,
                self.config.colour_axes,
                WATER_LEVELS[water_indices],
                lagrange_multipliers,
            )
        include_chroma = self.config.chroma_cuts and not luma_only
        partition_search = get_partition_search(self.shape_codebooks, self.tree, include_chroma)
        table_search = get_table_search(self.shape_codebooks, self.tree)
        parameters = CostParameters(water_indices, lagrange_multipliers)
        node_costs = partition_search.cost_model.build_affine_costs(parameters, ac_residual.dtype)
        table_costs = table_search.cost_model.build_affine_costs(parameters, torch.float32)
        symbols = []
        coefficients = []
        for _, pixels in source.iterate_chunks(transform_sets):
            symbols.append(
                partition_search.select_partitions(
                    pixels.detach(), node_costs, lagrange_multipliers
                )
            )
            coefficients.append(compute_ac_coefficients(self.tree, symbols[-1], pixels))
            table_search.assign_tables_(symbols[-1], coefficients[-1].detach(), table_costs)
        partition_symbols = np.concatenate(symbols, 1).reshape(len(source), *source.grid_shape, -1)
        colors, band_variance_indices = source.dc_statistics
        fields = zip(colors, transform_sets, band_variance_indices, partition_symbols, strict=True)
        side_information = [SideInformation(self.tree, *values) for values in fields]
        return side_information, join_chunks(coefficients, 1)

    def get_min_header_bytes(self, rows: int, columns: int) -> int:
        """Return the length of the shortest header.

        Args:
            rows: The number of superblock rows.
            columns: The number of superblock columns.
        """
        return get_min_header_bytes(rows, columns)

    def encode_header(self, side_information: SideInformation) -> bytes:
        """Serialize the side information.

        Args:
            side_information: The image's side information.
        """
        return self.header_coder.encode_header(side_information)

    def decode_header(self, data: bytes, rows: int, columns: int) -> SideInformation | None:
        """Invert `encode_header`, or return None for bytes that it cannot have produced.

        Args:
            data: The header's bytes.
            rows: The number of superblock rows.
            columns: The number of superblock columns.
        """
        return self.header_coder.decode_header(data, rows, columns)

    def reconstruct_images(
        self, estimates: Sequence[ImageEstimate], height: int, width: int
    ) -> Tensor:
        """Reconstruct the images [B, 3, H, W], without clipping them to [0, 1].

        Args:
            estimates: The received coefficients of each image.
            height: The image height in pixels.
            width: The image width in pixels.
        """
        chunks = self._list_chunks(len(estimates), height, width, estimates[0].values.device)
        padded_images = [self._reconstruct_chunk(estimates[chunk]) for chunk in chunks]
        return restore_image_size(join_chunks(padded_images), height, width)

    def _reconstruct_chunk(self, estimates: Sequence[ImageEstimate]) -> Tensor:
        """Reconstruct and deblock padded images [B, H, W, 3], window by window."""
        side_information = [estimate.side_information for estimate in estimates]
        error_variances = np.stack([estimate.error_variances for estimate in estimates])

        def reconstruct_window(*inputs: Tensor) -> Tensor:
            coefficients, posterior_std_ratios, means, partition_symbols, transform_indices = inputs
            transform_sets = [
                ColorTransformSet(item.color_transforms.rotations, indices)
                for item, indices in zip(side_information, transform_indices.numpy(), strict=True)
            ]
            conditioning = DecoderConditioning.from_side_information(
                self.tree,
                self.shape_codebooks,
                partition_symbols.numpy(),
                transform_sets,
                error_variances,
                means.device,
            )
            return self.reconstruct_padded_images(
                coefficients, posterior_std_ratios, means, conditioning
            )

        batch = BatchEstimate.from_images(estimates)
        header_inputs = (
            np.stack([item.partition_symbols for item in side_information]),
            np.stack([item.color_transforms.transform_indices for item in side_information]),
        )
        inputs = [
            *batch.scatter_coefficients(),
            batch.dc_planes,
            *map(torch.from_numpy, header_inputs),
        ]
        padded_images = apply_in_overlapping_tiles(
            reconstruct_window, inputs, side_information[0].grid_shape, WINDOW_SUPERBLOCKS, margin=1
        )
        return deblock_dc_(padded_images, compute_dc_error_variances(estimates))

    def reconstruct_padded_images(
        self,
        coefficients: Tensor,
        posterior_std_ratios: Tensor,
        means: Tensor,
        conditioning: DecoderConditioning,
    ) -> Tensor:
        """Reconstruct float32 padded images [B, H, W, 3] from the outputs of
        `BatchEstimate.scatter_coefficients`.

        Args:
            coefficients: Transform coefficients in strip order, [B, rows, columns, 3072].
            posterior_std_ratios: Each coefficient's posterior over prior standard deviation.
            means: The DC planes [B, rows, columns, 3].
            conditioning: The conditioning of the batch.
        """
        batch_size, rows, columns, _ = means.shape
        strips = self.restorer(coefficients, posterior_std_ratios, means, conditioning)
        pixels = permute_rows(strips, strips.shape[2:], (1, 0)).to(means.dtype)
        padded_images = pixels.view(
            batch_size, SUPERBLOCK_SIZE * rows, SUPERBLOCK_SIZE * columns, 3
        )
        return add_means_(padded_images, means)

    def upsample_dc_planes(self, means: Tensor, height: int, width: int) -> Tensor:
        """Interpolate images [B, 3, H, W] from their DC planes alone.

        Args:
            means: The DC planes [B, rows, columns, 3].
            height: The image height in pixels.
            width: The image width in pixels.
        """
        padded_images = F.interpolate(
            means.permute(0, 3, 1, 2), scale_factor=SUPERBLOCK_SIZE, mode="bicubic"
        )
        return restore_image_size(padded_images.permute(0, 2, 3, 1), height, width)

    def _list_chunks(
        self, batch_size: int, height: int, width: int, device: torch.device
    ) -> list[slice]:
        """Divide a batch into the chunks of images that are processed together."""
        superblock_count = max(math.prod(get_grid_shape(height, width)), MIN_IMAGE_SUPERBLOCKS)
        memory_factor = max(1, self.config.width / NOMINAL_NETWORK_WIDTH)
        chunk_size = max(1, int(get_chunk_superblocks(device) / (memory_factor * superblock_count)))
        return [slice(start, start + chunk_size) for start in range(0, batch_size, chunk_size)]
