"""The frame parameters that both endpoints share, and the `FrameInfo` that conveys them."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from hana.errors import InvalidInput, Mismatch
from hana.settings import require_frame_fits
from hana_channel.mimo import Csi
from hana_models.checkpoint import LoadedModel
from hana_models.data.images import CIFAR10
from hana_models.module_system import ModuleSystem
from hana_models.phy.sequences import scramble_columns
from hana_models.scheme import FRAME_REVISION, FrameRequest, Layout


@dataclass(frozen=True)
class FrameInfo:
    """The description of B frames for the receiver. It does not depend on the images' content."""

    model: str
    weights: str  # the training dataset, which identifies one of the model's sets of weights
    fingerprint: str
    height: int
    width: int
    ratio: float | None  # None: the default of the weights
    pilots: int | None  # None: derived from the CSI feedback
    csi: Csi = field(repr=False)
    pilot_columns: tuple[int, ...] = ()  # per block, for each frame; the receiver does not use it
    frame_revision: int = FRAME_REVISION
    modulation: str | None = None  # None: adapted to the CSI, as is `code_rate`
    code_rate: float | None = None

    @property
    def request(self) -> FrameRequest:
        """The request, as the transmitter completed it."""
        return FrameRequest(
            self.height,
            self.width,
            self.csi.n_tx,
            self.csi.n_rx,
            self.ratio,
            self.pilots,
            self.csi.is_open_loop,
            self.frame_revision,
            modulation=self.modulation,
            code_rate=self.code_rate,
        )


@dataclass(frozen=True)
class TransmissionConfig:
    """The weights and the frame layout for one request. They do not depend on the CSI."""

    model: str
    weights: LoadedModel
    request: FrameRequest  # with the ratio that the image's size implies, where that matters
    layout: Layout

    @classmethod
    def from_request(
        cls, model: str, weights: LoadedModel, request: FrameRequest
    ) -> TransmissionConfig:
        """Compute the frame layout for a request.

        Args:
            model: The model's name, for error messages and `FrameInfo`.
            weights: The selected weights.
            request: The requested frame parameters.

        Raises:
            InvalidInput: The scheme does not support the request.
            Mismatch: The frame revision is unknown to this release.
        """
        if not 1 <= request.frame_revision <= FRAME_REVISION:
            raise Mismatch(
                f"frame_revision is {request.frame_revision}, expected 1 to {FRAME_REVISION}; "
                "upgrade the receiver"
            )
        if request.modulation and not weights.scheme.supports_fixed_mcs:
            raise build_fixed_mcs_error(model, request.modulation)
        sizes = (request.height, request.width, request.n_tx, request.n_rx)
        try:
            layout = weights.scheme.layout(*sizes, request.ratio, request.pilots)
        except InvalidInput as error:
            raise type(error)(f"{model}: {error}") from error
        require_frame_fits(max(request.n_tx, request.n_rx), layout.columns)
        layout = replace(layout, modulation=request.modulation, code_rate=request.code_rate)
        plan = cls(model, weights, request, replace(layout, frame_revision=request.frame_revision))
        plan.validate_pilots(layout.pilots != 0)
        return plan

    @property
    def is_tiled(self) -> bool:
        """Whether thumbnail weights send the image tile by tile."""
        side = max(self.layout.height, self.layout.width)
        if isinstance(system := self.weights.scheme, ModuleSystem):
            return system.is_fixed_size and side > system.tile
        return self.weights.variant == CIFAR10 and side > getattr(self.weights.scheme, "tile", side)

    def scramble_frames(self, frames: Tensor) -> Tensor:
        """Spread the DC component of a photograph's frames, unless the scheme is DC-free.

        The operation is its own inverse.

        Args:
            frames: complex64 [B, m, d].
        """
        is_needed = self.layout.avoids_dc and not self.weights.scheme.is_dc_free
        return scramble_columns(frames) if is_needed else frames

    def validate_pilots(self, has_pilots: bool) -> None:
        """Reject an open-loop frame without pilots, whose receiver could not estimate the channel.

        Args:
            has_pilots: Whether the frame holds pilots.
        """
        if self.request.is_open_loop and not has_pilots:
            raise InvalidInput(
                f"{self.model}: this frame has no pilots, so it cannot be sent with --no-csi"
            )

    def validate_csi_location(self, csi_at: str) -> None:
        """Reject a link without feedback if the scheme cannot use the receiver's H_est.

        Args:
            csi_at: The ends that hold H_est.
        """
        if csi_at == "receiver" and not self.weights.scheme.supports_receiver_csi:
            raise InvalidInput(
                f"{self.model} does not support csi_at 'receiver', expected 'both'; "
                "a system with pilots runs without feedback under --no-csi"
            )

    def build_frame_info(self, csi: Csi, pilot_columns: list[int]) -> FrameInfo:
        """Build the description from which the receiver rebuilds this plan.

        Args:
            csi: The CSI feedback for each frame.
            pilot_columns: Each frame's pilot column count.
        """
        return FrameInfo(
            model=self.model,
            weights=self.weights.dataset,
            fingerprint=self.weights.cached_fingerprint,
            height=self.layout.height,
            width=self.layout.width,
            ratio=self.request.ratio,
            pilots=self.request.pilots,
            csi=csi,
            pilot_columns=tuple(pilot_columns),
            frame_revision=self.request.frame_revision,
            modulation=self.request.modulation,
            code_rate=self.request.code_rate,
        )


def build_fixed_mcs_error(model: str, modulation: str) -> InvalidInput:
    """Build the error for a system that has no modulation and code rate to fix.

    Args:
        model: The system's name.
        modulation: The requested modulation.
    """
    return InvalidInput(
        f"{model}: the modulation is {modulation}, but a modulation and a code rate apply only to "
        "a digital link: avif-ldpc, hevc-ldpc or a compressor"
    )
