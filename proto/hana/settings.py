"""The settings of one transmission, validated on construction."""

import hashlib
import logging
import math
import secrets
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hana.errors import InvalidInput, TooLarge

if TYPE_CHECKING:
    import numpy as np

DEFAULT_MODEL = "hana-plus"
REFERENCE_SNR_DB = (-6.0, 0.0, 6.0, 12.0, 18.0)
REFERENCE_ERROR_VARIANCES = (0.01, 0.055, 0.1)
SNR_RANGE_DB = (-40, 100)
ERROR_VARIANCE_RANGE = (0, 100)
MODULATION_BITS = {"qpsk": 2, "16qam": 4, "64qam": 6, "256qam": 8, "1024qam": 10, "4096qam": 12}
"""The coded bits per symbol of each modulation."""
CODE_RATE_RANGE = (0.01, 0.93)
"""The LDPC code repeats bits below 1/5, and 5G's highest rate is 948/1024."""
MAX_SEED = 2**63 - 1
MAX_ANTENNAS = 64
MAX_SYMBOLS = 1 << 23
"""The maximum complex entries in one call's frames, at either array: 64 MiB of complex64."""
MAX_MAGNITUDE = 1e8
"""The maximum magnitude of a tensor entry, so that sums of squares do not overflow float32."""
MAX_BATCH = 256
"""The maximum number of images in one call, and of frames in one stream."""
SEED_BITS = 53
"""The width of a generated seed, which JSON parsers that use doubles represent exactly."""
MAX_CSI_ENTRIES = MAX_BATCH * MAX_ANTENNAS**2
"""The maximum entries of H_est over all frames and blocks of one call: 8 MiB of complex64."""
BLOCK_COLUMNS = 12 * 14
"""The channel uses per CSI block under OFDM: a resource block's 12 subcarriers x 14 symbols."""
FADING_MODELS = (
    "rayleigh",
    "awgn",
    *(f"{family}-{profile}" for family in ("tdl", "cdl") for profile in "abcde"),
)
MOBILITY_FIELDS = ("delay_spread_ns", "speed_kmh", "carrier_ghz")
"""The fields of Fading that only the TDL and CDL models use."""
CSI_LOCATIONS = ("both", "receiver")
"""The values of `csi_at`: the ends of the link that hold H_est."""


def require_type(name: str, value: object, expected_type: Any, description: str) -> None:
    """Raise InvalidInput unless a value has the expected type.

    Args:
        name: The parameter's name, for the error message.
        value: The value to validate. A bool is accepted only if `expected_type` is `bool`.
        expected_type: A type or a union of types.
        description: The expected type in words, such as 'a path'.
    """
    if not isinstance(value, expected_type) or (
        isinstance(value, bool) and expected_type is not bool
    ):
        raise InvalidInput(f"{name} must be {description}, not {value!r:.40}")


def require_range(name: str, value: float, low: float, high: float) -> None:
    """Raise InvalidInput unless a value is a real number in [low, high].

    Args:
        name: The parameter's name, for the error message.
        value: The value to validate. NaN is rejected.
        low: The inclusive minimum.
        high: The inclusive maximum.
    """
    require_type(name, value, Real, "a number")
    if not low <= value <= high:
        bounds = " and ".join(str(bound).removesuffix(".0") for bound in (low, high))
        raise InvalidInput(f"{name} must be between {bounds}, not {value}")


def validate_csi_location(csi_at: object) -> None:
    """Raise InvalidInput unless a value is one of CSI_LOCATIONS.

    Args:
        csi_at: The value to validate.
    """
    if not isinstance(csi_at, str) or csi_at not in CSI_LOCATIONS:
        raise InvalidInput(f"csi_at must be {' or '.join(CSI_LOCATIONS)}, not {csi_at!r:.40}")


def require_frame_fits(antennas: int, columns: int) -> None:
    """Raise TooLarge if a frame has more than MAX_SYMBOLS entries.

    Args:
        antennas: The number of antennas.
        columns: The number of channel uses.
    """
    if antennas * columns > MAX_SYMBOLS:
        raise TooLarge(
            f"a frame of {antennas} x {columns} symbols is past the limit of {MAX_SYMBOLS}; "
            "choose a lower ratio or a smaller image"
        )


