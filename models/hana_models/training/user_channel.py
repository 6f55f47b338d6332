"""A user's `propagate` function in place of `Channel.propagate`, in training and validation."""

from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana_channel.mimo import Channel
from hana_models.phy.sequences import scramble_columns
from hana_models.user_functions import UserFunction, get_function_name
from hana_models.validation import validate_received_signals


@dataclass
class UserPropagation:
    """Calls a user's `propagate(channel, x)` on the training device, and validates its result.

    Attributes:
        function: Maps a `Channel` and x, complex64 [B, n_tx, d], to y, [B, n_rx, d].
        device: The device of the function's arguments.
        call_count: The number of calls so far, which shows whether a recipe uses the function.
    """

    function: UserFunction
    device: torch.device
    call_count: int = 0

    def __call__(self, channel: Channel, x: Tensor) -> Tensor:
        """Return y on the device of `x`."""
        self.call_count += 1
        # The function may modify its argument in place.
        result = self.function(channel.to(self.device), x.to(self.device, copy=True))
        subject = f"what propagate {get_function_name(self.function)!r} returns"
        y = validate_received_signals(subject, result, (len(x), channel.csi.n_rx, x.shape[2]))
        if x.requires_grad and torch.is_grad_enabled() and not y.requires_grad:
            raise InvalidInput(
                f"{subject} has no gradient, so the encoder cannot be trained; "
                "expected differentiable torch operations on x, without detach() or NumPy"
            )
        return y.to(x.device)

    def wrap_channel(self, channel: Channel, scrambles: bool = False) -> Channel:
        """Return `channel`, with a `propagate` and a `carry` that call the user's function.

        Args:
            channel: The sampled channels, with their seeds.
            scrambles: Whether `carry` scrambles the frames as `Codec` does. A channel with memory
                or a DC offset would otherwise get other signals in training than in evaluation.
        """
        return _UserChannel(**vars(channel), propagation=self, scrambles=scrambles)


@dataclass(frozen=True)
class _UserChannel(Channel):
    propagation: UserPropagation = field(kw_only=True)
    scrambles: bool = field(kw_only=True)

    def propagate(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """Call the user's function, which adds the noise itself."""
        channel = Channel(**{entry.name: getattr(self, entry.name) for entry in fields(Channel)})
        return self.propagation(channel, x)

    def carry(self, z_c: Tensor, noise: Tensor | None = None) -> Tensor:
        if not self.scrambles:
            return super().carry(z_c)
        return scramble_columns(super().carry(scramble_columns(z_c)))
