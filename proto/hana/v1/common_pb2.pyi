from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DTYPE_UNSPECIFIED: _ClassVar[Tensor.Dtype]
        DTYPE_FLOAT32: _ClassVar[Tensor.Dtype]
        DTYPE_COMPLEX64: _ClassVar[Tensor.Dtype]
        DTYPE_UINT8: _ClassVar[Tensor.Dtype]
    DTYPE_UNSPECIFIED: Tensor.Dtype
    DTYPE_FLOAT32: Tensor.Dtype
    DTYPE_COMPLEX64: Tensor.Dtype
    DTYPE_UINT8: Tensor.Dtype
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: Tensor.Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[_Union[Tensor.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Fading(_message.Message):
    __slots__ = ("n_tx", "n_rx", "rician_k", "tx_correlation", "rx_correlation", "matrix", "model", "delay_spread_ns", "speed_kmh", "carrier_ghz")
    N_TX_FIELD_NUMBER: _ClassVar[int]
    N_RX_FIELD_NUMBER: _ClassVar[int]
    RICIAN_K_FIELD_NUMBER: _ClassVar[int]
    TX_CORRELATION_FIELD_NUMBER: _ClassVar[int]
    RX_CORRELATION_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DELAY_SPREAD_NS_FIELD_NUMBER: _ClassVar[int]
    SPEED_KMH_FIELD_NUMBER: _ClassVar[int]
    CARRIER_GHZ_FIELD_NUMBER: _ClassVar[int]
    n_tx: int
    n_rx: int
    rician_k: float
    tx_correlation: float
    rx_correlation: float
    matrix: Tensor
    model: str
    delay_spread_ns: float
    speed_kmh: float
    carrier_ghz: float
    def __init__(self, n_tx: _Optional[int] = ..., n_rx: _Optional[int] = ..., rician_k: _Optional[float] = ..., tx_correlation: _Optional[float] = ..., rx_correlation: _Optional[float] = ..., matrix: _Optional[_Union[Tensor, _Mapping]] = ..., model: _Optional[str] = ..., delay_spread_ns: _Optional[float] = ..., speed_kmh: _Optional[float] = ..., carrier_ghz: _Optional[float] = ...) -> None: ...

class ChannelSettings(_message.Message):
    __slots__ = ("snr_db", "error_variance", "seed", "fading", "assumed_snr_db", "assumed_error_variance", "no_csi", "csi_delay_ms", "feedback_bits", "clip_db", "csi_at")
    SNR_DB_FIELD_NUMBER: _ClassVar[int]
    ERROR_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FADING_FIELD_NUMBER: _ClassVar[int]
    ASSUMED_SNR_DB_FIELD_NUMBER: _ClassVar[int]
    ASSUMED_ERROR_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    NO_CSI_FIELD_NUMBER: _ClassVar[int]
    CSI_DELAY_MS_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_BITS_FIELD_NUMBER: _ClassVar[int]
    CLIP_DB_FIELD_NUMBER: _ClassVar[int]
    CSI_AT_FIELD_NUMBER: _ClassVar[int]
    snr_db: float
    error_variance: float
    seed: int
    fading: Fading
    assumed_snr_db: float
    assumed_error_variance: float
    no_csi: bool
    csi_delay_ms: float
    feedback_bits: int
    clip_db: float
    csi_at: str
    def __init__(self, snr_db: _Optional[float] = ..., error_variance: _Optional[float] = ..., seed: _Optional[int] = ..., fading: _Optional[_Union[Fading, _Mapping]] = ..., assumed_snr_db: _Optional[float] = ..., assumed_error_variance: _Optional[float] = ..., no_csi: _Optional[bool] = ..., csi_delay_ms: _Optional[float] = ..., feedback_bits: _Optional[int] = ..., clip_db: _Optional[float] = ..., csi_at: _Optional[str] = ...) -> None: ...

class Csi(_message.Message):
    __slots__ = ("h_est", "u", "s", "v", "noise_variance", "error_variance", "variation_variance", "csi_at")
    H_EST_FIELD_NUMBER: _ClassVar[int]
    U_FIELD_NUMBER: _ClassVar[int]
    S_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    NOISE_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    ERROR_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    VARIATION_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    CSI_AT_FIELD_NUMBER: _ClassVar[int]
    h_est: Tensor
    u: Tensor
    s: Tensor
    v: Tensor
    noise_variance: Tensor
    error_variance: Tensor
    variation_variance: Tensor
    csi_at: str
    def __init__(self, h_est: _Optional[_Union[Tensor, _Mapping]] = ..., u: _Optional[_Union[Tensor, _Mapping]] = ..., s: _Optional[_Union[Tensor, _Mapping]] = ..., v: _Optional[_Union[Tensor, _Mapping]] = ..., noise_variance: _Optional[_Union[Tensor, _Mapping]] = ..., error_variance: _Optional[_Union[Tensor, _Mapping]] = ..., variation_variance: _Optional[_Union[Tensor, _Mapping]] = ..., csi_at: _Optional[str] = ...) -> None: ...

class FrameInfo(_message.Message):
    __slots__ = ("model", "weights", "fingerprint", "width", "height", "ratio", "pilots", "frame_revision", "modulation", "code_rate")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    PILOTS_FIELD_NUMBER: _ClassVar[int]
    FRAME_REVISION_FIELD_NUMBER: _ClassVar[int]
    MODULATION_FIELD_NUMBER: _ClassVar[int]
    CODE_RATE_FIELD_NUMBER: _ClassVar[int]
    model: str
    weights: str
    fingerprint: str
    width: int
    height: int
    ratio: float
    pilots: int
    frame_revision: int
    modulation: str
    code_rate: float
    def __init__(self, model: _Optional[str] = ..., weights: _Optional[str] = ..., fingerprint: _Optional[str] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., ratio: _Optional[float] = ..., pilots: _Optional[int] = ..., frame_revision: _Optional[int] = ..., modulation: _Optional[str] = ..., code_rate: _Optional[float] = ...) -> None: ...

class Reception(_message.Message):
    __slots__ = ("pixels", "outage", "decode_ms")
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    OUTAGE_FIELD_NUMBER: _ClassVar[int]
    DECODE_MS_FIELD_NUMBER: _ClassVar[int]
    pixels: Tensor
    outage: _containers.RepeatedScalarFieldContainer[bool]
    decode_ms: float
    def __init__(self, pixels: _Optional[_Union[Tensor, _Mapping]] = ..., outage: _Optional[_Iterable[bool]] = ..., decode_ms: _Optional[float] = ...) -> None: ...
