from hana.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CarryRequest(_message.Message):
    __slots__ = ("open", "frame")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    open: Open
    frame: Frame
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., frame: _Optional[_Union[Frame, _Mapping]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("channels", "columns")
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    channels: _containers.RepeatedCompositeFieldContainer[_common_pb2.ChannelSettings]
    columns: int
    def __init__(self, channels: _Optional[_Iterable[_Union[_common_pb2.ChannelSettings, _Mapping]]] = ..., columns: _Optional[int] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("x", "info", "trace")
    X_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    x: _common_pb2.Tensor
    info: _common_pb2.FrameInfo
    trace: bool
    def __init__(self, x: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., info: _Optional[_Union[_common_pb2.FrameInfo, _Mapping]] = ..., trace: _Optional[bool] = ...) -> None: ...

class CarryResponse(_message.Message):
    __slots__ = ("opened", "carried")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    opened: Opened
    carried: Carried
    def __init__(self, opened: _Optional[_Union[Opened, _Mapping]] = ..., carried: _Optional[_Union[Carried, _Mapping]] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("csi", "seeds")
    CSI_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    csi: _common_pb2.Csi
    seeds: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, csi: _Optional[_Union[_common_pb2.Csi, _Mapping]] = ..., seeds: _Optional[_Iterable[int]] = ...) -> None: ...

class Carried(_message.Message):
    __slots__ = ("reception", "y", "h_true", "receiver_csi")
    RECEPTION_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    H_TRUE_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_CSI_FIELD_NUMBER: _ClassVar[int]
    reception: _common_pb2.Reception
    y: _common_pb2.Tensor
    h_true: _common_pb2.Tensor
    receiver_csi: _common_pb2.Csi
    def __init__(self, reception: _Optional[_Union[_common_pb2.Reception, _Mapping]] = ..., y: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., h_true: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., receiver_csi: _Optional[_Union[_common_pb2.Csi, _Mapping]] = ...) -> None: ...