def resolve_error_variance(sigma_e: float | None, sigma_e2: float | None) -> float:
    """Return the channel estimation error variance σe², or 0 if both arguments are None.

    Args:
        sigma_e: The error's standard deviation.
        sigma_e2: The error's variance. At most one of the two may be given.
    """
    if sigma_e is None:
        return 0.0 if sigma_e2 is None else sigma_e2
    if sigma_e2 is not None:
        raise InvalidInput(f"give sigma_e ({sigma_e}) or sigma_e2 ({sigma_e2}), not both")
    require_range("the estimation error deviation", sigma_e, 0, 10)
    return float(sigma_e) ** 2


def draw_seed() -> int:
    """Return a random seed of SEED_BITS bits."""
    return secrets.randbits(SEED_BITS)


def derive_seed(seed: int, index: int) -> int:
    """Derive the seed of one image in a sequence.

    Args:
        seed: The sequence's seed, which is also that of image 0.
        index: The image's index.
    """
    if index == 0:
        return seed
    digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> (64 - SEED_BITS)


def get_panel_shape(antennas: int) -> tuple[int, int, int]:
    """Return the rows, columns and polarisations of a CDL antenna panel.

    The panel is as square as possible, with at least as many columns as rows.

    Args:
        antennas: The number of antennas.
    """
    polarisations = 1 if antennas % 2 else 2
    element_count = antennas // polarisations
    rows = max(n for n in range(1, math.isqrt(element_count) + 1) if element_count % n == 0)
    return rows, element_count // rows, polarisations


def _validate_field(
    settings: Any, key: str, name: str, low: float, high: float, number_type: type = float
) -> None:
    """Validate a numeric field and store it as `number_type`. A default of None is valid."""
    value = getattr(settings, key)
    if value is None and getattr(type(settings), key) is None:
        return
    if number_type is int:
        require_type(name, value, Integral, "an integer")
    require_range(name, value, low, high)
    if not isinstance(value, _DefaultAntennaCount):
        object.__setattr__(settings, key, number_type(value))


class _DefaultAntennaCount(int):
    """An antenna count that the user did not set. A model with a fixed array may override it."""


