"""Rate control, which finds the best payload of a given size in few encodes, and decompression.

The top three bits of a payload's first byte are its scale index. The rest belongs to the format.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from hana_imaging.read import Pixels
from hana_models.result_cache import get_or_compute, read_uncached_clock
from hana_models.systems.digital import avif, hevc, jpeg

DOWNSCALE_FACTORS = (1, 3 / 4, 1 / 2, 3 / 8, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
SCALE_SHIFT = 5
MAX_IMAGE_SIDE = 32_768
MAX_IMAGE_AREA = 8192 * 4352
"""libavif's maximum side and AV1's and HEVC's maximum area, in pixels."""
TARGET_FILL_FRACTION = 0.97
"""Fraction of the size limit at which the search stops, since the next level rarely fits."""
INITIAL_LEVEL_STEP = 4
"""Granularity of a search's initial level, so that searches on one image share encodes."""
OUTAGE_GRAY = 128


@dataclass(frozen=True)
class PayloadFormat:
    """An image codec with quality levels from 0 to the last key of `typical_bpp`."""

    encode: Callable[[Image.Image, int], bytes]
    decode: Callable[[bytes, tuple[int, int]], Image.Image]
    typical_bpp: dict[int, float]  # by level, on validation photographs; it only guides the search
    downscale_threshold_level: int  # below it, a smaller image at a higher level may be better

    def create_compressor(self, pixels: Pixels) -> ImageCompressor:
        """Create the rate control for one image, uint8 [H, W, 3]."""
        return ImageCompressor(self, pixels)

    def decompress(self, payload: bytes | None, height: int, width: int) -> tuple[Pixels, bool]:
        """Call `decompress_payload` with this format."""
        return decompress_payload(self, payload, height, width)


AVIF = PayloadFormat(
    avif.encode_payload,
    avif.decode_payload,
    {0: 0.058, 8: 0.17, 18: 0.35, 30: 0.82, 45: 1.7, 58: 3.6, avif.MAX_QUALITY_LEVEL: 9},
    downscale_threshold_level=8,
)
HEVC = PayloadFormat(
    hevc.encode_payload,
    hevc.decode_payload,
    {0: 0.029, 6: 0.067, 12: 0.16, 20: 0.46, 30: 1.35, 40: 3.3, hevc.MAX_QUALITY_LEVEL: 7.5},
    downscale_threshold_level=10,
)
JPEG = PayloadFormat(
    jpeg.encode_payload,
    jpeg.decode_payload,
    {0: 0.11, 12: 0.16, 24: 0.3, 42: 0.8, 60: 2, jpeg.MAX_QUALITY_LEVEL: 11},
    downscale_threshold_level=42,
)


