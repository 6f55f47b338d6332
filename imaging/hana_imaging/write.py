"""Encoding and writing image files."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from hana.errors import InvalidInput
from hana_imaging.files import open_atomic
from hana_imaging.read import Pixels, validate_image_size

_JPEG_OPTIONS = {"format": "JPEG", "quality": 100, "subsampling": 0}
_TIFF_OPTIONS = {"format": "TIFF"}
_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    ".bmp": {"format": "BMP"},
    ".tif": _TIFF_OPTIONS,
    ".tiff": _TIFF_OPTIONS,
    ".webp": {"format": "WEBP", "lossless": True, "method": 0, "quality": 0},
    ".jpg": _JPEG_OPTIONS,
    ".jpeg": _JPEG_OPTIONS,
}
WRITABLE_SUFFIXES = (".png", *_PILLOW_OPTIONS)
_PNG_HEADER_BYTES = 33
"""The size of a PNG's signature and IHDR chunk, which precede every other chunk."""


def write_image(path: Path, pixels: Pixels, provenance_tag: str | None = None) -> None:
    """Write an image file atomically. Every format except JPEG is lossless.

    Args:
        path: The output file. Its suffix, one of `WRITABLE_SUFFIXES`, selects the format.
        pixels: RGB, uint8 [H, W, 3].
        provenance_tag: If given, identifies the file as a result (see `hana_imaging.provenance`).
    """
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        expected = ", ".join(WRITABLE_SUFFIXES)
        raise InvalidInput(f"cannot write {str(path)!r}: expected one of the suffixes {expected}")
    with open_atomic(path) as file:
        try:
            _save_image(file, pixels, path.suffix.lower(), provenance_tag)
        except ValueError as error:  # too large for the format
            raise OSError(error) from error


def encode_image(pixels: np.ndarray, suffix: str = ".png") -> bytes:
    """Encode pixels as the contents of an image file.

    Args:
        pixels: RGB, uint8 [H, W, 3].
        suffix: One of `WRITABLE_SUFFIXES`, which selects the format.
    """
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise InvalidInput(
            f"pixels must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}"
        )
    validate_image_size(pixels.shape[1], pixels.shape[0])
    file = io.BytesIO()
    _save_image(file, pixels, suffix)
    return file.getvalue()


def _save_image(file: BinaryIO, pixels: Pixels, suffix: str, tag: str | None = None) -> None:
    """Encode `pixels` into `file`, with `tag` in the Software field. BMP has no such field."""
    if suffix == ".png":
        _save_png(file, pixels, tag)
        return
    options = _PILLOW_OPTIONS[suffix]
    if tag:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = tag
        options = options | {"exif": exif}
    Image.fromarray(pixels).save(file, **options)


def _save_png(file: BinaryIO, pixels: Pixels, tag: str | None) -> None:
    """Encode with one fixed row filter. Pillow always searches the filters, which is 3 x slower."""
    data = memoryview(
        imagecodecs.png_encode(
            pixels,
            level=1,
            strategy=imagecodecs.PNG.STRATEGY.RLE,
            filter=imagecodecs.PNG.FILTER.PAETH,
        )
    )
    file.write(data[:_PNG_HEADER_BYTES])
    if tag:
        PngImagePlugin.putchunk(file, b"tEXt", b"Software\0", tag.encode())
    file.write(data[_PNG_HEADER_BYTES:])
