"""Baseline JPEG tuned for PSNR, without the bytes that the receiver can derive.

A payload is a zero byte, the level, optimized Huffman tables if they reduce the size, and the scan.
Decoders assume the standard Huffman tables in a file that has none.
"""

import io
import struct

import numpy as np
from PIL import Image

MAX_QUALITY_LEVEL = 126
LEVELS_PER_OCTAVE = 12
"""Levels per halving of the quantizer steps, which fall from 255 at level 0 to 1 at the top."""
MIN_FULL_CHROMA_LEVEL = 60
"""Lowest level without chroma subsampling. Its steps double, which keeps the sizes in order."""
FREQUENCY_STEP_SLOPE = 2
CHROMA_STEP_RATIO = 0.5
"""The top frequency's step is 1 + slope times the DC step, and chroma has half of luma's steps.

On validation photographs this is 0.9 dB better than the standard's perceptual tables.
"""

_DIAGONAL_INDICES = np.add.outer(np.arange(8), np.arange(8)).ravel()
_MARKER_SOF0 = 0xC0
_MARKER_DHT = 0xC4
_MARKER_SOS = 0xDA
_MARKER_DQT = 0xDB
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"


def encode_payload(image: Image.Image, level: int) -> bytes:
    """Encode an image to a payload whose first byte is below 32.

    Args:
        image: An RGB image.
        level: The quality level, from 0 to MAX_QUALITY_LEVEL.
    """
    scan = _encode_scan(image, level, optimize_tables=False)
    # Pillow makes tables only for a file that fits its buffer, of two bytes a pixel.
    if len(scan) < 1.9 * image.width * image.height:
        scan = min(scan, _encode_scan(image, level, optimize_tables=True), key=len)
    return bytes([0, level]) + scan


def decode_payload(payload: bytes, size: tuple[int, int]) -> Image.Image:
    """Decode a payload to an RGB image.

    Args:
        payload: The result of `encode_payload`.
        size: The image's (width, height).
    """
    level = payload[1]
    remainder = payload[2:]
    # A scan never contains a marker, so one here starts the optimized Huffman tables.
    tables_end = (
        2 + int.from_bytes(remainder[2:4])
        if remainder.startswith(bytes([0xFF, _MARKER_DHT]))
        else 0
    )
    # A file lists the steps in zigzag order, in which these steps ascend.
    steps = b"".join(
        bytes([index, *sorted(table)])
        for index, table in enumerate(_build_quantization_tables(level))
    )
    luma = 0x11 if level >= MIN_FULL_CHROMA_LEVEL else 0x22  # sampling factors
    components = bytes([3, 1, luma, 0, 2, 0x11, 1, 3, 0x11, 1])
    parts = [
        _START_OF_IMAGE,
        _build_segment(_MARKER_DQT, steps),
        _build_segment(_MARKER_SOF0, struct.pack(">BHH", 8, size[1], size[0]) + components),
        remainder[:tables_end],
        _build_segment(_MARKER_SOS, bytes([3, 1, 0x00, 2, 0x11, 3, 0x11, 0, 63, 0])),
        remainder[tables_end:],
        _END_OF_IMAGE,
    ]
    return Image.open(io.BytesIO(b"".join(parts)), formats=["JPEG"]).convert("RGB")


def _build_quantization_tables(level: int) -> list[list[int]]:
    """Build the quantizer steps for luma and for chroma, in row-major order."""
    octaves = level / LEVELS_PER_OCTAVE - (level >= MIN_FULL_CHROMA_LEVEL)
    luma = (
        255 / 2**octaves * (1 + FREQUENCY_STEP_SLOPE * _DIAGONAL_INDICES / _DIAGONAL_INDICES.max())
    )
    return np.rint([luma, CHROMA_STEP_RATIO * luma]).clip(1, 255).astype(int).tolist()


def _encode_scan(image: Image.Image, level: int, optimize_tables: bool) -> bytes:
    """Encode the scan, preceded by one segment of Huffman tables if `optimize_tables`."""
    file = io.BytesIO()
    chroma = "4:4:4" if level >= MIN_FULL_CHROMA_LEVEL else "4:2:0"
    image.save(
        file,
        "JPEG",
        qtables=_build_quantization_tables(level),
        subsampling=chroma,
        optimize=optimize_tables,
    )
    remainder = file.getvalue()[len(_START_OF_IMAGE) : -len(_END_OF_IMAGE)]
    tables = b""
    marker = None
    while marker != _MARKER_SOS:
        marker = remainder[1]
        end = 2 + int.from_bytes(remainder[2:4])
        tables += remainder[4:end] if marker == _MARKER_DHT else b""
        remainder = remainder[end:]
    return _build_segment(_MARKER_DHT, tables) + remainder if optimize_tables else remainder


def _build_segment(marker: int, body: bytes) -> bytes:
    return bytes([0xFF, marker]) + (2 + len(body)).to_bytes(2) + body
