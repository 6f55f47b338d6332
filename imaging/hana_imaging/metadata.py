"""Tolerant parsing of an image's orientation and ICC profile.

Pillow parses all metadata when it opens a file, and fails on malformed blocks that viewers ignore.
The `split_*` functions therefore remove the metadata before Pillow decodes the pixels.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

_ORIENTATION_TAG = 0x0112
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}
"""`struct` formats by TIFF field type. The orientation should be type 3, but writers vary."""
_MAX_INFLATED_BYTES = 16 << 20
"""The limit on a decompressed PNG chunk: above any ICC profile, and cheap to allocate."""
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_TIFF_METADATA_TAGS = (282, 283, 296, 700, 33723, 34377, 34665, 34853, 40965)
"""The TIFF tags for resolution, XMP, IPTC, Photoshop data and the EXIF sub-IFDs."""
_JPEG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"


@dataclass
class ImageMetadata:
    """The metadata blocks that affect how an image is displayed. An absent block is empty."""

    exif: bytes = b""
    xmp: bytes = b""
    icc_profile: bytes = b""

    def parse_orientation(self) -> int:
        """Return the EXIF orientation, from 1 (upright) to 8, or the XMP one if EXIF has none."""
        xmp_match = re.search(rb'tiff:Orientation(?:="|>)([1-8])', self.xmp)
        return _parse_exif_orientation(self.exif) or (int(xmp_match[1]) if xmp_match else 1)


def _iterate_tiff_entries(tiff: bytes) -> Iterator[tuple[str, int, int, int]]:
    """Yield the byte order, offset, tag and field type of each entry in a TIFF's first IFD.

    The header points to a count of 12-byte entries: tag, type, length and value. EXIF blocks have
    the same layout.
    """
    with suppress(struct.error, KeyError):
        byte_order = {b"II*\0": "<", b"MM\0*": ">"}[tiff[:4]]
        [start] = struct.unpack_from(f"{byte_order}I", tiff, 4)
        [count] = struct.unpack_from(f"{byte_order}H", tiff, start)
        for offset in range(start + 2, start + 2 + 12 * count, 12):
            tag, field_type, _, _ = struct.unpack_from(f"{byte_order}HHII", tiff, offset)
            yield byte_order, offset, tag, field_type


def _parse_exif_orientation(exif: bytes) -> int | None:
    exif = exif.removeprefix(b"Exif\0\0")
    for byte_order, offset, tag, field_type in _iterate_tiff_entries(exif):
        if tag == _ORIENTATION_TAG and field_type in _INTEGER_TYPES:
            [value] = struct.unpack_from(byte_order + _INTEGER_TYPES[field_type], exif, offset + 8)
            return value if 1 <= value <= 8 else None
    return None


def split_tiff_metadata(data: bytes) -> tuple[bytes, ImageMetadata]:
    """Replace each metadata entry of a TIFF file with a one-byte entry under a private tag.

    Args:
        data: The file contents.

    Returns:
        The modified contents, and empty metadata.
    """
    stripped = bytearray(data)
    for byte_order, offset, tag, _ in _iterate_tiff_entries(data):
        if tag in _TIFF_METADATA_TAGS:
            struct.pack_into(f"{byte_order}HHII", stripped, offset, 65000, 1, 1, 0)
    return bytes(stripped), ImageMetadata()


def split_png_metadata(data: bytes) -> tuple[bytes, ImageMetadata]:
    """Separate a PNG file's metadata from the chunks that define its pixels.

    After the 8-byte signature, each chunk consists of a length, a name, a body and a checksum.

    Args:
        data: The file contents.

    Returns:
        The contents without metadata, and the metadata.
    """
    view = memoryview(data)
    offset = 8
    stripped = bytearray(view[:offset])
    blocks: dict[str, bytes] = {}
    while offset + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, offset)
        chunk = view[offset : offset + 12 + length]
        offset += 12 + length
        if name in _PNG_PIXEL_CHUNKS:
            stripped += chunk
        else:
            with suppress(ValueError, zlib.error):
                _read_png_chunk(name, bytes(chunk[8:-4]), blocks)
        if name == b"IEND":
            break
    return bytes(stripped), ImageMetadata(**blocks)


def _read_png_chunk(name: bytes, body: bytes, blocks: dict[str, bytes]) -> None:
    """Add a chunk to `blocks`. Only the first of each kind is decompressed, to bound the cost."""
    keyword, _, text = body.partition(b"\0")
    if name == b"eXIf":
        blocks["exif"] = body
        return
    keyword_fields = {b"XML:com.adobe.xmp": "xmp", b"Raw profile type exif": "exif"}
    field = "icc_profile" if name == b"iCCP" else keyword_fields.get(keyword)
    if field is None or field in blocks:
        return
    blocks[field] = b""
    is_compressed = name in (b"iCCP", b"zTXt") or (name == b"iTXt" and text.startswith(b"\1"))
    if name != b"tEXt":  # flags come first, and in iTXt a language and a translated keyword too
        text = text[2:].split(b"\0", 2)[-1] if name == b"iTXt" else text[1:]
    if is_compressed:
        text = zlib.decompressobj().decompress(text, _MAX_INFLATED_BYTES)
    # ImageMagick stores EXIF as three header lines followed by hexadecimal digits.
    blocks[field] = bytes.fromhex(text.split(b"\n", 3)[-1]) if field == "exif" else text


def split_jpeg_metadata(data: bytes) -> tuple[bytes, ImageMetadata]:
    """Separate a JPEG file's metadata from the segments that define its pixels.

    Each segment before the scan starts with 0xFF, a marker, and a length that includes its own two
    bytes.

    Args:
        data: The file contents.

    Returns:
        The contents without metadata, and the metadata.
    """
    offset = 2
    stripped = bytearray(data[:2])
    metadata = ImageMetadata()
    profile_segments = dict[bytes, bytes]()
    while offset + 4 <= len(data):
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        if prefix != 0xFF or marker in (0xDA, 0xFF) or length < 2:
            break
        segment = data[offset : offset + 2 + length]
        offset += 2 + length
        body = segment[4:]
        # Complete JFIF and Adobe segments specify the colour space of the pixels.
        describes_pixels = body.startswith((b"JFIF", b"Adobe")) and len(body) >= 12
        if not 0xE0 <= marker <= 0xEF or describes_pixels:
            stripped += segment
        elif body.startswith(b"Exif\0"):
            metadata.exif = metadata.exif or body[6:]
        elif body.startswith(_JPEG_XMP_PREFIX):
            metadata.xmp = body
        elif body.startswith(b"ICC_PROFILE\0"):  # split into numbered segments
            profile_segments[body[12:13]] = body[14:]
    metadata.icc_profile = b"".join(
        profile_segments[sequence_number] for sequence_number in sorted(profile_segments)
    )
    return b"".join((stripped, memoryview(data)[offset:])), metadata


def split_avif_metadata(data: bytes) -> tuple[bytes, ImageMetadata]:
    """Rename an AVIF file's EXIF item so that the decoder ignores it.

    Args:
        data: The file contents.

    Returns:
        The modified contents, and empty metadata, since AVIF stores the orientation outside EXIF.
    """
    return re.sub(rb"(?s)(infe\x02.{7})Exif", rb"\1skip", data, count=1), ImageMetadata()
