"""The color KLTs of the photo codec."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hana_models.systems.plus.photo.color_transform import (
    build_rotation_matrices,
    compute_klt_rotations,
)

seeds = st.integers(0, 2**32)


@given(seeds)
def test_klt_rotation_concentrates_single_color_in_luma(seed):
    direction = np.random.default_rng(seed).standard_normal(3)
    axes = build_rotation_matrices(compute_klt_rotations(np.outer(direction, direction).ravel()))[0]
    assert np.allclose(axes @ axes.T, np.eye(3))
    assert (axes[0] @ direction) ** 2 > 0.999 * direction @ direction


def test_klt_rotation_is_identity_for_gray_and_flat_superblocks():
    assert not compute_klt_rotations(np.stack([np.diag([5.0, 0, 0]).ravel(), np.zeros(9)])).any()
