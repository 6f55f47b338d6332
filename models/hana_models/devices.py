"""Selection of the device and the precision that the networks run in."""

import functools
import logging
from contextlib import AbstractContextManager, nullcontext

import torch

from hana.errors import InvalidInput
from hana.runtime import is_float32_forced

GPU_REQUIREMENT = "PyTorch's CUDA build needs a Turing GPU or later, and driver 580 or later"


def select_device(name: str) -> torch.device:
    """Resolve a device name.

    Args:
        name: A torch device name, or "auto", which selects a GPU only if it can run a kernel.

    Raises:
        InvalidInput: The named device cannot be used.
    """
    if name not in ("auto", "cuda"):
        try:
            return torch.empty(0, device=name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise InvalidInput(f"the device {name!r} cannot be used: {reason:.200}") from error
    if name == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InvalidInput(
            f"the device 'cuda' was requested, but PyTorch finds no CUDA GPU; {GPU_REQUIREMENT}"
        )
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        message = f"this build of PyTorch cannot use the CUDA GPU ({str(error).splitlines()[0]})"
        if name != "auto":
            raise InvalidInput(f"{message}; {GPU_REQUIREMENT}") from error
        logging.getLogger("hana").warning("%s, so it runs on the CPU", message)
        return torch.device("cpu")
    return torch.device("cuda")


@functools.cache
def get_network_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware supports it, and float32 otherwise.

    Emulated bfloat16 is slower than float32. HANA_PRECISION=float32 forces float32.

    Args:
        device: The device that the networks run on.
    """
    if is_float32_forced():
        return torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and bool(
            torch.cpu.get_capabilities().get("avx512_bf16")
        )
    return torch.bfloat16 if has_bfloat16 else torch.float32


def enable_mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """Return the autocast context for networks.

    Powers, equalisers and the channel are computed outside it, in float32 or finer.

    Args:
        device: The device that the networks run on.
    """
    is_enabled = get_network_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16) if is_enabled else nullcontext()
