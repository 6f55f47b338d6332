"""The transmitter's side of one batch: get the CSI, encode, transmit and compute the PSNR."""

import asyncio
import math
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import torch

from hana.errors import Unavailable
from hana.serialization import build_wildcard_shape, deserialize_array, serialize_array
from hana.service.client import convert_rpc_error
from hana.service.rpc_handler import RpcHandler
from hana.settings import BLOCK_COLUMNS, MAX_BATCH, MAX_CSI_ENTRIES, MAX_SYMBOLS, ChannelSettings
from hana.v1 import channel_pb2, channel_pb2_grpc, common_pb2
from hana.v1.transmitter_pb2 import SendResponse
from hana_channel.mimo import Csi, mean_power, papr_db
from hana_channel.serialization import deserialize_csi
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import Pixels
from hana_models.codec import Codec
from hana_models.inference import encode_pixels, get_batch_size
from hana_models.serialization import serialize_frame_info
from hana_models.transmission_config import TransmissionConfig
from hana_server.metrics import record_image_quality

MAX_OFDM_FRAMES = 32
"""The maximum OFDM batch size. Each frame blocks the channel service for about 15 ms."""
MAX_INLINE_SCORING_PIXELS = 256 * 256
"""The maximum pixels scored on the event loop: about 0.2 ms, the cost of a thread handoff."""


@dataclass(frozen=True)
class TransmissionJob:
    """A decoded image with its validated settings, ready for batching."""

    pixels: Pixels
    codec: Codec
    plan: TransmissionConfig
    settings: ChannelSettings
    channel_message: common_pb2.ChannelSettings
    has_trace: bool

    @property
    def batch_key(self) -> Hashable:
        """The key that all jobs of a batch must share."""
        return self.plan, self.settings.batch_key, self.has_trace

    @property
    def max_batch_size(self) -> int:
        """The largest batch that fits the cache and a call's limits on symbols and CSI entries."""
        layout = self.plan.layout
        fading = self.settings.fading
        block_count = math.ceil(layout.columns / BLOCK_COLUMNS) if fading.is_ofdm else 1
        limit = min(
            MAX_SYMBOLS // (layout.columns * max(fading.n_tx, fading.n_rx)),
            MAX_CSI_ENTRIES // (block_count * fading.n_tx * fading.n_rx),
            get_batch_size(layout.height, layout.width, self.codec.device),
            MAX_OFDM_FRAMES if fading.is_ofdm else MAX_BATCH,
        )
        return max(limit, 1)


class TransmissionPipeline:
    """The client of the channel service, which opens one `Carry` stream per batch.

    Args:
        connection: The connection to the channel service.
        downstream_label: The channel service's name and address, for error messages.
        rpc_handler: The transmitter's handler, which provides the worker thread and the timeout.
    """

    def __init__(self, connection: Any, downstream_label: str, rpc_handler: RpcHandler) -> None:
        self.stub = channel_pb2_grpc.ChannelStub(connection)
        self.downstream_label = downstream_label
        self.rpc_handler = rpc_handler

    async def transmit_batch(self, jobs: list[TransmissionJob]) -> list[SendResponse]:
        """Open the channels, encode for their CSI, send the frames, and score the received images.

        The downstream services see a cancellation once the deadlines of all callers have passed.

        Args:
            jobs: Jobs with equal `batch_key`.

        Returns:
            One response per job, in order.
        """
        stream = self.stub.Carry(timeout=self.rpc_handler.timeout_s)
        try:
            open_message = channel_pb2.Open(
                channels=[job.channel_message for job in jobs], columns=jobs[0].plan.layout.columns
            )
            opened = (
                await self._exchange_messages(stream, channel_pb2.CarryRequest(open=open_message))
            ).opened
            csi = deserialize_csi(opened.csi)
            frame, measurements = await self.rpc_handler.run_on_worker(
                lambda: _encode_batch(jobs, csi)
            )
            carried = (
                await self._exchange_messages(stream, channel_pb2.CarryRequest(frame=frame))
            ).carried
            if len(jobs) * frame.info.width * frame.info.height <= MAX_INLINE_SCORING_PIXELS:
                responses = _build_responses(jobs, frame, carried, csi)
            else:
                responses = await asyncio.to_thread(_build_responses, jobs, frame, carried, csi)
            await stream.code()  # let the channel's call end with OK instead of CANCELLED
        finally:
            stream.cancel()
        for response, seed, measurement in zip(responses, opened.seeds, measurements, strict=True):
            response.MergeFrom(measurement)
            response.seed = seed
        return responses

    async def _exchange_messages(self, stream: Any, request: channel_pb2.CarryRequest) -> Any:
        try:
            # A write to a stream that has failed has no details; the next read raises its status.
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                await stream.write(request)
            response = await stream.read()
        except grpc.RpcError as error:
            raise convert_rpc_error(error, self.downstream_label) from error
        if response is grpc.aio.EOF:
            raise Unavailable(f"{self.downstream_label} closed the stream early")
        return response


