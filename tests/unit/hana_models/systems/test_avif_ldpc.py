"""avif-ldpc: its frame on every channel model, and its images against the capacity bound."""

import math
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import hana_models
from hana.errors import InvalidInput
from hana_channel import Channel, Csi
from hana_channel.mimo import mean_power, normalise_power
from hana_models.data.images import convert_to_float
from hana_models.scheme import FRAME_REVISION, Layout
from hana_models.systems.digital.bounds import compute_capacity_bits
from hana_models.systems.digital.planning import plan_frame
from hana_models.systems.digital.transport_block import TransportBlock

KODAK_COLUMNS = 1536


@pytest.fixture(scope="module")
def codec():
    return hana_models.load("avif-ldpc")


@pytest.fixture(scope="module")
def image(photo):
    return convert_to_float(torch.from_numpy(photo[::4, ::4].copy())[None])


def transmit_payload(channel, columns, pilots=None, frame_revision=FRAME_REVISION):
    """Return the planned frame, and whether a payload that fills it was decoded."""
    csi = channel.csi
    frame = plan_frame(csi, Layout(1, 1, columns, pilots, frame_revision))
    payload = np.random.default_rng(0).bytes(frame.payload_capacity_bytes)
    z_c = normalise_power(frame.modulate_payload(payload)[None]) * math.sqrt(
        csi.n_tx / csi.stream_count
    )
    return frame, frame.demodulate_payload(channel.carry(z_c)[0]) == payload


@pytest.mark.parametrize(
    ("coded_bits", "information_per_bit"), [(400, 0.7), (30_000, 0.8), (30_000, 0.02)]
)
def test_crc_accepts_payload_and_rejects_silence_and_noise(coded_bits, information_per_bit):
    transport_block = TransportBlock.from_information(coded_bits, information_per_bit)
    assert (
        0.5 * information_per_bit
        < 8 * transport_block.payload_capacity_bytes / coded_bits
        < information_per_bit
    )
    assert transport_block.decode_payload(
        4 - 8.0 * transport_block.encode_payload(b"hana")
    ) == b"hana".ljust(transport_block.payload_capacity_bytes, b"\0")
    assert transport_block.decode_payload(np.zeros(coded_bits)) is None
    assert transport_block.decode_payload(np.random.default_rng(0).normal(0, 4, coded_bits)) is None


@pytest.mark.parametrize("snr_db", [-6, 6, 18])
@pytest.mark.parametrize("variance", [0.01, 0.1])
def test_frame_carries_most_of_capacity(snr_db, variance):
    channel = Channel.draw([snr_db + 6], snr_db, variance)
    frame, is_delivered = transmit_payload(channel, KODAK_COLUMNS)
    # The mean over the grid is 0.85, which costs 0.6 dB on photographs.
    assert is_delivered
    capacity_bits = compute_capacity_bits(channel.csi, KODAK_COLUMNS, None)
    assert 0.78 < 8 * frame.payload_capacity_bytes / capacity_bits < 1


@pytest.mark.parametrize(
    ("settings", "columns", "min_bytes"),
    [
        ({"fading": "awgn", "n_tx": 1, "n_rx": 1, "error_variance": 0}, 256, 80),
        ({"fading": "awgn", "n_tx": 1, "n_rx": 1, "snr_db": -10}, 20_000, 100),
        ({"fading": "awgn", "n_tx": 1, "n_rx": 1, "no_csi": True}, 4096, 150),
        ({"n_tx": 16, "n_rx": 4}, 500, 1500),
        ({"n_tx": 2, "n_rx": 8}, 500, 500),
        ({"no_csi": True}, 16, 25),
        ({"no_csi": True}, 400, 2000),
        ({"correlation": 0.9}, 400, 1500),
        ({"feedback_bits": 3}, 400, 3000),
        ({"fading": "tdl-a"}, 1345, 9500),  # the last block is one column, all pilot
        ({"fading": "cdl-c"}, 16, 30),
        ({"fading": "cdl-d", "no_csi": True}, 700, 300),
        ({"fading": "cdl-c", "speed_kmh": 30}, KODAK_COLUMNS, 5500),
        ({"fading": "cdl-c", "speed_kmh": 30, "csi_delay_ms": 1}, KODAK_COLUMNS, 3800),
    ],
    ids=str,
)
def test_payload_is_delivered_on_every_channel_model(settings, columns, min_bytes):
    if "dl-" in settings.get("fading", "") and not find_spec("sionna"):
        pytest.skip("TDL and CDL need Sionna")
    settings = {"snr_db": 10, "error_variance": 0.01} | settings
    frame, is_delivered = transmit_payload(
        Channel.draw([1000], columns=columns, **settings), columns
    )
    assert is_delivered and frame.payload_capacity_bytes >= min_bytes


@pytest.mark.parametrize("pilots", [0, 3, 100])
def test_plan_keeps_requested_pilot_count(pilots):
    frame, is_delivered = transmit_payload(Channel.draw([0], 10, 0.05), 300, pilots)
    assert is_delivered and frame.pilot_count == pilots


def test_pilot_count_is_per_block(codec, image):
    columns = codec.plan(*image.shape[2:], 16, 16, 1 / 6).layout.columns
    csi = Csi.from_estimate(Channel.draw([0, 1, 2]).h_true[None], 10)
    assert len(csi.block_columns(columns)) == 3
    assert codec.encode(image, csi, ratio=1 / 6, pilots=8)[1].pilot_columns == (8,)


