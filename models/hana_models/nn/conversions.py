"""Conversions to and from the networks' tensors: normalized pixels, patches and real symbols."""

import torch
import torch.nn.functional as F
from torch import Tensor

PIXEL_MEAN = 0.47
"""The mean of natural images in [0, 1], which normalization subtracts."""
PIXEL_SCALE = 4.0
"""The factor that gives centered pixels about unit variance."""


def normalize_pixels(images: Tensor) -> Tensor:
    """Convert images to features [B, H, W, 3] of about zero mean and unit variance.

    Args:
        images: Images [B, 3, H, W] in [0, 1].
    """
    return (images.permute(0, 2, 3, 1) - PIXEL_MEAN).mul_(PIXEL_SCALE)


def denormalize_pixels(x: Tensor) -> Tensor:
    """Invert `normalize_pixels`, giving float32 images [B, 3, H, W].

    Args:
        x: Normalized pixels [B, H, W, 3].
    """
    return (x.float() / PIXEL_SCALE).add_(PIXEL_MEAN).permute(0, 3, 1, 2)


def to_patches(x: Tensor, patch_size: int) -> Tensor:
    """Rearrange features into patches [B, H / patch_size, W / patch_size, patch_size² C].

    Args:
        x: Features [B, H, W, C].
        patch_size: The side of a square patch.
    """
    b, h, w, c = x.shape
    x = x.reshape(b, h // patch_size, patch_size, w // patch_size, patch_size * c).transpose(2, 3)
    return x.reshape(b, h // patch_size, w // patch_size, patch_size * patch_size * c)


def from_patches(x: Tensor, patch_size: int) -> Tensor:
    """Invert `to_patches`, giving features [B, H, W, C].

    Args:
        x: Patches [B, H / patch_size, W / patch_size, patch_size² C].
        patch_size: The side of a square patch.
    """
    b, h, w, c = x.shape
    return (
        x.reshape(b, h, w, patch_size, c // patch_size)
        .transpose(2, 3)
        .reshape(b, h * patch_size, w * patch_size, -1)
    )


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Pad images by replicating their bottom and right edges.

    Args:
        images: Images [B, C, H, W].
        multiple: The padded height and width are multiples of this.
    """
    bottom_padding = -images.shape[2] % multiple
    right_padding = -images.shape[3] % multiple
    return (
        F.pad(images, (0, right_padding, 0, bottom_padding), mode="replicate")
        if bottom_padding or right_padding
        else images
    )


def to_symbols(reals: Tensor, stream_count: int) -> Tensor:
    """Map real numbers to complex symbols [B, m, d], with adjacent values as I and Q.

    Args:
        reals: Real numbers [B, ...]. Each stream takes a contiguous range.
        stream_count: The number of streams, m.
    """
    return torch.view_as_complex(
        reals.float().reshape(len(reals), stream_count, -1, 2).contiguous()
    )


def to_reals(symbols: Tensor) -> Tensor:
    """Convert complex symbols to interleaved real and imaginary parts [B, m, 2 d].

    Args:
        symbols: Complex symbols [B, m, d].
    """
    return torch.view_as_real(symbols).flatten(2)
