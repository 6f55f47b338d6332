"""Time hana-plus and the reference network on a GPU, in one process and through the services."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import hana_models
from codecs_in_process import transmit_batches
from common import (
    ERROR_VARIANCE,
    SNR_DB,
    build_reference_network,
    measure_seconds,
    parse_arguments,
    start_link,
)
from hana.runtime import configure_allocator
from hana.settings import ChannelSettings, CodecSettings
from hana_client import Client, Request
from hana_imaging.write import encode_image
from hana_models.checkpoint import save_checkpoint
from hana_models.data.datasets import load_dataset

REFERENCE = "reference"
MODELS = (REFERENCE, "hana-plus", "hana-plus-large", "hana")
PHOTO_COUNT = 8
THUMBNAIL_COUNT = 256
WARM_UP_COUNT = 2
ROUND_COUNT = 7

type Case = tuple[str, str]
"""The label of an input, and a model's name."""


def measure_wall_seconds(function: Callable[[], object]) -> float:
    """Return the median time of a call that ends with its result on the host."""
    times = [measure_seconds(function) for _ in range(WARM_UP_COUNT + ROUND_COUNT)]
    return statistics.median(times[WARM_UP_COUNT:])


def measure_busy_seconds(function: Callable[[], object]) -> float:
    """Return the time that one call's kernels and copies take on the GPU."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        function()
    events = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    return sum(event.time_range.elapsed_us() for event in events) / 1e6


def send_requests(client: Client, requests: list[Request]) -> None:
    """Send all requests at once, and raise the first error."""
    for outcome in client.send_many(requests):
        if isinstance(outcome, Exception):
            raise outcome


def measure_services(
    args: argparse.Namespace, inputs: dict[str, torch.Tensor], weights_directory: Path
) -> dict[Case, float]:
    """Return each case's seconds from PNG bytes to results."""
    seconds = {}
    with start_link(args, weights=weights_directory) as (client, _):
        for label, pixels in inputs.items():
            files = [encode_image(image.numpy()) for image in pixels]
            for name in MODELS:
                requests = [
                    Request(
                        file,
                        ChannelSettings(snr_db=SNR_DB, error_variance=ERROR_VARIANCE, seed=seed),
                        CodecSettings(name),
                    )
                    for seed, file in enumerate(files)
                ]
                send = functools.partial(send_requests, client, requests)
                seconds[label, name] = measure_wall_seconds(send)
    return seconds


def build_transmissions(
    device: str, inputs: dict[str, torch.Tensor], weights_directory: Path
) -> dict[Case, Callable[[], None]]:
    """Return each case as a call from pixels on the host to pixels on the host."""
    transmissions: dict[Case, Callable[[], None]] = {}
    for label, pixels in inputs.items():
        dataset = "cifar10" if pixels.shape[1] == 32 else "photos"
        for name in MODELS:
            path = weights_directory / f"{name}.{dataset}.safetensors"
            codec = hana_models.load(path if name == REFERENCE else name, device)
            transmissions[label, name] = functools.partial(transmit_batches, codec, [pixels])
    return transmissions


def main() -> None:
    args = parse_arguments(__doc__, "kodak", "cifar10")
    configure_allocator()
    images = load_dataset(args.kodak, "test").images
    photos = torch.stack([x for x in images if x.shape == images[0].shape][:PHOTO_COUNT])
    thumbnails = torch.stack(load_dataset(args.cifar10, "test").images[:THUMBNAIL_COUNT])
    inputs = {
        "1 Kodak image": photos[:1],
        f"{len(photos)} Kodak images": photos,
        f"{len(thumbnails)} thumbnails": thumbnails,
    }
    with tempfile.TemporaryDirectory() as directory:
        for dataset in ("photos", "cifar10"):
            path = Path(directory, f"{REFERENCE}.{dataset}.safetensors")
            save_checkpoint(path, build_reference_network("hana", dataset), "hana", dataset, {})
        services = measure_services(args, inputs, Path(directory))
        transmissions = build_transmissions(args.device, inputs, Path(directory))
    wall = {case: measure_wall_seconds(function) for case, function in transmissions.items()}
    # The profiler comes last, since it slows every later launch.
    rows = [
        (
            label,
            name,
            1000 * wall[label, name],
            1000 * measure_busy_seconds(function),
            wall[label, REFERENCE] / wall[label, name],
            1000 * services[label, name],
            services[label, REFERENCE] / services[label, name],
        )
        for (label, name), function in transmissions.items()
    ]
    headers = ("Input", "System", "ms", "GPU busy, ms", "Speed-up", "Services, ms", "Speed-up")
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
