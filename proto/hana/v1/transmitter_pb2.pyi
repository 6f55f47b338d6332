from hana.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SendRequest(_message.Message):
    __slots__ = ("image", "channel", "model", "ratio", "pilots", "trace", "modulation", "code_rate")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    PILOTS_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    MODULATION_FIELD_NUMBER: _ClassVar[int]
    CODE_RATE_FIELD_NUMBER: _ClassVar[int]
    image: bytes
    channel: _common_pb2.ChannelSettings
    model: str
    ratio: float
    pilots: int
    trace: bool
    modulation: str
    code_rate: float
    def __init__(self, image: _Optional[bytes] = ..., channel: _Optional[_Union[_common_pb2.ChannelSettings, _Mapping]] = ..., model: _Optional[str] = ..., ratio: _Optional[float] = ..., pilots: _Optional[int] = ..., trace: _Optional[bool] = ..., modulation: _Optional[str] = ..., code_rate: _Optional[float] = ...) -> None: ...

class SendResponse(_message.Message):
    __slots__ = ("pixels", "info", "seed", "psnr_db", "symbols", "pilots", "tiled", "outage", "encode_ms", "decode_ms", "trace", "power", "papr_db", "n_tx", "n_rx")
    class TraceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PSNR_DB_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    PILOTS_FIELD_NUMBER: _ClassVar[int]
    TILED_FIELD_NUMBER: _ClassVar[int]
    OUTAGE_FIELD_NUMBER: _ClassVar[int]
    ENCODE_MS_FIELD_NUMBER: _ClassVar[int]
    DECODE_MS_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    POWER_FIELD_NUMBER: _ClassVar[int]
    PAPR_DB_FIELD_NUMBER: _ClassVar[int]
    N_TX_FIELD_NUMBER: _ClassVar[int]
    N_RX_FIELD_NUMBER: _ClassVar[int]
    pixels: _common_pb2.Tensor
    info: _common_pb2.FrameInfo
    seed: int
    psnr_db: float
    symbols: int
    pilots: int
    tiled: bool
    outage: bool
    encode_ms: float
    decode_ms: float
    trace: _containers.MessageMap[str, _common_pb2.Tensor]
    power: float
    papr_db: float
    n_tx: int
    n_rx: int
    def __init__(self, pixels: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., info: _Optional[_Union[_common_pb2.FrameInfo, _Mapping]] = ..., seed: _Optional[int] = ..., psnr_db: _Optional[float] = ..., symbols: _Optional[int] = ..., pilots: _Optional[int] = ..., tiled: _Optional[bool] = ..., outage: _Optional[bool] = ..., encode_ms: _Optional[float] = ..., decode_ms: _Optional[float] = ..., trace: _Optional[_Mapping[str, _common_pb2.Tensor]] = ..., power: _Optional[float] = ..., papr_db: _Optional[float] = ..., n_tx: _Optional[int] = ..., n_rx: _Optional[int] = ...) -> None: ...

class SendBatchRequest(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[SendRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[SendRequest, _Mapping]]] = ...) -> None: ...

class SendBatchResponse(_message.Message):
    __slots__ = ("outcomes",)
    class Outcome(_message.Message):
        __slots__ = ("status", "error", "response")
        STATUS_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        RESPONSE_FIELD_NUMBER: _ClassVar[int]
        status: str
        error: str
        response: SendResponse
        def __init__(self, status: _Optional[str] = ..., error: _Optional[str] = ..., response: _Optional[_Union[SendResponse, _Mapping]] = ...) -> None: ...
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[SendBatchResponse.Outcome]
    def __init__(self, outcomes: _Optional[_Iterable[_Union[SendBatchResponse.Outcome, _Mapping]]] = ...) -> None: ...

class CheckRequest(_message.Message):
    __slots__ = ("width", "height", "requests")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    requests: _containers.RepeatedCompositeFieldContainer[SendRequest]
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ..., requests: _Optional[_Iterable[_Union[SendRequest, _Mapping]]] = ...) -> None: ...

class CheckResponse(_message.Message):
    __slots__ = ("refusals",)
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    refusals: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusals: _Optional[_Iterable[str]] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("version", "device", "models", "limits")
    class Weights(_message.Message):
        __slots__ = ("name", "dataset", "parameters", "fingerprint")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DATASET_FIELD_NUMBER: _ClassVar[int]
        PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
        name: str
        dataset: str
        parameters: int
        fingerprint: str
        def __init__(self, name: _Optional[str] = ..., dataset: _Optional[str] = ..., parameters: _Optional[int] = ..., fingerprint: _Optional[str] = ...) -> None: ...
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    models: _containers.RepeatedCompositeFieldContainer[InfoResponse.Weights]
    limits: _containers.ScalarMap[str, int]
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., models: _Optional[_Iterable[_Union[InfoResponse.Weights, _Mapping]]] = ..., limits: _Optional[_Mapping[str, int]] = ...) -> None: ...
