"""Evaluation targets: a codec, or a capacity bound that has no waveform."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana_channel.mimo import Channel, mean_power, papr_db
from hana_models.codec import Codec, Reception
from hana_models.inference import decode_pixels, encode_pixels
from hana_models.result_cache import read_uncached_clock
from hana_models.transmission_config import TransmissionConfig
from hana_models.user_functions import load_function
from hana_models.validation import validate_received_signals

PropagateFunction = Callable[[Channel, Tensor], Tensor]
"""A user's channel: the sampled channel and x, [B, n_tx, d], to y, [B, n_rx, d]."""


def load_propagate_function(reference: PropagateFunction | str) -> PropagateFunction:
    """Load a user's channel, and reject one that does not accept `(channel, x)`.

    Args:
        reference: A function, or `file.py:function`.
    """
    function = load_function(reference, "propagate")
    try:
        inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise InvalidInput(f"propagate must be a function of (channel, x): {error}") from error
    except ValueError:  # a function of a C extension may have no signature
        pass
    return function


class MeasuredTransmission(NamedTuple):
    """A received batch, and the measurements taken while sending it. All are on the CPU."""

    decoded: Reception  # with uint8 images, [B, H, W, 3]
    seconds: float  # encoding plus decoding time of the whole batch, without the channel
    power: Tensor | None = None  # [B], the mean of |x|² at the antennas; None without a waveform
    papr_db: Tensor | None = None  # [B]; None without a waveform


@dataclass(frozen=True)
class EvaluationTarget(ABC):
    """A system, configured for one image size, antenna array, ratio and pilot count.

    Targets that compare equal share their transmissions. A target must pickle, for Ray.
    """

    columns: int  # d, the frame's length in channel uses
    ratio: float | None  # the nominal bandwidth ratio, if it is known
    weights_label: str
    is_tiled: bool  # whether thumbnail weights send the image tile by tile

    @abstractmethod
    def transmit_batch(self, pixels: Tensor, channel: Channel) -> MeasuredTransmission:
        """Send a batch through the transmitter, the channel and the receiver.

        Args:
            pixels: uint8 [B, H, W, 3], on the CPU.
            channel: B channel realizations.
        """


@dataclass(frozen=True)
class CodecTarget(EvaluationTarget):
    """A codec's transmitter and receiver, with the channel between them."""

    codec: Codec
    plan: TransmissionConfig
    propagate: PropagateFunction | None = field(compare=False)  # the same for a whole job

    @classmethod
    def from_plan(
        cls, codec: Codec, plan: TransmissionConfig, propagate: PropagateFunction | None
    ) -> CodecTarget:
        """Build the target for one transmission configuration.

        Args:
            codec: The codec to evaluate.
            plan: A result of `codec.plan`.
            propagate: A replacement for `Channel.propagate`, or None.
        """
        ratio = plan.request.ratio or plan.weights.scheme.ratio
        label = plan.weights.label
        return cls(plan.layout.columns, ratio, label, plan.is_tiled, codec, plan, propagate)

    def transmit_batch(self, pixels: Tensor, channel: Channel) -> MeasuredTransmission:
        start_time = read_uncached_clock()
        x, _ = encode_pixels(self.codec, pixels, channel.csi, self.plan)
        seconds = read_uncached_clock() - start_time
        y = self._propagate_signals(channel, x)
        start_time = read_uncached_clock()
        decoded = decode_pixels(self.codec, y, channel.receiver_csi, self.plan)
        seconds += read_uncached_clock() - start_time
        return MeasuredTransmission(decoded, seconds, mean_power(x), papr_db(x))

    def _propagate_signals(self, channel: Channel, x: Tensor) -> Tensor:
        if self.propagate is None:
            return channel.propagate(x)
        with torch.no_grad():
            y = self.propagate(channel, x.clone())  # it may modify its argument in place
        shape = (len(x), channel.csi.n_rx, x.shape[2])
        return validate_received_signals("what propagate returns", y, shape)
