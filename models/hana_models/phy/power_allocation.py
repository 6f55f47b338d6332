"""Minimum-MSE power allocation for analog transmission of Gaussian coefficients."""

import numpy as np
from torch import Tensor

POWER_FLOOR = 0.04
"""Power of a symbol that the optimum would leave empty, since variances are only estimates."""
MIN_NOISE_VARIANCE = 1e-3
"""Noise floor for planning: an SNR of 30 dB, which is within the networks' training range."""


def compute_optimal_powers[T: (Tensor, np.ndarray)](
    variances: T, sinr: T, counts: T | None = None
) -> T:
    """Compute p_k = max(μ sqrt(λ_k / g_k) - 1 / g_k, floor), for a mean power of about 1.

    Args:
        variances: Coefficient variances λ, descending along the last axis.
        sinr: Linear SINRs g at unit power, descending along the last axis.
        counts: The number of equal coefficients that each entry represents. None means 1.
    """
    root = (variances / sinr) ** 0.5
    noise = 1 / sinr
    weights, total = (1, sinr.shape[-1]) if counts is None else (counts, counts.sum(-1)[..., None])
    levels = (total + (weights * noise).cumsum(-1)) / (weights * root).cumsum(-1)
    level = levels.amin(-1, True) if isinstance(levels, Tensor) else levels.min(-1, keepdims=True)
    return (level * root - noise).clip(min=POWER_FLOOR)
