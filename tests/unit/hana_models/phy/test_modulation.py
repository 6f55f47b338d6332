"""Gray-coded PAM, against exhaustive search."""

import numpy as np
import pytest

from hana_models.phy.modulation import demodulate_pam, modulate_pam


@pytest.mark.parametrize("bits", range(1, 7))
def test_pam_has_gray_labels_half_power_and_max_log_llrs(bits):
    labels = (np.arange(1 << bits)[:, None] >> np.arange(bits)[::-1]) & 1
    points = modulate_pam(labels)
    assert np.mean(points**2) == pytest.approx(0.5)
    assert (abs(np.diff(labels[points.argsort()], axis=0)).sum(1) == 1).all()
    reals = np.linspace(-2, 2, 401)
    distances = (reals[:, None] - points) ** 2
    expected = [distances[:, bit == 1].min(1) - distances[:, bit == 0].min(1) for bit in labels.T]
    assert np.allclose(demodulate_pam(reals, 0.3, bits), np.transpose(expected) / 0.3, atol=1e-4)
