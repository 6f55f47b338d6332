"""CSI conversions for links on which only the receiver holds H_est.

`Csi.without_feedback` describes m equalized streams of one nominal gain. Each function here
converts that to the description that one kind of system expects. Each accepts the CSI of either
end, and `s` depends on H_est only where its docstring says so.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from hana_channel.csi import compute_svd
from hana_channel.fading import RandomStream, sample_complex_normal
from hana_channel.mimo import Csi, posterior, stream_sinr

SPECTRUM_SAMPLE_COUNT = 256
"""The number of Rayleigh matrices whose singular values are averaged."""
MIN_FRACTION = 1e-6
"""The lower bound on the signal and error fractions of an equalized stream, which are divisors."""


def limit_noise_variance(csi: Csi, min_noise_variance: float) -> Csi:
    """Recompute the gains and the equalizer for a noise variance of at least `min_noise_variance`.

    The nominal gain falls with the noise variance. A system that clamped only the variance would
    therefore underestimate the SINR, the more so the higher the SNR.

    Args:
        csi: The CSI of either end, with `csi_at` "receiver".
        min_noise_variance: The lowest σn² that the system assumes.
    """
    if csi.noise_variance.min() >= min_noise_variance:
        return csi
    noise_variance = csi.noise_variance.clamp_min(min_noise_variance)
    return replace(csi, noise_variance=noise_variance).without_feedback()


def scale_to_mean_spectrum(csi: Csi) -> Csi:
    """Scale each stream's LMMSE estimate by the mean singular value of that index.

    Weights that were trained with SVD precoding expect their inputs at these scales.

    Args:
        csi: The CSI of either end, with `csi_at` "receiver".
    """
    spectrum = _compute_mean_spectrum(csi.n_tx, csi.n_rx).to(csi.s.device).expand_as(csi.s)
    scales = spectrum / _compute_equalizer_scale(csi)
    return replace(csi, u=csi.u * scales[..., None, :], s=spectrum.contiguous())


def measure_stream_gains(csi: Csi) -> Csi:
    """Replace the receiver's nominal gains by those of its H_est, and remove the equalizer's bias.

    `stream_sinr` of the result is each stream's SINR after the equalizer, in antenna order. The
    transmitter's CSI is returned unchanged.

    Args:
        csi: The CSI of either end, with `csi_at` "receiver".
    """
    if not csi.h_est.any():
        return csi
    shrinkage = posterior(csi)[0] / csi.s
    responses = (csi.u.conj() * csi.h_est[..., : csi.stream_count]).real.sum(-2) * shrinkage
    signal_fractions = (responses / _compute_equalizer_scale(csi)).clamp(
        MIN_FRACTION, 1 - MIN_FRACTION
    )
    sinr = signal_fractions / (1 - signal_fractions)
    s = csi.s * (sinr / _compute_nominal_sinr(csi)).sqrt()
    scales = s * shrinkage / (signal_fractions * _compute_equalizer_scale(csi))
    return replace(csi, u=csi.u * scales[..., None, :], s=s)


def convert_to_open_loop(csi: Csi) -> Csi:
    """Return the CSI of an open-loop frame, whose receiver equalizes with its pilots.

    The receiver projects its antennas onto the m dimensions that H_est spans, which keeps the noise
    white and collects the array gain n_rx / m.

    Args:
        csi: The CSI of either end, with `csi_at` "receiver".
    """
    return replace(
        csi,
        u=compute_svd(csi.h_est[..., : csi.stream_count])[0],
        s=torch.zeros_like(csi.s),
        error_variance=torch.full_like(csi.error_variance, csi.n_rx / csi.stream_count),
    )


def _compute_nominal_sinr(csi: Csi) -> Tensor:
    """Compute each stream's nominal SINR at its power of n_tx / m: the shape of `csi.s`."""
    return stream_sinr(csi) * (csi.n_tx / csi.stream_count)


def _compute_equalizer_scale(csi: Csi) -> Tensor:
    """Compute the factor by which `combine` exceeds the LMMSE estimate: the shape of `csi.s`."""
    return posterior(csi)[0] * (1 + 1 / _compute_nominal_sinr(csi))


@cache
@torch.inference_mode(False)  # a tensor made in inference mode could not be used in training
def _compute_mean_spectrum(n_tx: int, n_rx: int) -> Tensor:
    h = sample_complex_normal(range(SPECTRUM_SAMPLE_COUNT), RandomStream.FADING, n_rx, n_tx)
    return torch.linalg.svdvals(h).mean(0)
