"""AVIF and JPEG payloads, and their rate control."""

import io

import numpy as np
import pytest
from PIL import Image

from hana_imaging.psnr import compute_psnr_db
from hana_models.systems.digital import avif
from hana_models.systems.digital.compression import AVIF, JPEG, ImageCompressor, decompress_payload

FORMATS = pytest.mark.parametrize("image_format", [AVIF, JPEG], ids=["avif", "jpeg"])


@pytest.fixture(scope="module")
def small_pixels(photo):
    return photo[::3, ::3].copy()


def save_image(pixels, image_format, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def open_image(file):
    return np.array(Image.open(io.BytesIO(file)))


def measure_best_psnr_db(image_format, pixels, max_bytes):
    payload = ImageCompressor(image_format, pixels).compress_to_size(max_bytes)
    assert len(payload) <= max_bytes
    return compute_psnr_db(pixels, decompress_payload(image_format, payload, *pixels.shape[:2])[0])


@pytest.mark.parametrize("size", [(1, 1), (32, 32), (33, 17), (4200, 3)])
@pytest.mark.parametrize("level", [0, avif.MAX_QUALITY_LEVEL])
def test_rebuilt_avif_decodes_like_original_file(small_pixels, size, level):
    image = Image.fromarray(small_pixels).resize(size)
    avif_file = save_image(
        np.array(image),
        "AVIF",
        quality=100 * level // avif.MAX_QUALITY_LEVEL,
        **avif.ENCODER_OPTIONS,
    )
    payload = avif.encode_payload(image, level)
    assert len(payload) < len(avif_file) - 280
    assert np.array_equal(
        open_image(avif.build_avif_file(payload + bytes(50), size)), open_image(avif_file)
    )


@pytest.mark.parametrize(
    ("image_format", "name", "quality", "fixed_bytes"),
    [(AVIF, "AVIF", 40, 290), (JPEG, "JPEG", 40, 190)],
)
def test_psnr_tuning_beats_pillow_defaults(small_pixels, image_format, name, quality, fixed_bytes):
    default_file = save_image(small_pixels, name, quality=quality, optimize=True)
    assert (
        measure_best_psnr_db(image_format, small_pixels, len(default_file) - fixed_bytes)
        > compute_psnr_db(small_pixels, open_image(default_file)) + 0.4
    )


@pytest.mark.parametrize("max_bytes", [5000, 30_000])  # 4:2:0 and 4:4:4
def test_rate_control_selects_largest_fitting_payload(small_pixels, max_bytes):
    sizes = np.array(
        [len(JPEG.encode(Image.fromarray(small_pixels), level)) for level in range(40, 100)]
    )
    assert min(0.97 * max_bytes, sizes[sizes <= max_bytes].max()) <= len(
        ImageCompressor(JPEG, small_pixels).compress_to_size(max_bytes)
    )


def test_rate_control_is_order_independent_with_few_encodes(small_pixels):
    byte_limits = range(700, 3000, 160)
    rising = ImageCompressor(AVIF, small_pixels)
    falling = ImageCompressor(AVIF, small_pixels)
    assert [*map(rising.compress_to_size, byte_limits)] == [
        *map(falling.compress_to_size, reversed(byte_limits))
    ][::-1]
    assert len(rising.payload_cache) <= 2 * len(byte_limits)


@FORMATS
def test_image_is_downscaled_when_no_level_fits(small_pixels, image_format):
    max_bytes = len(image_format.encode(Image.fromarray(small_pixels), 0)) // 2
    assert measure_best_psnr_db(image_format, small_pixels, max_bytes) > 18
    assert ImageCompressor(image_format, small_pixels).compress_to_size(3) is None


@FORMATS
def test_side_above_format_limit_is_downscaled(image_format):
    assert measure_best_psnr_db(image_format, np.full((1, 65_535, 3), 90, np.uint8), 30_000) > 40


@FORMATS
def test_noise_image_exceeds_45_db_with_large_limit(image_format):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    assert measure_best_psnr_db(image_format, noise, 10**6) > 45


@FORMATS
def test_damaged_payload_gives_image_or_outage(photo, image_format, capfd):
    rng = np.random.default_rng(0)
    outages = []
    payload = ImageCompressor(image_format, photo[:48, :64]).compress_to_size(400)
    for index in range(150):
        damaged = np.frombuffer(payload, np.uint8).copy()
        damaged[rng.integers(0, 20 if index % 2 else len(damaged), 3)] = rng.integers(256)
        for case in (damaged.tobytes(), payload[:index], rng.bytes(index), bytes(index)):
            pixels, outage = decompress_payload(image_format, case, 48, 64)
            assert pixels.shape == (48, 64, 3) and (not outage or (pixels == 128).all())
            outages.append(outage)
    assert any(outages) and capfd.readouterr() == ("", "")
