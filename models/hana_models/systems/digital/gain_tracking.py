"""Tracking of each stream's gain and phase across an OFDM block, from decoded symbols.

The equalizer has one matrix per block. At 30 km/h, each stream's own drift then limits its SINR to
28 dB, far less than the strongest streams are loaded for. Shapes use K blocks, m streams, L columns
in the longest block and c known columns.
"""

import numpy as np
import torch

from hana.settings import BLOCK_COLUMNS
from hana_channel.ofdm import SUBCARRIERS_PER_BLOCK, SYMBOLS_PER_SLOT
from hana_models.phy.blocks import FrameBlocks

GAIN_DRIFT_VARIANCE = 0.002
"""Variance of a stream's gain over a CDL block at 30 km/h, relative to its power."""
CROSS_STREAM_DRIFT_FRACTION = 0.05
OFFSET_DRIFT_FRACTION = 0.5
"""Fractions of GAIN_DRIFT_VARIANCE between two streams, and in the equalizer's own error."""
TRACKED_STREAM_COUNT = 6
"""Number of leading streams that are tracked. On the rest, noise dominates the drift."""


def track_stream_gains(
    blocks: FrameBlocks, symbols: np.ndarray, noise: np.ndarray, known_symbols: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Correct equalized symbols for the gain drift within each block.

    For each pair of tracked streams, an offset and slopes in time and frequency are fitted by
    LMMSE. On a noisy stream their priors keep them near 0.

    Args:
        blocks: The frame's block structure.
        symbols: Equalized symbols, complex [K, m, L].
        noise: Their error variances, [K, m].
        known_symbols: The decoded leading symbols, complex [K, m, c], zero where unknown.

    Returns:
        The corrected `symbols` and `noise`.
    """
    known_count = known_symbols.shape[2]
    tracked_count = min(TRACKED_STREAM_COUNT, known_symbols.shape[1])
    coordinates = compute_column_coordinates(blocks)

    def build_regressors(z: np.ndarray) -> np.ndarray:
        """Build the regression matrix of symbols `z`, [K, 3 tracked_count, columns]."""
        terms = z[:, None, :tracked_count] * coordinates[:, :, None, : z.shape[2]]
        return terms.reshape(len(z), 3 * tracked_count, -1)

    regressors = build_regressors(known_symbols)
    errors = (symbols[..., :known_count] - known_symbols) * (known_symbols != 0)
    priors = (
        GAIN_DRIFT_VARIANCE
        * np.where(np.eye(tracked_count), 1, CROSS_STREAM_DRIFT_FRACTION)
        * np.array([OFFSET_DRIFT_FRACTION, 1, 1])[:, None, None]
    )
    ridges = noise[:, :tracked_count, None] / priors.swapaxes(0, 1).reshape(tracked_count, -1)
    grams = (regressors.conj() @ regressors.swapaxes(1, 2))[:, None] + ridges[..., None] * np.eye(
        3 * tracked_count
    )
    coefficients = np.linalg.solve(
        grams, (errors[:, :tracked_count] @ regressors.conj().swapaxes(1, 2))[..., None]
    )
    errors[:, :tracked_count] -= coefficients[..., 0] @ regressors
    # The received symbols substitute for the transmitted ones, with a second-order error.
    corrected = symbols.copy()
    corrected[:, :tracked_count] -= coefficients[..., 0] @ build_regressors(
        symbols * known_symbols.any(2, keepdims=True)
    )
    # The equalizer takes all outputs to be equally noisy, but strong streams drift most. Errors at
    # the symbols that were fitted are smaller than at the others, by about this factor.
    parameter_count = (known_symbols != 0).any(2).sum(1).mean() + tracked_count
    overfit_factor = (known_count + parameter_count) / max(known_count - parameter_count, 1)
    measured = (abs(errors) ** 2 / noise[..., None]).sum((0, 2)) * overfit_factor
    ratios = (measured + 1) / ((known_symbols != 0).sum((0, 2)) + 1)
    return corrected, noise * ratios


def compute_column_coordinates(blocks: FrameBlocks) -> np.ndarray:
    """Compute a constant 1 and each column's standardized time and frequency, [K, 3, L].

    Args:
        blocks: The frame's block structure.
    """
    columns = torch.arange(blocks.column_count) % BLOCK_COLUMNS
    sides = np.array([[SYMBOLS_PER_SLOT], [SUBCARRIERS_PER_BLOCK]])
    positions = torch.stack([columns // SUBCARRIERS_PER_BLOCK, columns % SUBCARRIERS_PER_BLOCK])
    indices = blocks.gather_columns(positions).numpy()
    coordinates = (indices - (sides - 1) / 2) / (sides / np.sqrt(12))
    return np.concatenate([np.ones_like(coordinates[:, :1]), coordinates], 1)
