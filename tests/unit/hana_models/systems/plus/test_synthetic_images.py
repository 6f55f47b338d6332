"""Synthetic training images."""

import numpy as np

from hana_models.systems.plus.photo.synthetic_images import sample_synthetic_crop


def test_synthetic_crops_follow_seed_and_probability():
    crop = np.zeros((64, 64, 3), np.uint8)
    samples = [sample_synthetic_crop(crop, 0.3, seed) for seed in range(100)]
    assert 20 <= sum(sample is not crop for sample in samples) <= 40
    assert {(sample.shape, sample.dtype) for sample in samples} == {(crop.shape, crop.dtype)}
    assert all(
        np.array_equal(sample_synthetic_crop(crop, 0.3, seed), samples[seed]) for seed in range(20)
    )
