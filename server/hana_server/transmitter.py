"""The transmitter service, which validates and decodes images and transmits them in batches."""

import asyncio
import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from itertools import batched, starmap
from typing import Any

import grpc

from hana.errors import HanaError
from hana.serialization import deserialize_channel_settings, deserialize_codec_settings
from hana.service.rpc_handler import CapacityLimiter, convert_to_hana_error
from hana.service.server import ServiceSettings
from hana.settings import MAX_BATCH, MAX_SYMBOLS, ChannelSettings, require_range
from hana.v1 import transmitter_pb2, transmitter_pb2_grpc
from hana_imaging.files import MAX_FILE_BYTES
from hana_imaging.read import MAX_PIXELS, MAX_SIDE_LENGTH, decode_image, validate_image_size
from hana_models.codec import Codec
from hana_models.inference import plan_for_channel
from hana_models.model_loader import get_served_codec
from hana_models.transmission_config import TransmissionConfig
from hana_server.batching import Batcher
from hana_server.codec_service import CodecService
from hana_server.metrics import initialize_metric_series, record_image_status
from hana_server.pipeline import TransmissionJob, TransmissionPipeline

MAX_QUEUE_PIXELS = 2 * MAX_PIXELS
"""The queue's pixel limit: one image of the maximum size in flight, and one being decoded."""
MIN_BYTES_PER_DECODE_TASK = 1 << 18
"""Smaller files share a thread, since Python code, which holds the GIL, dominates their cost."""
AdmissionResult = tuple[TransmissionJob, ExitStack] | HanaError
"""A job with its queue reservation, or the error that rejected the request."""