@dataclass(frozen=True)
class Fading:
    """The distribution of the true channel H_p, whose entries have mean power 1.

    The default is 16 x 16 i.i.d. Rayleigh fading. The `digest` attribute represents the contents of
    `matrices` in comparisons, the hash and `repr`.

    Args:
        n_tx: The number of transmit antennas.
        n_rx: The number of receive antennas.
        rician_k: The linear ratio of line-of-sight to scattered power.
        tx_correlation: The correlation of adjacent transmit antennas in the Kronecker model.
        rx_correlation: The correlation of adjacent receive antennas in the Kronecker model.
        matrices: Measured channels, complex [count, n_rx, n_tx], which replace `model`. A seed
            selects index `seed % count`.
        model: One of FADING_MODELS.
        delay_spread_ns: The RMS delay spread, for the TDL and CDL models.
        speed_kmh: The receiver's speed, for the TDL and CDL models.
        carrier_ghz: The carrier frequency, for the TDL and CDL models.
    """

    n_tx: int = _DefaultAntennaCount(16)
    n_rx: int = _DefaultAntennaCount(16)
    rician_k: float = 0.0
    tx_correlation: float = 0.0
    rx_correlation: float = 0.0
    matrices: np.ndarray | None = field(default=None, compare=False, repr=False)
    _: KW_ONLY
    model: str = "rayleigh"
    delay_spread_ns: float = 100.0
    speed_kmh: float = 3.0
    carrier_ghz: float = 3.5
    digest: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        validate_field = partial(_validate_field, self)
        validate_field("n_tx", "the number of transmit antennas", 1, MAX_ANTENNAS, int)
        validate_field("n_rx", "the number of receive antennas", 1, MAX_ANTENNAS, int)
        validate_field("rician_k", "the Rician K factor", 0, 1e6)
        validate_field("tx_correlation", "the transmit correlation", 0, 1)
        validate_field("rx_correlation", "the receive correlation", 0, 1)
        # The ranges that TR 38.901 covers; its longest delay spread is 1,148 ns.
        validate_field("delay_spread_ns", "the delay spread in ns", 0, 2000)
        validate_field("speed_kmh", "the speed in km/h", 0, 500)
        validate_field("carrier_ghz", "the carrier frequency in GHz", 0.5, 100)
        if not isinstance(self.model, str) or self.model not in FADING_MODELS:
            raise InvalidInput(
                f"unknown fading {self.model!r:.40}; choose from {', '.join(FADING_MODELS)}"
            )
        self._reject_unused_fields()
        if self.matrices is not None:
            from hana.matrix_files import copy_read_only_matrices

            matrices = copy_read_only_matrices(self.matrices, self.n_rx, self.n_tx)
            object.__setattr__(self, "matrices", matrices)
            object.__setattr__(self, "digest", hashlib.sha256(matrices.data).hexdigest()[:16])

    def _reject_unused_fields(self) -> None:
        """Reject settings that the fading model would ignore, since they would mislabel results."""
        is_correlated = self.tx_correlation or self.rx_correlation
        if self.matrices is not None and (
            self.rician_k or is_correlated or self.model != "rayleigh"
        ):
            raise InvalidInput(
                "measured matrices cannot be combined with a fading model, K factor or correlation"
            )
        if self.rician_k and self.model != "rayleigh":
            raise InvalidInput(
                f"a Rician K factor ({self.rician_k:g}) cannot be combined with {self.model}"
            )
        # A CDL's correlation follows from its geometry, and a line of sight would gain power.
        if is_correlated and self.model not in ("rayleigh", "tdl-a", "tdl-b", "tdl-c"):
            raise InvalidInput(f"an antenna correlation cannot be combined with {self.model}")
        if not self.is_ofdm and any(
            getattr(self, key) != getattr(Fading, key) for key in MOBILITY_FIELDS
        ):
            raise InvalidInput(
                f"the delay spread, speed and carrier need a tdl or cdl fading, not {self.model}"
            )

    @classmethod
    def measured(
        cls,
        path: str | Path,
        variable: str | None = None,
        axes: str | None = None,
        *,
        keep_path_loss: bool = False,
    ) -> Fading:
        """Load the nonzero matrices of a file as a fading distribution.

        A description of the array is logged to "hana": as a warning if all-zero matrices were
        skipped, and otherwise as info.

        Args:
            path: A .npy, .npz or .mat file.
            variable: The name of the array, if the file has several.
            axes: The array's axes, such as 'count,rx,tx': see `hana.matrix_files.read_matrices`.
            keep_path_loss: Whether one factor scales all matrices to a mean power of 1. By default
                each matrix is scaled separately.
        """
        from hana.matrix_files import read_matrices

        require_type("path", path, str | Path, "a path")
        require_type("variable", variable, str | None, "a name")
        require_type("axes", axes, str | None, "a string such as 'count,rx,tx'")
        require_type("keep_path_loss", keep_path_loss, bool, "True or False")
        matrices, skipped_count, description = read_matrices(
            path, variable, axes, MAX_ANTENNAS, "keep_path_loss" if keep_path_loss else "per_matrix"
        )
        level = logging.WARNING if skipped_count else logging.INFO
        logging.getLogger("hana").log(level, "%s", description)
        return cls(n_tx=matrices.shape[2], n_rx=matrices.shape[1], matrices=matrices)

    @property
    def has_explicit_array(self) -> bool:
        """Whether the user set the array size, directly or through measured matrices."""
        is_default = isinstance(self.n_tx, _DefaultAntennaCount) and isinstance(
            self.n_rx, _DefaultAntennaCount
        )
        return self.matrices is not None or not is_default

    def with_default_array(self, n_tx: int, n_rx: int) -> Fading:
        """Return this fading with another array size, unless the user set one.

        Args:
            n_tx: The default number of transmit antennas.
            n_rx: The default number of receive antennas.
        """
        return self if self.has_explicit_array else replace(self, n_tx=n_tx, n_rx=n_rx)

    @property
    def stream_count(self) -> int:
        """The number of spatial streams m. A frame of d channel uses counts as m d symbols."""
        return min(self.n_tx, self.n_rx)

    @property
    def is_ofdm(self) -> bool:
        """Whether H_p varies within a frame, which then has CSI for each block."""
        return self.model.startswith(("tdl", "cdl"))

    def format_label(self) -> str:
        """Return a short label for results, such as '16x16 rayleigh'."""
        model_label = f"rician K={self.rician_k:g}" if self.rician_k else self.model
        if self.tx_correlation or self.rx_correlation:
            model_label += f" correlation={self.tx_correlation:g},{self.rx_correlation:g}"
        return f"{self.n_tx}x{self.n_rx} {model_label if self.matrices is None else 'measured'}"

    def to_dict(self) -> dict[str, Any]:
        """Return the result columns that describe the fading, with None where not applicable."""
        geometry = " to ".join(
            "x".join(map(str, get_panel_shape(n))) for n in (self.n_tx, self.n_rx)
        )
        return {
            "fading": self.format_label(),
            "antennas": self.stream_count,
            "correlation": max(self.tx_correlation, self.rx_correlation),
            "rician_k": self.rician_k,
            "matrices": self.digest,
            "geometry": geometry if self.model.startswith("cdl") else None,
            "delay_spread_ns": self.delay_spread_ns if self.is_ofdm else None,
            "speed_kmh": self.speed_kmh if self.is_ofdm else None,
            "carrier_ghz": self.carrier_ghz if self.is_ofdm else None,
        }


