"""BICM capacity and payload bit loading."""

import numpy as np
import pytest

from hana_models.phy.bit_loading import SINR_GRID, PayloadBitLoading, compute_bicm_capacity


def test_bicm_capacity_matches_theory():
    # Rate 1/2 needs 0.187 dB.
    assert compute_bicm_capacity(1, np.array(10**0.0187)) == pytest.approx(1, abs=0.005)
    for bits in range(1, 7):
        assert (
            compute_bicm_capacity(bits, SINR_GRID)
            <= np.minimum(np.log2(1 + SINR_GRID), 2 * bits) + 1e-3
        ).all()
    assert compute_bicm_capacity(4, np.array(1e4)) == pytest.approx(8)


def test_bit_loading_follows_gains_across_blocks():
    columns = np.array([168, 20])
    loading = PayloadBitLoading.from_gains(np.array([[3000, 30, 1e-3], [100, 2, 0]]), columns)
    assert (
        loading.bits_per_axis[0, 0]
        > loading.bits_per_axis[1, 0]
        >= loading.bits_per_axis[0, 1]
        > loading.bits_per_axis[1, 1]
        > 0
    )
    assert not loading.bits_per_axis[:, 2].any() and not loading.powers[:, 2].any()
    assert np.average(loading.powers.mean(1), weights=columns) == pytest.approx(1)
