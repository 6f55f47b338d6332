"""Measure what a GPU would wait for in hana-plus: operation launches, and time on the host."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

import hana_models
from codecs_in_process import transmit_batches
from common import parse_arguments
from hana.runtime import configure_allocator
from hana_models.codec import Codec
from hana_models.data.datasets import load_dataset

BATCH_SIZE = 8
CROP_SIZE = 256
ROUND_COUNT = 3


class OperationCounter(TorchDispatchMode):
    """Counts the tensor operations that launch work, which excludes views."""

    count = 0

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.count += not getattr(func, "is_view", False)
        return func(*args, **kwargs or {})


def count_operations(codec: Codec, pixels: torch.Tensor) -> int:
    """Count the operations that transmit `pixels`, uint8 [B, H, W, 3], after a warm-up."""
    transmit_batches(codec, [pixels])
    with OperationCounter() as counter:
        transmit_batches(codec, [pixels])
    return counter.count


def measure_host_share(codec: Codec, pixels: torch.Tensor) -> float:
    """Return the fraction of a transmission's time that is outside any tensor operation."""
    with profile() as profiler, record_function("transmission"):
        transmit_batches(codec, [pixels])
    [event] = [event for event in profiler.key_averages() if event.key == "transmission"]
    return float(event.self_cpu_time_total / event.cpu_time_total)


def main() -> None:
    args = parse_arguments(__doc__, "kodak")
    configure_allocator()
    codec = hana_models.load("hana-plus", args.device)
    images = load_dataset(args.kodak, "test").images
    photos = torch.stack([image for image in images if image.shape == images[0].shape][:BATCH_SIZE])
    crops = photos[:, :CROP_SIZE, :CROP_SIZE]
    batch_count = count_operations(codec, crops)
    single_count = count_operations(codec, crops[:1])
    print(
        f"Operations for {len(crops)} images of {CROP_SIZE} x {CROP_SIZE}, over those for one: "
        f"{batch_count} / {single_count} = {batch_count / single_count:.2f}"
    )
    share = statistics.median(measure_host_share(codec, photos) for _ in range(ROUND_COUNT))
    print(f"Share of the time outside tensor operations, on {len(photos)} images: {share:.1%}")


if __name__ == "__main__":
    main()
