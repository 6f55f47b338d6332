"""Validation of the library's tensor arguments, and of the frames that a scheme encodes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana_channel.mimo import Csi, mean_power
from hana_channel.validation import validate_signals

RANGE_TOLERANCE = 1e-3
"""How far resizing or a colour conversion may leave [0, 1]: a quarter of an 8-bit level."""
POWER_TOLERANCE = 0.005
"""The relative excess power that is accepted. 0.02 dB covers normalisation in bfloat16."""


def validate_tensor(
    name: str, value: object, shape: Sequence[int | str], device: torch.device | None = None
) -> Tensor:
    """Return `value` if it is a tensor of the expected shape and device.

    Args:
        name: The argument's name in error messages.
        value: The argument.
        shape: The expected shape. A letter matches any length but 0.
        device: The expected device, or None for any.
    """
    if not isinstance(value, Tensor):
        raise InvalidInput(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.ndim != len(shape) or not all(
        size > 0 if isinstance(expected, str) else size == expected
        for size, expected in zip(value.shape, shape, strict=True)
    ):
        expected = ", ".join(map(str, shape))
        raise InvalidInput(f"{name} must have shape [{expected}], not {list(value.shape)}")
    if device is not None and value.device != device:
        raise InvalidInput(f"{name} must be on the codec's device, {device}, not on {value.device}")
    return value


def validate_images(value: object, device: torch.device) -> Tensor:
    """Validate images, and return them as float32.

    Args:
        value: [B, 3, H, W] in [0, 1], of any float dtype.
        device: The expected device.
    """
    images = validate_tensor("the images", value, ("B", 3, "H", "W"), device)
    if not images.is_floating_point():
        raise InvalidInput(
            f"the images must have a float dtype, with values in [0, 1], not {images.dtype}"
        )
    low, high = (float(extreme) for extreme in torch.aminmax(images.detach()))
    if not math.isfinite(low + high):
        raise InvalidInput("the images hold NaN or infinity")
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        raise InvalidInput(f"the images must be in the range [0, 1], not [{low:.4g}, {high:.4g}]")
    return images.float()


def validate_received_signals(
    name: str, value: object, shape: Sequence[int], device: torch.device | None = None
) -> Tensor:
    """Validate received signals, and return them as complex64.

    Args:
        name: The argument's name in error messages.
        value: A finite tensor of any complex dtype.
        shape: The expected shape, [B, n_rx, d].
        device: The expected device, or None for any.
    """
    signals = validate_tensor(name, value, shape, device)
    signals = validate_signals(name, signals, signals, shape[1]).resolve_conj()
    if not torch.view_as_real(signals.detach()).abs().amax().isfinite():
        raise InvalidInput(f"{name} must not hold NaN or infinity")
    return signals


def validate_csi(csi: object, image_count: int) -> None:
    """Reject anything but finite CSI feedback for each image.

    Args:
        csi: The argument.
        image_count: The expected batch size.
    """
    if not isinstance(csi, Csi):
        raise InvalidInput(f"csi must be a Csi, such as channel.csi, not {type(csi).__name__}")
    if len(csi.s) != image_count:
        raise InvalidInput(
            f"csi has batch size {len(csi.s)}, expected {image_count}; "
            "draw a channel for each image"
        )
    # A NaN anywhere in the matrix reaches its singular values.
    if not (csi.s.sum() + csi.noise_variance.sum() + csi.error_variance.sum()).isfinite():
        raise InvalidInput("csi holds NaN or infinity")


def select_receiver_csi(csi: Csi | None, frame_csi: Csi) -> Csi:
    """Validate the `csi` argument of `Codec.decode`, and return the CSI to decode with.

    Args:
        csi: The argument, or None to use `frame_csi`.
        frame_csi: The CSI in the `FrameInfo`.
    """
    csi = frame_csi if csi is None else csi
    if csi is not frame_csi:
        validate_csi(csi, len(frame_csi.s))
        validate_tensor("csi.h_est", csi.h_est, frame_csi.h_est.shape)
    if csi.csi_at != frame_csi.csi_at:
        raise InvalidInput(
            f"csi has csi_at {csi.csi_at!r}, expected the transmitter's, {frame_csi.csi_at!r}"
        )
    if csi.csi_at == "receiver" and not csi.h_est.any():
        raise InvalidInput(
            "csi_at is 'receiver', so the transmitter's CSI holds no H_est; "
            "expected decode(y, info, channel.receiver_csi)"
        )
    return csi


def validate_weights_dtype(model: str, dtype: torch.dtype) -> None:
    """Reject a conversion of a codec's weights to anything but float32.

    Args:
        model: The model's name in error messages.
        dtype: The target dtype.
    """
    if dtype != torch.float32:
        raise InvalidInput(
            f"{model} cannot be converted to {dtype}: .double(), .half(), .bfloat16() and "
            ".to(dtype) are not supported. Its weights stay torch.float32, and its networks "
            "compute in bfloat16 where the hardware has it"
        )


def validate_power(model: str, x: Tensor) -> None:
    """Reject a frame whose mean power per antenna exceeds 1.

    Args:
        model: The model's name in error messages.
        x: The antenna signals, complex64 [B, n_tx, d].
    """
    power = float(mean_power(x.detach()).max())
    if math.isnan(power):
        raise InvalidInput(f"{model} encoded a frame that holds NaN")
    if power > 1 + POWER_TOLERANCE:
        raise InvalidInput(
            f"{model} encoded a frame with a mean power of {power:.4g} per antenna, over "
            "the limit of 1; see hana_channel.mimo.normalise_power"
        )
