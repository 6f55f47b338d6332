"""`Codec` behind the transmitter and receiver services: settings, checks, plugins and limits."""

import asyncio
import shutil
from unittest import mock

import grpc
import pytest
import torch

from hana.errors import InvalidInput, UnknownModel
from hana.grid import settings_of
from hana.service.client import Tls
from hana.service.launcher import launch_private_link
from hana.service.server import ServiceSettings
from hana.settings import CodecSettings
from hana.v1.receiver_pb2 import ReceiveRequest
from hana_channel import Channel
from hana_client import Client, Request
from hana_models.checkpoint import save_checkpoint
from hana_models.inference import decode_pixels, encode_pixels, plan_for_channel
from hana_models.registry import find_model
from hana_server.receiver import ReceiverService
from helpers import EXAMPLE, compute_max_difference


@pytest.mark.parametrize(
    "channel",
    [
        {"snr_db": 0, "assumed_snr_db": 10, "sigma_e2": 0.1, "assumed_sigma_e2": 0, "clip_db": 6},
        {"no_csi": True},
        {"n_tx": 16, "n_rx": 4, "feedback_bits": 3},
        {"fading": "awgn", "n_tx": 1, "n_rx": 1},
    ],
)
def test_every_channel_setting_reaches_both_endpoints(client, codecs, photo, channel):
    pixels = photo[::3, ::3]
    settings = settings_of(seed=2, **channel)
    codec = codecs["hana-plus"]
    [result] = client.send_many([Request(pixels, settings)])
    settings, plan = plan_for_channel(codec, *pixels.shape[:2], settings)
    simulated = Channel.from_settings(settings, columns=plan.layout.columns)
    x, _ = encode_pixels(codec, torch.from_numpy(pixels.copy())[None], simulated.csi, plan)
    expected, _ = decode_pixels(codec, simulated.propagate(x), simulated.csi, plan)
    assert compute_max_difference(result.pixels, expected[0].numpy()) <= 1
    assert result.symbols == settings.fading.stream_count * plan.layout.columns


def test_check_returns_the_same_errors_as_send(client, photo):
    pixels = photo[:96, :128]
    requests = [
        Request(pixels, settings_of(**channel), CodecSettings(**codec))
        for channel, codec in (
            ({}, {}),
            ({"no_csi": True}, {"model": "hana"}),
            ({"no_csi": True}, {"pilots": 0}),
            ({"n_tx": 4, "n_rx": 4}, {"model": "hana"}),
            ({}, {"model": "missing"}),
        )
    ]
    results = [
        str(result) if isinstance(result, Exception) else ""
        for result in client.send_many(requests)
    ]
    assert client.validate_requests(requests, 128, 96) == results
    assert [bool(result) for result in results] == [False, True, True, True, True]


def test_request_does_not_load_a_plugin_file(client, tmp_path, photo):
    (tmp_path / "mine.py").write_text("open(__file__ + '.ran', 'w').close()")
    with pytest.raises(UnknownModel):
        client.send(photo[:8, :8], model=f"{tmp_path / 'mine.py'}:MODEL")
    assert not (tmp_path / "mine.py.ran").exists()


def test_extra_models_are_served_with_their_default_array_and_ratio(tmp_path, photo):
    variant = find_model("deepjscc").variants["cifar10"]
    checkpoint_path = tmp_path / "small.safetensors"
    overrides = variant.recipe.get_link_config(variant.build_from_preset("tiny"), 4, 1 / 6)
    system = variant.build_from_preset("tiny", overrides)
    save_checkpoint(checkpoint_path, system, "deepjscc", "cifar10", {})
    plugin_reference = f"{shutil.copy(EXAMPLE, tmp_path / 'mine.py')}:MODEL"
    system = find_model(plugin_reference).variants["cifar10"].build_from_preset("tiny")
    save_checkpoint(tmp_path / "mine.cifar10.safetensors", system, plugin_reference, "cifar10", {})
    with (
        launch_private_link({"HANA_DEVICE": "cpu"}, [str(checkpoint_path), plugin_reference]) as (
            address,
            names,
        ),
        Client(address) as client,
    ):
        results = {name: client.send(photo[:32, :32], model=name, trace=True) for name in names}
        shapes = {name: result.trace["tx"].shape for name, result in results.items()}
        assert shapes == {"small": (4, 3 * 32 * 32 // 6 // 4), "mine": (16, 16)}
        with pytest.raises(InvalidInput, match="4x4"):
            client.send(photo[:32, :32], model="small", n_tx=16, n_rx=16)


def test_receiver_queue_is_bounded_in_bytes():
    ports = {"host": "127.0.0.1", "port": 0, "metrics_port": 0}
    options = {
        "max_queue": 1024,
        "timeout": 9,
        "log_level": "INFO",
        "tls": Tls(),
        "tls_mutual": False,
    }
    receiver = ReceiverService(
        ServiceSettings(**ports, **options, downstream_address=None, device="cpu")
    )
    context = mock.AsyncMock(time_remaining=lambda: None)
    with receiver.reserve_capacity(1, receiver.max_queue_bytes - 100):
        asyncio.run(receiver.Receive(ReceiveRequest(y={"data": bytes(200)}), context))
    code, message, _ = context.abort.call_args.args
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED and "bytes" in message
    assert receiver.byte_limiter.reserved == receiver.image_limiter.reserved == 0
