"""CSI feedback: assumed parameters, quantization, custom estimates and SVD gradients."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from channel_helpers import sample_normal
from hana.errors import InvalidInput
from hana.settings import Fading
from hana_channel import Channel, Csi
from hana_channel.fading import RandomStream, sample_complex_normal
from hana_channel.mimo import mean_power, precode


def is_csi_equal(first, second):
    return all(torch.equal(tensor, vars(second)[name]) for name, tensor in first.tensors.items())


def test_assumed_parameters_change_only_the_csi():
    matched = Channel.draw([1, 2], 0, 0.1)
    mismatched = Channel.draw([1, 2], 0, 0.1, assumed_snr_db=10, assumed_sigma_e2=0)
    x = sample_normal(2, 16, 8)
    assert torch.equal(mismatched.propagate(x), matched.propagate(x))
    assert torch.equal(mismatched.csi.h_est, matched.csi.h_est)
    assert (
        mismatched.csi.snr_db.tolist() == approx([10, 10])
        and not mismatched.csi.error_variance.any()
    )
    assert is_csi_equal(mismatched.honest_csi, matched.csi)
    assert mismatched.at_snr(-10).csi.snr_db.tolist() == approx([10, 10])
    assert matched.at_snr(-10).csi.snr_db.tolist() == approx([-10, -10])
    assert torch.equal(mismatched.at_snr(-10).noise(4), Channel.draw([1, 2], -10, 0).noise(4))


def test_open_loop_csi_is_independent_of_the_channel():
    first, second = (Channel.draw([seed], 5, 0.1, Fading(4, 6), no_csi=True) for seed in (1, 2))
    assert is_csi_equal(first.csi, second.csi)
    assert first.csi.is_open_loop and not first.csi.h_est.any()
    z = sample_normal(1, 4, 8)
    assert torch.equal(precode(z, first.csi), z)
    assert torch.equal(first.h_true, Channel.draw([1], fading=Fading(4, 6)).h_true)
    assert not Csi.from_estimate(torch.zeros(1, 4, 4, dtype=torch.cfloat), 5).is_open_loop


@pytest.mark.parametrize(
    ("bits", "expected_error"), [(1, 0.3634), (2, 0.1188), (3, 0.0374), (5, 0.0035), (8, 8.8e-5)]
)
def test_quantization_error_matches_the_optimal_uniform_quantizer(bits, expected_error):
    channel = Channel.draw(range(200), 10, 0, feedback_bits=bits)
    error = mean_power(channel.csi.h_est - channel.h_true)
    assert float(error.mean()) == approx(expected_error, rel=0.1)
    assert channel.csi.error_variance.tolist() == approx(error.tolist(), rel=1e-3)
    assert len(torch.view_as_real(channel.csi.h_est[0]).unique()) <= 2**bits


def test_from_estimate_reproduces_the_simulated_csi():
    csi = Channel.draw([0, 1], [3, 6], 0.05, Fading(4, 6)).csi
    for h_est in (csi.h_est, csi.h_est.numpy().astype(complex)):
        rebuilt = Csi.from_estimate(h_est, snr_db=[3, 6], error_variance=np.float64(0.05))
        assert is_csi_equal(rebuilt, csi)


def test_csi_is_per_block():
    h = sample_normal(2, 3, 4, 2)
    csi = Csi.from_estimate(h, [0, 10])
    z = sample_normal(2, 2, 400)
    assert (csi.blocks, csi.n_rx, csi.n_tx, csi.stream_count) == (3, 4, 2, 2)
    assert csi.block_columns(400) == [168, 168, 64]
    assert torch.allclose(precode(z, csi)[..., 336:], precode(z[..., 336:], csi.block(2)))
    tiles = csi.at_columns([167, 168])
    assert torch.equal(tiles.h_est, h[:, :2].flatten(0, 1))
    assert tiles.snr_db.tolist() == approx([0, 0, 10, 10])
    with pytest.raises(InvalidInput, match="columns=100"):
        precode(z[..., :100], csi)


@pytest.mark.parametrize("shape", [(3, 3), (5, 2), (2, 5)])
def test_svd_gradient_matches_pytorch_where_defined(shape):
    h = sample_normal(2, *shape).requires_grad_()
    weights = sample_normal(2, *shape, seed=1)

    def compute_gradient(u, s, v):
        return torch.autograd.grad(((u * s[:, None].sqrt()) @ v.mH * weights).real.sum(), h)[0]

    csi = Csi.from_estimate(h, 0)
    u, s, v_h = torch.linalg.svd(h, full_matrices=False)
    assert torch.allclose(
        compute_gradient(csi.u, csi.s, csi.v), compute_gradient(u, s, v_h.mH), atol=1e-3
    )


@pytest.mark.parametrize("h", [sample_normal(1, 4, 4), torch.eye(4)[None], torch.ones(1, 4, 4)])
def test_gradients_of_h_true_and_h_est_are_finite_and_nonzero(h):
    h_true, h_est = (h.cfloat().clone().requires_grad_() for _ in range(2))
    base_channel = Channel.draw([0], 10, 0, Fading(4, 4), clip_db=3)
    z = sample_complex_normal([1], RandomStream.NOISE, 4, 8)
    channel = replace(base_channel, h_true=h_true, csi=Csi.from_estimate(h_est, 10))
    mean_power(channel.carry(z) - z).backward()
    assert all(matrix.grad.isfinite().all() and matrix.grad.any() for matrix in (h_true, h_est))
