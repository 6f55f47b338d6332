"""Decoding an image file to the 8-bit sRGB pixels that a viewer displays.

Pillow's decoder classes are called directly. `Image.open` would consult a registry and warn about
large images, and both can be configured only process-wide.
"""

import io
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile

from hana.errors import HanaError, InvalidInput, TooLarge
from hana_imaging.files import read_file, validate_file_size
from hana_imaging.metadata import (
    ImageMetadata,
    split_avif_metadata,
    split_jpeg_metadata,
    split_png_metadata,
    split_tiff_metadata,
)

Pixels = NDArray[np.uint8]
"""RGB, [height, width, 3]."""

MAX_PIXELS = 64_000_000
MAX_SIDE_LENGTH = 65_535
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transpose that undoes each EXIF orientation. Orientations 5 to 8 swap width and height."""


@dataclass(frozen=True)
class ImageFormat:
    """A file format: a regular expression for its first bytes, and its decoder's import path."""

    signature: bytes
    decoder_class: str
    split_metadata: Callable[[bytes], tuple[bytes, ImageMetadata]] = lambda data: (
        data,
        ImageMetadata(),
    )
    is_auto_oriented: bool = False  # whether the decoder applies the orientation


IMAGE_FORMATS = {
    "PNG": ImageFormat(
        rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin:PngImageFile", split_png_metadata
    ),
    "JPEG": ImageFormat(rb"\xff\xd8\xff", "PIL.JpegImagePlugin:JpegImageFile", split_jpeg_metadata),
    "WebP": ImageFormat(rb"RIFF....WEBP", "PIL.WebPImagePlugin:WebPImageFile"),
    "GIF": ImageFormat(rb"GIF8[79]a", "PIL.GifImagePlugin:GifImageFile"),
    "BMP": ImageFormat(rb"BM", "PIL.BmpImagePlugin:BmpImageFile"),
    "TIFF": ImageFormat(
        rb"(II|MM)([*+]\0|\0[*+])",
        "PIL.TiffImagePlugin:TiffImageFile",
        split_tiff_metadata,
        is_auto_oriented=True,
    ),
    "PPM, PGM": ImageFormat(rb"P[1-6]\s", "PIL.PpmImagePlugin:PpmImageFile"),
    "JPEG 2000": ImageFormat(
        rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "PIL.Jpeg2KImagePlugin:Jpeg2KImageFile"
    ),
    # AVIF and HEIC list their brands in the same box, and AVIF may list a HEIF brand first.
    "AVIF": ImageFormat(
        rb"....ftyp(....){,8}avi[fs]", "PIL.AvifImagePlugin:AvifImageFile", split_avif_metadata
    ),
    "HEIC": ImageFormat(
        rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif:HeifImageFile", is_auto_oriented=True
    ),
}


def validate_image_size(width: int, height: int) -> None:
    """Reject an image that is empty, or exceeds `MAX_PIXELS` or `MAX_SIDE_LENGTH`.

    Args:
        width: The width in pixels.
        height: The height in pixels.
    """
    if min(width, height) < 1:
        raise InvalidInput(
            f"an image of {width} x {height} pixels is empty, expected at least 1 x 1"
        )
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_LENGTH:
        raise TooLarge(
            f"an image of {width} x {height} pixels exceeds the limit of "
            f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE_LENGTH} pixels a side"
        )


def read_picture(path: Path | str) -> Pixels:
    """Read an image file as `decode_image` decodes it. Error messages include the path.

    Args:
        path: The file. Its format is detected from its contents.

    Returns:
        RGB, uint8 [H, W, 3].

    Raises:
        InvalidInput: If the file is unreadable, corrupt or in an unsupported format.
        TooLarge: If the file or the image exceeds a size limit.
    """
    try:
        return decode_image(read_file(Path(path)))
    except HanaError as error:
        raise type(error)(f"cannot read {str(path)!r}: {error}") from error


def decode_image(data: bytes, check_size: Callable[[int, int], None] | None = None) -> Pixels:
    """Decode a file's first frame: upright, in sRGB, with transparency composited on white.

    Args:
        data: The file contents.
        check_size: Called with the upright width and height before the pixels are allocated. It may
            raise.

    Returns:
        RGB, uint8 [H, W, 3].
    """
    with _open_validated_image(data) as (image, orientation, size):
        if check_size:
            check_size(*size)
        if orientation == 1 and _is_plain_rgb_png(image):
            assert isinstance(image.fp, io.BytesIO)
            return imagecodecs.spng_decode(image.fp.getvalue())  # twice as fast as Pillow
        _rescale_png_transparency(image)
        rgb_image = _convert_to_display_rgb(_decode_scaled_ppm(image, data) or image)
        return np.array(
            rgb_image.transpose(_ORIENTATION_TRANSPOSES[orientation])
            if orientation > 1
            else rgb_image
        )


