"""AVIF tuned for PSNR, without the bytes that the receiver can derive from the image size.

An AVIF file is 275 bytes of container, an AV1 sequence header and one AV1 frame. A payload is one
byte of flags for the enabled coding tools, followed by the frame and optional zero padding.
"""

import io
import struct
from collections.abc import Iterator

from PIL import Image

MAX_QUALITY_LEVEL = 63
"""Level n is AV1's quantizer 63 - n. Pillow's 101 qualities are these 64, some of them twice."""
ENCODER_OPTIONS = {
    "speed": 6,
    "max_threads": 1,  # the bytes then do not depend on the machine's cores
    "subsampling": "4:4:4",
    "autotiling": False,
    "advanced": {"tune": "psnr", "enable-cdef": "1", "enable-restoration": "1"},
}
"""Options for PSNR. Pillow's defaults, perceptual tuning at 4:2:0, lose about 0.75 dB."""

# types of AV1's open bitstream units (OBUs)
_OBU_SEQUENCE_HEADER = 1
_OBU_FRAME = 6
# Pillow writes BT.709 primaries, the sRGB transfer function and the BT.601 matrix.
_COLOR_DESCRIPTION = (1, 13, 6)


def encode_payload(image: Image.Image, level: int) -> bytes:
    """Encode an image to a payload whose first byte is below 32.

    Args:
        image: An RGB image.
        level: The quality level, from 0 to MAX_QUALITY_LEVEL.
    """
    file = io.BytesIO()
    image.save(file, "AVIF", quality=round(100 * level / MAX_QUALITY_LEVEL), **ENCODER_OPTIONS)
    units = dict(_parse_obus(dict(_parse_boxes(file.getvalue()))[b"mdat"]))
    bits = "".join(f"{byte:08b}" for byte in units[_OBU_SEQUENCE_HEADER])
    tools = bits[len(_build_size_fields(image.size)) :][:6]
    return bytes([int(tools[:3] + tools[4:], 2)]) + units[_OBU_FRAME]  # omits superres (always off)


def decode_payload(payload: bytes, size: tuple[int, int]) -> Image.Image:
    """Decode a payload to an RGB image.

    Args:
        payload: The result of `encode_payload`, optionally zero-padded.
        size: The image's (width, height).
    """
    return Image.open(io.BytesIO(build_avif_file(payload, size)), formats=["AVIF"]).convert("RGB")


def build_avif_file(payload: bytes, size: tuple[int, int]) -> bytes:
    """Wrap a payload in a complete, standard AVIF file.

    Args:
        payload: The result of `encode_payload`, optionally zero-padded.
        size: The image's (width, height).
    """
    stream = _build_obu(_OBU_SEQUENCE_HEADER, _build_sequence_header(payload[0], size))
    stream += _build_obu(_OBU_FRAME, payload[1:].rstrip(b"\0"))  # a frame's last byte is never zero
    start = len(_build_container(size, 0, 0)) + len(_build_box(b"mdat"))
    return _build_container(size, start, len(stream)) + _build_box(b"mdat", stream)


def _build_size_fields(size: tuple[int, int]) -> str:
    """Build a sequence header's bits up to the image size (AV1 specification, section 5.5.1)."""
    side_bits = [f"{side - 1:b}" for side in size]
    # Profile 1 (4:4:4), still_picture, the reduced header, and level 31 (no limits).
    return (
        "001"
        + "11"
        + "11111"
        + "".join(f"{len(bits) - 1:04b}" for bits in side_bits)
        + "".join(side_bits)
    )


def _build_sequence_header(tools: int, size: tuple[int, int]) -> bytes:
    """Build the sequence header for the `tools` flags.

    They are 128 x 128 superblocks, filter intra, the edge filter, CDEF and restoration.
    """
    bits = _build_size_fields(size) + f"{tools >> 2:03b}0{tools & 3:02b}"
    # 8-bit depth, color description, full range, one chroma quantizer, no grain, trailing bit.
    bits += "01" + "".join(f"{code:08b}" for code in _COLOR_DESCRIPTION) + "1001"
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)


def _build_container(size: tuple[int, int], start: int, length: int) -> bytes:
    """Build the boxes of one AV1 image item, whose data is at file offset `start`."""
    version_and_flags = bytes(4)
    properties = _build_box(
        b"ipco",
        _build_box(b"ispe", version_and_flags, struct.pack(">II", *size)),
        _build_box(b"pixi", version_and_flags, bytes([3, 8, 8, 8])),
        _build_box(b"av1C", bytes([0x81, 1 << 5 | 31, 0, 0])),  # the profile and the level again
        _build_box(b"colr", b"nclx", struct.pack(">3HB", *_COLOR_DESCRIPTION, 0x80)),
    )
    # Item 1 has those four properties, of which the third is essential.
    associations = _build_box(
        b"ipma", version_and_flags, struct.pack(">IH", 1, 1), bytes([4, 1, 2, 0x83, 4])
    )
    item = _build_box(b"infe", struct.pack(">B3xHH", 2, 1, 0), b"av01\0")
    return _build_box(b"ftyp", b"avif", version_and_flags, b"avifmif1miaf") + _build_box(
        b"meta",
        version_and_flags,
        _build_box(b"hdlr", version_and_flags, bytes(4), b"pict", bytes(13)),
        _build_box(b"pitm", version_and_flags, struct.pack(">H", 1)),
        _build_box(
            b"iloc", version_and_flags, struct.pack(">Bx4HII", 0x44, 1, 1, 0, 1, start, length)
        ),
        _build_box(b"iinf", version_and_flags, struct.pack(">H", 1), item),
        _build_box(b"iprp", properties, associations),
    )


def _build_box(type_code: bytes, *parts: bytes) -> bytes:
    return (8 + sum(map(len, parts))).to_bytes(4) + type_code + b"".join(parts)


def _parse_boxes(file: bytes) -> Iterator[tuple[bytes, bytes]]:
    while file:
        length = int.from_bytes(file[:4])
        yield file[4:8], file[8:length]
        file = file[length:]


def _build_obu(type_code: int, body: bytes) -> bytes:
    """Build an OBU from its type, its LEB128 length and its body."""
    groups = [len(body) >> shift & 127 for shift in range(0, len(body).bit_length() or 1, 7)]
    return bytes([type_code << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]]) + body


def _parse_obus(stream: bytes) -> Iterator[tuple[int, bytes]]:
    while stream:
        start = next(index for index in range(1, len(stream)) if stream[index] < 128) + 1
        length = sum((byte & 127) << 7 * index for index, byte in enumerate(stream[1:start]))
        yield stream[0] >> 3, stream[start : start + length]
        stream = stream[start + length :]
