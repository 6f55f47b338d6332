"""A batch's transform coefficients: exact at the transmitter, and estimated at the receiver."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hana_models.devices import get_network_dtype
from hana_models.nn.conversions import PIXEL_MEAN, PIXEL_SCALE
from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.hybrid.variance_codebook import quantize_variances
from hana_models.systems.plus.photo.block_partition import PartitionTree
from hana_models.systems.plus.photo.block_transform import (
    BlockTransform,
    cut_into_strips,
)
from hana_models.systems.plus.photo.color_transform import ColorTransform, ColorTransformSet
from hana_models.systems.plus.photo.header import (
    SideInformation,
    get_dc_variance_indices,
)
from hana_models.systems.plus.photo.superblocks import (
    SUPERBLOCK_LENGTH,
    SUPERBLOCK_SIZE,
    add_means_,
    apply_dc_plane_dct,
    compute_superblock_means,
    get_dc_band_indices,
    split_into_superblocks,
)

CPU_CHUNK_SUPERBLOCKS = 1200
"""A CPU processes this many superblocks at once. Every tensor then stays under 32 MiB, above which
glibc maps fresh pages for it.
"""
GPU_CHUNK_SUPERBLOCKS = 4096
"""On other devices, this limit bounds the working memory."""


def get_chunk_superblocks(device: torch.device) -> int:
    """Return the number of superblocks that are processed at once, in one image or several.

    Args:
        device: The codec's device.
    """
    return CPU_CHUNK_SUPERBLOCKS if device.type == "cpu" else GPU_CHUNK_SUPERBLOCKS


def join_chunks(chunks: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Concatenate tensors. A list of one tensor is not copied.

    Args:
        chunks: At least one tensor.
        axis: The axis along which they are joined.
    """
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks), axis)


def compute_ac_coefficients(
    tree: PartitionTree, partition_symbols: np.ndarray, superblocks: Tensor
) -> Tensor:
    """Apply the block DCTs, giving coefficients in strip order, [B, n, 3072].

    Args:
        tree: The partition tree.
        partition_symbols: The partition symbols [B, n, nodes].
        superblocks: The AC residual in luma and chroma, [B, n, 32, 32, 3].
    """
    transform = BlockTransform.from_partition(tree, partition_symbols, superblocks.device)
    coefficients = transform.analyze_pixels(cut_into_strips(superblocks, tree.strip_width))
    return coefficients.view(*superblocks.shape[:2], -1)


def normalize_colors(colors: np.ndarray, device: torch.device) -> Tensor:
    """Convert colors to normalized pixel units, [B, 1, 1, 3].

    Args:
        colors: One RGB color per image, uint8 [B, 3].
        device: The device of the result.
    """
    normalized = (colors[:, None, None] / 255 - PIXEL_MEAN) * PIXEL_SCALE
    return copy_to_device(normalized.astype(np.float32), device)


