"""Protobuf serialization of `FrameInfo`. Its CSI feedback is a separate message."""

from hana.serialization import deserialize_codec_settings
from hana.v1 import common_pb2
from hana_channel.serialization import deserialize_csi
from hana_imaging.read import validate_image_size
from hana_models.transmission_config import FrameInfo


def serialize_frame_info(info: FrameInfo) -> common_pb2.FrameInfo:
    """Convert a frame description to a message.

    Args:
        info: The description. Its `csi` is omitted.
    """
    return common_pb2.FrameInfo(
        model=info.model,
        weights=info.weights,
        fingerprint=info.fingerprint,
        width=info.width,
        height=info.height,
        ratio=info.ratio,
        pilots=info.pilots,
        frame_revision=info.frame_revision,
        modulation=info.modulation,
        code_rate=info.code_rate,
    )


def deserialize_frame_info(message: common_pb2.FrameInfo, csi: common_pb2.Csi) -> FrameInfo:
    """Validate two messages, and convert them to a frame description.

    Args:
        message: The result of `serialize_frame_info`.
        csi: The frames' CSI feedback.
    """
    settings = deserialize_codec_settings(message)
    validate_image_size(message.width, message.height)
    return FrameInfo(
        model=settings.model,
        weights=message.weights,
        fingerprint=message.fingerprint,
        height=message.height,
        width=message.width,
        ratio=settings.ratio,
        pilots=settings.pilots,
        csi=deserialize_csi(csi),
        frame_revision=message.frame_revision or 1,
        modulation=settings.modulation,
        code_rate=settings.code_rate,
    )
