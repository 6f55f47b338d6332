"""Pilot symbols and candidate pilot counts. `channel_estimation` uses the received pilots."""

import functools

import numpy as np

BASE_PILOT_COUNTS = (0, 1, 2, 4, 8, 16, 64, 128, 256, 512)
"""Counts that estimate only gain, phase and noise. Strong links need one, weak ones hundreds."""
PILOTS_PER_STREAM = (0.5, 0.75, 1, 1.5, 2, 3, 4.5, 7, 12, 20, 32)
"""Candidate pilots per stream. The optimum is broad, so finer steps gain under 0.02 dB."""


def list_pilot_counts(stream_count: int, block_length: int) -> list[int]:
    """List the candidate pilot counts in ascending order.

    Args:
        stream_count: Streams to be estimated.
        block_length: Columns in a block, of which pilots take at most half.
    """
    return [count for count in _list_all_pilot_counts(stream_count) if 2 * count <= block_length]


@functools.cache
def _list_all_pilot_counts(stream_count: int) -> list[int]:
    return sorted({*BASE_PILOT_COUNTS, *(round(x * stream_count) for x in PILOTS_PER_STREAM)})


def generate_pilot_symbols(active_streams: np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """Generate pilots, complex [K, m, count], as a submatrix of a DFT matrix.

    With at least as many pilots as streams the streams are orthogonal; with fewer, the columns are.
    The active streams share the power of the idle ones.

    Args:
        active_streams: Mask of the leading streams in use, bool [K, m], or [B, K, m] for a batch.
        count: Pilot columns per block, or [B, 1, 1, 1]. Frames with fewer are padded with zeros.
    """
    stream_count = active_streams.shape[-1]
    active_counts = active_streams.sum(-1)[..., None, None]
    columns = np.arange(np.max(count))
    cycles = np.arange(stream_count)[:, None] * columns / np.maximum(active_counts, count)
    amplitudes = active_streams[..., None] * np.sqrt(stream_count / active_counts)
    return np.exp(2j * np.pi * cycles) * (amplitudes * (columns < count))
