"""Transmissions through the three service processes."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from hana.serialization import serialize_array
from hana.service.addresses import SERVICE_NAMES
from hana.service.client import Tls, create_grpc_channel
from hana.settings import ChannelSettings, CodecSettings, Fading
from hana.v1 import channel_pb2, channel_pb2_grpc, common_pb2, receiver_pb2, receiver_pb2_grpc
from hana.v1.transmitter_pb2 import SendRequest
from hana.v1.transmitter_pb2_grpc import TransmitterStub
from hana_channel.mimo import Channel
from hana_channel.remote import open_channel
from hana_channel.serialization import serialize_csi
from hana_client import HanaError, Request
from hana_imaging.psnr import compute_psnr_db
from hana_models.registry import get_registered_models
from helpers import (
    ROOT,
    SAMPLE,
    build_png,
    compute_max_difference,
    run_command,
    transmit_in_process,
)


@pytest.mark.parametrize("model", get_registered_models())
@pytest.mark.parametrize("step", [3, 19])
def test_link_matches_in_process_transmission(client, codecs, photo, model, step):
    pixels = photo[::step, ::step]
    result = client.send(pixels, snr_db=15, sigma_e2=0.05, seed=3, model=model)
    assert (
        compute_max_difference(
            result.pixels, transmit_in_process(codecs, pixels, 15, 0.05, 3, model=model)[0]
        )
        <= 1
    )
    assert result.psnr_db == pytest.approx(float(compute_psnr_db(pixels, result.pixels)))
    assert result.tiled == (step == 3 and list(codecs[model].weight_sources) == ["cifar10"])


@pytest.mark.parametrize("model", ["hana-plus", "hana"])
def test_batching_does_not_change_images(client, photo, model):
    requests = [
        Request(
            photo[i : i + side, 200 : 200 + side],
            ChannelSettings(i % 19, 0.001 * i, i),
            CodecSettings(model),
        )
        for i, side in enumerate([32] * 70 + [40] * 6 + [96] * 6)
    ]
    unbatched = [next(client.send_many([request])).pixels for request in requests]
    with ThreadPoolExecutor(16) as pool:
        concurrent = list(pool.map(lambda request: next(client.send_many([request])), requests))
    for batched in (list(client.send_many(requests)), concurrent):
        actual = np.concatenate([result.pixels for result in batched], None)
        expected = np.concatenate(unbatched, None)
        # Equal on the processors tried. On others, a value may rarely round the other way.
        assert compute_max_difference(actual, expected) <= 1 and np.mean(actual != expected) < 1e-4


def test_trace_matches_channel_statistics(client):
    result = client.send(SAMPLE, snr_db=5, sigma_e=0.2, trace=True)
    tx, rx, h_true, h_est = (result.trace[name] for name in ("tx", "rx", "h_true", "h_est"))
    assert tx.size == result.symbols == 16 * (400 * 600 * 3 // 48 // 16)
    power = abs(tx) ** 2
    assert power.mean() == pytest.approx(1, rel=1e-3)
    assert result.power == pytest.approx(power.mean(), abs=1e-4)
    assert 10 * np.log10(power.max() / power.mean()) == pytest.approx(result.papr_db, abs=1e-3)
    assert np.mean(abs(rx - h_true @ tx) ** 2) == pytest.approx(10**-0.5, rel=0.05)
    assert np.mean(abs(h_est - h_true) ** 2) == pytest.approx(0.04, rel=0.3)
    assert np.array_equal(
        client.send(SAMPLE, snr_db=5, sigma_e=0.2, seed=result.seed).pixels, result.pixels
    )


def test_receive_request_has_no_content_or_seed_fields():
    assert set(receiver_pb2.ReceiveRequest.DESCRIPTOR.fields_by_name) == {"y", "csi", "info"}
    assert set(common_pb2.FrameInfo.DESCRIPTOR.fields_by_name) == {
        "model",
        "weights",
        "fingerprint",
        "width",
        "height",
        "ratio",
        "pilots",
        "frame_revision",
        "modulation",
        "code_rate",
    }
    assert set(common_pb2.Csi.DESCRIPTOR.fields_by_name) == {
        "h_est",
        "u",
        "s",
        "v",
        "noise_variance",
        "error_variance",
        "variation_variance",
        "csi_at",
    }


def test_send_accepts_image_above_default_grpc_message_limit(client, photo):
    assert client.send(np.tile(photo, (3, 3, 1))).psnr_db > 29


def test_link_applies_rician_and_measured_fading(client, codecs, photo):
    matrices = Channel.draw(range(3), 0, 0, Fading(4, 6)).h_true.numpy()
    for fading in (Fading(8, 4, 2, 0.3, 0.6), Fading(4, 6, matrices=matrices)):
        result = client.send(photo[::2, ::2], sigma_e2=0.01, seed=5, fading=fading)
        assert (
            compute_max_difference(
                result.pixels, transmit_in_process(codecs, photo[::2, ::2], 10, 0.01, 5, fading)[0]
            )
            <= 1
        )


def test_remote_channel_matches_local_channel_and_validates_shape(link):
    x = torch.ones(1, 16, 5, dtype=torch.complex64)
    with open_channel(link.get_address("channel"), ChannelSettings(3, 0.1, 9)) as remote:
        assert torch.equal(remote.propagate(x), Channel.draw([9], 3, 0.1).propagate(x))
    with (
        pytest.raises(HanaError, match=r"shape \[1, 16, any\]"),
        open_channel(link.get_address("channel"), ChannelSettings()) as remote,
    ):
        remote.propagate(x[:, :3])


def test_example_transmitter_runs_against_channel_service(link):
    lines = run_command(
        "python", ROOT / "examples" / "own_transmitter.py", link.get_address("channel")
    ).stdout.splitlines()
    assert (
        len(lines) == 16 and float(lines[0].split()[-1]) == 0 and float(lines[-1].split()[-1]) > 0.1
    )


@pytest.mark.parametrize(
    ("fields", "code", "expected_message"),
    [
        ({"image": b""}, "INVALID_ARGUMENT", "empty"),
        ({"image": b"words"}, "INVALID_ARGUMENT", "not an image"),
        ({"image": SAMPLE.read_bytes()[:9000]}, "INVALID_ARGUMENT", "truncated"),
        ({"image": build_png(9000, 9000)}, "OUT_OF_RANGE", "64 megapixels"),
        ({"image": build_png(8000, 8000), "ratio": 0.5}, "OUT_OF_RANGE", "symbols"),
        ({"channel": {"snr_db": math.nan}}, "INVALID_ARGUMENT", "SNR"),
        ({"channel": {"error_variance": -1}}, "INVALID_ARGUMENT", "variance"),
        ({"channel": {"fading": {"n_tx": 65}}}, "INVALID_ARGUMENT", "antennas"),
        ({"ratio": 0}, "INVALID_ARGUMENT", "ratio"),
        ({"model": "../weights\n"}, "NOT_FOUND", "unknown model"),
    ],
)
def test_invalid_request_returns_status_and_link_stays_available(
    link, client, photo, fields, code, expected_message
):
    with (
        create_grpc_channel(link.get_address(), Tls()) as connection,
        pytest.raises(grpc.RpcError) as error_info,
    ):
        TransmitterStub(connection).Send(SendRequest(**{"image": SAMPLE.read_bytes()} | fields))
    assert error_info.value.code().name == code and expected_message in error_info.value.details()
    assert client.send(photo[:8, :8]).width == 8


def test_channel_and_receiver_reject_invalid_tensors(link, codecs):
    def call_channel(*requests):
        with create_grpc_channel(link.get_address("channel"), Tls()) as connection:
            list(channel_pb2_grpc.ChannelStub(connection).Carry(iter(requests)))

    def call_receiver(y):
        fingerprint = codecs["hana"].get_loaded_model("cifar10").fingerprint
        info = {
            "model": "hana",
            "weights": "cifar10",
            "fingerprint": fingerprint,
            "width": 32,
            "height": 32,
        }
        request = receiver_pb2.ReceiveRequest(
            y=serialize_array(y), csi=serialize_csi(Channel.draw([0], 0, 0).csi), info=info
        )
        with create_grpc_channel(link.get_address("receiver"), Tls()) as connection:
            receiver_pb2_grpc.ReceiverStub(connection).Receive(request)

    def build_frame_request(x):
        return channel_pb2.CarryRequest(frame={"x": serialize_array(x)})

    open_request = channel_pb2.CarryRequest(open={"channels": [{}]})
    valid_signals = np.ones((1, 16, 16), np.complex64)
    for call, expected_message in (
        (lambda: call_channel(build_frame_request(valid_signals)), "must be `open`"),
        (lambda: call_channel(open_request), "must be `frame`"),
        (lambda: call_channel(open_request, build_frame_request(valid_signals * np.nan)), "NaN"),
        (lambda: call_channel(open_request, build_frame_request(valid_signals.real)), "complex64"),
        (lambda: call_receiver(valid_signals[:, :, :15]), "shape [1, 16, 16]"),
    ):
        with pytest.raises(grpc.RpcError) as error_info:
            call()
        assert (
            error_info.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            and expected_message in error_info.value.details()
        )
    call_receiver(valid_signals)


@pytest.mark.parametrize("service", SERVICE_NAMES)
def test_service_exposes_health_reflection_metrics_and_logs(link, client, photo, service):
    initial_count = link.sum_metric(service, "hana_requests_total", code="OK")
    client.send(photo[:8, :8])
    assert client.get_health()[service]
    with create_grpc_channel(link.get_address(service), Tls()) as connection:
        assert (
            f"hana.v1.{service.capitalize()}"
            in ProtoReflectionDescriptorDatabase(connection).get_services()
        )
    assert link.sum_metric(service, "hana_requests_total", code="OK") == initial_count + 1
    assert link.sum_metric(service, "hana_compute_seconds_sum") > 0
    assert {json.loads(line)["service"] for line in link.read_log(service).splitlines()} == {
        service
    }


def test_psnr_metric_sums_reported_scores(link, client, photo):
    labels = {"model": "hana-plus", "snr_band": "3 to 9", "error_band": "0 to 0.03"}
    initial_sum = link.sum_metric("transmitter", "hana_psnr_db_sum", **labels)
    scores = [
        client.send(image, snr_db=5, sigma_e=0.05).psnr_db
        for image in (photo, np.zeros_like(photo))
    ]
    assert link.sum_metric(
        "transmitter", "hana_psnr_db_sum", **labels
    ) - initial_sum == pytest.approx(sum(scores))
    assert scores[1] == 100
