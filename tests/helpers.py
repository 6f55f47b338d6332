import itertools
import os
import socket
import struct
import subprocess
import sys
import time
import urllib.request
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from prometheus_client.parser import text_string_to_metric_families

from hana.service.addresses import LOOPBACK_HOST, SERVICE_NAMES, is_listening
from hana.service.launcher import start_service, stop_services
from hana.settings import CodecSettings, Fading
from hana_channel.mimo import Channel
from hana_imaging.psnr import compute_psnr_db
from hana_models.inference import transmit_pixels

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "samples" / "coffee.png"
EXAMPLE = ROOT / "examples" / "own_system" / "linear_jscc.py"
BIN = Path(sys.executable).parent
UNASSIGNED_PORTS = range(11_000, 32_768)
"""Below those that a system hands out by itself, which another program may be given at any time."""
# Each process starts at its own offset, so that two test workers do not choose the same port.
_candidate_ports = itertools.islice(itertools.cycle(UNASSIGNED_PORTS), os.getpid() % 43 * 500, None)


def find_free_ports(count: int) -> list[int]:
    """Return loopback ports that nothing listens on, and that stay free while a service starts."""
    return list(itertools.islice(filter(_can_bind, _candidate_ports), count))


def _can_bind(port: int) -> bool:
    with suppress(OSError), socket.create_server((LOOPBACK_HOST, port)):
        return True
    return False


def run_command(*arguments, **options):
    """Run one of the installed commands."""
    command = [str(BIN / arguments[0]), *map(str, arguments[1:])]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def transmit_in_process(
    codecs, pixels, snr_db=10, variance=0.0, seed=0, fading=Fading(), **settings
):
    """Return the received pixels, their PSNR and the outage flag, without the services."""
    codec_settings = CodecSettings(**settings)
    channel = Channel.draw([seed], snr_db, variance, fading)
    batch = torch.from_numpy(np.array(pixels))[None]
    received = transmit_pixels(
        codecs[codec_settings.model], batch, channel, codec_settings.ratio, codec_settings.pilots
    )
    result = received.pictures[0].numpy()
    return result, float(compute_psnr_db(pixels, result)), bool(received.outage)


def compute_max_difference(a, b):
    assert a.shape == b.shape
    return int(np.abs(a.astype(int) - b).max())


class LinkUnderTest:
    """Services that a test starts and stops one by one. 'receiver2' is a second receiver."""

    def __init__(self, directory, names=SERVICE_NAMES, **settings):
        self.directory, self.settings, self.processes = directory, settings, {}
        ports = find_free_ports(2 * len(names))
        self.ports = dict(zip(names, ports, strict=False))
        self.metrics_ports = dict(zip(names, ports[len(names) :], strict=True))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop_services(list(self.processes.values()))

    def get_address(self, service="transmitter"):
        """Return the addresses of every replica of a service."""
        return ",".join(
            f"127.0.0.1:{p}" for name, p in self.ports.items() if name.startswith(service)
        )

    def start(self, *names, **settings):
        for name in names or self.ports:
            variables = {
                "port": self.ports[name],
                "metrics_port": self.metrics_ports[name],
                "threads": 1,
            }
            variables |= {peer: self.get_address(peer) for peer in SERVICE_NAMES[1:]} | {
                "device": "cpu"
            }
            variables |= self.settings | settings
            with (self.directory / f"{name}.log").open("ab") as log:
                environment = {
                    f"HANA_{key.upper()}": str(value) for key, value in variables.items()
                }
                self.processes[name] = start_service(name.rstrip("2"), environment, log)
        for name in names or self.ports:
            process, port = self.processes[name], self.ports[name]
            wait_until(lambda: process.poll() is not None or is_listening("127.0.0.1", port))  # noqa: B023
            assert process.poll() is None, self.read_log(name)

    def kill(self, name):
        self.processes[name].kill()
        self.processes.pop(name).communicate()

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def fetch_metric_samples(self, name, context=None):
        url = f"{'https' if context else 'http'}://127.0.0.1:{self.metrics_ports[name]}/metrics"
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        with urllib.request.build_opener(*handlers).open(url) as response:
            families = text_string_to_metric_families(response.read().decode())
            return [sample for family in families for sample in family.samples]

    def sum_metric(self, name, metric, **labels):
        matching = [
            s
            for s in self.fetch_metric_samples(name)
            if s.name == metric and labels.items() <= s.labels.items()
        ]
        return sum(sample.value for sample in matching)


def build_png(width, height, depth=8, color_type=2, data=b"", extra=()):
    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    head = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    chunks = [(b"IHDR", head), *extra, (b"IDAT", zlib.compress(data)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*item) for item in chunks)
