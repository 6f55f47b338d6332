"""Time every system in one process, against the reference network and its own matrix products."""

import ctypes
import functools
import itertools

import torch
from torch.profiler import profile

from common import ERROR_VARIANCE, SNR_DB, build_reference_network, measure_medians, parse_arguments
from hana.runtime import configure_allocator
from hana.settings import MAX_BATCH
from hana_channel.mimo import Channel
from hana_models.codec import Codec
from hana_models.data.datasets import load_dataset
from hana_models.inference import get_batch_size, transmit_pixels
from hana_models.model_loader import load_all_codecs

MATMUL_OPERATIONS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::mkldnn_convolution")
REFERENCE_BATCH_SIZE = {"cpu": 32, "cuda": 256}
"""On a CPU, the reference network is fastest in small batches."""
SEEDS = itertools.count()


def transmit_batches(codec: Codec, batches: list[torch.Tensor]) -> None:
    """Pixels to pixels, with the channel's draw and SVD. No seed repeats, so no plan is reused."""
    for pixels in batches:
        seeds = list(itertools.islice(SEEDS, len(pixels)))
        transmit_pixels(codec, pixels, Channel.draw(seeds, SNR_DB, ERROR_VARIANCE))


def measure_matmul_seconds(codec: Codec, batches: list[torch.Tensor]) -> float:
    """The time inside matrix products and convolutions."""
    with profile() as profiler:
        transmit_batches(codec, batches)
    return (
        sum(e.self_cpu_time_total for e in profiler.key_averages() if e.key in MATMUL_OPERATIONS)
        / 1e6
    )


def compare_systems(
    dataset: str, batches: list[torch.Tensor], batch_count: int, device: torch.device
) -> None:
    """The reference network gets only the first `few` batches, since content does not affect it."""
    reference = Codec.from_scheme(build_reference_network("hana", dataset).to(device))
    chunks = [
        chunk
        for batch in batches[:batch_count]
        for chunk in batch.split(REFERENCE_BATCH_SIZE[device.type])
    ]
    systems = {"hana, paper size": (reference, chunks)}
    for name, codec in load_all_codecs(device).items():
        if not name.endswith("-ldpc"):  # they have no matrix products; services.py times AVIF
            systems[name] = (
                codec,
                batches if name.startswith("hana-plus") else batches[:batch_count],
            )
    times = measure_medians(
        3, *(functools.partial(transmit_batches, *arguments) for arguments in systems.values())
    )
    counts = [sum(map(len, batches_used)) for _, batches_used in systems.values()]
    for (name, arguments), total, count in zip(systems.items(), times, counts, strict=True):
        ratio = times[0] / counts[0] / (total / count)
        line = (
            f"{dataset:8} {name:18} {1000 * total / count:9.3f} ms {ratio:6.1f} x the "
            "reference network"
        )
        if device.type == "cpu":
            line += f"; {total / measure_matmul_seconds(*arguments):.1f} x its matrix products"
        print(line, flush=True)


def main() -> None:
    args = parse_arguments(__doc__, "kodak", "cifar10")
    device = torch.device(args.device)
    # The reference network has tensors too large for our allocator settings to reuse. Page faults
    # would add half to its time, so here glibc maps nothing afresh and gives nothing back.
    configure_allocator()
    for setting in ((-4, 0), (-1, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(*setting)
    compare_systems("photos", [p[None] for p in load_dataset(args.kodak, "test").images], 1, device)
    size = min(MAX_BATCH, get_batch_size(32, 32, device))
    thumbnails = torch.stack(load_dataset(args.cifar10, "test").images[: 8 * size])
    compare_systems("cifar10", list(thumbnails.split(size)), 1, device)


if __name__ == "__main__":
    main()
