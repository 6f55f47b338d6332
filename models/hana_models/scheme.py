"""The interface of every transceiver, with or without weights."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hana_channel.mimo import Csi
from hana_models.data.images import PHOTOS, select_dataset

STANDARD_RATIOS = tuple(1 / (odd << shift) for odd in (1, 3) for shift in range(1, 12))
"""The ratios that papers use and whole tiles can meet: 1/2, 1/4, ... and 1/6, 1/12, ..."""
RATIO_TOLERANCE = 0.01
"""The relative tolerance of `snap_ratio`. Two significant digits suffice: 0.021 is 1/48."""
FRAME_REVISION = 2
"""The frame format that a transmitter writes. A receiver also decodes the earlier revisions, since
recordings store them. docs/frame.md lists the differences."""
MIN_FRAME_SYMBOLS = 64
"""The size of the shortest frame with a digital part. On a moderate channel it holds the smallest
payload and its CRC, about 150 bits."""


def snap_ratio(ratio: float) -> float:
    """Return the standard ratio that a rounded decimal denotes, such as 1/48 for 0.0208.

    Args:
        ratio: A bandwidth ratio. It is returned unchanged if no standard ratio is close.
    """
    matches = (
        standard
        for standard in STANDARD_RATIOS
        if math.isclose(ratio, standard, rel_tol=RATIO_TOLERANCE)
    )
    return next(matches, ratio)


def frame_columns(ratio: float, height: int, width: int, streams: int) -> int:
    """Return d, the largest channel use count within a bandwidth ratio. It may be 0.

    Args:
        ratio: The bandwidth ratio, in complex symbols per colour value.
        height: The image height in pixels.
        width: The image width in pixels.
        streams: The stream count m. The frame holds m x d symbols.
    """
    # The 1e-6 stops a rounding error from flooring an exact integer to the one below.
    return math.floor(snap_ratio(ratio) * 3 * height * width / streams + 1e-6)


def get_min_columns(streams: int) -> int:
    """Return the channel use count of the shortest frame with a digital part.

    Args:
        streams: The stream count m.
    """
    return max(2, math.ceil(MIN_FRAME_SYMBOLS / streams))


@dataclass(frozen=True)
class FrameRequest:
    """The requested frame parameters. None lets the scheme choose."""

    height: int
    width: int
    n_tx: int
    n_rx: int
    ratio: float | None = None
    pilots: int | None = None
    is_open_loop: bool = False  # the CSI holds no matrix, so the receiver needs pilots
    frame_revision: int = FRAME_REVISION
    modulation: str | None = None  # None: adapted to the CSI, as is `code_rate`
    code_rate: float | None = None


@dataclass(frozen=True)
class Layout:
    """The frame parameters that both endpoints know. None depends on the image's content."""

    height: int
    width: int
    columns: int  # d, the channel use count
    pilots: int | None = None  # None: the system chooses from the channel's settings
    frame_revision: int = FRAME_REVISION
    modulation: str | None = None  # None: adapted to the CSI, as is `code_rate`
    code_rate: float | None = None

    @property
    def avoids_dc(self) -> bool:
        """Whether the frame keeps image data off DC. A thumbnail's frame is too short for that."""
        return self.frame_revision >= 2 and select_dataset(self.height, self.width) == PHOTOS


class Decoded(NamedTuple):
    """The output of a scheme's receiver, which `Codec` converts to a `Reception`."""

    pictures: Tensor  # float32 [B, 3, H, W], nominally in [0, 1]
    features: Tensor | None = None  # ẑ_S as [B, ..., channels], for distillation
    outage: Tensor | None = None  # bool [B]; None if the scheme cannot lose a frame


class Scheme:
    """A transmitter and a receiver, which share only the frame, the CSI and a layout."""

    ratio: float = 1 / 12
    """The bandwidth ratio when the request specifies none."""
    antennas: int | None = 16
    """The antenna count at each end that it was designed for. None means any array."""
    any_ratio: bool = False
    """Whether it supports every ratio and array, and not only `ratio` and `antennas`."""
    sends_pilots: bool = False
    """Whether its frames can hold pilots."""
    supports_receiver_csi: bool = False
    """Whether it can send if only the receiver holds H_est. Every trainable system can."""
    is_dc_free: bool = False
    """Whether it keeps content away from DC itself. If not, `Codec` scrambles its larger frames."""
    supports_fixed_mcs: bool = False
    """Whether it applies a layout's `modulation` and `code_rate`. If not, they are rejected."""
    revision: str = "1"
    """The frame format version of a scheme without weights. Both endpoints must have the same."""

    def suits(self, request: FrameRequest) -> bool:
        """Return whether the scheme was designed for a request.

        `Codec` selects among a model's weights by this. It is only a preference: `layout` accepts
        or rejects the request.

        Args:
            request: The requested frame parameters.
        """
        is_array_supported = self.antennas is None or request.n_tx == request.n_rx == self.antennas
        is_ratio_supported = request.ratio is None or math.isclose(request.ratio, self.ratio)
        is_supported = self.any_ratio or (is_array_supported and is_ratio_supported)
        needs_pilots = request.pilots or request.is_open_loop
        return is_supported and (self.sends_pilots or not needs_pilots)

    def layout(
        self, height: int, width: int, n_tx: int, n_rx: int, ratio: float | None, pilots: int | None
    ) -> Layout:
        """Compute the layout of a frame.

        Args:
            height: The image height in pixels.
            width: The image width in pixels.
            n_tx: The transmit antenna count.
            n_rx: The receive antenna count.
            ratio: The bandwidth ratio, or None for the scheme's default.
            pilots: The pilot column count, or None to let the scheme choose.

        Raises:
            InvalidInput: The scheme does not support the request.
        """
        raise NotImplementedError

    def adapt_csi(self, csi: Csi, layout: Layout) -> Csi:
        """Return the CSI with which one end precodes and encodes, or combines and decodes.

        Args:
            csi: The CSI that this end holds.
            layout: The result of `layout`.
        """
        return csi

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        """Encode images as frames (eqs. 1, 2).

        Args:
            pictures: float32 [B, 3, H, W] in [0, 1].
            csi: The CSI feedback for each image.
            layout: The result of `layout`.

        Returns:
            z_C, complex64 [B, m, d]. Each frame has a mean total power of n_tx per channel use.
        """
        raise NotImplementedError

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        """Decode frames as images (eqs. 7, 8).

        Args:
            z_hat: The combined signal, complex64 [B, m, d].
            csi: The CSI feedback for each frame.
            layout: The result of `layout`.
        """
        raise NotImplementedError

    def encode_with_pilots(
        self, pictures: Tensor, csi: Csi, layout: Layout
    ) -> tuple[Tensor, list[int]]:
        """Return z_C and each frame's pilot column count.

        It takes the arguments of `encode`. A scheme that sends pilots overrides it.
        """
        return self.encode(pictures, csi, layout), [0] * len(csi.s)

    def estimate_phase_drift(self, received: Tensor, csi: Csi, layout: Layout) -> float | None:
        """Estimate the phase rotation over one frame.

        Args:
            received: The received antenna signals, complex64 [1, n_rx, d].
            csi: The frame's CSI feedback.
            layout: The result of `layout`.

        Returns:
            The rotation in radians, or None if the scheme has no estimator. `hana-models decode`
            then retries a lost frame with the drifts that QAM symbols would indicate.
        """
        return None