class TransmitterService(CodecService):
    """The implementation of the Transmitter service in hana/v1/transmitter.proto."""

    name = "transmitter"
    max_request_bytes = MAX_FILE_BYTES + (1 << 20)
    max_queue_bytes = 2 * MAX_FILE_BYTES

    def __init__(self, settings: ServiceSettings) -> None:
        super().__init__(settings)
        self.pixel_limiter = CapacityLimiter(self.name, "pixels", MAX_QUEUE_PIXELS)
        self.decode_executor = ThreadPoolExecutor(max(2, self.thread_count), "read")
        for name in self.codecs:
            initialize_metric_series(name)
        self.batcher = Batcher(
            TransmissionPipeline(
                self.downstream_connection, self.downstream_label, self.rpc_handler
            ).transmit_batch
        )

    def register_handlers(self, server: grpc.aio.Server) -> None:
        transmitter_pb2_grpc.add_TransmitterServicer_to_server(self, server)

    async def Send(self, request: transmitter_pb2.SendRequest, context: Any) -> Any:
        async with self.rpc_handler.handle_call("Send", context):
            [outcome] = await self._send_requests([request])
            if isinstance(outcome, HanaError):
                raise outcome
            return outcome

    async def SendBatch(self, request: transmitter_pb2.SendBatchRequest, context: Any) -> Any:
        async with self.rpc_handler.handle_call("SendBatch", context):
            require_range("the number of images", len(request.requests), 1, MAX_BATCH)
            response = transmitter_pb2.SendBatchResponse()
            for outcome in await self._send_requests(list(request.requests)):
                if isinstance(outcome, HanaError):
                    response.outcomes.add(status=outcome.status, error=str(outcome))
                else:
                    response.outcomes.add(status="OK", response=outcome)
            return response

    async def Check(self, request: transmitter_pb2.CheckRequest, context: Any) -> Any:
        async with self.rpc_handler.handle_call("Check", context):
            require_range("the number of requests", len(request.requests), 0, MAX_BATCH)
            size = request.height, request.width
            error_messages = (
                self._get_validation_error(send_request, *size) for send_request in request.requests
            )
            return transmitter_pb2.CheckResponse(
                refusals=await asyncio.to_thread(list, error_messages)
            )

    async def Info(self, _: object, context: Any) -> Any:
        async with self.rpc_handler.handle_call("Info", context):
            return transmitter_pb2.InfoResponse(
                version=version("hana-jscc"),
                device=str(self.device),
                models=await asyncio.to_thread(self._list_model_summaries),
                limits={
                    "file_bytes": MAX_FILE_BYTES,
                    "pixels": MAX_PIXELS,
                    "side": MAX_SIDE_LENGTH,
                    "symbols": MAX_SYMBOLS,
                    "queue": self.image_limiter.limit,
                },
            )

    def _list_model_summaries(self) -> list[dict[str, Any]]:
        return [summary for codec in self.codecs.values() for summary in codec.describe_weights()]

    async def _send_requests(
        self, requests: list[transmitter_pb2.SendRequest]
    ) -> list[transmitter_pb2.SendResponse | HanaError]:
        admissions = await self._decode_requests(requests)
        accepted = [admission for admission in admissions if not isinstance(admission, HanaError)]
        pending = [
            self.batcher.submit(job.batch_key, job, job.max_batch_size, reservation.close)
            for job, reservation in accepted
        ]
        responses = iter(await asyncio.gather(*pending))
        outcomes = [
            admission if isinstance(admission, HanaError) else next(responses)
            for admission in admissions
        ]
        for outcome in outcomes:
            record_image_status(outcome.status if isinstance(outcome, HanaError) else "OK")
        return outcomes

    async def _decode_requests(
        self, requests: list[transmitter_pb2.SendRequest]
    ) -> list[AdmissionResult]:
        """Reserve capacity for `requests`, and decode them on up to `thread_count` threads."""
        size_bytes = sum(request.ByteSize() for request in requests)
        task_count = max(1, min(size_bytes // MIN_BYTES_PER_DECODE_TASK, self.thread_count))
        reserved_requests = [(request, self._reserve_request(request)) for request in requests]
        groups = batched(reserved_requests, math.ceil(len(requests) / task_count), strict=False)
        tasks: dict[Future[list[AdmissionResult]], Any] = {
            self.decode_executor.submit(list, starmap(self._decode_request, group)): group
            for group in groups
        }

        def release_reservations(task: Future[list[AdmissionResult]]) -> None:
            for _, reservation in tasks[task]:
                if isinstance(reservation, ExitStack):
                    reservation.close()

        try:
            return [admission for task in tasks for admission in await asyncio.wrap_future(task)]
        except asyncio.CancelledError:
            for task in tasks:  # a running task keeps its reservations until it ends
                task.cancel()
                task.add_done_callback(release_reservations)
            raise

    def _reserve_request(self, request: transmitter_pb2.SendRequest) -> ExitStack | HanaError:
        try:
            reservation = ExitStack()
            reservation.enter_context(self.reserve_capacity(1, request.ByteSize()))
            return reservation
        except HanaError as error:
            return error

    def _decode_request(
        self, request: transmitter_pb2.SendRequest, reservation: ExitStack | HanaError
    ) -> AdmissionResult:
        if isinstance(reservation, HanaError):
            return reservation
        try:
            planned_requests = []

            def admit_image(width: int, height: int) -> None:
                planned_requests.append(self._plan_request(request, height, width))
                reservation.enter_context(self.pixel_limiter.reserve_capacity(width * height))

            pixels = decode_image(request.image, admit_image)
            codec, plan, settings = planned_requests[0]
            job = TransmissionJob(pixels, codec, plan, settings, request.channel, request.trace)
            return job, reservation
        except Exception as error:
            reservation.close()
            return convert_to_hana_error(error)

    def _plan_request(
        self, request: transmitter_pb2.SendRequest, height: int, width: int
    ) -> tuple[Codec, TransmissionConfig, ChannelSettings]:
        """Validate a request's settings for an image size, and plan it. This may load weights."""
        codec_settings = deserialize_codec_settings(request)
        settings = deserialize_channel_settings(request.channel)
        codec = get_served_codec(self.codecs, codec_settings.model)
        settings, plan = plan_for_channel(codec, height, width, settings, codec_settings)
        # The channel service does not know a model's default array size, so set it explicitly.
        request.channel.fading.n_tx = settings.fading.n_tx
        request.channel.fading.n_rx = settings.fading.n_rx
        return codec, plan, settings

    def _get_validation_error(
        self, request: transmitter_pb2.SendRequest, height: int, width: int
    ) -> str:
        try:
            validate_image_size(width, height)
            self._plan_request(request, height, width)
        except HanaError as error:
            return str(error)
        return ""
