"""Channel estimation and equalization, against theory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hana_channel.mimo import Channel
from hana_models.phy.channel_estimation import estimate_channel
from hana_models.phy.pilots import generate_pilot_symbols
from hana_models.phy.stream_statistics import StreamStatistics


def sample_sinr(statistics, pilots, powers, draws):
    """Sample the LMMSE equalizer's SINR over the estimated channel errors, [draws, K, m]."""
    residual_variance = statistics.compute_residual_variance(pilots)
    shape = (draws, *statistics.gains.shape, statistics.stream_count)
    errors = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j] / np.sqrt(2)
    channel_matrices = (
        errors * np.sqrt(np.maximum(statistics.error_variance - residual_variance, 0))[:, None]
    )
    channel_matrices += statistics.gains[:, None] * np.eye(statistics.stream_count)
    noise = statistics.noise_variance + (residual_variance * powers).sum(-1, keepdims=True)
    powers = np.maximum(powers, 1e-9)
    channel_matrices *= np.sqrt(powers / noise)[:, None]
    covariance = np.linalg.inv(
        channel_matrices.conj().swapaxes(-1, -2) @ channel_matrices
        + np.eye(statistics.stream_count)
    )
    return np.maximum((1 / np.diagonal(covariance, 0, -2, -1).real - 1) / powers, 1e-9)


def transmit_pilots(channel, count):
    """Send pilots on all streams. Return the statistics, the estimate and the true channel."""
    statistics = StreamStatistics.from_csi(channel.csi)
    sent = generate_pilot_symbols(np.ones_like(statistics.active_streams), count)
    received = channel.carry(torch.from_numpy(sent).cfloat())
    return (
        statistics,
        estimate_channel(statistics, sent, received),
        channel.csi.u.mH @ channel.h_true @ channel.csi.v,
    )


@pytest.mark.parametrize("assumed", [{}, {"assumed_snr_db": 20, "assumed_sigma_e2": 0}], ids=str)
def test_estimation_error_matches_theory_for_any_assumed_variances(assumed):
    errors = []
    predicted = []
    noises = []
    for seed in range(40):
        _, estimate, true_channel = transmit_pilots(Channel.draw([seed], 5, 0.1, **assumed), 32)
        errors.append((estimate.channel_matrix - true_channel).abs().square().mean())
        predicted.append(estimate.error_variance.mean())
        noises.append(estimate.noise_variance)
    expected = 1 / (1.1 / 0.1 + 32 / 10**-0.5)
    assert np.mean(errors) == pytest.approx(expected, rel=0.04)
    assert np.mean(predicted) == pytest.approx(expected, rel=0.04)
    assert np.mean(noises) == pytest.approx(10**-0.5, rel=0.04)


@pytest.mark.parametrize("is_open_loop", [False, True])
def test_expected_sinr_matches_equalizer(is_open_loop):
    gaps = []
    for seed in range(12):
        statistics, estimate, _ = transmit_pilots(
            Channel.draw([seed], 10, 0.05, no_csi=is_open_loop), 48
        )
        statistics = replace(statistics, reliable_streams=np.ones((1, 16), bool))
        powers = 16 / 12 * (np.arange(16) < 12)[None]
        actual = 1 / estimate.compute_equalizer(powers)[1].numpy()
        sampled = np.log10(sample_sinr(statistics, 48, powers, 24)).mean(0)
        planned = np.log10(statistics.compute_expected_sinr(48, powers))
        gaps.append(
            [(log_sinr - np.log10(actual))[:, :12].mean() for log_sinr in (planned, sampled)]
        )
    assert abs(10 * np.mean(gaps, 0)).max() < 0.6  # dB
