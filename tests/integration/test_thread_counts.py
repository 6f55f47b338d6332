"""--threads bounds the threads that compute, and lets the transmitter decode files in parallel."""

import asyncio
import os
import subprocess
import sys
import threading
from unittest import mock

import psutil
import pytest

from hana.service.client import Tls
from hana.service.server import ServiceSettings
from hana.v1.transmitter_pb2 import SendRequest
from hana_server import transmitter
from helpers import SAMPLE

COUNT_THREADS_PROGRAM = """
import psutil
from hana.cli.command import CommandParser, run_command

def print_thread_count(_):
    import numpy, scipy.linalg
    scipy.linalg.inv(numpy.eye(500) @ numpy.eye(500))
    print(psutil.Process().num_threads())

parser = CommandParser()
parser.set_defaults(run=print_thread_count)
run_command(parser, [])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems start threads of their own")
def test_commands_start_no_blas_threads():
    environment = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    output = subprocess.check_output([sys.executable, "-c", COUNT_THREADS_PROGRAM], env=environment)
    assert int(output) == 1


def test_receiver_with_one_thread_computes_on_one_thread(link, client):
    def get_cpu_seconds():
        threads = psutil.Process(link.processes["receiver"].pid).threads()
        return {thread.id: thread.user_time + thread.system_time for thread in threads}

    initial_seconds = get_cpu_seconds()
    for _ in range(6):
        client.send(SAMPLE)
    seconds = [value - initial_seconds.get(key, 0) for key, value in get_cpu_seconds().items()]
    assert max(seconds) > 0.65 * sum(seconds)


@pytest.fixture
def service():
    """A transmitter with four threads, and no downstream service."""
    settings = ServiceSettings(
        host="127.0.0.1",
        port=0,
        metrics_port=0,
        downstream_address="127.0.0.1:1",
        max_queue=16,
        timeout=9,
        log_level="INFO",
        tls=Tls(),
        tls_mutual=False,
        device="cpu",
        threads=4,
    )
    with mock.patch("hana.service.server.AsyncConnection"):
        return transmitter.TransmitterService(settings)


def test_photographs_of_one_call_are_decoded_in_parallel(service, monkeypatch):
    barrier = threading.Barrier(4, timeout=20)
    decode_image = transmitter.decode_image

    def decode_after_barrier(*arguments):
        barrier.wait()
        return decode_image(*arguments)

    monkeypatch.setattr(transmitter, "decode_image", decode_after_barrier)
    requests = [SendRequest(image=SAMPLE.read_bytes(), channel={"seed": i}) for i in range(8)]
    admissions = asyncio.run(service._decode_requests(requests))
    assert [job.settings.seed for job, _ in admissions] == list(range(8))


def test_cancelled_call_releases_reservations_when_decoding_ends(service, monkeypatch):
    barrier = threading.Barrier(5, timeout=20)
    decode_image = transmitter.decode_image

    def decode_between_barriers(*arguments):
        barrier.wait()
        pixels = decode_image(*arguments)
        barrier.wait()
        return pixels

    monkeypatch.setattr(transmitter, "decode_image", decode_between_barriers)

    async def cancel_while_decoding():
        requests = [SendRequest(image=SAMPLE.read_bytes())] * 4
        task = asyncio.create_task(service._decode_requests(requests))
        await asyncio.to_thread(barrier.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_while_decoding())
    assert service.image_limiter.reserved == 4
    barrier.wait()
    service.decode_executor.shutdown()
    assert service.image_limiter.reserved == service.pixel_limiter.reserved == 0
