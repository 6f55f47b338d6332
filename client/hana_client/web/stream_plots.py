"""The web UI's plot data for a transmission: each stream's gain and received symbols."""

from typing import Any

import numpy as np

from hana.settings import BLOCK_COLUMNS
from hana_client.result import Result

MAX_PLOT_SYMBOLS = 8192
"""The symbol limit over all streams: it shows a 64-QAM grid on 16 streams in 40 kB of JSON."""
MAX_SYMBOLS_PER_STREAM = 1024
SYMBOL_RMS = 100
"""The RMS amplitude at which symbols are rounded to integers: finer than a plot's pixels."""
MIN_GAIN_DB = -100.0
"""The gain reported for a stream of zero gain, since JSON has no infinity."""


def build_stream_plot_data(result: Result) -> dict[str, Any]:
    """Compute the stream gains and sample the received symbols.

    Stream i is precoded with column i of V and combined with column i of U, both from the CSI. Its
    estimated gain is that of U^H H_est V, and its true gain that of U^H H_p V. Without CSI
    feedback, the true gains are the singular values of H_p.

    Args:
        result: A result with a trace. Under OFDM, only the frame's middle block is used.
    """
    matrices = [result.trace[name] for name in ("h_true", "h_est", "u", "v")]
    y = result.trace["rx"]  # [n_rx, d]
    note = ""
    if matrices[0].ndim == 3:
        block_count = len(matrices[0])
        block_index = (block_count - 1) // 2  # never the last of several, which may be short
        matrices = [matrix[block_index] for matrix in matrices]
        y = y[:, block_index * BLOCK_COLUMNS : (block_index + 1) * BLOCK_COLUMNS]
        note = f"resource block {block_index + 1} of {block_count}"
    h_true, h_est, u, v = matrices
    if result.no_csi:
        true_gains = np.linalg.svdvals(h_true)
        estimated_gains = np.empty(0)
        note = f"{note}, no CSI feedback".removeprefix(", ")
    else:
        true_gains, estimated_gains = (np.diagonal(u.conj().T @ h @ v) for h in (h_true, h_est))
    return {
        "true_db": _convert_to_db(true_gains),
        "estimated_db": _convert_to_db(estimated_gains),
        "symbols": _sample_symbols(y, u),
        "symbol_rms": SYMBOL_RMS,
        "note": note,
    }


def _convert_to_db(gains: np.ndarray) -> list[float]:
    amplitudes = np.maximum(abs(gains).astype(float), 10 ** (MIN_GAIN_DB / 20))
    return (20 * np.log10(amplitudes)).round(1).tolist()


def _sample_symbols(y: np.ndarray, u: np.ndarray) -> list[list[int]]:
    """Sample evenly spaced columns of U^H y (eq. 6), as [m][real, imaginary, real, ...]."""
    count = min(y.shape[1], MAX_SYMBOLS_PER_STREAM, MAX_PLOT_SYMBOLS // u.shape[1])
    z_hat = u.conj().T @ y[:, np.arange(count) * y.shape[1] // count]  # [m, count]
    rms = np.sqrt(np.mean(abs(z_hat) ** 2, axis=1, keepdims=True))
    scaled = z_hat * (SYMBOL_RMS / np.maximum(rms, 1e-20))
    return (
        np.stack([scaled.real, scaled.imag], 2).round().astype(int).reshape(len(rms), -1).tolist()
    )
