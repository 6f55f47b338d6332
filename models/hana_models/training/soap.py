"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of Shampoo's preconditioner."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

MAX_PRECONDITIONED_LENGTH = 256
"""A longer axis keeps the standard basis, since its eigenvectors cost more than they gain."""
REFRESH_INTERVAL_STEPS = 40
EARLY_REFRESH_STEPS = (1, 2, 4, 8, 16)
"""The bases start as the identity, so they are refreshed more often at first."""
MAX_CUDA_STREAMS = 8
"""One bucket's kernels are too small to occupy a GPU, so several buckets run concurrently."""


class _Bucket(NamedTuple):
    """The n parameters of one group that have the same shape."""

    group: dict[str, Any]
    parameters: list[Tensor]
    state: dict[str, Tensor]  # "step", and tensors [n, ...]

    def get_bases(self) -> dict[int, Tensor]:
        axes = range(1, self.state["mean"].ndim)
        return {axis: self.state[key] for axis in axes if (key := f"basis{axis}") in self.state}


class Soap(torch.optim.Optimizer):
    """Updates the parameters of each shape as one stack, so that a step launches few kernels.

    A stack's state is stored under its first parameter. A missing gradient counts as zero.

    Args:
        params: Parameters or parameter groups. A group may also set `lr_multiplier`.
        lr: The learning rate. A tensor can be changed between replays of a CUDA graph.
        ema_decay: The decay of the gradient's two moments and of its covariances.
        weight_decay: Decoupled weight decay, as in AdamW.
        capturable: If true, `step` never synchronizes with the host, so that a CUDA graph can
            capture it. The caller must then call `refresh_bases_if_due` before each step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        ema_decay: float = 0.95,
        weight_decay: float = 0.02,
        capturable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_multiplier": 1.0,
            "ema_decay": ema_decay,
            "weight_decay": weight_decay,
            "capturable": capturable,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group` and allocate its state, so that a resumed run can copy into it."""
        super().add_param_group(param_group)
        for bucket in self._iterate_buckets():
            if not bucket.state:
                _initialize_state(bucket)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients.

        Args:
            closure: Computes the gradients and returns the loss.

        Returns:
            The result of `closure`, if any.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        buckets = list(self._iterate_buckets())
        if not self.defaults["capturable"]:
            self.refresh_bases_if_due(int(buckets[0].state["step"]))
        device = buckets[0].parameters[0].device
        if device.type == "cuda":
            _update_buckets_concurrently(buckets, device)
        else:
            for bucket in buckets:
                _update_bucket(bucket)
        return loss

    @torch.no_grad()
    def refresh_bases_if_due(self, completed_steps: int) -> None:
        """Move each basis toward its covariance's eigenvectors, by one power iteration.

        Many small QR decompositions are faster on the host than on a GPU. All products are
        queued first, so that the host waits for the GPU only once.

        Args:
            completed_steps: The number of steps so far, which decides whether a refresh is due.
        """
        is_periodic = completed_steps > 0 and completed_steps % REFRESH_INTERVAL_STEPS == 0
        if not (is_periodic or completed_steps in EARLY_REFRESH_STEPS):
            return
        axes = [
            (bucket.state, axis, basis)
            for bucket in self._iterate_buckets()
            for axis, basis in bucket.get_bases().items()
        ]
        products = [
            _multiply_and_sort(state[f"covariance{axis}"], basis) for state, axis, basis in axes
        ]
        new_bases = [torch.linalg.qr(product.cpu()).Q.to(product.device) for product in products]
        for (state, axis, basis), new_basis in zip(axes, new_bases, strict=True):
            overlap = (basis.mT @ new_basis).square()
            state["square"].copy_(_multiply_axes(state["square"], {axis: overlap}))
            basis.copy_(new_basis)

    def _iterate_buckets(self) -> Iterator[_Bucket]:
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                yield _Bucket(group, parameters, self.state[parameters[0]])


def _initialize_state(bucket: _Bucket) -> None:
    """The keys are stored in resume.state."""
    first = bucket.parameters[0]
    count = len(bucket.parameters)
    state = bucket.state
    state["step"] = torch.zeros((), device=first.device)
    state["mean"] = first.new_zeros(count, *first.shape)  # the gradient's first moment
    state["square"] = torch.zeros_like(state["mean"])  # its second moment, in the eigenbases
    for axis, length in enumerate(first.shape, 1):
        if 1 < length <= MAX_PRECONDITIONED_LENGTH:
            identity = torch.eye(length, dtype=first.dtype, device=first.device)
            state[f"basis{axis}"] = identity.repeat(count, 1, 1)
            state[f"covariance{axis}"] = first.new_zeros(count, length, length)


def _update_bucket(bucket: _Bucket) -> None:
    group, parameters, state = bucket
    decay = group["ema_decay"]
    bases = bucket.get_bases()
    gradient = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
    state["step"].add_(1)
    state["mean"].lerp_(gradient, 1 - decay)
    state["square"].lerp_(_multiply_axes(gradient, bases).square(), 1 - decay)
    normalized = _multiply_axes(state["mean"], bases) / (state["square"].sqrt() + 1e-8)
    update = _multiply_axes(normalized, {axis: basis.mT for axis, basis in bases.items()})
    update *= (1 - decay ** state["step"]).rsqrt()  # Adam's two bias corrections together
    update.add_(torch.stack(parameters), alpha=group["weight_decay"])
    update.mul_(group["lr"] * group["lr_multiplier"])
    torch._foreach_sub_(parameters, update.contiguous().unbind())
    for axis in bases:
        covariance = state[f"covariance{axis}"]
        rows = gradient.movedim(axis, 1).reshape(*covariance.shape[:2], -1)
        covariance.baddbmm_(rows, rows.mT, beta=decay, alpha=1 - decay)


def _update_buckets_concurrently(buckets: list[_Bucket], device: torch.device) -> None:
    main_stream = torch.cuda.current_stream(device)
    streams = _get_cuda_streams(device)[: len(buckets)]
    for bucket, stream in zip(buckets, cycle(streams)):
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            _update_bucket(bucket)
    for stream in streams:
        main_stream.wait_stream(stream)


@functools.cache
def _get_cuda_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(MAX_CUDA_STREAMS)]


def _multiply_and_sort(covariance: Tensor, basis: Tensor) -> Tensor:
    """Return their product, with the columns sorted by descending eigenvalue estimate."""
    product = covariance @ basis
    order = (basis * product).sum(1, keepdim=True).argsort(dim=2, descending=True)
    return product.take_along_dim(order, 2)


def _multiply_axes(stack: Tensor, matrices: dict[int, Tensor]) -> Tensor:
    """Multiply each given axis of `stack` [n, ...] by its matrices [n, length, length]."""
    for axis, matrix in matrices.items():
        moved = stack.movedim(axis, -1)
        rows = moved.reshape(len(stack), -1, matrix.shape[1])
        stack = (rows @ matrix).view(moved.shape).movedim(-1, axis)
    return stack
