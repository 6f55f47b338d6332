"""Parameters, multiply-adds and time of a codec's transmitter and receiver."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from hana.settings import ChannelSettings
from hana_channel.mimo import Channel
from hana_imaging.reporting.results import Row
from hana_models.codec import Codec
from hana_models.inference import decode_pixels, encode_pixels
from hana_models.system import System
from hana_models.transmission_config import TransmissionConfig


def profile_endpoints(
    codec: Codec, plan: TransmissionConfig, settings: ChannelSettings, pixels: Tensor, repeats: int
) -> list[Row]:
    """Measure the parameter count, multiply-adds and median time of each endpoint.

    Each timed run uses a new channel, since a system may cache its allocation for the last one.

    Args:
        codec: The codec to profile.
        plan: The result of `codec.plan` for the image.
        settings: The channel settings.
        pixels: One image, uint8 [1, H, W, 3].
        repeats: The number of timed runs.

    Returns:
        The transmitter's row and the receiver's row.
    """
    # The fingerprint reads every parameter on first access, so access it before counting.
    scheme = plan.weights.scheme
    label = plan.weights.label
    parameters = list(scheme.parameters()) if isinstance(scheme, System) else []

    def measure_transmission(
        seed: int, measure: Callable[[Callable[[], Any]], tuple[Any, Row]]
    ) -> list[Row]:
        channel = Channel.from_settings(settings, [seed], plan.layout.columns)
        (x, _), transmitter_row = measure(lambda: encode_pixels(codec, pixels, channel.csi, plan))
        y = channel.propagate(x)
        return [
            transmitter_row,
            measure(lambda: decode_pixels(codec, y, channel.receiver_csi, plan))[1],
        ]

    counts = measure_transmission(0, lambda function: _count_operations(function, parameters))
    # The first run is a warm-up.
    _, *times = (measure_transmission(seed, _measure_time) for seed in range(1, repeats + 2))
    return [
        {"weights": label, "half": endpoint, **counts[index]}
        | {"ms": round(median(run[index]["ms"] for run in times), 3)}
        for index, endpoint in enumerate(("transmitter", "receiver"))
    ]


def _measure_time(function: Callable[[], Any]) -> tuple[Any, Row]:
    start_time = time.perf_counter()
    return function(), {"ms": 1000 * (time.perf_counter() - start_time)}


def _count_operations(
    function: Callable[[], Any], parameters: list[torch.nn.Parameter]
) -> tuple[Any, Row]:
    """Count the parameters and multiply-adds that `function` uses.

    Torch counts matrix products and convolutions, and attention only with the math backend.
    """
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as flops,
        _ParameterTracker() as tracker,
    ):
        result = function()
    count = sum(tensor.numel() for tensor in parameters if id(tensor) in tracker.parameter_ids)
    return result, {"parameters": count, "multiply_adds": flops.get_total_flops() // 2}


class _ParameterTracker(TorchFunctionMode):
    """A mode that records the parameters passed to torch functions that return a tensor."""

    def __init__(self) -> None:
        self.parameter_ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(tensor, Tensor) for tensor in tree_leaves(result)):
            arguments = tree_leaves((args, kwargs))
            self.parameter_ids.update(
                id(tensor) for tensor in arguments if isinstance(tensor, torch.nn.Parameter)
            )
        return result
