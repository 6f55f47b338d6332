"""Service processes that are killed, frozen, overloaded or given mismatched weights."""

import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

from hana.errors import Mismatch, TimedOut, Unavailable
from hana.service.addresses import SERVICE_NAMES, is_listening
from hana.service.client import Tls, create_grpc_channel
from hana.settings import ChannelSettings
from hana.v1.transmitter_pb2 import SendRequest
from hana.v1.transmitter_pb2_grpc import TransmitterStub
from hana_channel.remote import open_channel
from hana_client import Client, HanaError, Request
from helpers import BIN, ROOT, SAMPLE, LinkUnderTest, find_free_ports, run_command, wait_until

WEIGHTS_DIRECTORY = ROOT / "models" / "hana_models" / "weights"


@pytest.fixture(scope="module")
def faulty_link(tmp_path_factory):
    """A link with a short queue, whose services each start before their downstream service."""
    with LinkUnderTest(tmp_path_factory.mktemp("faults"), max_queue=4) as link:
        for service in SERVICE_NAMES:
            link.start(service)
        yield link


def send_until_success(timeout_s, client, pixels):
    deadline = time.monotonic() + timeout_s
    while isinstance(
        outcome := next(client.send_many([Request(pixels, ChannelSettings(seed=1))])), HanaError
    ):
        assert time.monotonic() < deadline, outcome
    return outcome.pixels


@pytest.mark.parametrize("service", SERVICE_NAMES)
def test_link_reports_and_recovers_from_frozen_or_killed_service(faulty_link, photo, service):
    pixels = photo[::4, ::4]
    with (
        Client(faulty_link.get_address()) as client,
        Client(faulty_link.get_address(), timeout_s=1) as short_timeout_client,
    ):
        expected = send_until_success(5, client, pixels)
        faulty_link.processes[service].send_signal(signal.SIGSTOP)
        with pytest.raises(TimedOut):
            short_timeout_client.send(pixels)
        faulty_link.processes[service].send_signal(signal.SIGCONT)
        assert np.array_equal(send_until_success(5, client, pixels), expected)
        faulty_link.processes[service].send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            in_flight = pool.submit(client.send, pixels)
            time.sleep(0.2)
            faulty_link.kill(service)
            with pytest.raises(Unavailable, match=f"the {service} at"):
                in_flight.result()
        assert service == "transmitter" or not client.get_health()[service]
        faulty_link.start(service)
        assert np.array_equal(send_until_success(5, client, pixels), expected)


def test_keepalive_detects_frozen_service_before_deadline(faulty_link, photo):
    with Client(faulty_link.get_address()) as client:
        send_until_success(5, client, photo[:8, :8])
        faulty_link.processes["receiver"].send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(Unavailable, match="the receiver at"):
                client.send(photo[:8, :8])
        finally:
            faulty_link.processes["receiver"].send_signal(signal.SIGCONT)
        send_until_success(5, client, photo[:8, :8])


def test_overload_rejects_calls_keeps_health_and_is_retried(faulty_link, photo):
    with (
        Client(faulty_link.get_address()) as client,
        create_grpc_channel(faulty_link.get_address(), Tls()) as connection,
    ):
        send_until_success(5, client, photo[:8, :8])
        calls = [
            TransmitterStub(connection).Send.future(SendRequest(image=SAMPLE.read_bytes()))
            for _ in range(24)
        ]
        assert all(client.get_health().values())
        assert {call.code() for call in calls} == {
            grpc.StatusCode.OK,
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        }
        with ThreadPoolExecutor(12) as pool:
            assert all(
                result.psnr_db > 20 for result in pool.map(client.send, [photo[::2, ::2]] * 12)
            )
        assert all(
            result.width == 32 for result in client.send_many([Request(photo[:32, :32])] * 20)
        )


def test_cancelled_and_stalled_calls_reserve_no_capacity(faulty_link, photo):
    with (
        create_grpc_channel(faulty_link.get_address(), Tls()) as connection,
        Client(faulty_link.get_address(), timeout_s=20) as client,
    ):
        for delay in np.linspace(0, 0.1, 12):
            call = TransmitterStub(connection).Send.future(SendRequest(image=SAMPLE.read_bytes()))
            time.sleep(delay)
            call.cancel()
        wait_until(
            lambda: (
                not any(
                    faulty_link.sum_metric(service, "hana_requests_in_flight")
                    for service in SERVICE_NAMES
                )
            ),
            20,
        )
        rejection_count = faulty_link.sum_metric(
            "transmitter", "hana_pictures_total", code="RESOURCE_EXHAUSTED"
        )
        with (
            open_channel(faulty_link.get_address("channel"), ChannelSettings()) as _stalled_stream,
            socket.create_connection(("127.0.0.1", faulty_link.ports["transmitter"])),
        ):
            assert all(
                result.width == 32 for result in client.send_many([Request(photo[:32, :32])] * 4)
            )
        assert (
            faulty_link.sum_metric("transmitter", "hana_pictures_total", code="RESOURCE_EXHAUSTED")
            == rejection_count
        )


