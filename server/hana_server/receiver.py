"""The receiver service."""

import time
from typing import Any

import grpc

from hana.errors import Mismatch, TooLarge, UnknownModel
from hana.serialization import serialize_array
from hana.settings import MAX_SYMBOLS
from hana.v1 import common_pb2, receiver_pb2, receiver_pb2_grpc
from hana_channel.serialization import deserialize_signals
from hana_imaging.read import MAX_PIXELS
from hana_models.inference import decode_pixels
from hana_models.model_loader import get_served_codec
from hana_models.serialization import deserialize_frame_info
from hana_server.batching import MAX_BATCHES_IN_FLIGHT
from hana_server.codec_service import CodecService


class ReceiverService(CodecService):
    """The implementation of the Receiver service in hana/v1/receiver.proto."""

    name = "receiver"
    max_request_bytes = 8 * MAX_SYMBOLS + (32 << 20)
    max_queue_bytes = MAX_BATCHES_IN_FLIGHT * max_request_bytes
    """The most that one transmitter can have in flight."""

    def register_handlers(self, server: grpc.aio.Server) -> None:
        receiver_pb2_grpc.add_ReceiverServicer_to_server(self, server)

    async def Receive(self, request: receiver_pb2.ReceiveRequest, context: Any) -> Any:
        async with self.rpc_handler.handle_call("Receive", context):
            frame_count = request.y.shape[0] if request.y.shape else 1
            with self.reserve_capacity(frame_count, request.ByteSize()):
                return await self.rpc_handler.run_on_worker(lambda: self._decode_frames(request))

    def _decode_frames(self, request: receiver_pb2.ReceiveRequest) -> common_pb2.Reception:
        start_time = time.perf_counter()
        info = deserialize_frame_info(request.info, request.csi)
        pixel_count = len(info.csi.s) * info.width * info.height
        if pixel_count > MAX_PIXELS:
            raise TooLarge(
                f"the frames of one call may hold at most {MAX_PIXELS} pixels, not {pixel_count}"
            )
        try:
            codec = get_served_codec(self.codecs, info.model)
        except UnknownModel as error:
            raise Mismatch(f"the receiver lacks the transmitter's weights: {error}") from error
        plan = codec.plan_from_info(info)
        y = deserialize_signals(request.y, "y", info.csi, plan.request.n_rx, plan.layout.columns)
        pixels, outage = decode_pixels(codec, y, info.csi, plan)
        return common_pb2.Reception(
            pixels=serialize_array(pixels.numpy()),
            outage=outage.tolist(),
            decode_ms=1000 * (time.perf_counter() - start_time),
        )
