"""What the signal field says of an image, in place of a frame's metadata file."""

import hashlib
import re
import struct
from dataclasses import dataclass
from typing import Self

MODEL_NAME_BYTES = 26
SNR_STEPS_PER_DB = 100
_LAYOUT = struct.Struct(f"<HHdihB?8s{MODEL_NAME_BYTES}s")


@dataclass(frozen=True)
class ImageDescriptor:
    """Everything that the receiver needs to plan the codec's frame. None of it is content.

    Attributes:
        model: The model's name. Only its first MODEL_NAME_BYTES are transmitted.
        fingerprint: Sixteen hex digits, from `shorten_fingerprint`. They select the weights.
        height: In pixels.
        width: In pixels.
        ratio: The bandwidth ratio. None is the weights' own.
        pilots: The codec's own pilot columns. None lets the codec choose.
        planned_snr_db: What the codec planned for, from `round_snr`.
        frame_revision: Of the codec's frame.
        is_open_loop: Whether the codec planned without a channel matrix, or else for H = I.
    """

    model: str
    fingerprint: str
    height: int
    width: int
    ratio: float | None
    pilots: int | None
    planned_snr_db: float
    frame_revision: int
    is_open_loop: bool

    def to_bytes(self) -> bytes:
        """Serialize it, in the signal field's METADATA_BYTES."""
        return _LAYOUT.pack(
            self.height,
            self.width,
            self.ratio or 0.0,
            -1 if self.pilots is None else self.pilots,
            round(self.planned_snr_db * SNR_STEPS_PER_DB),
            self.frame_revision,
            self.is_open_loop,
            bytes.fromhex(self.fingerprint),
            self.model.encode(),
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the output of `to_bytes`. The values come off the air, and are not validated."""
        height, width, ratio, pilots, snr, revision, is_open_loop, fingerprint, model = (
            _LAYOUT.unpack(data)
        )
        return cls(
            model=model.rstrip(b"\0").decode(errors="ignore"),
            fingerprint=fingerprint.hex(),
            height=height,
            width=width,
            ratio=ratio or None,
            pilots=None if pilots < 0 else pilots,
            planned_snr_db=snr / SNR_STEPS_PER_DB,
            frame_revision=revision,
            is_open_loop=is_open_loop,
        )


def round_snr(snr_db: float) -> float:
    """Return `snr_db` as the descriptor carries it, so that both ends plan for the same value."""
    return round(snr_db * SNR_STEPS_PER_DB) / SNR_STEPS_PER_DB


def shorten_model_name(model: str) -> str:
    """Return `model` as the descriptor carries it."""
    return model.encode()[:MODEL_NAME_BYTES].decode(errors="ignore")


def shorten_fingerprint(model: str, fingerprint: str) -> str:
    """Return sixteen hex digits: trained weights' own, or else a hash of both arguments.

    A scheme without weights has only a revision, which other such schemes share.
    """
    if re.fullmatch("[0-9a-f]{16}", fingerprint):
        return fingerprint
    return hashlib.sha256(f"{model}\0{fingerprint}".encode()).hexdigest()[:16]