def test_custom_weights_are_served_and_mismatch_is_rejected(tmp_path, photo):
    for endpoint, model in (("tx", "hana"), ("rx", "swinjscc")):
        (tmp_path / endpoint).mkdir()
        shutil.copy(
            WEIGHTS_DIRECTORY / f"{model}.cifar10.safetensors",
            tmp_path / endpoint / "odd.safetensors",
        )
        shutil.copy(
            WEIGHTS_DIRECTORY / "deepjscc.cifar10.safetensors",
            tmp_path / endpoint / 'my "own".safetensors',
        )
    with LinkUnderTest(tmp_path, timeout=3) as link, Client(link.get_address()) as client:
        link.start("channel", "receiver", weights=tmp_path / "rx")
        link.start("transmitter", weights=tmp_path / "tx")
        assert client.send(photo[:32, :32], model='my "own"').psnr_db > 20
        assert link.sum_metric("transmitter", "hana_psnr_db_count", model='my "own"') == 1
        with pytest.raises(Mismatch, match="different weights for 'odd'"):
            client.send(photo[:32, :32], model="odd")
        with open_channel(link.get_address("channel"), ChannelSettings()) as _stalled_stream:
            wait_until(
                lambda: link.sum_metric("channel", "hana_requests_total", code="DEADLINE_EXCEEDED"),
                20,
            )


def test_killing_one_replica_of_each_service_loses_no_request(tmp_path, photo):
    names = [service + replica for service in SERVICE_NAMES for replica in ("", "2")]
    with LinkUnderTest(tmp_path, names) as link, Client(link.get_address()) as client:
        link.start()

        def send_image(seed):
            return client.send(photo[:96, :96], seed=seed % 5).pixels

        wait_until(
            lambda: (
                send_image(0).any()
                and all(link.sum_metric(name, "hana_requests_total", code="OK") for name in names)
            )
        )
        expected = [send_image(seed) for seed in range(5)]
        with ThreadPoolExecutor(8) as pool:
            for seed, pixels in enumerate(pool.map(send_image, range(160))):
                assert np.array_equal(pixels, expected[seed % 5])
                if seed in (20, 60, 100):
                    link.kill(SERVICE_NAMES[seed // 40])


def test_sigterm_drains_calls_in_flight(faulty_link, photo):
    with Client(faulty_link.get_address()) as client, ThreadPoolExecutor() as pool:
        send_until_success(5, client, photo[:8, :8])
        call = pool.submit(client.send, np.tile(photo, (3, 3, 1)))
        wait_until(
            lambda: call.done() or faulty_link.sum_metric("transmitter", "hana_requests_in_flight")
        )
        faulty_link.processes["transmitter"].terminate()
        assert call.result().psnr_db > 28 and faulty_link.processes["transmitter"].wait(20) == 0
    faulty_link.kill("transmitter")
    faulty_link.start("transmitter")


def test_free_ports_are_unique_and_below_ephemeral_range():
    first_ports = find_free_ports(3)
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert max(first_ports) < 32_768 <= other.getsockname()[1]
    assert len({*first_ports, *find_free_ports(3)}) == 6


def find_consecutive_free_ports():
    while True:
        port = find_free_ports(1)[0]
        if not any(is_listening("127.0.0.1", port + offset) for offset in (1, 2)):
            return port


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_up_leaves_no_orphan_processes(signal_number):
    port = find_consecutive_free_ports()
    command = [BIN / "hana-server", "up", "--port", str(port), "--metrics-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as supervisor:
        assert any('"ready"' in line for line in supervisor.stderr)
        assert run_command("hana-client", "health", "--server", f"127.0.0.1:{port}").returncode == 0
        children = psutil.Process(supervisor.pid).children()
        supervisor.send_signal(signal_number)
        assert "Traceback" not in supervisor.stderr.read()  # EOF once all four processes exit
    assert len(children) == 3 and supervisor.returncode == (
        0 if signal_number == signal.SIGINT else -9
    )
    assert not any(is_listening("127.0.0.1", port + offset) for offset in range(3))


def test_client_sigint_leaves_only_complete_files(faulty_link, tmp_path):
    command = [BIN / "hana-client", "send", *[SAMPLE] * 200, "--server", faulty_link.get_address()]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # A background job inherits SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as client:
        wait_until(lambda: list(tmp_path.glob("*.png")))
        client.send_signal(signal.SIGINT)
        assert client.stderr.read() == "hana-client: interrupted\n"
    assert client.returncode == 130
    assert all(path.read_bytes().endswith(b"IEND\xaeB`\x82") for path in tmp_path.iterdir())


def test_port_in_use_gives_one_line_error(faulty_link):
    used_port = faulty_link.ports["channel"]
    free_port = find_free_ports(1)[0]
    for command in (
        ("hana-channel", "--port", used_port, "--metrics-port", 0),
        ("hana-channel", "--port", free_port, "--metrics-port", used_port),
        ("hana-server", "up", "--port", used_port),
    ):
        process = run_command(*command)
        [line] = process.stderr.splitlines()
        assert process.returncode == 1 and str(used_port) in line and "in use" in line