class SourceImages:
    """A batch of images, decomposed into their DC planes and their AC residual.

    The AC residual may be in bfloat16, whose rounding error is 50 dB below the residual.
    """

    def __init__(self, dc_planes: Tensor, ac_residual: Tensor) -> None:
        self.dc_planes = dc_planes  # [B, rows, columns, 3]
        self.ac_residual = ac_residual  # [B, rows, columns, 32, 32, 3]
        self.grid_shape = dc_planes.shape[1], dc_planes.shape[2]

    @classmethod
    def from_images(cls, images: Tensor) -> SourceImages:
        """Decompose images.

        Args:
            images: Images [B, 3, H, W] in [0, 1].
        """
        superblocks = split_into_superblocks(images)
        means = compute_superblock_means(superblocks)  # treats each superblock as a padded image
        ac_residual = add_means_(superblocks, -means).to(get_network_dtype(images.device))
        return cls(means[..., 0, 0, :], ac_residual)

    def __len__(self) -> int:
        return len(self.dc_planes)

    def select_images(self, indices: list[int]) -> SourceImages:
        """Return a part of the batch.

        Args:
            indices: Distinct image indices, in ascending order.
        """
        if len(indices) == len(self):
            return self
        return SourceImages(self.dc_planes[indices], self.ac_residual[indices])

    def iterate_chunks(
        self, transform_sets: list[ColorTransformSet]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield ranges of each image's superblocks, and their residual in luma and chroma.

        Args:
            transform_sets: The color transforms of each image.

        Yields:
            A slice of n superblock indices, and the superblocks [B, n, 32, 32, 3].
        """
        superblocks = self.ac_residual.flatten(1, 2)
        transform = ColorTransform.from_transform_sets(transform_sets, superblocks.device)
        chunk_size = get_chunk_superblocks(superblocks.device)
        for start in range(0, superblocks.shape[1], chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_transform = ColorTransform(
                transform.matrices, transform.transform_indices[:, chunk]
            )
            yield chunk, chunk_transform(superblocks[:, chunk])

    def apply_transforms(self, side_information: list[SideInformation]) -> Tensor:
        """Return the AC coefficients in strip order, [B, superblocks, 3072].

        Args:
            side_information: The side information of each image.
        """
        tree = side_information[0].tree
        symbols = np.stack([item.partition_symbols for item in side_information])
        symbols = symbols.reshape(len(self), -1, tree.node_count)
        chunks = self.iterate_chunks([item.color_transforms for item in side_information])
        return join_chunks(
            [compute_ac_coefficients(tree, symbols[:, chunk], pixels) for chunk, pixels in chunks],
            1,
        )

    @functools.cached_property
    def dc_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean colors [B, 3], and the variance index of each DC plane's bands [B, bands]."""
        means = self.dc_planes.detach().cpu().numpy().mean((1, 2), dtype=float)
        colors = np.rint((means / PIXEL_SCALE + PIXEL_MEAN) * 255).clip(0, 255).astype(np.uint8)
        energy = self.compute_dc_coefficients(colors).detach().square().cpu().numpy()
        band_indices = get_dc_band_indices(*self.grid_shape)
        is_in_band = band_indices[:, None] == np.arange(band_indices.max() + 1)
        return colors, quantize_variances(energy @ (is_in_band / is_in_band.sum(0)))

    def compute_dc_coefficients(self, colors: np.ndarray) -> Tensor:
        """Transform the DC planes, giving float32 [B, coefficients].

        Args:
            colors: The colors that are subtracted first, uint8 [B, 3].
        """
        centered = self.dc_planes - normalize_colors(colors, self.dc_planes.device)
        return apply_dc_plane_dct(centered).flatten(1)


@dataclass(frozen=True)
class ImageEstimate:
    """The linear estimate of one image's sent coefficients. The others are estimated as 0."""

    side_information: SideInformation
    coefficient_indices: Tensor  # [sent]: indices into `EncodedImages.coefficients`
    values: Tensor  # [sent]
    posterior_variance_ratios: Tensor  # [sent]: posterior variance / prior variance
    # [VARIANCE_CODEBOOK_SIZE]: the expected error variance for each variance index
    error_variances: np.ndarray


@dataclass(frozen=True)
class BatchEstimate:
    """The linear estimates of B images of one size."""

    ac_indices: Tensor  # [sent]: flat indices into the batch's AC coefficients, or one past them
    values: Tensor  # [sent]
    posterior_std_ratios: Tensor  # [sent]: posterior over prior standard deviation
    dc_planes: Tensor  # [B, rows, columns, 3]

    @classmethod
    def from_images(cls, estimates: Sequence[ImageEstimate]) -> BatchEstimate:
        """Concatenate the images' estimates, and reconstruct their DC planes.

        Args:
            estimates: The estimate of each image.
        """
        indices = torch.cat([estimate.coefficient_indices for estimate in estimates])
        values = torch.cat([estimate.values for estimate in estimates])
        variance_ratios = torch.cat([estimate.posterior_variance_ratios for estimate in estimates])
        shape = (len(estimates), *estimates[0].side_information.grid_shape, 3)
        dc_count = math.prod(shape[1:])
        ac_count = dc_count * SUPERBLOCK_SIZE**2
        sent_counts = [len(estimate.values) for estimate in estimates]
        image_indices = torch.repeat_interleave(
            copy_to_device(np.array(sent_counts), values.device), output_size=sum(sent_counts)
        )

        # An image's AC coefficients are all scattered to a dummy first element.
        dc_indices = (
            (indices - (ac_count - 1)).clamp_min_(0).add_(image_indices, alpha=1 + dc_count)
        )
        dc_coefficients = values.new_zeros(len(estimates) * (1 + dc_count))
        dc_coefficients = dc_coefficients.scatter_(0, dc_indices, values).view(len(estimates), -1)
        colors = np.stack([estimate.side_information.mean_color for estimate in estimates])
        dc_planes = apply_dc_plane_dct(dc_coefficients[:, 1:].reshape(shape), inverse=True)
        ac_indices = indices.add(image_indices, alpha=ac_count)
        return cls(
            ac_indices.masked_fill_(indices >= ac_count, len(estimates) * ac_count),
            values,
            variance_ratios.clamp_min(1e-12).sqrt(),
            dc_planes + normalize_colors(colors, values.device),
        )

    def scatter_coefficients(self) -> tuple[Tensor, Tensor]:
        """Scatter the AC coefficients into dense tensors [B, rows, columns, 3072], in strip order.

        Returns:
            The coefficients and their ratios, in the network's data type. They are 0 and 1 where
            nothing was transmitted.
        """
        shape = (*self.dc_planes.shape[:3], SUPERBLOCK_LENGTH)
        size = math.prod(shape)
        dtype = get_network_dtype(self.values.device)

        def scatter_values(fill_value: float, sent_values: Tensor) -> Tensor:
            flat = sent_values.new_full((size + 1,), fill_value, dtype=dtype)
            return flat.scatter_(0, self.ac_indices, sent_values.to(dtype))[:size].view(shape)

        return scatter_values(0, self.values), scatter_values(1, self.posterior_std_ratios)


def compute_dc_error_variances(estimates: Sequence[ImageEstimate]) -> np.ndarray:
    """Compute the expected error variance of a superblock's mean in each image, [B].

    Args:
        estimates: The estimate of each image.
    """
    variance_indices = get_dc_variance_indices([item.side_information for item in estimates])
    error_variances = np.stack([estimate.error_variances for estimate in estimates])
    dc_error_variances = np.take_along_axis(error_variances, variance_indices, 1).mean(1)
    return np.asarray(np.maximum(dc_error_variances / SUPERBLOCK_SIZE**2, 1e-12))
