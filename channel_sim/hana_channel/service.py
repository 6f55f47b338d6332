"""The channel service: it samples H_p, feeds back CSI and forwards frames to the receiver."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import torch
from prometheus_client import Counter, Histogram
from torch import Tensor

from hana.errors import InvalidInput, TooLarge
from hana.serialization import deserialize_channel_settings, serialize_array
from hana.service.client import convert_rpc_error
from hana.service.server import Service, ServiceSettings
from hana.settings import (
    MAX_BATCH,
    MAX_CSI_ENTRIES,
    MAX_SYMBOLS,
    ChannelSettings,
    draw_seed,
    require_range,
)
from hana.v1 import channel_pb2, channel_pb2_grpc, common_pb2, receiver_pb2, receiver_pb2_grpc
from hana_channel.mimo import Channel, mean_power
from hana_channel.multipath import count_gains
from hana_channel.ofdm import count_blocks
from hana_channel.serialization import deserialize_signals, serialize_csi
from hana_channel.validation import validate_column_count

SYMBOL_BYTES = 8
MATRIX_COPIES = 7
"""The matrices that a stream holds: H_p, plus H_est, u and v as tensors and as a message."""
MAX_INLINE_CSI_ENTRIES = 4 * 16 * 16
MAX_INLINE_SIGNAL_BYTES = 1 << 19
"""The largest flat-fading H_p, and x plus y, that the event loop processes: about 1 ms each."""
SYMBOL_COUNTER = Counter("hana_channel_symbols", "Complex symbols carried.")
SNR_HISTOGRAM = Histogram(
    "hana_channel_snr_db",
    "Each frame's measured power per transmit antenna over its measured noise.",
    buckets=(-21, -15, -9, -7.5, -4.5, -1.5, 1.5, 4.5, 7.5, 10.5, 13.5, 16.5, 19.5, 25, 35, 45, 65),
)
# A histogram with negative buckets exports no sum, and rate() needs a sum that never decreases.
SNR_MAGNITUDE_COUNTER = Counter(
    "hana_channel_snr_magnitude_db",
    "The sum of the absolute values that hana_channel_snr_db observed, by their sign.",
    ["sign"],
)
POSITIVE_SNR_SUM = SNR_MAGNITUDE_COUNTER.labels("positive")
NEGATIVE_SNR_SUM = SNR_MAGNITUDE_COUNTER.labels("negative")
ERROR_VARIANCE_HISTOGRAM = Histogram(
    "hana_channel_error_variance",
    "Each frame's measured variance of H_est - H_p.",
    buckets=(0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 1),
)


class ChannelService(Service):
    """The implementation of the service in hana/v1/channel.proto."""

    name = "channel"
    max_request_bytes = SYMBOL_BYTES * MAX_SYMBOLS + (1 << 20)

    def __init__(self, settings: ServiceSettings) -> None:
        super().__init__(settings)
        self.receiver_stub = receiver_pb2_grpc.ReceiverStub(self.downstream_connection)
        self.prepare_worker()  # the event loop's thread computes too

    def register_handlers(self, server: grpc.aio.Server) -> None:
        channel_pb2_grpc.add_ChannelServicer_to_server(self, server)

    def prepare_worker(self) -> None:
        torch.set_num_threads(1)  # here, because MKL keeps its count per thread

    def warm_up(self) -> None:
        Channel.draw([0], 0, 0).propagate(torch.ones(1, 16, 16, dtype=torch.complex64))

    async def Carry(self, _: object, context: Any) -> None:
        """Serve one stream: reply to `open` with the CSI, then to `frame` with the channel output.

        Args:
            context: The gRPC context, through which the stream is read and written.
        """
        async with self.rpc_handler.handle_call("Carry", context) as timeout_s:
            request = _ChannelRequest.from_message(await _read_stream_message(context, "open"))
            # A stream that waits for its frame reserves bytes, but no image capacity.
            with self.byte_limiter.reserve_capacity(request.size_bytes):
                with self.image_limiter.reserve_capacity(1):
                    channel = await self._run_work(request.draw_channel, request.is_small)
                opened = channel_pb2.Opened(csi=serialize_csi(channel.csi), seeds=channel.seeds)
                await context.write(channel_pb2.CarryResponse(opened=opened))
                # A short frame's noise is sampled while the transmitter encodes.
                noise = channel.noise(request.noise_columns) if request.noise_columns else None
                frame = await _read_stream_message(context, "frame")
            signal_bytes = _count_signal_bytes(frame, channel)
            is_small = request.is_small and signal_bytes <= MAX_INLINE_SIGNAL_BYTES
            with self.byte_limiter.reserve_capacity(request.size_bytes + signal_bytes):
                with self.image_limiter.reserve_capacity(len(channel.seeds)):
                    response = await self._transmit_frame(
                        channel, frame, noise, opened.csi, is_small, timeout_s
                    )
                await context.write(response)

    async def _run_work[T](self, work: Callable[[], T], is_small: bool) -> T:
        handler = self.rpc_handler
        return await (handler.run_inline(work) if is_small else handler.run_on_worker(work))

    async def _transmit_frame(
        self,
        channel: Channel,
        frame: channel_pb2.Frame,
        noise: Tensor | None,
        csi: common_pb2.Csi,
        is_small: bool,
        timeout_s: float,
    ) -> channel_pb2.CarryResponse:
        y, record_metrics = await self._run_work(
            partial(_propagate_frame, channel, frame, noise), is_small
        )
        response = channel_pb2.CarryResponse()
        carried = response.carried
        if channel.receiver_only_csi is not None:
            csi = serialize_csi(channel.receiver_only_csi)
        if frame.HasField("info"):
            receive_request = receiver_pb2.ReceiveRequest(y=y, csi=csi, info=frame.info)
            receive_call = self.receiver_stub.Receive(receive_request, timeout=timeout_s)
            try:
                await asyncio.sleep(0)  # sends the request, so the receiver decodes meanwhile
                await self._run_work(record_metrics, is_small)
                del record_metrics  # frees x and the noise
                carried.reception.CopyFrom(await receive_call)
            except grpc.RpcError as error:
                raise convert_rpc_error(error, self.downstream_label) from error
            finally:
                receive_call.cancel()
        else:
            await self._run_work(record_metrics, is_small)
        if frame.trace or not frame.HasField("info"):
            carried.y.CopyFrom(y)
            if channel.receiver_only_csi is not None:
                carried.receiver_csi.CopyFrom(csi)
        if frame.trace:
            carried.h_true.CopyFrom(serialize_array(channel.h_true.numpy()))
        return response


@dataclass(frozen=True)
class _ChannelRequest:
    """The channels that a stream requests, validated before any is sampled."""

    channel_settings: list[ChannelSettings]
    column_count: int | None
    size_bytes: int  # the memory that the channels will occupy
    is_small: bool  # whether the event loop samples the channels
    noise_columns: int  # the length of the noise to sample before the frame arrives, or 0

    @classmethod
    def from_message(cls, message: channel_pb2.Open) -> _ChannelRequest:
        require_range("the number of frames", len(message.channels), 1, MAX_BATCH)
        channel_settings = [deserialize_channel_settings(entry) for entry in message.channels]
        if len({settings.batch_key for settings in channel_settings}) > 1:
            raise InvalidInput(
                "the frames of one stream must have the same fading and CSI feedback, "
                "and may differ only in SNR, error variance and seed"
            )
        fading = channel_settings[0].fading
        block_count = 1
        gain_count = 0
        columns = message.columns if message.HasField("columns") else None
        if fading.is_ofdm:
            columns = validate_column_count(fading, columns)
            block_count = count_blocks(columns)
            gain_count = count_gains(fading, len(channel_settings), columns)
        entry_count = len(channel_settings) * block_count * fading.n_rx * fading.n_tx
        if entry_count > MAX_CSI_ENTRIES:
            raise TooLarge(
                f"CSI of {len(channel_settings) * block_count} matrices of "
                f"{fading.n_rx} x {fading.n_tx} is past the limit of {MAX_CSI_ENTRIES} entries; "
                "choose a smaller frame or array"
            )
        copy_count = MATRIX_COPIES * (1 if channel_settings[0].csi_at == "both" else 2)
        size_bytes = SYMBOL_BYTES * (copy_count * entry_count + gain_count)
        is_small = not fading.is_ofdm and entry_count <= MAX_INLINE_CSI_ENTRIES
        noise_bytes = SYMBOL_BYTES * len(channel_settings) * fading.n_rx * message.columns
        if is_small and 2 * noise_bytes <= MAX_INLINE_SIGNAL_BYTES:
            return cls(channel_settings, columns, size_bytes + noise_bytes, True, message.columns)
        return cls(channel_settings, columns, size_bytes, is_small, 0)

    def draw_channel(self) -> Channel:
        return Channel.from_settings(
            self.channel_settings[0],
            [draw_seed() if item.seed is None else item.seed for item in self.channel_settings],
            self.column_count,
            snr_db=[item.snr_db for item in self.channel_settings],
            error_variance=[item.error_variance for item in self.channel_settings],
        )


def _count_signal_bytes(frame: channel_pb2.Frame, channel: Channel) -> int:
    """Return the combined size of x and y, whose ratio is that of the antenna counts."""
    return int(frame.x.ByteSize() * (1 + channel.csi.n_rx / channel.csi.n_tx))


async def _read_stream_message(context: Any, step: str) -> Any:
    message = await context.read()
    if message is grpc.aio.EOF or message.WhichOneof("step") != step:
        raise InvalidInput(f"the stream's next message must be `{step}`")
    return getattr(message, step)


def _propagate_frame(
    channel: Channel, frame: channel_pb2.Frame, noise: Tensor | None
) -> tuple[common_pb2.Tensor, Callable[[], None]]:
    """Return y, and a function that records the frame's metrics.

    `noise` is reused if it has the frame's length, which `Open.columns` need not have stated.
    """
    x = deserialize_signals(frame.x, "x", channel.csi, channel.csi.n_tx)
    if noise is None or noise.shape[2] != x.shape[2]:
        noise = channel.noise(x.shape[2])
    y = serialize_array(channel.propagate(x, noise).numpy())
    return y, partial(_record_frame_metrics, channel, x, noise)


def _record_frame_metrics(channel: Channel, x: Tensor, noise: Tensor) -> None:
    snr = mean_power(x).clamp_min(1e-20) / mean_power(noise).clamp_min(1e-20)
    SYMBOL_COUNTER.inc(x.numel())
    for snr_db in (10 * snr.log10()).tolist():
        SNR_HISTOGRAM.observe(snr_db)
        if math.isfinite(snr_db):  # an overflow would stay in the sum until a restart
            (POSITIVE_SNR_SUM if snr_db >= 0 else NEGATIVE_SNR_SUM).inc(abs(snr_db))
    for variance in mean_power(channel.receiver_csi.h_est - channel.h_true).tolist():
        ERROR_VARIANCE_HISTOGRAM.observe(variance)