@dataclass(frozen=True)
class ChannelSettings:
    """The channel conditions of one transmission.

    Args:
        snr_db: The true SNR.
        error_variance: The variance σe² of each entry of H_est - H_p.
        seed: The seed of the fading, estimation error and noise, or None to draw one.
        fading: The distribution of H_p.
        assumed_snr_db: The SNR that both ends assume, or None for the true value.
        assumed_error_variance: The σe² that both ends assume, or None for the true value.
        no_csi: Whether the link is open-loop, with no channel estimate.
        csi_at: The ends that hold H_est: "both", or "receiver" for a link without feedback.
        csi_delay_ms: The age of the CSI, for the TDL and CDL models.
        feedback_bits: The bits per real value of the CSI feedback, or None for no quantization.
        clip_db: The amplifier's clipping level per antenna, above the frame's mean power, or None
            for a linear amplifier.
    """

    snr_db: float = 10.0
    error_variance: float = 0.0
    seed: int | None = None
    fading: Fading = Fading()
    _: KW_ONLY
    assumed_snr_db: float | None = None
    assumed_error_variance: float | None = None
    no_csi: bool = False
    csi_at: str = "both"
    csi_delay_ms: float = 0.0
    feedback_bits: int | None = None
    clip_db: float | None = None

    def __post_init__(self) -> None:
        validate_field = partial(_validate_field, self)
        validate_field("snr_db", "the SNR in dB", *SNR_RANGE_DB)
        validate_field("error_variance", "the estimation error variance", *ERROR_VARIANCE_RANGE)
        validate_field("seed", "the seed", 0, MAX_SEED, int)
        validate_field("assumed_snr_db", "the assumed SNR in dB", *SNR_RANGE_DB)
        validate_field(
            "assumed_error_variance", "the assumed error variance", *ERROR_VARIANCE_RANGE
        )
        validate_field("csi_delay_ms", "the CSI delay in ms", 0, 1000)
        validate_field("feedback_bits", "the number of feedback bits", 1, 16, int)
        validate_field("clip_db", "the clipping level in dB", -20, 60)
        require_type("the fading", self.fading, Fading, "a Fading")
        if getattr(self.no_csi, "shape", None) == () and self.no_csi.dtype == bool:  # type: ignore[attr-defined]
            object.__setattr__(self, "no_csi", bool(self.no_csi))  # NumPy's bool
        require_type("no_csi", self.no_csi, bool, "True or False")
        if self.csi_delay_ms and not self.fading.is_ofdm:
            raise InvalidInput(
                f"a CSI delay ({self.csi_delay_ms:g} ms) needs a tdl or cdl fading, "
                f"not {self.fading.model}"
            )
        has_estimate_options = self.assumed_error_variance is not None or self.feedback_bits
        if self.no_csi and (has_estimate_options or self.csi_delay_ms):
            raise InvalidInput(
                "open loop (no CSI) cannot be combined with a CSI delay, feedback bits "
                "or an assumed error variance"
            )
        validate_csi_location(self.csi_at)
        if self.csi_at == "receiver" and self.no_csi:
            raise InvalidInput(
                "csi_at 'receiver' gives the receiver H_est, and no_csi gives it to neither end; "
                "expected one of the two"
            )
        if self.csi_at == "receiver" and self.fading.model == "awgn":
            raise InvalidInput(
                "csi_at is 'receiver', but awgn has a constant H_p that both ends know; "
                "expected 'both', or a channel that fades"
            )
        if self.csi_at == "receiver" and self.feedback_bits:
            raise InvalidInput(
                f"feedback_bits is {self.feedback_bits}, but csi_at 'receiver' has no CSI feedback "
                "to quantize; expected one of the two"
            )

    @property
    def batch_key(self) -> ChannelSettings:
        """The settings that all frames of a batch must share: all but the SNR, σe² and the seed."""
        return replace(self, snr_db=ChannelSettings.snr_db, error_variance=0.0, seed=None)

    def with_perfect_csi(self) -> ChannelSettings:
        """Return the channel with exact, current CSI feedback. The assumed values are kept."""
        return replace(self, error_variance=0.0, csi_delay_ms=0.0, feedback_bits=None)

    def to_dict(self) -> dict[str, Any]:
        """Return the result columns of the true and assumed parameters, without the seed."""
        return {
            "snr_db": self.snr_db,
            "sigma_e": _round_for_display(math.sqrt(self.error_variance)),
            "sigma_e2": _round_for_display(self.error_variance),
            **self.fading.to_dict(),
            "assumed_snr_db": self.assumed_snr_db,
            "assumed_sigma_e2": self.assumed_error_variance,
            "no_csi": self.no_csi,
            "csi_at": self.csi_at,
            "csi_delay_ms": self.csi_delay_ms if self.fading.is_ofdm else None,
            "feedback_bits": self.feedback_bits,
            "clip_db": self.clip_db,
        }


