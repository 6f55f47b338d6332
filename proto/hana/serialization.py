"""Conversion of arrays and settings to and from protobuf messages.

A settings message has the same field names as its dataclass.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hana.errors import InvalidInput
from hana.settings import (
    DEFAULT_MODEL,
    MAX_MAGNITUDE,
    ChannelSettings,
    CodecSettings,
    Fading,
    draw_seed,
)
from hana.v1 import common_pb2, transmitter_pb2
from hana.v1.common_pb2 import Tensor

_FADING_KEYS = [key for key in common_pb2.Fading.DESCRIPTOR.fields_by_name if key != "matrix"]
_DTYPES: dict[np.dtype, Tensor.Dtype] = {
    np.dtype("<f4"): Tensor.DTYPE_FLOAT32,
    np.dtype("<c8"): Tensor.DTYPE_COMPLEX64,
    np.dtype("u1"): Tensor.DTYPE_UINT8,
}


def serialize_array(array: np.ndarray) -> Tensor:
    """Convert an array to a Tensor message.

    Args:
        array: A float32, complex64 or uint8 array of any shape.
    """
    if array.dtype not in _DTYPES:
        raise InvalidInput(f"a tensor must be float32, complex64 or uint8, not {array.dtype}")
    return Tensor(dtype=_DTYPES[array.dtype], shape=array.shape, data=array.tobytes())


def build_wildcard_shape(message: Tensor, min_ndim: int, max_ndim: int) -> list[int | None]:
    """Return a shape for `deserialize_array` that accepts any axis lengths.

    Args:
        message: The tensor, whose number of axes is used if it is within the bounds.
        min_ndim: The minimum number of axes.
        max_ndim: The maximum number of axes.
    """
    return [None] * min(max(len(message.shape), min_ndim), max_ndim)


def deserialize_array(
    message: Tensor, name: str, dtype: DTypeLike, shape: Sequence[int | None]
) -> np.ndarray:
    """Validate a Tensor message and convert it to a writable array.

    Args:
        message: The tensor.
        name: The tensor's name, for error messages.
        dtype: The expected dtype.
        shape: The expected shape, in which None matches any positive length.

    Raises:
        InvalidInput: The dtype, shape or byte count differs, or a value is NaN or exceeds
            MAX_MAGNITUDE.
    """
    expected_dtype = np.dtype(dtype)
    actual_shape = tuple(message.shape[:8])
    if message.dtype != _DTYPES[expected_dtype]:
        actual_dtype = next(
            (str(key) for key, code in _DTYPES.items() if code == message.dtype), "unknown"
        )
        raise InvalidInput(f"the tensor {name} must be {expected_dtype}, not {actual_dtype}")
    has_valid_lengths = all(
        size and expected in (None, size)
        for expected, size in zip(shape, actual_shape, strict=False)
    )
    if len(actual_shape) != len(shape) or not has_valid_lengths:
        expected_shape = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidInput(
            f"the tensor {name} must have shape [{expected_shape}], not {list(actual_shape)}"
        )
    data = message.data
    byte_count = math.prod(actual_shape) * expected_dtype.itemsize
    if len(data) != byte_count:
        raise InvalidInput(f"the tensor {name} has {len(data)} bytes, expected {byte_count}")
    array = np.frombuffer(data, expected_dtype).reshape(actual_shape).copy()
    if expected_dtype != np.uint8 and not np.abs(array.view(np.float32)).max() <= MAX_MAGNITUDE:
        raise InvalidInput(
            f"the tensor {name} holds NaN, infinity or values above {MAX_MAGNITUDE:g}"
        )
    return array


def serialize_channel_settings(settings: ChannelSettings) -> common_pb2.ChannelSettings:
    """Convert channel settings to a message, drawing a seed if they have none.

    Args:
        settings: The settings. Of measured matrices, only the one that the seed selects is sent.
    """
    fading = settings.fading
    seed = draw_seed() if settings.seed is None else settings.seed
    fading_fields = {key: getattr(fading, key) for key in _FADING_KEYS}
    if not fading.has_explicit_array:
        del fading_fields["n_tx"], fading_fields["n_rx"]
    if fading.matrices is not None:
        fading_fields["matrix"] = serialize_array(fading.matrices[seed % len(fading.matrices)])
    changes: dict[str, Any] = {"seed": seed, "fading": common_pb2.Fading(**fading_fields)}
    return common_pb2.ChannelSettings(**vars(settings) | changes)


def deserialize_channel_settings(message: common_pb2.ChannelSettings) -> ChannelSettings:
    """Validate a message and convert it to channel settings.

    Args:
        message: The settings, whose absent fields take their defaults.
    """
    fading_fields = _get_present_fields(message.fading)
    if "matrix" in fading_fields:
        matrix = deserialize_array(
            fading_fields.pop("matrix"), "matrix", np.complex64, (None, None)
        )
        n_rx, n_tx = matrix.shape
        fading_fields = {"n_rx": n_rx, "n_tx": n_tx, "matrices": matrix[None]} | fading_fields
    channel_fields = _get_present_fields(message)
    channel_fields["fading"] = Fading(**fading_fields)
    return ChannelSettings(**channel_fields)


def _get_present_fields(message: common_pb2.ChannelSettings | common_pb2.Fading) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def deserialize_codec_settings(
    message: transmitter_pb2.SendRequest | common_pb2.FrameInfo,
) -> CodecSettings:
    """Validate a message's codec fields and convert them to codec settings.

    Args:
        message: A request or frame metadata, whose absent fields take their defaults.
    """
    return CodecSettings(
        message.model or DEFAULT_MODEL,
        message.ratio if message.HasField("ratio") else None,
        message.pilots if message.HasField("pilots") else None,
        message.modulation if message.HasField("modulation") else None,
        message.code_rate if message.HasField("code_rate") else None,
    )
