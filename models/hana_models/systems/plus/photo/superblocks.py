"""Padded images, their superblocks, and the DC plane.

A *padded image* is a normalized image [H, W, 3] whose sides are multiples of 32, and a *superblock*
is one of its 32 x 32 squares. The superblocks' mean colors form the *DC plane*, which has its own
DCT. The remainder is the *AC residual*, which `block_partition.py` transforms. Every transform is
orthonormal, so the squared error of the coefficients equals that of the image.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from hana_models.nn.conversions import PIXEL_MEAN, PIXEL_SCALE, pad_to_multiple
from hana_models.nn.dct import apply_dct_3d

SUPERBLOCK_SIZE = 32
"""The side of a superblock, which is also that of the largest block."""
SUPERBLOCK_LENGTH = 3 * SUPERBLOCK_SIZE**2
"""The number of values in a superblock."""


def get_grid_shape(height: int, width: int) -> tuple[int, int]:
    """Return the number of rows and columns of superblocks in an image.

    Args:
        height: The image height in pixels.
        width: The image width in pixels.
    """
    return -(-height // SUPERBLOCK_SIZE), -(-width // SUPERBLOCK_SIZE)


def sample_superblocks(count: int, max_sample_size: int) -> np.ndarray:
    """Return evenly spaced superblock indices, or all of them if they are few.

    Args:
        count: The number of superblocks in an image.
        max_sample_size: The maximum number of indices.
    """
    size = min(count, max_sample_size)
    return np.arange(size) * (count - 1) // max(size - 1, 1)


def permute_rows(values: Tensor, shape: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """Permute the leading axes of each item by index, which is faster than copying a permuted view.

    Args:
        values: A tensor that holds n items.
        shape: The shape of an item. Its last axis is a *row*, which stays last.
        axes: The new order of the other axes.

    Returns:
        The permuted items, [n, rows, row length].
    """
    order = _index_rows(shape[:-1], axes, values.device)
    return values.reshape(-1, order.shape[0], shape[-1]).index_select(1, order)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _index_rows(shape: tuple[int, ...], axes: tuple[int, ...], device: torch.device) -> Tensor:
    return (
        torch.arange(math.prod(shape), device="cpu").view(shape).permute(axes).flatten().to(device)
    )


def split_into_superblocks(images: Tensor) -> Tensor:
    """Normalize and pad images, and return contiguous superblocks [B, rows, columns, 32, 32, 3].

    A side under 32 is stretched, as padding would waste the frame.

    Args:
        images: Images [B, 3, H, W] in [0, 1].
    """
    for axis in (2, 3):
        if (repeats := SUPERBLOCK_SIZE // images.shape[axis]) > 1:
            images = images.repeat_interleave(repeats, axis)
    superblocks = view_as_superblocks(pad_to_multiple(images, SUPERBLOCK_SIZE).permute(0, 2, 3, 1))
    return (
        superblocks.clone(memory_format=torch.contiguous_format).sub_(PIXEL_MEAN).mul_(PIXEL_SCALE)
    )


def restore_image_size(padded_images: Tensor, height: int, width: int) -> Tensor:
    """Undo the normalization, padding and stretching of `split_into_superblocks`.

    Args:
        padded_images: Padded images [B, H, W, 3], which may be overwritten.
        height: The image height in pixels.
        width: The image width in pixels.

    Returns:
        The images [B, 3, height, width].
    """
    vertical_repeats = max(1, SUPERBLOCK_SIZE // height)
    horizontal_repeats = max(1, SUPERBLOCK_SIZE // width)
    x = padded_images[:, : height * vertical_repeats, : width * horizontal_repeats]
    if vertical_repeats > 1 or horizontal_repeats > 1:
        x = x.reshape(-1, height, vertical_repeats, width, horizontal_repeats, 3).mean((2, 4))
    return x.div_(PIXEL_SCALE).add_(PIXEL_MEAN).permute(0, 3, 1, 2)


def view_as_superblocks(padded_image: Tensor) -> Tensor:
    """Return a view of shape [..., rows, columns, 32, 32, 3].

    Args:
        padded_image: Padded images [..., H, W, 3].
    """
    return (
        padded_image.unflatten(-2, (-1, SUPERBLOCK_SIZE))
        .unflatten(-4, (-1, SUPERBLOCK_SIZE))
        .transpose(-4, -3)
    )


def compute_superblock_means(padded_image: Tensor) -> Tensor:
    """Compute the superblocks' mean colors [..., rows, columns, 3].

    Args:
        padded_image: Padded images [..., H, W, 3].
    """
    strips = padded_image.unflatten(-3, (-1, SUPERBLOCK_SIZE)).flatten(-2).mean(-2)
    return strips.unflatten(-1, (-1, SUPERBLOCK_SIZE, 3)).mean(-2)


def add_means_(padded_image: Tensor, means: Tensor) -> Tensor:
    """Add a color to each superblock, in place.

    Args:
        padded_image: Padded images [..., H, W, 3].
        means: The colors [..., rows, columns, 3].
    """
    row_length = 3 * padded_image.shape[-2]
    colors = means.to(padded_image.dtype).reshape(-1, 3)
    strips = torch.cat([colors] * SUPERBLOCK_SIZE, 1).view(-1, 1, row_length)  # rows add fastest
    padded_image.view(-1, SUPERBLOCK_SIZE, row_length).add_(strips)
    return padded_image


def apply_dc_plane_dct(dc_plane: Tensor, inverse: bool = False) -> Tensor:
    """Apply one 3-D DCT to the DC plane, scaled to preserve the energy of the pixels.

    Args:
        dc_plane: DC planes [..., rows, columns, 3], or their coefficients if `inverse` is set.
        inverse: Whether to apply the inverse transform.
    """
    dc_plane = apply_dct_3d(dc_plane, inverse)
    return dc_plane / SUPERBLOCK_SIZE if inverse else dc_plane * SUPERBLOCK_SIZE


@functools.lru_cache(maxsize=16)
def get_dc_band_indices(rows: int, columns: int) -> np.ndarray:
    """Return the band index of each flattened DC coefficient: three colors per octave.

    Args:
        rows: The number of superblock rows.
        columns: The number of superblock columns.
    """
    octave = np.frexp(np.add.outer(np.arange(rows), np.arange(columns)))[1]
    return (3 * octave[:, :, None] + np.arange(3)).ravel()
