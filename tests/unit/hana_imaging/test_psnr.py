"""PSNR on 8-bit pixels."""

import numpy as np
import pytest

from hana_imaging.psnr import compute_psnr_db


def test_psnr_matches_known_values_and_is_capped():
    black = np.zeros((300, 300, 3), np.uint8)
    white = np.full((300, 300, 3), 255, np.uint8)
    scores = compute_psnr_db(np.stack([black] * 3), np.stack([white, black + 1, black]))
    assert scores.tolist() == pytest.approx([0, 48.1308, 100], abs=1e-3)


def test_psnr_matches_float64_reference(generator):
    original, received = generator.integers(0, 256, (2, 3, 200, 150, 3), np.uint8)
    mse = np.square(original.astype(float) - received).mean((1, 2, 3))
    assert compute_psnr_db(original, received) == pytest.approx(10 * np.log10(255**2 / mse), 1e-12)
