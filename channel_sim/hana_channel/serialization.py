"""Conversion of signals and CSI to and from protobuf messages."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.serialization import build_wildcard_shape, deserialize_array, serialize_array
from hana.settings import (
    MAX_ANTENNAS,
    MAX_BATCH,
    require_frame_fits,
    require_range,
    validate_csi_location,
)
from hana.v1 import common_pb2
from hana_channel.mimo import Csi


def serialize_csi(csi: Csi) -> common_pb2.Csi:
    """Convert CSI to a message.

    Args:
        csi: The CSI, on the CPU.
    """
    return common_pb2.Csi(
        **{name: serialize_array(part.numpy()) for name, part in csi.tensors.items()},
        csi_at=csi.csi_at,
    )


def deserialize_csi(message: common_pb2.Csi) -> Csi:
    """Convert a message to CSI.

    Args:
        message: The serialized CSI.

    Raises:
        InvalidInput: If a tensor has the wrong shape or dtype, or a value is out of range.
    """

    def read_array(name: str, dtype: type, *shape: int | None) -> np.ndarray:
        return deserialize_array(getattr(message, name), name, dtype, shape)

    h_est = read_array("h_est", np.complex64, *build_wildcard_shape(message.h_est, 3, 4))
    *batch_shape, n_rx, n_tx = h_est.shape  # batch_shape is [B] or [B, K]
    batch_size = len(h_est)
    require_range("the number of frames", batch_size, 1, MAX_BATCH)
    for antennas in (n_rx, n_tx):
        require_range("the number of antennas", antennas, 1, MAX_ANTENNAS)
    u = read_array("u", np.complex64, *batch_shape, n_rx, min(n_rx, n_tx))
    s = read_array("s", np.float32, *batch_shape, min(n_rx, n_tx))
    v = read_array("v", np.complex64, *batch_shape, n_tx, min(n_rx, n_tx))
    noise = read_array("noise_variance", np.float32, batch_size)
    error = read_array("error_variance", np.float32, batch_size)
    variation = (
        read_array("variation_variance", np.float32, batch_size)
        if message.HasField("variation_variance")
        else np.zeros(batch_size, np.float32)
    )
    csi_at = message.csi_at or "both"
    validate_csi_location(csi_at)
    if (min_value := min(s.min(), error.min(), variation.min())) < 0:
        raise InvalidInput(f"singular values and variances must not be negative, not {min_value:g}")
    if noise.min() <= 0:
        raise InvalidInput(f"noise_variance must not be negative or zero, not {noise.min():g}")
    fields: list[Any] = [*map(torch.from_numpy, (h_est, u, s, v, noise, error, variation)), csi_at]
    return Csi(*fields)


def deserialize_signals(
    message: common_pb2.Tensor, name: str, csi: Csi, antennas: int, columns: int | None = None
) -> Tensor:
    """Convert a message to antenna signals, complex64 [B, antennas, d], within the size limit.

    Args:
        message: The serialized tensor.
        name: The tensor's name in error messages.
        csi: The CSI that gives the batch size and the array size.
        antennas: The expected number of antennas.
        columns: The expected frame length d, or None to accept any.
    """
    if message.shape:
        require_frame_fits(max(csi.n_rx, csi.n_tx), len(csi.s) * message.shape[-1])
    return torch.from_numpy(
        deserialize_array(message, name, np.complex64, (len(csi.s), antennas, columns))
    )