@pytest.mark.parametrize(
    ("settings", "columns"),
    [
        ({"fading": "cdl-d"}, 672),  # the variation within a block falls on the streams in use
        ({"fading": "cdl-d"}, 150),  # the same, with no second block to show it
        ({"fading": "tdl-d", "error_variance": 0.01}, 672),
        ({"fading": "awgn", "error_variance": 0.1}, 672),  # the singular values are mostly error
        ({"rician_k": 10, "error_variance": 0.1}, 672),
    ],
    ids=str,
)
def test_higher_snr_delivers_at_least_as_many_bytes(settings, columns):
    if "dl-" in settings.get("fading", ""):
        pytest.importorskip("sionna")
    channel = Channel.draw([1], columns=columns, **settings)
    results = [transmit_payload(channel.at_snr(snr_db), columns) for snr_db in (0, 15, 40)]
    assert all(is_delivered for _, is_delivered in results)
    byte_counts = [frame.payload_capacity_bytes for frame, _ in results]
    assert byte_counts == sorted(byte_counts)


@pytest.mark.parametrize(
    ("settings", "seed"),
    [
        ({"fading": "awgn", "snr_db": 0}, 7),  # a gain of 1 that is estimated as 1.29
        ({"snr_db": 25}, 107),  # an estimated gain of 0
    ],
    ids=str,
)
def test_single_antenna_survives_poor_csi(settings, seed):
    assert transmit_payload(
        Channel.draw([seed], error_variance=0.1, n_tx=1, n_rx=1, **settings), 2000
    )[1]


@pytest.mark.parametrize(
    ("settings", "expected_bytes"),
    [({}, 14334), ({"fading": "awgn"}, 2191), ({"rician_k": 10}, 6009)],
    ids=str,
)
def test_frame_revision_1_keeps_its_plan(settings, expected_bytes):
    csi = Channel.draw([0], 10, 0.1, **settings).csi
    assert (
        plan_frame(csi, Layout(1, 1, KODAK_COLUMNS, None, 1)).payload_capacity_bytes
        == expected_bytes
    )


def test_psnr_is_within_1_2_db_of_bound(photo_directory):
    rows = hana_models.evaluate(
        ["avif-ldpc", "avif-bound"],
        photo_directory,
        limit=1,
        ratio=1 / 12,
        snr_db=6,
        sigma_e2=0.055,
    )
    sent, bound = (row["psnr_db"] for row in rows)
    assert bound - 1.2 < sent < bound


def test_snr_below_plan_causes_outage(codec, image):
    def transmit_image(true_snr_db):
        channel = Channel.draw([0], true_snr_db, 0.01, assumed_snr_db=10)
        x, info = codec.encode(image, channel.csi, ratio=1 / 12)
        assert mean_power(x) == pytest.approx(1, abs=1e-4)
        return codec.decode(channel.propagate(x), info)

    planned, better, worse = map(transmit_image, (10, 20, 6))
    assert not planned.outage and torch.equal(planned.pictures, better.pictures)
    assert worse.outage and (worse.pictures == 128 / 255).all()


def test_decode_is_gain_invariant_and_flags_silence(codec, image):
    channel = Channel.draw([0], 10, 0.01)
    before = image.clone()
    x, info = codec.encode(image, channel.csi, ratio=1 / 12)
    y = channel.propagate(x)
    assert torch.equal(codec.decode(1e-3j * y, info).pictures, codec.decode(y, info).pictures)
    assert codec.decode(0 * y, info).outage and codec.decode(1e15 * y.flip(2), info).outage
    assert torch.equal(image, before)


def test_plan_is_independent_of_image(codec, image):
    channel = Channel.draw([0], 10, 0.01)
    x, _ = codec.encode(image, channel.csi)
    _, other_info = codec.encode(torch.zeros_like(image), channel.csi)
    assert (codec.decode(channel.propagate(x), other_info).pictures - image).abs().mean() < 0.05


@pytest.mark.filterwarnings("error")
def test_zero_capacity_channel_is_outage(codec, image):
    channel = Channel.draw([0], 10, 0)
    for csi in (channel.at_snr(-40).csi, replace(channel.csi, s=0 * channel.csi.s)):
        x, info = codec.encode(image[..., :32, :32], csi)
        assert codec.decode(channel.propagate(x), info).outage


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (32, 32), (3, 200)])
def test_small_images_round_trip(codec, size):
    cyan = torch.tensor([0.0, 1, 1]).reshape(1, 3, 1, 1)
    channel = Channel.draw([0], 10, 0)
    x, info = codec.encode(cyan.expand(1, 3, *size), channel.csi)
    assert (codec.decode(channel.propagate(x), info).pictures - cyan).abs().max() < 0.03


def test_encode_rejects_pilots_that_fill_frame(codec, image):
    with pytest.raises(InvalidInput, match="takes at most 15 pilots"):
        codec.encode(image[..., :32, :32], Channel.draw([0]).csi, pilots=16)


def test_codec_neither_imports_sionna_nor_changes_global_rng():
    program = """
import sys, numpy, torch, hana_models
from hana_channel import Channel
states = lambda: (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist())
before, codec, channel = states(), hana_models.load("avif-ldpc"), Channel.draw([0])
x, info = codec.encode(torch.ones(1, 3, 32, 32), channel.csi)
assert not codec.decode(channel.propagate(x), info).outage
assert "sionna" not in sys.modules and states() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
