"""The MIMO channel's measured statistics against theory."""

import numpy as np
import pytest
import torch
from pytest import approx

from channel_helpers import sample_normal
from hana.errors import InvalidInput
from hana.settings import Fading
from hana_channel.fading import RandomStream, draw_fading, sample_complex_normal
from hana_channel.mimo import (
    Channel,
    combine,
    mean_power,
    normalise_power,
    papr_db,
    posterior,
    precode,
    stream_sinr,
)

SEEDS = range(400)


def sample_symbols(batch_size, rows=16, columns=64):
    return normalise_power(
        sample_complex_normal(range(10**6, 10**6 + batch_size), RandomStream.NOISE, rows, columns)
    )


def test_power_is_normalised_per_image():
    frames = normalise_power(sample_symbols(3) * torch.tensor([0.01, 1, 50])[:, None, None])
    sent = precode(frames, Channel.draw(range(3), 0, 0.1).csi)
    assert mean_power(sent).tolist() == approx([1, 1, 1], rel=1e-4)


@pytest.mark.parametrize("snr_db", [-6, 0, 18])
def test_noise_power_matches_the_snr(snr_db):
    channel = Channel.draw(SEEDS, snr_db, 0)
    x = sample_symbols(400)
    noise = channel.propagate(x) - channel.h_true @ x
    assert float(mean_power(noise).mean()) == approx(10 ** (-snr_db / 10), rel=0.01)
    assert float(noise.real.var()) == approx(float(noise.imag.var()), rel=0.02)
    assert float(mean_power(channel.h_true @ x).mean()) == approx(16, rel=0.02)


@pytest.mark.parametrize("variance", [0.0025, 0.1])
def test_estimation_error_has_its_variance_and_is_independent(variance):
    channel = Channel.draw(SEEDS, 0, variance)
    error = channel.csi.h_est - channel.h_true
    assert float(mean_power(channel.h_true).mean()) == approx(1, rel=0.01)
    assert float(mean_power(error).mean()) == approx(variance, rel=0.01)
    assert float((error * channel.h_true.conj()).mean().abs()) < 0.01 * variance**0.5


@pytest.mark.parametrize("fading", [Fading(), Fading(4, 8), Fading(8, 2)])
def test_perfect_csi_gives_parallel_channels(fading):
    channel = Channel.draw(range(5), 100, 0, fading)
    z = sample_symbols(5, min(fading.n_tx, fading.n_rx))
    assert torch.allclose(channel.carry(z), channel.csi.s[:, :, None] * z, atol=1e-3)


@pytest.mark.parametrize(("snr_db", "variance"), [(-6, 0.01), (6, 0.055), (18, 0.1), (10, 0)])
def test_stream_sinr_matches_theory(snr_db, variance):
    channel = Channel.draw(SEEDS, snr_db, variance)
    z = sample_symbols(400)
    gain = posterior(channel.csi)[0]
    interference_plus_noise = (channel.carry(z) - gain[:, :, None] * z).abs().square().mean((0, 2))
    assert interference_plus_noise.tolist() == approx(
        [10 ** (-snr_db / 10) + 16 * variance / (1 + variance)] * 16, rel=0.05
    )
    measured = gain.square().mean(0) / interference_plus_noise
    assert measured.tolist() == approx(stream_sinr(channel.csi).mean(0).tolist(), rel=0.05)


def test_seed_determines_the_channel_in_any_batch():
    single = Channel.draw([7], 3, 0.1)
    batched = Channel.draw([1, 7, 9], [0, 3, 6], [0, 0.1, 0.2])
    assert torch.equal(single.csi.v[0], batched.csi.v[1])
    assert torch.equal(single.noise(10)[0], batched.noise(10)[1])
    assert not torch.equal(batched.h_true[0], batched.h_true[1])


def test_gradients_pass_through_the_channel():
    z = sample_symbols(2).requires_grad_()
    channel = Channel.draw([0, 1], 10, 0)
    channel.carry(z).real.sum().backward()
    assert torch.allclose(z.grad.real, channel.csi.s[:, :, None].expand(2, 16, 64), atol=1e-4)


@pytest.mark.parametrize("k", [0.5, 10])
def test_rician_moments_match_theory(k):
    h = draw_fading(Fading(rician_k=k), range(1000))
    assert float(h.abs().square().mean()) == approx(1, rel=0.01)
    assert float(h.abs().pow(4).mean()) == approx((2 + 4 * k + k * k) / (1 + k) ** 2, rel=0.02)
    assert float(torch.linalg.svdvals(h)[:, 0].square().mean()) > 256 * k / (k + 1)


