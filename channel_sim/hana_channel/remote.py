"""The client of the channel service, for use with a custom transmitter."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.serialization import serialize_array, serialize_channel_settings
from hana.service.client import Tls, convert_rpc_error, create_grpc_channel
from hana.settings import ChannelSettings, require_type
from hana.v1 import channel_pb2, channel_pb2_grpc
from hana_channel.serialization import deserialize_csi, deserialize_signals
from hana_channel.validation import validate_column_count


class RemoteChannel:
    """One channel realization held by the service, as a batch of one. It transmits one frame.

    Attributes:
        csi: The transmitter's CSI.
        receiver_csi: The receiver's CSI. If `csi_at` is "receiver", `propagate` fills in H_est.
        seed: The channel's seed.
    """

    def __init__(self, requests: queue.SimpleQueue[Any], responses: Iterator[Any]) -> None:
        self._requests = requests
        self._responses = responses
        self._is_used = False
        opened = next(responses).opened
        self.csi = deserialize_csi(opened.csi)
        self.receiver_csi = self.csi
        self.seed = opened.seeds[0]

    def propagate(self, x: Tensor) -> Tensor:
        """Return H_p x + N from the service: complex64 [1, n_rx, d].

        Args:
            x: The complex transmit antenna signals, [1, n_tx, d].

        Raises:
            InvalidInput: If a frame has already been transmitted.
        """
        require_type("x", x, Tensor, "a tensor")
        if self._is_used:
            raise InvalidInput("a remote channel carries one frame; open another with its seed")
        self._is_used = True
        signals = serialize_array(x.to(torch.complex64).numpy(force=True))
        self._requests.put(channel_pb2.CarryRequest(frame=channel_pb2.Frame(x=signals)))
        carried = next(self._responses).carried
        if carried.HasField("receiver_csi"):
            self.receiver_csi = deserialize_csi(carried.receiver_csi)
        return deserialize_signals(carried.y, "y", self.csi, self.csi.n_rx)


@contextmanager
def open_channel(
    address: str,
    settings: ChannelSettings,
    tls: Tls = Tls(),
    timeout_s: float = 300,
    *,
    columns: int | None = None,
) -> Iterator[RemoteChannel]:
    """Open a stream to the channel service, which samples one channel.

    Args:
        address: The service's HOST:PORT.
        settings: The channel settings.
        tls: The TLS configuration.
        timeout_s: The deadline of the whole stream, in seconds.
        columns: The frame length d, in channel uses. Required for TDL and CDL.
    """
    require_type("the settings", settings, ChannelSettings, "a ChannelSettings")
    if columns is not None or settings.fading.is_ofdm:
        columns = validate_column_count(settings.fading, columns)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    open_message = channel_pb2.Open(
        channels=[serialize_channel_settings(settings)], columns=columns
    )
    requests.put(channel_pb2.CarryRequest(open=open_message))
    with create_grpc_channel(address, tls) as connection:
        stub = channel_pb2_grpc.ChannelStub(connection)
        try:
            yield RemoteChannel(requests, stub.Carry(iter(requests.get, None), timeout=timeout_s))
        except grpc.RpcError as error:
            raise convert_rpc_error(error, f"the channel at {address}") from error
        finally:
            requests.put(None)