@dataclass(frozen=True)
class CodecSettings:
    """The codec configuration of one transmission.

    Args:
        model: The model's name.
        ratio: The bandwidth ratio in complex symbols per colour value, or None for the model's
            default.
        pilots: The number of channel uses for pilots, or None for the model's default.
        modulation: A key of MODULATION_BITS. With `code_rate`, it fixes the modulation and coding
            scheme (MCS) of a digital link. None adapts both to the CSI.
        code_rate: The LDPC code rate, or None.
    """

    model: str = DEFAULT_MODEL
    ratio: float | None = None
    pilots: int | None = None
    modulation: str | None = None
    code_rate: float | None = None

    def __post_init__(self) -> None:
        require_type("the model", self.model, str, "a name")
        _validate_field(self, "ratio", "the bandwidth ratio", 0.0001, 0.5)
        _validate_field(self, "pilots", "the number of pilots", 0, 4096, int)
        _validate_field(self, "code_rate", "the code rate", *CODE_RATE_RANGE)
        if self.modulation not in (None, *MODULATION_BITS):
            raise InvalidInput(
                f"the modulation must be one of {', '.join(MODULATION_BITS)}, "
                f"not {self.modulation!r:.40}"
            )
        if (self.modulation is None) != (self.code_rate is None):
            raise InvalidInput(
                f"the modulation is {self.modulation} and the code rate is {self.code_rate}, "
                "expected both or neither, such as 16qam and 1/2"
            )


def _round_for_display(value: float) -> float:
    """Remove rounding noise, so that 0.05 squared is 0.0025 and not 0.0025000000000000005."""
    return float(f"{value:.14g}")
