"""A user's compressor as a payload format, with validation of what it returns.

The link pads a payload with zeros, which an arbitrary format does not tolerate. An end marker
follows the user's bytes, so that the receiver can remove the padding exactly.
"""

from dataclasses import dataclass, field
from typing import Protocol, TypeIs

import numpy as np

from hana.errors import InvalidInput
from hana_imaging.read import Pixels
from hana_models.result_cache import get_or_compute, read_uncached_clock
from hana_models.systems.digital.compression import build_outage_image, compute_image_key

END_MARKER = b"\x80"


class Compressor(Protocol):
    """The interface of a user's compressor."""

    def compress(self, image: Pixels, max_bytes: int, /) -> bytes | None:
        """Return at most `max_bytes` bytes, or None if the image does not fit.

        Args:
            image: uint8 RGB [height, width, 3].
            max_bytes: The maximum payload size, at least 1.
        """

    def decompress(self, data: bytes, height: int, width: int, /) -> Pixels | None:
        """Return uint8 RGB [height, width, 3], or None if `data` is damaged.

        Args:
            data: The bytes that `compress` returned.
            height: The image height in pixels.
            width: The image width in pixels.
        """


def is_compressor(value: object) -> TypeIs[Compressor]:
    """Return whether `value` is meant as a compressor. `CustomFormat` validates it."""
    return hasattr(value, "compress") or hasattr(value, "decompress")


@dataclass(frozen=True, eq=False)
class CustomFormat:
    """The counterpart of `PayloadFormat` for a compressor that has its own rate control."""

    compressor: Compressor

    def __post_init__(self) -> None:
        if isinstance(self.compressor, type):
            name = self.compressor.__name__
            raise InvalidInput(
                f"the compressor is the class {name}, expected an instance: {name}()"
            )
        for method, parameters in (
            ("compress", "image, max_bytes"),
            ("decompress", "data, height, width"),
        ):
            if not callable(getattr(self.compressor, method, None)):
                raise InvalidInput(
                    f"the compressor {self.name} has no method {method}({parameters})"
                )

    @property
    def name(self) -> str:
        """The name of the compressor's class."""
        return type(self.compressor).__name__

    def create_compressor(self, pixels: Pixels) -> CustomImageCompressor:
        """Bind the compressor to one image, uint8 [H, W, 3]."""
        return CustomImageCompressor(self, pixels)

    def decompress(self, payload: bytes | None, height: int, width: int) -> tuple[Pixels, bool]:
        """Decode a payload to pixels and an outage flag. A missing or damaged one gives gray.

        Args:
            payload: The received payload, optionally zero-padded, or None if it was lost.
            height: Image height in pixels.
            width: Image width in pixels.
        """
        data = (payload or b"").rstrip(b"\0")
        image = (
            self.compressor.decompress(data.removesuffix(END_MARKER), height, width)
            if data.endswith(END_MARKER)
            else None
        )
        if image is None:
            return build_outage_image(height, width), True
        is_array = hasattr(image, "__array__") or hasattr(image, "__array_interface__")
        pixels = np.asarray(image) if is_array else None
        if pixels is None or pixels.dtype != np.uint8 or pixels.shape != (height, width, 3):
            found = (
                type(image).__name__ if pixels is None else f"{pixels.dtype} {list(pixels.shape)}"
            )
            raise InvalidInput(
                f"{self.name}.decompress returned {found}, "
                f"expected a uint8 array [{height}, {width}, 3]"
            )
        return pixels.copy(), False


@dataclass
class CustomImageCompressor:
    """The counterpart of `ImageCompressor` for a `CustomFormat`."""

    image_format: CustomFormat
    pixels: Pixels
    encode_seconds: dict[bytes, float] = field(default_factory=dict)  # by payload

    def compress_to_size(self, max_bytes: int) -> bytes | None:
        """Return the user's bytes and the end marker, or None if they do not fit.

        Args:
            max_bytes: The maximum payload size, including the end marker.
        """
        if max_bytes <= len(END_MARKER):
            return None
        start = read_uncached_clock()
        payload = get_or_compute(
            (self.image_format, compute_image_key(self.pixels), max_bytes),
            lambda: self._run_compressor(max_bytes - len(END_MARKER)),
        )
        if payload:
            self.encode_seconds[payload] = read_uncached_clock() - start
        return payload

    def _run_compressor(self, max_bytes: int) -> bytes | None:
        # The image is copied, since the original is also the reference of the metrics.
        data = self.image_format.compressor.compress(self.pixels.copy(), max_bytes)
        if data is None:
            return None
        name = self.image_format.name
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidInput(
                f"{name}.compress returned {type(data).__name__}, expected bytes or None"
            )
        if (byte_count := len(bytes(data))) > max_bytes:
            raise InvalidInput(
                f"{name}.compress returned {byte_count} bytes, expected at most "
                f"max_bytes={max_bytes}, or None if the image does not fit"
            )
        return bytes(data) + END_MARKER
