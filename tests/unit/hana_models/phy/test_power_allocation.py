"""Minimum-MSE power allocation."""

import numpy as np
import pytest
import torch

from hana_models.phy.power_allocation import compute_optimal_powers


def test_optimal_powers_beat_perturbed_powers():
    variances = torch.logspace(2, -1, 50)
    sinr = torch.logspace(2, 0.5, 50)
    optimal = compute_optimal_powers(variances, sinr)
    assert float(optimal.mean()) == pytest.approx(1, abs=0.02)
    perturbed = optimal * (
        1 + 0.2 * torch.randn(100, 50, generator=torch.Generator().manual_seed(0))
    )
    perturbed *= optimal.sum() / perturbed.sum(1, keepdim=True)
    assert (variances / (1 + sinr * optimal)).sum() < (variances / (1 + sinr * perturbed)).sum(
        1
    ).min()
    assert np.allclose(compute_optimal_powers(variances.numpy(), sinr.numpy()), optimal, atol=1e-5)
