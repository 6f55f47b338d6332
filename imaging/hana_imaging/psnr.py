"""PSNR on 8-bit pixels."""

import numpy as np
from numpy.typing import NDArray

MAX_PSNR_DB = 100.0
"""The PSNR of identical images. JSON and histograms cannot represent infinity."""
_CHUNK_SIZE = 65_536  # 255² times this fits in a uint32


def compute_psnr_db(
    original: NDArray[np.uint8], received: NDArray[np.uint8]
) -> NDArray[np.float64]:
    """Compute the PSNR of each image in dB, capped at `MAX_PSNR_DB`.

    Args:
        original: The reference images, [..., H, W, 3].
        received: The distorted images, [..., H, W, 3].

    Returns:
        An array of shape [...].
    """
    a, b = (pixels.reshape(*pixels.shape[:-3], -1) for pixels in (original, received))
    squared_error = np.zeros(a.shape[:-1])
    for start in range(0, a.shape[-1], _CHUNK_SIZE):
        chunk = np.s_[..., start : start + _CHUNK_SIZE]
        # A negative difference wraps around, and its square is still exact modulo 2^16.
        difference = np.subtract(a[chunk], b[chunk], dtype=np.uint16)
        squared_error += np.square(difference, out=difference).sum(-1, np.uint32)
    return -10 * np.log10(
        np.maximum(squared_error / (a.shape[-1] * 255**2), 10 ** (-MAX_PSNR_DB / 10))
    )