@contextmanager
def _open_validated_image(
    data: bytes,
) -> Iterator[tuple[ImageFile.ImageFile, int, tuple[int, int]]]:
    """Yield the image, its orientation and its upright size. Convert errors to `HanaError`."""
    validate_file_size(len(data))
    try:
        image, orientation = _open_image(data)
        width, height = image.size[::-1] if orientation >= 5 else image.size
        validate_image_size(width, height)
        with image:
            yield image, orientation, (width, height)
    except HanaError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLarge(
            f"the image exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
        ) from error
    except Exception as error:  # Pillow's decoders raise many exception types
        raise InvalidInput(
            f"the image is corrupt, truncated or of an unsupported variant ({error})"
        ) from error


def _open_image(data: bytes) -> tuple[ImageFile.ImageFile, int]:
    """Return a file's first frame, not yet decoded, and the EXIF orientation still to apply.

    Any ICC profile is in the image's `info`.
    """
    if not data:
        raise InvalidInput("the file is empty")
    image_format = next(
        (
            candidate
            for candidate in IMAGE_FORMATS.values()
            if re.match(candidate.signature, data, re.DOTALL)
        ),
        None,
    )
    if image_format is None:
        raise InvalidInput(
            f"the file is not an image in a supported format: {', '.join(IMAGE_FORMATS)}"
        )
    try:
        decoder_class = pkgutil.resolve_name(image_format.decoder_class)
    except ImportError as error:
        raise InvalidInput("a HEIC image requires the 'heic' extra") from error
    data, metadata = image_format.split_metadata(data)
    image = decoder_class(io.BytesIO(data))
    for key, block in vars(metadata).items():
        value = block or image.info.get(key)
        image.info[key] = value if isinstance(value, bytes) else b""
    merged_metadata = ImageMetadata(image.info["exif"], image.info["xmp"])
    if not image.info["exif"]:
        del image.info["exif"]  # otherwise Pillow ignores a TIFF's own tags
    return image, 1 if image_format.is_auto_oriented else merged_metadata.parse_orientation()


def _is_plain_rgb_png(image: ImageFile.ImageFile) -> bool:
    """Return whether `image` is a PNG of 8-bit RGB samples that need no conversion for display."""
    return (
        image.format == "PNG"
        and [tile.args for tile in image.tile] == ["RGB"]
        and not (image.has_transparency_data or image.info["icc_profile"])
    )


def _decode_scaled_ppm(image: ImageFile.ImageFile, data: bytes) -> Image.Image | None:
    """Decode a binary PPM or PGM whose maxval is not 255, which Pillow reads sample by sample."""
    if image.format != "PPM" or (tile := image.tile[0]).codec_name != "ppm":
        return None
    assert isinstance(tile.args, tuple)
    max_value = tile.args[1]
    shape = (image.height, image.width, len(image.getbands()))
    values = np.ndarray(shape, ">u2" if max_value > 255 else "u1", data, tile.offset)
    return Image.fromarray(np.broadcast_to(_quantize_to_uint8(values, max_value), (*shape[:2], 3)))


def _rescale_png_transparency(image: ImageFile.ImageFile) -> None:
    """Reduce a 16-bit PNG's transparent colour to 8 bits, as Pillow does only for the pixels."""
    if image.format != "PNG" or (key := image.info.get("transparency")) is None:
        return
    if image.tile[0].args == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _convert_to_display_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _convert_gray_to_uint8(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha or image.mode not in ("RGB", "L", "CMYK"):
        is_gray = image.mode in ("1", "L", "LA")
        image = (image.convert("RGBA") if alpha else image).convert("L" if is_gray else "RGB")
    if profile:
        image = _convert_to_srgb(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _quantize_to_uint8(values: np.ndarray, max_value: float) -> NDArray[np.uint8]:
    return np.nan_to_num(values * np.float32(255 / max_value)).clip(0, 255).round().astype(np.uint8)


def _convert_gray_to_uint8(image: Image.Image) -> Image.Image:
    """Scale a grayscale image to 8 bits.

    Pillow's conversion clips at 255, and ignores a TIFF's bit depth and photometric interpretation.
    """
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    is_signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
    if image.mode == "F":
        max_value = 1
    elif bits == 32 and 0 <= values.min() <= values.max() < 2**16:
        max_value = 2**16 - 1  # programs without a 16-bit type store 16-bit samples in 32 bits
    else:
        max_value = 2 ** (bits - is_signed) - 1
        values = values.view(np.uint32) if bits == 32 and not is_signed else values
    levels = _quantize_to_uint8(values, max_value)
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    gray_image = Image.fromarray(255 - levels if white_is_zero else levels)
    if "transparency" in image.info:
        gray_image.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray_image


def _convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Apply an ICC profile. Like a viewer, ignore a corrupt or mismatched one."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        return (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    except ImageCms.PyCMSError:
        return image
