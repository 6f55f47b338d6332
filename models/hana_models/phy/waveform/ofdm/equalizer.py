"""LMMSE equalization of each cell, and the flat channel that it leaves after despreading."""

import numpy as np

from hana_models.phy.waveform.ofdm.channel_estimation import ChannelEstimate
from hana_models.phy.waveform.ofdm.numerology import SUBCARRIERS


def equalize_cells(spectra: np.ndarray, channel: ChannelEstimate, output: np.ndarray) -> np.ndarray:
    """Estimate the unit-power symbol that each antenna sent in each cell.

    Args:
        spectra: Complex64 [n_rx, G groups, GROUP_SYMBOLS, FFT_SIZE].
        channel: Over the same groups.
        output: Receives the estimates, complex64 [n_tx, G, GROUP_SYMBOLS, FFT_SIZE].

    Returns:
        The mean covariance of their errors on the active subcarriers, [n_tx, n_tx].
    """
    deviations = np.sqrt(channel.total_variances)
    whitened = channel.response.transpose(0, 3, 1, 2) / deviations[:, None]  # [G, bins, rx, tx]
    adjoint = whitened.conj().mT
    covariances = np.linalg.inv(adjoint @ whitened + np.eye(len(output)))
    weights = (covariances @ adjoint / deviations).transpose(2, 3, 0, 1)[..., None, :]
    for stream, stream_weights in zip(output, weights.astype(np.complex64, "C"), strict=True):
        np.multiply(spectra[0], stream_weights[0], out=stream)
        for antenna in range(1, len(spectra)):
            stream += spectra[antenna] * stream_weights[antenna]
    return covariances[:, SUBCARRIERS].mean((0, 1))


def remove_bias(biased: np.ndarray, error_covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn despread LMMSE estimates, (I - E) z + e, into z + n.

    Args:
        biased: Complex64 [n_tx, d].
        error_covariance: E, the mean of `equalize_cells`'s results over the frame.

    Returns:
        z + n, complex64 [n_tx, d], and the covariance of n.
    """
    errors, directions = np.linalg.eigh(error_covariance)
    errors = errors.clip(1e-12, 1 - 1e-6)  # a stream that no antenna receives has an error of 1
    inverse = (directions / (1 - errors)) @ directions.conj().T
    noise_covariance = (directions * errors / (1 - errors)) @ directions.conj().T
    return (inverse.astype(np.complex64)[..., None] * biased).sum(1), noise_covariance
