"""An accelerator with no float64, as Apple's MPS is, simulated on the CPU.

Its tensors report the meta device, and wrap CPU tensors that hold the values.
"""

import sys
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
MATERIALISED_VIEWS = {aten._conj.default: aten.conj_physical, aten._neg_view.default: aten.neg}
TRANSFERS = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
"""The operators in which an accelerator accepts a host tensor that is not a scalar."""


class DeviceTensor(torch.Tensor):
    is_meta = False  # it holds values, so code that special-cases shape-only tensors must not match

    @staticmethod
    def __new__(cls, host_tensor):
        if host_tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"the simulated device does not support {host_tensor.dtype}")
        tensor = cls._make_wrapper_subclass(
            cls, host_tensor.shape, host_tensor.stride(), dtype=host_tensor.dtype, device=DEVICE
        )
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run_on_host(func, args, kwargs or {})

    def tolist(self):
        return self.host_tensor.tolist()


def run_on_host(func, args, kwargs):
    """Run an operator on the wrapped tensors, and wrap results that belong on the device."""
    has_device_input = any(isinstance(leaf, DeviceTensor) for leaf in tree_leaves((args, kwargs)))
    device = kwargs.get("device") or (DEVICE if has_device_input else None)
    if not has_device_input and device != DEVICE:
        return func(*args, **kwargs)
    has_host_input = any(
        type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.ndim
        for leaf in tree_leaves((args, kwargs))
    )
    if has_device_input and has_host_input and func not in TRANSFERS:
        raise RuntimeError(f"{func} got tensors on the device and on the host")
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda x: x.host_tensor, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    result = MATERIALISED_VIEWS.get(func, func)(*host_args, **host_kwargs)
    if host_args and result is host_args[0]:  # an in-place operator
        return args[0]
    return tree_map_only(torch.Tensor, DeviceTensor, result) if device == DEVICE else result


class FactoryMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run_on_host(func, args, kwargs or {})


class ConstructorMode(TorchFunctionMode):
    """On the meta device, these constructors would drop their data before any dispatch."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            indices = tuple(torch.tensor(x) if isinstance(x, list) and x else x for x in indices)
            return func(args[0], indices, *args[2:])
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


def clear_cached_constants():
    """Drop the package's constants, since true meta tensors have the same device as ours."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("hana_models.nn", "hana_models.systems.plus")):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


@contextmanager
def simulate_device():
    """Enable the simulation, and yield the device."""
    clear_cached_constants()
    with ConstructorMode(), FactoryMode():
        yield DEVICE
