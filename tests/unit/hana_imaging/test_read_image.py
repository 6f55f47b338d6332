"""Images decode as a viewer displays them, and invalid files raise a descriptive error."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from hana.errors import InvalidInput, TooLarge
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import decode_image, read_picture
from helpers import build_png, compute_max_difference, run_command


def encode_file(image, image_format, **options):
    file = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, image_format, **options)
    return file.getvalue()


@pytest.fixture
def crop(photo):
    return photo[100:148, 200:264]


@pytest.mark.parametrize(
    "image_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000"]
)
def test_format_is_detected_despite_wrong_suffix(tmp_path, crop, image_format):
    (tmp_path / "a.txt").write_bytes(encode_file(Image.fromarray(crop), image_format, quality=95))
    assert compute_psnr_db(crop, read_picture(tmp_path / "a.txt")) > 30


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
def test_exif_orientation_is_applied(tmp_path, crop, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode_file(Image.fromarray(np.rot90(crop)), image_format, exif=exif, quality=95)
    assert compute_psnr_db(crop, decode_image(data)) > 30
    (tmp_path / "a").write_bytes(data)
    assert read_picture(tmp_path / "a").shape[:2] == crop.shape[:2]


def build_exif(*entries):
    """Build an EXIF block from (tag, type, length, value) entries."""
    packed = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    "malformed_exif",
    [b"", b"not TIFF", b"II*\0\xff\xff\0\0", build_exif((0x112, 2, 2, 54), (0x11A, 5, 9, 999))],
)
def test_malformed_exif_is_ignored(crop, image_format, malformed_exif):
    image = Image.fromarray(crop)
    valid_exif = build_exif((0x100, 3, 1, 1), (0x101, 3, 1, 1))
    if image_format == "AVIF":  # its encoder accepts only valid EXIF
        data = encode_file(image, image_format, exif=valid_exif).replace(
            valid_exif, malformed_exif.ljust(len(valid_exif), b"\0")
        )
    else:
        data = encode_file(image, image_format, exif=b"Exif\0\0" + malformed_exif)
    assert np.array_equal(decode_image(data), decode_image(encode_file(image, image_format)))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
def test_orientation_is_applied_despite_mistyped_tag(crop, image_format):
    exif = b"Exif\0\0" + build_exif((0x112, 4, 1, 8), (0x11A, 2, 3, 0x3237))
    data = encode_file(Image.fromarray(np.rot90(crop, -1)), image_format, exif=exif, quality=95)
    assert compute_psnr_db(crop, decode_image(data)) > 30


def test_large_or_corrupt_png_metadata_is_tolerated():
    xmp = b'<x tiff:Orientation="3">' + b" " * 1_600_000
    chunks = [
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp)),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2_000_000))),
        (b"zTXt", b"Raw profile type exif\0\7broken"),
        (b"iCCP", b"\0"),
        (b"pHYs", b"\0"),
    ]
    assert decode_image(build_png(2, 1, 8, 0, b"\0\1\2", chunks))[0, :, 0].tolist() == [2, 1]


def test_corrupt_jpeg_and_tiff_metadata_is_ignored(crop):
    image = Image.fromarray(crop)
    jpeg = encode_file(image, "JPEG")
    truncated_segments = b"\xff\xe0\0\6JFIF" + b"\xff\xee\0\7Adobe" + b"\xff\xe2\0\x0eICC_PROFILE\0"
    assert np.array_equal(
        decode_image(jpeg[:2] + truncated_segments + jpeg[2:]), decode_image(jpeg)
    )
    tiff = build_gray_tiff(2, 8, b"\1\2", extra=[(700, 3, 1, 5), (34675, 3, 1, 5)])
    assert decode_image(tiff)[0, :, 0].tolist() == [1, 2]


def build_gray_tiff(width, bits, data, photometric=1, extra=()):
    """Build a grayscale TIFF file of one row."""
    tags = {256: width, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 200, 279: len(data)}
    entries = [(tag, 3, 1, value) for tag, value in tags.items()]
    return build_exif(*entries, *extra).ljust(200, b"\0") + data


@pytest.mark.parametrize(
    "data",
    [
        build_gray_tiff(4, 16, struct.pack("<4H", 65535, 65278, 32639, 0), photometric=0),
        build_gray_tiff(4, 12, bytes.fromhex("000 010 808 fff".replace(" ", ""))),
        build_gray_tiff(4, 32, struct.pack("<4I", 0, 0x01010101, 0x80808080, 2**32 - 1)),
        b"P2 4 1 1023 0 4 514 1023 ",
        b"P5 4 1 255 \0\1\x80\xff",
        b"P5 4 1 1023 " + struct.pack(">4H", 0, 4, 514, 1023),
        b"P5 4 1 65535 " + struct.pack(">4H", 0, 257, 32896, 65535),
        b"P6 4 1 65535 " + np.repeat([0, 257, 32896, 65535], 3).astype(">u2").tobytes(),
        encode_file(Image.fromarray(np.uint16([[0, 257, 32896, 65535]])), "JPEG2000"),
        encode_file(Image.fromarray(np.uint8([[0, 1, 128, 255]])), "JPEG2000", no_jp2=True),
    ],
    ids=range(10),
)
def test_gray_is_scaled_for_any_depth_and_polarity(data):
    assert decode_image(data).tolist() == [[[value] * 3 for value in (0, 1, 128, 255)]]


def test_reading_does_not_change_global_state(tmp_path, crop):
    (tmp_path / "a").write_bytes(encode_file(Image.fromarray(crop), "HEIF"))
    script = """if True:
        import warnings, numpy, PIL.Image
        before = list(warnings.filters)
        from hana_imaging.read import read_picture
        print(read_picture("a").shape, warnings.filters == before, "HEIF" in PIL.Image.OPEN)
    """
    assert run_command("python", "-c", script, cwd=tmp_path).stdout == "(48, 64, 3) True False\n"


@pytest.mark.parametrize(
    ("mode", "image_format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP")]
)
def test_transparency_is_composited_on_white(mode, image_format):
    image = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255]]])).convert(
        mode
    )
    assert decode_image(encode_file(image, image_format, lossless=True))[0].tolist() == [
        [value] * 3 for value in (255, 127, 0)
    ]


@pytest.mark.parametrize("image_format", ["PNG", "GIF"])
def test_transparent_palette_entry_becomes_white(image_format):
    image = Image.fromarray(np.uint8([[0, 1]]), "P")
    image.putpalette([9, 9, 9, 200, 0, 50])
    assert decode_image(encode_file(image, image_format, transparency=0)).tolist() == [
        [[255] * 3, [200, 0, 50]]
    ]


@pytest.mark.parametrize(
    ("image_format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")]
)
def test_16_bit_gray_is_scaled_not_clipped(image_format, dtype):
    image = Image.fromarray(np.array([[0, 257, 32896, 65535]], dtype))
    assert decode_image(encode_file(image, image_format))[0, :, 1].tolist() == [0, 1, 128, 255]


def test_16_bit_rgb_transparency_key_is_applied():
    pixels = b"\0" + struct.pack(">6H", 0xFFFF, 0x8080, 0, 0x1234, 0x1234, 0x1234)
    assert decode_image(build_png(2, 1, 16, 2, pixels)).tolist() == [[[255, 128, 0], [0x12] * 3]]
    keyed = build_png(2, 1, 16, 2, pixels, [(b"tRNS", b"\x12\x34" * 3)])
    assert decode_image(keyed).tolist() == [[[255, 128, 0], [255] * 3]]


def test_4_bit_gray_transparency_key_is_applied():
    keyed = build_png(2, 1, 4, 0, b"\0\x53", [(b"tRNS", b"\0\x05")])
    assert decode_image(keyed)[0, :, 0].tolist() == [255, 51]


def test_cmyk_is_converted_to_rgb(crop):
    assert (
        compute_psnr_db(
            crop,
            decode_image(encode_file(Image.fromarray(crop).convert("CMYK"), "JPEG", quality=98)),
        )
        > 35
    )


def test_icc_profile_is_applied_unless_corrupt():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    red = Image.new("RGB", (2, 2), (255, 0, 0))
    assert (
        compute_max_difference(
            decode_image(encode_file(red, "PNG", icc_profile=swapped))[0, 0], np.uint8([0, 0, 255])
        )
        <= 2
    )
    assert decode_image(encode_file(red, "PNG", icc_profile=b"broken"))[0, 0].tolist() == [
        255,
        0,
        0,
    ]


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_only_first_frame_is_decoded(image_format):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    data = encode_file(first, image_format, save_all=True, append_images=[second])
    assert compute_max_difference(decode_image(data), np.asarray(first)) < 6


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"hello", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not an image"),
        (build_png(9, 9, data=b"\0" * 300)[:45], "truncated"),
    ],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, data, message):
    (tmp_path / "bad.png").write_bytes(data)
    with pytest.raises(InvalidInput, match=f"bad.png.*{message}"):
        read_picture(tmp_path / "bad.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(8001, 8000), (10_000, 10_000), (50_000, 50_000), (65_536, 1)])
def test_oversized_image_is_rejected_from_header(size):
    with pytest.raises(TooLarge, match="64 megapixels"):
        decode_image(build_png(*size))
