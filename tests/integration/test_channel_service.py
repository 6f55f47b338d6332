"""The channel service: agreement with the library, and its limits."""

import threading
from importlib.util import find_spec

import grpc
import pytest
import torch

from hana.errors import InvalidInput, Overloaded, TooLarge
from hana.grid import settings_of
from hana.serialization import serialize_channel_settings
from hana.service.client import Tls, create_grpc_channel
from hana.settings import MAX_BATCH
from hana.v1 import channel_pb2
from hana.v1.channel_pb2_grpc import ChannelStub
from hana_channel import Channel
from hana_channel.mimo import mean_power, papr_db
from hana_channel.remote import open_channel

needs_sionna = pytest.mark.skipif(not find_spec("sionna"), reason="needs the sionna extra")


@pytest.mark.parametrize(
    "options",
    [
        {"assumed_snr_db": 0, "assumed_sigma_e2": 0, "feedback_bits": 3, "clip_db": 0},
        {"fading": "awgn", "n_tx": 1, "n_rx": 1},
        {"no_csi": True, "n_tx": 2, "n_rx": 5},
        pytest.param({"fading": "cdl-c", "speed_kmh": 30, "csi_delay_ms": 2}, marks=needs_sionna),
    ],
)
def test_service_matches_the_library(link, options):
    settings = settings_of(snr_db=3, sigma_e2=0.1, seed=9, **options)
    local = Channel.from_settings(settings, columns=400)
    x = torch.linspace(0, 2, 400).expand(1, settings.fading.n_tx, -1) * 1j
    with open_channel(link.get_address("channel"), settings, columns=400) as remote:
        assert all(
            torch.equal(tensor, vars(local.csi)[key]) for key, tensor in remote.csi.tensors.items()
        )
        assert torch.equal(remote.propagate(x), local.propagate(x))
        with pytest.raises(InvalidInput, match="one frame"):
            remote.propagate(x)


@needs_sionna
def test_result_has_true_and_assumed_snr_and_per_block_trace(client, photo):
    result = client.send(
        photo[:192, :256], snr_db=12, assumed_snr_db=9, fading="cdl-c", ratio=1 / 24, trace=True
    )
    assert (result.snr_db, result.assumed_snr_db, result.geometry) == (12, 9, "2x4x2 to 2x4x2")
    assert result.trace["h_true"].shape == result.trace["h_est"].shape == (3, 16, 16)
    sent = torch.from_numpy(result.trace["tx"])[None]
    assert result.papr_db == pytest.approx(float(papr_db(sent)), abs=1e-3)
    assert result.power == pytest.approx(float(mean_power(sent)), abs=1e-3)
    assert result.psnr_db > 24


def test_symbol_count_is_streams_times_channel_uses(client, photo):
    for n_tx, n_rx in ((16, 4), (4, 16), (1, 1)):
        result = client.send(photo[:96, :128], n_tx=n_tx, n_rx=n_rx, ratio=1 / 12, trace=True)
        assert result.symbols == min(n_tx, n_rx) * result.trace["tx"].shape[1] == 96 * 128 // 4


@pytest.mark.parametrize(
    ("antennas", "columns", "error"),
    [(16, None, InvalidInput), (16, 0, InvalidInput), (16, 2**40, TooLarge), (64, 10**5, TooLarge)],
)
def test_open_rejects_missing_empty_or_oversized_frame_length(link, antennas, columns, error):
    settings = settings_of(fading="tdl-a", n_tx=antennas, n_rx=antennas)
    with pytest.raises(error), open_channel(link.get_address("channel"), settings, columns=columns):
        pass


def test_byte_capacity_is_enforced_and_released(link):
    """Each of these streams opens the largest batch, 56 MiB, and then sends no frame."""
    largest_batch = [
        serialize_channel_settings(settings_of(n_tx=64, n_rx=64, no_csi=True))
    ] * MAX_BATCH
    open_request = channel_pb2.CarryRequest(open=channel_pb2.Open(channels=largest_batch))
    simo_settings = settings_of(n_tx=1, n_rx=64)
    release = threading.Event()
    x = torch.ones(1, 1, 100_000, dtype=torch.cfloat)  # under 1 MiB, but y is 49 MiB

    def generate_stalled_requests():
        yield open_request
        release.wait()

    with create_grpc_channel(link.get_address("channel"), Tls()) as connection:
        streams = [ChannelStub(connection).Carry(generate_stalled_requests()) for _ in range(4)]
        try:
            assert all(next(stream).opened.seeds for stream in streams)
            with (
                pytest.raises(Overloaded, match="bytes"),
                open_channel(link.get_address("channel"), simo_settings) as remote,
            ):
                remote.propagate(x)
        finally:
            release.set()
        assert all(stream.code() == grpc.StatusCode.INVALID_ARGUMENT for stream in streams)
    with open_channel(link.get_address("channel"), simo_settings) as remote:
        assert remote.propagate(x).shape == (1, 64, 100_000)