def _encode_batch(
    jobs: list[TransmissionJob], csi: Csi
) -> tuple[channel_pb2.Frame, list[SendResponse]]:
    """Return the frame message, and partial responses with the transmitter's measurements."""
    start_time = time.perf_counter()
    first_job = jobs[0]
    x, info = encode_pixels(
        first_job.codec, torch.from_numpy(_stack_pixels(jobs)), csi, first_job.plan
    )
    frame = channel_pb2.Frame(
        x=serialize_array(x.numpy()), info=serialize_frame_info(info), trace=first_job.has_trace
    )
    encode_ms = 1000 * (time.perf_counter() - start_time) / len(jobs)
    measurements = zip(info.pilot_columns, mean_power(x).tolist(), papr_db(x).tolist(), strict=True)
    return frame, [
        SendResponse(pilots=pilots, power=power, papr_db=peak_db, encode_ms=encode_ms)
        for pilots, power, peak_db in measurements
    ]


def _stack_pixels(jobs: list[TransmissionJob]) -> Pixels:
    return jobs[0].pixels[None] if len(jobs) == 1 else np.stack([job.pixels for job in jobs])


def _build_responses(
    jobs: list[TransmissionJob], frame: channel_pb2.Frame, carried: channel_pb2.Carried, csi: Csi
) -> list[SendResponse]:
    originals = _stack_pixels(jobs)
    reception = carried.reception
    plan = jobs[0].plan
    received = deserialize_array(reception.pixels, "pixels", np.uint8, originals.shape)
    trace_messages = (
        {"tx": frame.x, "rx": carried.y, "h_true": carried.h_true} if frame.trace else {}
    )
    trace = {
        name: deserialize_array(message, name, np.complex64, build_wildcard_shape(message, 3, 4))
        for name, message in trace_messages.items()
    }
    if carried.HasField("receiver_csi"):
        csi = deserialize_csi(carried.receiver_csi)
    trace |= {name: getattr(csi, name).numpy() for name in ("h_est", "u", "v") if frame.trace}
    responses = []
    for index, psnr_db in enumerate(compute_psnr_db(originals, received).tolist()):
        record_image_quality(
            frame.info.model, jobs[index].settings, psnr_db, reception.outage[index]
        )
        response = SendResponse(
            pixels=serialize_array(received[index]),
            info=frame.info,
            psnr_db=psnr_db,
            n_tx=csi.n_tx,
            n_rx=csi.n_rx,
            symbols=csi.stream_count * plan.layout.columns,
            tiled=plan.is_tiled,
            outage=reception.outage[index],
            decode_ms=reception.decode_ms / len(jobs),
            trace={name: serialize_array(array[index]) for name, array in trace.items()},
        )
        responses.append(response)
    return responses
