"""HEVC intra (the codec inside BPG) tuned for PSNR, without the bytes that the receiver can derive.

x265 writes three parameter sets and one slice. A payload is the quality level, followed by the
slice's entropy-coded data and optional zero padding. Section numbers are those of ITU-T H.265.
PyAV is an extra, so it is imported on first use.
"""

import re
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from av import VideoFrame

EXTRA = "hevc"
EXTRA_MODULE = "av"
MAX_QUALITY_LEVEL = 51
"""Level n is the quantization parameter (QP) 51 - n."""
ESCAPE_LEVEL = 31
"""The first byte has five bits for the level. From this value, a second byte holds the excess."""
MIN_CODING_BLOCK_SIDE = 8
CTU_SIDES = (16, 32, 64)
"""Coding tree unit (CTU) sizes. x265 rejects an image that is smaller than one CTU."""
TRANSFORM_DEPTH = 3
PIXEL_FORMAT = "yuv444p10le"
MAX_SAMPLE = 1023
RGB_TO_YCGCO = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]], np.float32) * MAX_SAMPLE / (4 * 255)
"""From 8-bit RGB to full-range 10-bit YCgCo, whose rows are closer to orthogonal than BT.601's."""
SAMPLE_OFFSETS = np.array([0, 512, 512], np.float32)
X265_PARAMETERS = {
    "keyint": 1,
    "ipratio": 1,  # the intra frame then has exactly the requested QP
    "info": 0,
    "log-level": "error",
    "pools": "none",  # the bytes then do not depend on the machine's cores
    "frame-threads": 1,
    "allow-non-conformance": 1,  # a long, narrow image exceeds the side limit of every level
    # `build_hevc_stream` declares the following, so they must not follow the preset.
    "wpp": 0,
    "min-cu-size": MIN_CODING_BLOCK_SIDE,
    "tu-intra-depth": TRANSFORM_DEPTH,
    "sao": 1,
    "signhide": 1,
    "strong-intra-smoothing": 1,
    "tskip": 0,
}

# types of network abstraction layer (NAL) units
_NAL_IDR_SLICE = 20
_NAL_VPS = 32
_NAL_SPS = 33
_NAL_PPS = 34
_START_CODE = b"\0\0\1"
# Main 4:4:4 10 Intra, at level 8.5 (no limits); section 7.3.3.
_PROFILE_TIER_LEVEL = f"{0x04_08000000_9C2800000000_FF:096b}"


def encode_payload(image: Image.Image, level: int) -> bytes:
    """Encode an image to a payload whose first byte is below 32.

    Args:
        image: An RGB image.
        level: The quality level, from 0 to MAX_QUALITY_LEVEL.
    """
    nal_unit = encode_stream(image, level).rpartition(_START_CODE)[2]
    slice_data = nal_unit[2:].replace(b"\0\0\3", b"\0\0")  # removes the emulation prevention bytes
    header = _build_slice_header(level)
    if not slice_data.startswith(header):
        raise RuntimeError(
            f"x265 wrote the slice header {slice_data[: len(header)].hex()}, "
            f"expected {header.hex()}"
        )
    level_bytes = [level] if level < ESCAPE_LEVEL else [ESCAPE_LEVEL, level - ESCAPE_LEVEL]
    return bytes(level_bytes) + slice_data.removeprefix(header)


def decode_payload(payload: bytes, size: tuple[int, int]) -> Image.Image:
    """Decode a payload to an RGB image.

    Args:
        payload: The result of `encode_payload`, optionally zero-padded.
        size: The image's (width, height).
    """
    return decode_stream(build_hevc_stream(payload, size), size)


def encode_stream(image: Image.Image, level: int) -> bytes:
    """Encode an image to x265's complete Annex B stream, with its edges extended to whole blocks.

    Args:
        image: An RGB image.
        level: The quality level, from 0 to MAX_QUALITY_LEVEL.
    """
    import av

    width, height, ctu_side = _compute_coded_size(image.size)
    padding = ((0, height - image.height), (0, width - image.width), (0, 0))
    samples = np.pad(np.asarray(image), padding, "edge") @ RGB_TO_YCGCO.T + SAMPLE_OFFSETS
    frame = av.VideoFrame(width, height, PIXEL_FORMAT)
    for index, plane in enumerate(_get_planes(frame)):
        plane[:] = samples[..., index].round().clip(0, MAX_SAMPLE)
    parameters = X265_PARAMETERS | {"qp": MAX_QUALITY_LEVEL - level, "ctu": ctu_side}
    encoder = av.CodecContext.create("libx265", "w")
    encoder.width = width
    encoder.height = height
    encoder.pix_fmt = PIXEL_FORMAT
    encoder.time_base = Fraction(1)
    encoder.options = {
        "preset": "veryslow",
        "tune": "psnr",
        "x265-params": ":".join(f"{key}={value}" for key, value in parameters.items()),
    }
    return b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))


