from hana.v1 import common_pb2 as _common_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReceiveRequest(_message.Message):
    __slots__ = ("y", "csi", "info")
    Y_FIELD_NUMBER: _ClassVar[int]
    CSI_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    y: _common_pb2.Tensor
    csi: _common_pb2.Csi
    info: _common_pb2.FrameInfo
    def __init__(self, y: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., csi: _Optional[_Union[_common_pb2.Csi, _Mapping]] = ..., info: _Optional[_Union[_common_pb2.FrameInfo, _Mapping]] = ...) -> None: ...
