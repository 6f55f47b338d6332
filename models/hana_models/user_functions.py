"""A user's loss, metric or channel: loading it from `file.py:function`, and validating it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.model_reference import parse_plugin_reference
from hana_models.registry import load_plugin

UserFunction = Callable[..., Any]


def load_function(reference: str | UserFunction, parameter: str) -> UserFunction:
    """Return the function that `file.py:function` names. A callable is returned as it is.

    Args:
        reference: A callable, or `file.py:function`. The latter runs that file, so it must come
            from the user, never from a request or a stored file.
        parameter: The keyword or flag that was given `reference`, for error messages.
    """
    if callable(reference):
        return reference
    plugin = parse_plugin_reference(reference) if isinstance(reference, str) else None
    if plugin is None:
        raise InvalidInput(
            f"{parameter} must be a function or 'file.py:function', not {reference!r:.80}"
        )
    function = load_plugin(plugin)
    if not callable(function):
        raise InvalidInput(
            f"{parameter} {reference!r} must be a function, not {type(function).__name__}"
        )
    return function


def get_function_name(function: UserFunction) -> str:
    """Return the name of a function, of a partial's function, or of a callable object's class.

    Args:
        function: Any callable.
    """
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


class ImageFunction:
    """A user's `f(received, original[, labels])`, which must return one finite value per image.

    Args:
        function: A function or a torch module. It gets `labels` if its signature names them.
        description: The subject of error messages, such as "the metric 'accuracy'".

    Raises:
        InvalidInput: If `function` does not accept those arguments.
    """

    def __init__(self, function: UserFunction, description: str) -> None:
        self.function = function
        self.description = description
        self.accepts_labels = False
        self.requires_labels = False
        target = function.forward if isinstance(function, torch.nn.Module) else function
        try:
            signature = inspect.signature(target)
        except ValueError:  # a function of a C extension may have no signature
            return
        if labels := signature.parameters.get("labels"):
            self.accepts_labels = True
            self.requires_labels = labels.default is labels.empty
        try:
            signature.bind(None, None, **({"labels": None} if labels else {}))
        except TypeError as error:
            raise InvalidInput(
                f"{description} must accept (received, original) or (received, original, labels), "
                f"not ({', '.join(signature.parameters)}): {error}"
            ) from error

    def validate_labels(self, labels: Tensor | None) -> None:
        """Reject a data set without labels if the function requires them.

        Args:
            labels: The data set's labels, or None.
        """
        if self.requires_labels and labels is None:
            raise InvalidInput(
                f"{self.description} takes labels, but the data has none; expected CIFAR-10, or a "
                "directory with one subdirectory for each class"
            )

    def __call__(
        self,
        received: Tensor,
        original: Tensor,
        labels: Tensor | None = None,
        *,
        check_finite: bool = True,
    ) -> Tensor:
        """Call the function, and return float32 [B] on the images' device, with its gradient.

        Args:
            received: float [B, 3, H, W] in [0, 1].
            original: The same.
            labels: int64 [B], or None if the data set has none.
            check_finite: Whether to reject NaN and infinity, which synchronizes with a GPU.
        """
        self.validate_labels(labels)
        if self.accepts_labels and labels is not None:
            result = self.function(received, original, labels=labels.to(received.device))
        else:
            result = self.function(received, original)
        values = self._convert_result(result, len(received)).to(received.device)
        if check_finite and not (is_finite := values.isfinite()).all():
            raise InvalidInput(
                f"{self.description} returned {values.detach()[~is_finite][0].item()} for "
                f"{int((~is_finite).sum())} of {len(values)} images, expected finite values"
            )
        return values

    def _convert_result(self, result: Any, image_count: int) -> Tensor:
        """Convert a tensor, an array or a list of shape [B], [B, 1], ... to float32 [B]."""
        expected = f"expected one real number for each image, of shape [{image_count}]"
        try:
            values = torch.as_tensor(result)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidInput(
                f"{self.description} returned {type(result).__name__}, {expected}"
            ) from error
        if values.is_complex():
            raise InvalidInput(f"{self.description} returned {values.dtype}, {expected}")
        if values.shape[:1] != (image_count,) or values.numel() != image_count:
            hint = "; reduce over dimensions (1, 2, 3) only" if values.ndim in (0, 4) else ""
            raise InvalidInput(
                f"{self.description} returned shape {list(values.shape)}, {expected}{hint}"
            )
        return values.flatten().float()
