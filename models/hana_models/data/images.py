"""Image tensors: reading them from files, converting, cropping, and classifying by size."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana_imaging.read import read_picture

CIFAR10 = "cifar10"
PHOTOS = "photos"
MAX_THUMBNAIL_SIZE = 64
"""The largest height and width, in pixels, for which the CIFAR-10 weights are preferred."""


def select_dataset(height: int, width: int) -> str:
    """Return the dataset whose weights suit an image size: CIFAR10 or PHOTOS.

    Args:
        height: The image height in pixels.
        width: The image width in pixels.
    """
    return CIFAR10 if max(height, width) <= MAX_THUMBNAIL_SIZE else PHOTOS


def convert_to_float(pixels: Tensor) -> Tensor:
    """Convert 8-bit images to float32 [B, 3, H, W] in [0, 1].

    Args:
        pixels: uint8 [B, H, W, 3].
    """
    return pixels.float().div_(255).permute(0, 3, 1, 2)


def convert_to_pixels(images: Tensor) -> Tensor:
    """Round and clip float images to uint8 [B, H, W, 3].

    Args:
        images: float32 [B, 3, H, W], nominally in [0, 1]. It is overwritten.
    """
    scaled = images.permute(0, 2, 3, 1).mul_(255).add_(0.5).clamp_(0, 255)
    # On a CPU, the two conversions are 3 x faster than one from float32 to uint8.
    return scaled.to(torch.int16).to(torch.uint8, memory_format=torch.contiguous_format)


def read_pictures(*paths: str | os.PathLike[str]) -> Tensor:
    """Read image files as float32 [B, 3, H, W] in [0, 1].

    Args:
        paths: Images of one size, in any format that `send` reads.
    """
    images = [read_picture(Path(path)) for path in paths]
    sizes = sorted({image.shape[:2] for image in images})
    if len(sizes) != 1:
        raise InvalidInput(f"paths have the image sizes {sizes}, expected images of one size")
    return convert_to_float(torch.from_numpy(np.stack(images)))


def crop_image(image: np.ndarray, side: int, quantiles: np.ndarray) -> np.ndarray:
    """Return a random square crop, randomly mirrored.

    The crop is also rotated by a multiple of 90 degrees, unless the image already has its size.

    Args:
        image: [H, W, 3]. A side shorter than `side` is padded by reflection.
        side: The crop's side in pixels.
        quantiles: Four numbers in [0, 1), which select the row, column, rotation and mirroring.
    """
    if image.shape[:2] != (side, side):
        padding = [(0, max(0, side - length)) for length in image.shape[:2]]
        image = np.pad(image, [*padding, (0, 0)], "symmetric") if np.any(padding) else image
        top, left = (quantiles[:2] * (np.array(image.shape[:2]) - side + 1)).astype(int)
        image = np.rot90(image[top : top + side, left : left + side], int(4 * quantiles[2]))
    return image[:, ::-1] if quantiles[3] < 0.5 else image


def generate_test_image(width: int, height: int) -> Tensor:
    """Generate noise with a 1/f amplitude spectrum, like a photograph's, as uint8 [H, W, 3].

    Args:
        width: W, in pixels.
        height: H, in pixels.
    """
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal((3, height, width), "f"))
    frequency = torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width))
    spectrum = torch.fft.rfft2(noise) / frequency.clamp_min(1 / max(width, height))
    planes = torch.fft.irfft2(spectrum, (height, width))
    planes = planes.mean(0) + 0.15 * planes  # colours vary much less than brightness
    return convert_to_pixels(0.5 + 0.2 * planes[None] / planes.std())[0]
