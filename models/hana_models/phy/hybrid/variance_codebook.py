"""A codebook of variances 0.5 dB apart, so that both ends sort coefficients identically."""

import numpy as np

VARIANCE_CODEBOOK_SIZE = 256
STEPS_PER_OCTAVE = 6
VARIANCE_CODEBOOK = 2.0 ** (np.arange(VARIANCE_CODEBOOK_SIZE) / STEPS_PER_OCTAVE - 14)
"""Variances in padded-image units. The lowest is about the rounding error of 8-bit pixels."""


def quantize_variances(variances: np.ndarray) -> np.ndarray:
    """Return the uint8 indices of the nearest codebook entries.

    Args:
        variances: Coefficient variances, of any shape.
    """
    octaves = np.log2(np.maximum(variances / VARIANCE_CODEBOOK[0], 1))
    return np.rint(STEPS_PER_OCTAVE * octaves).clip(0, VARIANCE_CODEBOOK_SIZE - 1).astype(np.uint8)