def decode_stream(stream: bytes, size: tuple[int, int]) -> Image.Image:
    """Decode an Annex B stream to an RGB image.

    Args:
        stream: The result of `encode_stream` or `build_hevc_stream`.
        size: The image's (width, height), to which the frame is cropped.

    Raises:
        ValueError: The stream is damaged.
    """
    import av

    decoder = av.CodecContext.create("hevc", "r")
    decoder.thread_count = 1
    decoder.options = {"err_detect": "explode"}
    try:
        [frame] = decoder.decode(av.Packet(stream)) + decoder.decode(None)
    except av.FFmpegError as error:
        raise ValueError(f"the HEVC stream is damaged: {error}") from error
    samples = np.stack(_get_planes(frame), -1)[: size[1], : size[0]] - SAMPLE_OFFSETS
    pixels = samples @ np.linalg.inv(RGB_TO_YCGCO).T
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def build_hevc_stream(payload: bytes, size: tuple[int, int]) -> bytes:
    """Wrap a payload in a complete, standard Annex B stream.

    Args:
        payload: The result of `encode_payload`, optionally zero-padded.
        size: The image's (width, height).
    """
    level_length = 1 + (payload[0] == ESCAPE_LEVEL)
    level = sum(payload[:level_length])
    slice_data = payload[level_length:].rstrip(b"\0")  # its last byte holds a stop bit
    return (
        _build_nal_unit(_NAL_VPS, _build_video_parameter_set())
        + _build_nal_unit(_NAL_SPS, _build_sequence_parameter_set(size))
        + _build_nal_unit(_NAL_PPS, _build_picture_parameter_set())
        + _build_nal_unit(_NAL_IDR_SLICE, _build_slice_header(level) + slice_data)
    )


def _compute_coded_size(size: tuple[int, int]) -> tuple[int, int, int]:
    """Compute the padded width and height, and the largest CTU side that fits them."""
    width, height = (max(side + -side % MIN_CODING_BLOCK_SIDE, CTU_SIDES[0]) for side in size)
    return width, height, max(side for side in CTU_SIDES if side <= min(width, height))


def _get_planes(frame: VideoFrame) -> list[np.ndarray]:
    """Return views of the frame's three planes, uint16 [height, width] each."""
    return [
        np.frombuffer(memoryview(plane), "<u2").reshape(frame.height, -1)[:, : frame.width]
        for plane in frame.planes
    ]


def _build_video_parameter_set() -> bytes:
    """Build the VPS of one layer (section 7.3.2.1)."""
    return _pack_bits(
        f"{0x0C01FFFF:032b}",  # ID 0, one base layer, one temporal sublayer, and reserved bits
        _PROFILE_TIER_LEVEL,
        "1" + _encode_exp_golomb(0, 0, 0),  # one buffered picture, no reordering
        "000000" + _encode_exp_golomb(0),  # one layer set
        "00",  # no timing, no extension
    )


def _build_sequence_parameter_set(size: tuple[int, int]) -> bytes:
    """Build the SPS for an image size (section 7.3.2.2)."""
    width, height, ctu_side = _compute_coded_size(size)
    log2_ctu_side = ctu_side.bit_length() - 1
    return _pack_bits(
        "00000001",  # VPS 0, one temporal sublayer
        _PROFILE_TIER_LEVEL,
        _encode_exp_golomb(0, 3) + "0",  # ID 0, 4:4:4 with joint planes
        _encode_exp_golomb(width, height) + "0",  # no conformance window
        _encode_exp_golomb(2, 2, 4),  # 10-bit luma and chroma, 8-bit picture order count
        "1" + _encode_exp_golomb(0, 0, 0),  # one buffered picture, no reordering
        _encode_exp_golomb(0, log2_ctu_side - 3),  # coding blocks from 8 to the CTU
        _encode_exp_golomb(0, min(log2_ctu_side, 5) - 2),  # transforms from 4 to at most 32
        _encode_exp_golomb(0, TRANSFORM_DEPTH - 1),  # inter and intra transform depths
        "0010",  # no scaling lists, no asymmetric partitions, sample adaptive offset, no PCM
        _encode_exp_golomb(0) + "00",  # no reference pictures, no temporal motion vectors
        "100",  # strong intra smoothing, no usability information, no extension
    )


def _build_picture_parameter_set() -> bytes:
    """Build the PPS, in which only the default tools and sign hiding are on (section 7.3.2.3)."""
    return _pack_bits(
        _encode_exp_golomb(0, 0),  # ID 0, SPS 0
        "00000" + "10",  # no slice header options, sign data hiding, no CABAC option
        _encode_exp_golomb(0, 0, 0),  # default reference counts, initial QP 26
        "000",  # no constrained intra prediction, transform skip or QP deltas
        _encode_exp_golomb(0, 0) + "0",  # no chroma QP offsets
        "00000",  # no weighted prediction (2), lossless mode, tiles or wavefronts
        "1000",  # filtering across slices, default deblocking, no scaling or reference lists
        _encode_exp_golomb(0) + "00",  # default merge level, no extensions
    )


def _build_slice_header(level: int) -> bytes:
    """Build the header of the only slice (section 7.3.6.1)."""
    qp_delta = MAX_QUALITY_LEVEL - level - 26
    return _pack_bits(
        "10" + _encode_exp_golomb(0, 2),  # first slice, prior pictures are output, PPS 0, intra
        "11",  # sample adaptive offset for luma and chroma
        _encode_exp_golomb(2 * abs(qp_delta) - (qp_delta > 0)),  # the mapping of signed values
        "1",  # filtering across slices
    )


def _build_nal_unit(type_code: int, body: bytes) -> bytes:
    """Build a NAL unit with its start code and its emulation prevention bytes (section 7.4.2)."""
    escaped_body = re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", body)
    return b"\0" + _START_CODE + bytes([type_code << 1, 1]) + escaped_body


def _encode_exp_golomb(*values: int) -> str:
    """Encode unsigned integers as exponential Golomb bit strings (section 9.2)."""
    return "".join(f"{value + 1:0{2 * (value + 1).bit_length() - 1}b}" for value in values)


def _pack_bits(*fields: str) -> bytes:
    """Pack bit strings to bytes, with a stop bit and zero alignment bits."""
    bits = "".join(fields) + "1"
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)
