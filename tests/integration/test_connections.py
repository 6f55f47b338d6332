"""The client and service connections, tested against a fake transmitter and a fake DNS server."""

import asyncio
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import numpy as np
import pytest

from hana.errors import InvalidInput, Overloaded, TimedOut, Unavailable
from hana.serialization import serialize_array
from hana.service.client import APPLICATION_ERROR_METADATA, AsyncConnection, Tls
from hana.v1 import transmitter_pb2, transmitter_pb2_grpc
from hana_client import Client, Request, Result

PIXEL = np.zeros((1, 1, 3), np.uint8)


class FakeTransmitter(transmitter_pb2_grpc.TransmitterServicer):
    """A single-worker transmitter that rejects `rejection_count` calls, then takes `latency_s`."""

    def __init__(self, latency_s=0.0, rejection_count=0):
        self.latency_s = latency_s
        self.rejection_count = rejection_count
        self.worker_lock = threading.Lock()

    def Send(self, request, context):
        if self.rejection_count:
            self.rejection_count -= 1
            context.set_trailing_metadata([APPLICATION_ERROR_METADATA])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        time.sleep(self.latency_s)
        return transmitter_pb2.SendResponse(
            pixels=serialize_array(PIXEL), info={"width": 1, "height": 1}, n_tx=1, n_rx=1
        )

    def SendBatch(self, batch, context):
        with self.worker_lock:
            outcomes = [
                {"status": "OK", "response": self.Send(request, context)}
                for request in batch.requests
            ]
        return transmitter_pb2.SendBatchResponse(outcomes=outcomes)


@contextmanager
def serve_transmitter(transmitter):
    server = grpc.server(ThreadPoolExecutor(4))
    transmitter_pb2_grpc.add_TransmitterServicer_to_server(transmitter, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(0)


class FakeDnsServer(threading.Thread):
    """A DNS server that resolves every name to 127.0.0.1 if `is_resolvable`, else to NXDOMAIN."""

    def __init__(self):
        super().__init__(daemon=True)
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.is_resolvable = False
        self.socket.bind(("127.0.0.1", 0))
        self.start()

    def get_address(self, port):
        return f"dns://127.0.0.1:{self.socket.getsockname()[1]}/peer.test.:{port}"

    def run(self):
        while True:
            query, sender = self.socket.recvfrom(512)
            question = query[12 : query.index(0, 12) + 5]
            answer_count = self.is_resolvable and question[-4:-2] == b"\0\1"
            header = struct.pack(
                ">5H", 0x8180 if self.is_resolvable else 0x8183, 1, answer_count, 0, 0
            )
            record = struct.pack(">3HIH4B", 0xC00C, 1, 1, 0, 4, 127, 0, 0, 1) * answer_count
            self.socket.sendto(query[:2] + header + question + record, sender)


def test_connections_recover_promptly_after_dns_outage(outage_s=11):
    """After `outage_s`, gRPC's own resolver would back off for about 4 s more."""
    dns_server = FakeDnsServer()

    async def poll_as_service(address):
        connection = AsyncConnection(address, Tls())
        stub = transmitter_pb2_grpc.TransmitterStub(connection)
        while True:
            with suppress(grpc.RpcError):
                await stub.Send(transmitter_pb2.SendRequest(), timeout=5)
                await connection.close()
                return time.monotonic()
            await asyncio.sleep(0.1)

    def poll_as_client(address):
        with Client(address) as client:
            while True:
                with suppress(Unavailable):
                    client.send(PIXEL)
                    return time.monotonic()

    with serve_transmitter(FakeTransmitter()) as port, ThreadPoolExecutor() as pool:
        address = dns_server.get_address(port)
        futures = [
            pool.submit(asyncio.run, poll_as_service(address)),
            pool.submit(poll_as_client, address),
        ]
        time.sleep(outage_s)
        dns_server.is_resolvable = True
        restored_at = time.monotonic()
        delays_s = [future.result() - restored_at for future in futures]
    assert 0 < min(delays_s) <= max(delays_s) < 3, delays_s


def test_timeout_applies_per_image():
    with (
        serve_transmitter(FakeTransmitter(0.005)) as port,
        Client(f"127.0.0.1:{port}", timeout_s=0.2) as client,
    ):
        assert all(
            isinstance(result, Result) for result in client.send_many([Request(PIXEL)] * 258)
        )
    with (
        serve_transmitter(FakeTransmitter(0.5)) as port,
        Client(f"127.0.0.1:{port}", timeout_s=0.1) as client,
    ):
        assert all(
            isinstance(result, TimedOut) for result in client.send_many([Request(PIXEL)] * 2)
        )


def test_client_retries_overload_until_timeout():
    with (
        serve_transmitter(FakeTransmitter(rejection_count=3)) as port,
        Client(f"127.0.0.1:{port}") as client,
    ):
        assert client.send(PIXEL).width == 1
    with (
        serve_transmitter(FakeTransmitter(rejection_count=10**6)) as port,
        Client(f"127.0.0.1:{port}", timeout_s=2) as client,
        pytest.raises(Overloaded),
    ):
        client.send(PIXEL)


@pytest.fixture(scope="module")
def fake_client():
    with (
        serve_transmitter(FakeTransmitter()) as port,
        Client(f"127.0.0.1:{port}", timeout_s=np.int64(9)) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        *({key: "5"} for key in ("snr_db", "sigma_e", "sigma_e2", "ratio", "pilots", "clip_db")),
        *({"seed": 1.5}, {"model": None}, {"fading": 3}, {"picture": None}, {"picture": [1]}),
        *({"picture": PIXEL / 2}, {"snr": 5}),
    ],
    ids=str,
)
def test_send_rejects_invalid_types(fake_client, invalid_arguments):
    with pytest.raises(InvalidInput):
        fake_client.send(**{"picture": PIXEL} | invalid_arguments)


def test_client_rejects_invalid_argument_types(fake_client):
    for invalid_arguments in (
        {"server": None},
        {"tls": "ca.pem"},
        {"timeout_s": "5"},
        {"timeout_s": 0},
    ):
        with pytest.raises(InvalidInput):
            Client(**{"server": fake_client.server} | invalid_arguments)
    for call in (
        lambda: fake_client.send_many(Request(PIXEL)),
        lambda: fake_client.get_health(5),
        lambda: Tls(5),
    ):
        with pytest.raises(InvalidInput):
            call()
    error, result = fake_client.send_many(["a.png", Request(PIXEL)])
    assert isinstance(error, InvalidInput) and isinstance(result, Result)


def test_send_accepts_numpy_scalars(fake_client):
    result = fake_client.send(PIXEL, snr_db=np.float32(5), seed=np.uint8(1), pilots=np.int64(0))
    assert result.snr_db == 5 and type(result.snr_db) is float