def test_kronecker_correlation_matches_its_coefficients():
    h = draw_fading(Fading(4, 6, tx_correlation=0.8, rx_correlation=0.3), range(6000))
    for measured, rho in (((h.mH @ h).mean(0) / 6, 0.8), ((h @ h.mH).mean(0) / 4, 0.3)):
        index = torch.arange(len(measured))
        assert (measured - rho ** (index[:, None] - index).abs()).abs().max() < 0.04


def test_rayleigh_realization_of_a_seed_is_stable():
    def sample_expected(stream, rows, columns):
        parts = np.random.default_rng((stream, 7)).standard_normal((rows, columns, 2), np.float32)
        return (parts[..., 0] + 1j * parts[..., 1]) / np.sqrt(2)

    channel = Channel.draw([7], 10, 0.04)
    assert np.allclose(channel.h_true[0], sample_expected(0, 16, 16))
    assert np.allclose(
        channel.csi.h_est[0],
        sample_expected(0, 16, 16) + 0.2 * sample_expected(1, 16, 16),
        atol=1e-6,
    )
    assert np.allclose(channel.noise(5)[0], sample_expected(2, 16, 5) / np.sqrt(10))


def test_the_amplifier_clips_magnitudes_and_keeps_phases():
    x = normalise_power(sample_normal(2, 4, 5000))
    sent = Channel.draw([0, 1], fading="awgn", n_tx=4, n_rx=4, clip_db=3).fade(x)
    max_power = 10**0.3
    is_unclipped = x.abs().square() < 1.99
    assert float(sent.abs().square().max()) == approx(max_power, rel=1e-4)
    assert torch.equal(sent[is_unclipped], x[is_unclipped]) and torch.allclose(
        sent.sgn(), x.sgn(), atol=1e-5
    )
    assert mean_power(sent).tolist() == approx([1 - np.exp(-max_power)] * 2, rel=0.01)


def test_papr_of_constant_impulse_and_zero_frames():
    x = torch.ones(3, 2, 5, dtype=torch.cfloat)
    x[1:] = 0
    x[1, 0, 0] = 3j
    assert papr_db(x).tolist() == approx([0, 10, 0], abs=1e-5)


@pytest.mark.parametrize("array", [(1, 1), (16, 16), (2, 4), (8, 2)])
def test_awgn_gives_each_stream_the_snr(array):
    channel = Channel.draw(range(8), 7, 0, Fading(*array, model="awgn"))
    z = sample_normal(8, min(array), 2000) * (array[0] / min(array)) ** 0.5
    noise = combine(channel.noise(2000), channel.csi)
    snr = mean_power(channel.carry(z) - noise).mean() / mean_power(noise).mean()
    assert float(10 * snr.log10()) == approx(7, abs=0.15)


def test_channels_concatenate_and_slice():
    parts = [
        Channel.draw([1, 2], 0, 0.1),
        Channel.draw([3], 9, 0, Fading(tx_correlation=0.5)),
    ]
    concatenated = Channel.cat(parts)
    z = sample_normal(3, 16, 4)
    expected = torch.cat([parts[0].carry(z[:2]), parts[1].carry(z[2:])])
    assert torch.allclose(concatenated.carry(z), expected, atol=1e-5)
    assert concatenated[2:].seeds == [3] and torch.equal(
        concatenated[2:].carry(z[2:]), expected[2:]
    )
    with pytest.raises(InvalidInput, match="concatenated"):
        Channel.cat([parts[0], Channel.draw([3], clip_db=3)])


def test_redraw_noise_keeps_the_fading_and_gives_independent_noise():
    channel = Channel.draw([3, 4], snr_db=0, error_variance=0.05)
    redrawn = channel.redraw_noise(0)
    assert torch.equal(redrawn.h_true, channel.h_true)
    assert torch.equal(redrawn.csi.h_est, channel.csi.h_est)
    draws = [channel, redrawn, channel.redraw_noise(1), redrawn.redraw_noise(0)]
    noise = torch.cat([draw.noise(500).flatten(1) for draw in draws])
    assert torch.allclose(
        (noise @ noise.mH).abs() / noise.norm(dim=1) ** 2, torch.eye(8), atol=0.05
    )
    assert torch.allclose(mean_power(redrawn.noise(500)), channel.noise_variance, rtol=0.05)
    assert torch.equal(channel[1:].redraw_noise(0).noise(500), redrawn.noise(500)[1:])
