"""What the benchmarks share. Each prints ratios measured within one run."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import torch

from hana.service.addresses import LOOPBACK_HOST, open_listening_socket
from hana.service.launcher import launch_link
from hana.settings import REFERENCE_ERROR_VARIANCES, REFERENCE_SNR_DB
from hana_client import Client
from hana_models.registry import find_model
from hana_models.system import System

BIN = Path(sys.executable).parent
REFERENCE_GRID = tuple(product(REFERENCE_SNR_DB, REFERENCE_ERROR_VARIANCES))
SNR_DB = 6.0
ERROR_VARIANCE = 0.055
"""The middle of the reference grid."""


def parse_arguments(description: str | None, *dataset_flags: str) -> argparse.Namespace:
    """Parse --kodak and --cifar10, as far as they are needed, and --threads."""
    parser = argparse.ArgumentParser(description=description)
    for name in dataset_flags:
        parser.add_argument(f"--{name}", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--threads", type=int, default=1, help="CPU threads of each codec (default 1)"
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    return args


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_medians(rounds: int, *functions: Callable[[], object]) -> list[float]:
    """Return each function's median seconds after a warm-up. Calls are interleaved."""
    times = [[measure_seconds(function) for function in functions] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def build_reference_network(name: str, dataset: str) -> System:
    """A `paper`-size system. Its speed does not depend on its weights, so it is left untrained."""
    return (
        find_model(name).variants[dataset].build_from_preset("paper").eval().requires_grad_(False)
    )


def run_command(*argv: object) -> None:
    """Run one of the installed commands."""
    subprocess.run([BIN / str(argv[0]), *map(str, argv[1:])], check=True, capture_output=True)


@contextmanager
def start_link(
    args: argparse.Namespace, **settings: object
) -> Iterator[tuple[Client, list[psutil.Process]]]:
    """A client of three fresh services, and their processes."""
    settings |= {"threads": args.threads, "device": args.device, "log_level": "error"}
    environment = {f"HANA_{k.upper()}": str(v) for k, v in settings.items()}
    with ExitStack() as stack:  # the sockets are open together, so their ports differ
        listeners = [stack.enter_context(open_listening_socket(LOOPBACK_HOST, 0)) for _ in range(3)]
        ports = [listener.getsockname()[1] for listener in listeners]
    with (
        launch_link(ports, environment=environment) as processes,
        Client(f"127.0.0.1:{ports[0]}") as client,
    ):
        yield client, [psutil.Process(process.pid) for process in processes.values()]


def build_mosaic(images: list[np.ndarray], height: int, width: int) -> np.ndarray:
    """A large image with the detail of small ones: the landscape ones, side by side."""
    tiles = [image for image in images if image.shape == images[0].shape]
    rows = -(-height // tiles[0].shape[0])
    columns = -(-width // tiles[0].shape[1])
    strips = [
        np.concatenate(
            [tiles[(row * columns + column) % len(tiles)] for column in range(columns)], 1
        )
        for row in range(rows)
    ]
    return np.ascontiguousarray(np.concatenate(strips)[:height, :width])
