"""The TDL and CDL models over OFDM, against theory and against Sionna's own sampling."""

import math
import os
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.special import j0

from hana.errors import InvalidInput, TooLarge
from hana.settings import FADING_MODELS, Fading
from hana_channel import Channel, multipath, ofdm
from hana_channel.mimo import mean_power

pytestmark = pytest.mark.skipif(not find_spec("sionna"), reason="needs the sionna extra")
DOPPLER_HZ = 30 / 3.6 * 3.5e9 / 299_792_458


def measure_channel(channel, columns):
    """Measure the true H, [B, d, n_rx, n_tx], by transmitting on one antenna at a time."""
    probes = torch.eye(channel.csi.n_tx, dtype=torch.cfloat)[:, None, :, None]
    received = [channel.fade(x.expand(len(channel.seeds), -1, columns)) for x in probes]
    return torch.stack(received, -1).transpose(1, 2)


def test_draw_does_not_change_global_state():
    """This test runs first, so that it covers Sionna's import too."""

    def get_global_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        settings = list(warnings.filters), dict(os.environ), torch.get_num_threads()
        return generators, random.getstate(), settings

    initial_state = get_global_state()
    Channel.draw([0], fading="tdl-a", columns=1)
    assert get_global_state() == initial_state


@pytest.mark.parametrize("model", FADING_MODELS[2:])
def test_every_model_has_unit_power(model):
    fading = Fading(4, 4, model=model)
    gains, _ = multipath._sample_path_gains(
        multipath._build_sionna_model(fading, 4, 4), 1, 100, torch.zeros(1)
    )
    scale, _ = multipath._compute_delay_profile(fading)
    assert float((scale * gains).abs().square().sum(2).mean()) == approx(1, rel=0.07)


@pytest.mark.parametrize(("model", "spread_ns"), [("tdl-a", 30), ("tdl-c", 300)])
def test_power_and_delay_spread_match_the_frequency_response(model, spread_ns):
    fading = Fading(8, 8, model=model, delay_spread_ns=spread_ns)
    h = measure_channel(Channel.draw(range(40), 0, 0, fading, 12), 12)
    assert float(mean_power(h).mean()) == approx(1, rel=0.06)
    # For a small step in frequency, E |ΔH|² = (2π Δf τ_rms)².
    spread = mean_power(h.diff(dim=1)).mean().sqrt() / (2 * math.pi * 30e3)
    assert 1e9 * float(spread) == approx(spread_ns, rel=0.05)


@pytest.mark.parametrize("csi_delay_ms", [1, 3.94, 6])
def test_tdl_csi_ages_by_the_jakes_autocorrelation(csi_delay_ms):
    fading = Fading(8, 8, model="tdl-b", speed_kmh=30)
    channel = Channel.draw(range(40), 0, 0, fading, 1, csi_delay_ms=csi_delay_ms)
    expected_correlation = j0(2 * math.pi * DOPPLER_HZ * csi_delay_ms / 1000)
    assert float((channel.csi.h_est * channel.h_true.conj()).real.mean()) == approx(
        expected_correlation, abs=0.05
    )
    assert float(channel.csi.error_variance[0]) == approx(2 * (1 - expected_correlation), rel=0.05)


def test_a_cdl_receiver_travels_horizontally():
    fading = Fading(4, 4, model="cdl-c", speed_kmh=30)
    channel = Channel.draw(range(32), 0, 0, fading, 1, csi_delay_ms=1)
    # CDL-C's rays arrive near the horizon, so a uniform azimuth gives almost Jakes's spectrum.
    jakes_error = 2 * (1 - j0(2 * math.pi * DOPPLER_HZ * 1e-3))
    assert float(channel.csi.error_variance[0]) == approx(0.94 * jakes_error, rel=0.08)
    measured_error = mean_power(channel.csi.h_est - channel.h_true).mean()
    assert float(measured_error) == approx(0.94 * jakes_error, rel=0.2)


def test_cdl_doppler_scales_with_speed_and_carrier_and_is_bounded():
    def compute_csi_error(csi_delay_ms, **fading):
        channel = Channel.draw(
            [0, 1, 2],
            fading="cdl-c",
            columns=1,
            n_tx=4,
            n_rx=2,
            csi_delay_ms=csi_delay_ms,
            **fading,
        )
        return channel.csi.h_est - channel.h_true

    reference_error = compute_csi_error(0.2, speed_kmh=30)
    assert torch.allclose(
        compute_csi_error(1, speed_kmh=3, carrier_ghz=7), reference_error, atol=2e-3
    )
    assert (
        1e-4 < float(mean_power(reference_error).mean()) < (2 * math.pi * DOPPLER_HZ * 0.2e-3) ** 2
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tdl-a", {"delay_spread_ns": 300, "correlation": 0.5}),
        ("tdl-d", {"speed_kmh": 120, "feedback_bits": 3}),
        ("cdl-b", {"speed_kmh": 30, "csi_delay_ms": 1}),
    ],
)
def test_csi_error_variance_includes_every_source(model, options):
    channel = Channel.draw(range(48), 0, 0.01, Fading(4, 4, model=model), 504, **options)
    error = measure_channel(channel, 504) - channel.csi.h_est.repeat_interleave(168, 1)
    reported_variance = float(channel.csi.error_variance.mean())
    assert float(mean_power(error).mean()) == approx(reported_variance, rel=0.2)


