"""The orthonormal DCT-II, which the source coders and the base layer share."""

import functools
import math

import torch
from torch import Tensor


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def build_dct_matrix(
    size: int, device: torch.device, dtype: torch.dtype = torch.float32, with_colors: bool = False
) -> Tensor:
    """Build the orthonormal DCT-II matrix [frequency, position].

    Args:
        size: The transform length.
        device: The device of the result.
        dtype: The data type of the result.
        with_colors: Whether to transform a row of RGB pixels. The matrix is then three times as
            large, and gives at each frequency the DCT of the three colors: luma and two chroma.
    """
    if with_colors:
        return torch.kron(build_dct_matrix(size, device), build_dct_matrix(3, device)).to(dtype)
    index = torch.arange(size, dtype=torch.float64, device="cpu")
    matrix = (math.pi / size * index[:, None] * (index + 0.5)).cos() * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    return matrix.to(device, dtype)


def apply_dct_3d(values: Tensor, inverse: bool = False) -> Tensor:
    """Apply the DCT along the last three axes, with rounding that does not depend on the batch.

    Args:
        values: A tensor [..., height, width, colors].
        inverse: Whether to apply the inverse transform.
    """
    shape = values.shape
    batch_size = math.prod(shape[:-3])
    for size in shape[-3:]:  # each product moves the first of the three axes to the end
        matrix = build_dct_matrix(size, values.device).expand(batch_size, -1, -1)
        values = torch.bmm(
            values.reshape(batch_size, size, -1).mT, matrix if inverse else matrix.mT
        )
    return values.view(shape)