@dataclass
class ImageCompressor:
    """Rate control for one image and format. Encodes are cached, which never affects a result."""

    image_format: PayloadFormat
    pixels: Pixels
    payload_cache: dict[tuple[int, int], bytes] = field(default_factory=dict)  # by scale and level
    encode_seconds: dict[bytes, float] = field(default_factory=dict)  # by payload

    def compress_to_size(self, max_bytes: int) -> bytes | None:
        """Return the payload with the best PSNR that fits, or None if none does.

        The image is downscaled only while its level is low and downscaling reduces the error.

        Args:
            max_bytes: The maximum payload size.
        """
        best_payload = None
        for scale_index in range(len(DOWNSCALE_FACTORS)):
            size = _compute_scaled_size(len(self.pixels), self.pixels.shape[1], scale_index)
            if max(size) > MAX_IMAGE_SIDE or math.prod(size) > MAX_IMAGE_AREA:
                continue
            level = self._find_highest_level(scale_index, max_bytes)
            if level is None:
                continue
            payload = self._encode_payload(scale_index, level)
            if best_payload is not None and (
                self._compute_squared_error(payload) >= self._compute_squared_error(best_payload)
            ):
                break
            best_payload = payload
            if level >= self.image_format.downscale_threshold_level:
                break
        return best_payload

    def _find_highest_level(self, scale_index: int, max_bytes: int) -> int | None:
        """Search for the highest level within `max_bytes`, stepping along `typical_bpp`."""
        levels = list(self.image_format.typical_bpp)
        log_bpp = np.log(list(self.image_format.typical_bpp.values()))
        area = math.prod(_compute_scaled_size(len(self.pixels), self.pixels.shape[1], scale_index))
        initial_level = np.interp(math.log(8 * max(max_bytes, 1) / area), log_bpp, levels)
        level = INITIAL_LEVEL_STEP * int(initial_level / INITIAL_LEVEL_STEP)
        largest_fitting = -1
        too_large = levels[-1] + 1
        while too_large - largest_fitting > 1:
            level = min(max(level, largest_fitting + 1), too_large - 1)
            size = len(self._encode_payload(scale_index, level))
            if TARGET_FILL_FRACTION * max_bytes <= size <= max_bytes:
                return level
            largest_fitting, too_large = (
                (level, too_large) if size <= max_bytes else (largest_fitting, level)
            )
            target_log_bpp = np.interp(level, levels, log_bpp) + math.log(max(max_bytes, 1) / size)
            level = int(np.interp(target_log_bpp, log_bpp, levels))
        return None if largest_fitting < 0 else largest_fitting

    def _encode_payload(self, scale_index: int, level: int) -> bytes:
        if (scale_index, level) not in self.payload_cache:
            start = read_uncached_clock()
            payload = get_or_compute(
                (*self._cache_key, scale_index, level),
                lambda: self._run_encoder(scale_index, level),
            )
            self.payload_cache[scale_index, level] = payload
            self.encode_seconds[payload] = read_uncached_clock() - start
        return self.payload_cache[scale_index, level]

    def _run_encoder(self, scale_index: int, level: int) -> bytes:
        size = _compute_scaled_size(len(self.pixels), self.pixels.shape[1], scale_index)
        image = Image.fromarray(self.pixels).resize(size, Image.Resampling.LANCZOS)
        coded = self.image_format.encode(image, level)
        return bytes([scale_index << SCALE_SHIFT | coded[0]]) + coded[1:]

    def _compute_squared_error(self, payload: bytes) -> int:
        def decode_and_compare() -> int:
            pixels, _ = decompress_payload(self.image_format, payload, *self.pixels.shape[:2])
            return int(np.square(pixels.astype(np.int32) - self.pixels).sum())

        return get_or_compute((*self._cache_key, payload), decode_and_compare)

    @functools.cached_property
    def _cache_key(self) -> tuple[Hashable, Hashable]:
        return self.image_format.encode, compute_image_key(self.pixels)


def compute_image_key(pixels: Pixels) -> Hashable:
    """Compute the cache key of an image, uint8 [H, W, 3], from its shape and contents."""
    return pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels)).digest()


def decompress_payload(
    image_format: PayloadFormat, payload: bytes | None, height: int, width: int
) -> tuple[Pixels, bool]:
    """Decode a payload to pixels and an outage flag. A missing or damaged one gives gray.

    Args:
        image_format: The payload's format.
        payload: The received payload, or None if it was lost.
        height: Image height in pixels.
        width: Image width in pixels.
    """
    if payload:
        scale_index, first_byte = divmod(payload[0], 1 << SCALE_SHIFT)
        try:
            image = image_format.decode(
                bytes([first_byte]) + payload[1:], _compute_scaled_size(height, width, scale_index)
            )
            return np.array(image.resize((width, height), Image.Resampling.LANCZOS)), False
        except IndexError, OSError, RuntimeError, SyntaxError, ValueError:  # truncated or corrupt
            pass
    return build_outage_image(height, width), True


def build_outage_image(height: int, width: int) -> Pixels:
    """Build the gray image that replaces a lost one, uint8 [height, width, 3]."""
    return np.full((height, width, 3), OUTAGE_GRAY, np.uint8)


def _compute_scaled_size(height: int, width: int, scale_index: int) -> tuple[int, int]:
    """Compute the scaled (width, height), in Pillow's order."""
    return math.ceil(width * DOWNSCALE_FACTORS[scale_index]), math.ceil(
        height * DOWNSCALE_FACTORS[scale_index]
    )