def test_channel_uses_match_sionna_in_time_and_frequency():
    fading = Fading(2, 2, model="tdl-a", speed_kmh=200)
    columns = 168 * 52 + 30
    h = measure_channel(Channel.draw([5], 0, 0, fading, columns), columns)[0]
    from sionna.phy.channel import cir_to_ofdm_channel

    model = multipath._build_sionna_model(fading, 2, 2)
    model.torch_rng.manual_seed(int(np.random.SeedSequence((4, 5)).generate_state(1)[0]))
    gains, delays = model(1, 42, 2 * 14 / 0.5e-3)  # every half symbol from the first slot's centre
    frequencies = (torch.arange(612) - 305.5) * 30e3
    grid = cir_to_ofdm_channel(frequencies, gains, delays - 0.8877e-7)[0, 0, :, 0]  # its mean delay
    # Block 51 is the first of two in the second slot, so a quarter of the way across the carrier.
    for column, half_symbols, subcarrier in ((84, 1, 0), (168 * 51 - 1, 13, 611), (8581, 17, 145)):
        assert torch.allclose(h[column], grid[:, :, half_symbols, subcarrier], atol=0.02)


def test_block_frequencies_are_distinct_and_span_the_carrier():
    for blocks in (1, 10, 51, 60):
        for slot in ofdm.get_block_frequencies(blocks):
            assert len(slot.unique()) == len(slot) and slot.abs().max() <= 9e6
            assert len(slot) < 9 or slot.max() - slot.min() > 15e6


def test_seed_determines_the_channel_across_threads_batches_and_csi_delays():
    def draw_channel(seeds, **options):
        return Channel.draw(seeds, 0, 0.1, Fading(4, 2, model="cdl-c"), 200, **options)

    seeds = [3, 3 + 2**32, 8]
    x = torch.ones(3, 4, 200, dtype=torch.cfloat)
    batched = draw_channel(seeds)
    with ThreadPoolExecutor(4) as pool:
        singles = list(pool.map(lambda seed: draw_channel([seed]), 4 * seeds))
    for start in range(0, 12, 3):
        concatenated = Channel.cat(singles[start : start + 3])
        assert torch.equal(concatenated.csi.v, batched.csi.v)
        assert torch.equal(concatenated.propagate(x), batched.propagate(x))
    assert torch.allclose(batched[1:].fade(x[1:]), batched.fade(x)[1:], atol=1e-5)
    assert not torch.allclose(batched.h_true[0], batched.h_true[1])
    assert torch.equal(draw_channel(seeds, csi_delay_ms=5).h_true, batched.h_true)


def test_gradients_pass_through_ofdm():
    with torch.inference_mode():
        Channel.draw([0], fading=Fading(1, 1, model="tdl-e"), columns=170)
    channel = Channel.draw([0], fading=Fading(1, 1, model="tdl-e"), columns=170)
    h_true = channel.h_true.clone().requires_grad_()
    x = torch.ones(1, 1, 170, dtype=torch.cfloat, requires_grad=True)
    replace(channel, h_true=h_true).propagate(x).real.sum().backward()
    assert h_true.grad.flatten().tolist() == [168, 2]
    assert torch.allclose(
        x.grad.flatten().conj(), measure_channel(channel, 170).flatten(), atol=1e-5
    )


def test_wrong_frame_length_and_oversized_batch_are_rejected():
    channel = Channel.draw([0], fading=Fading(1, 1, model="tdl-e"), columns=20)
    for columns in (100, 400):
        with pytest.raises(InvalidInput, match=f"columns={columns}"):
            channel.propagate(torch.ones(1, 1, columns, dtype=torch.cfloat))
    with pytest.raises(TooLarge):
        Channel.draw(range(256), fading=Fading(64, 64, model="cdl-a"), columns=168)


def test_missing_sionna_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sionna.phy.channel", None)
    with pytest.raises(InvalidInput, match=r"hana-jscc\[sionna\]"):
        multipath._import_sionna.__wrapped__()
