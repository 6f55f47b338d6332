"""Host arrays as device tensors: copies that do not synchronize, and run-length expansion."""

import functools

import numpy as np
import torch
from torch import Tensor

_HOST = torch.device("cpu")


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy host values to `device`, without waiting for the kernels that it has queued.

    Args:
        values: An array or a host tensor. On the CPU, the result shares its memory.
        device: The device of the result.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device == _HOST:
        return tensor
    # CUDA stages pageable memory before it returns, so `values` may be freed at once.
    return tensor.to(device, non_blocking=device.type == "cuda")


class RunExpander:
    """Expands host values of runs to device values of their elements, in row-major order.

    The host's work and the transfers are proportional to the number of runs.
    """

    def __init__(self, sizes: np.ndarray, device: torch.device) -> None:
        """Index the run of each element.

        Args:
            sizes: The number of elements in each run, int64 of any shape.
            device: The device of the results.
        """
        self._sizes = sizes
        self._device = device
        self._ends = sizes.cumsum()
        # Given `output_size`, this does not synchronize.
        self._run_indices = torch.repeat_interleave(
            copy_to_device(sizes.ravel(), device), output_size=int(self._ends[-1])
        )

    def repeat_values(self, values: np.ndarray | Tensor) -> Tensor:
        """Give each element its run's value, [elements].

        Args:
            values: Host values in the shape of `sizes`, of a data type that the device supports.
        """
        return copy_to_device(values.ravel(), self._device).index_select(0, self._run_indices)

    def concatenate_ranges(self, starts: np.ndarray) -> Tensor:
        """Concatenate the runs' integer ranges [start, start + size), int64 [elements].

        Args:
            starts: The first value of each range, in the shape of `sizes`.
        """
        indices = self.repeat_values((starts + self._sizes).ravel() - self._ends)
        return indices.add_(self._element_indices)

    @functools.cached_property
    def _element_indices(self) -> Tensor:
        return torch.arange(int(self._ends[-1]), device=self._device)
