"""One training step, run eagerly or replayed as a CUDA graph.

Our networks are small, so kernel launches dominate a step's time on a GPU. A graph avoids them.
"""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hana_models.training.optimizer import StageOptimizer

WARMUP_STEPS_BEFORE_CAPTURE = 2
"""The first steps compile kernels and allocate workspaces, which a graph cannot capture."""


class TrainStep:
    """Maps a batch to [loss, gradient norm] on the device, without synchronizing.

    Args:
        loss_module: Maps a batch to its loss.
        optimizer: Applies the gradients.
        device: The device of `loss_module`.
    """

    def __init__(
        self, loss_module: nn.Module, optimizer: StageOptimizer, device: torch.device
    ) -> None:
        self.loss_module = loss_module
        self.optimizer = optimizer
        self.device = device

    def __call__(self, batch: Any) -> Tensor:
        return self._run_step(self._move_to_device(batch))

    def _move_to_device(self, batch: Any) -> Any:
        return move_to_device(batch, self.device)

    def _run_step(self, batch: Any) -> Tensor:
        loss = self.loss_module(batch)
        loss.backward(inputs=self.optimizer.parameters)  # not those of a user's loss or channel
        return torch.stack([loss.detach(), self.optimizer.apply_gradients()])


class CudaGraphTrainStep(TrainStep):
    """Captures one graph for each batch signature: its tensors' shapes and its plain values."""

    def __init__(
        self, loss_module: nn.Module, optimizer: StageOptimizer, device: torch.device
    ) -> None:
        super().__init__(loss_module, optimizer, device)
        self.signature_counts: Counter[str] = Counter()
        self.graphs: dict[str, tuple[torch.cuda.CUDAGraph, list[Any], Tensor]] = {}
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)

    def __call__(self, batch: Any) -> Tensor:
        leaves = _list_leaves(batch)
        signature = repr([leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        self.signature_counts[signature] += 1
        if self.signature_counts[signature] <= WARMUP_STEPS_BEFORE_CAPTURE:
            return self._run_warmup_step(batch)
        if signature not in self.graphs:
            self._capture_graph(signature, self._move_to_device(batch))
        graph, static_inputs, static_output = self.graphs[signature]
        for static_input, leaf in zip(static_inputs, leaves, strict=True):
            if isinstance(static_input, Tensor):
                static_input.copy_(leaf, non_blocking=True)
        graph.replay()
        return static_output.clone()

    def _run_warmup_step(self, batch: Any) -> Tensor:
        """Run an eager step on the capture stream."""
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self.stream):
            output = super().__call__(batch)
        self.stream.synchronize()
        return output

    def _capture_graph(self, signature: str, batch: Any) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(
            graph, self.memory_pool, self.stream, capture_error_mode="thread_local"
        ):
            output = self._run_step(batch)
        self.graphs[signature] = graph, _list_leaves(batch), output


def move_to_device(batch: Any, device: torch.device) -> Any:
    """Return `batch`, which is on the CPU, with its tensors on `device`."""

    def move_leaf(leaf: Any) -> Any:
        return leaf.to(device, non_blocking=True) if isinstance(leaf, Tensor) else leaf

    return batch if device.type == "cpu" else map_leaves(batch, move_leaf)


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of `tree` with each leaf replaced.

    Args:
        tree: Any nesting of dataclasses, tuples, lists and dicts.
        function: Maps a leaf to its replacement.
    """
    if is_dataclass(tree) and not isinstance(tree, type):
        mapped = copy.copy(tree)
        for field in fields(tree):
            object.__setattr__(mapped, field.name, map_leaves(getattr(tree, field.name), function))
        return mapped
    if isinstance(tree, dict):
        return {key: map_leaves(value, function) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(item, function) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return function(tree)


def _list_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return leaves
