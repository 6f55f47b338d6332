"""HEVC payloads: the rebuilt headers, every image size, and the missing extra."""

import sys

import numpy as np
import pytest
from PIL import Image

import hana_models
from hana.errors import UnknownModel
from hana_imaging.psnr import compute_psnr_db
from hana_models.model_loader import get_served_codec, load_all_codecs
from hana_models.systems.digital import hevc
from hana_models.systems.digital.compression import HEVC


@pytest.mark.parametrize("size", [(1, 1), (17, 33), (32, 32), (130, 65), (17_000, 1)], ids=str)
def test_rebuilt_stream_decodes_like_the_x265_stream(photo, size):
    image = Image.fromarray(photo).resize(size)
    for level in (0, 25, 30, 31, 51) if size[0] < 100 else (20,):
        stream = hevc.encode_stream(image, level)
        payload = hevc.encode_payload(image, level)
        assert payload[0] < 32 and len(payload) < len(stream) - 80
        decoded = hevc.decode_payload(payload + bytes(7), size)
        assert np.array_equal(decoded, hevc.decode_stream(stream, size))
        if level == hevc.MAX_QUALITY_LEVEL:
            assert compute_psnr_db(np.array(image), np.array(decoded)) > 55


def test_saturated_colors_are_not_clipped():
    for color in ((255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 0, 255), (255, 255, 255)):
        payload = hevc.encode_payload(Image.new("RGB", (8, 8), color), hevc.MAX_QUALITY_LEVEL)
        assert hevc.decode_payload(payload, (8, 8)).getcolors() == [(64, color)]


def test_damaged_payload_gives_an_image_of_the_expected_size(photo):
    payload = HEVC.create_compressor(photo[:48, :64]).compress_to_size(300)
    noise = np.random.default_rng(0)
    for damaged in (payload[:1], payload[:20], b"\x1f\xff", *(noise.bytes(40) for _ in range(20))):
        assert HEVC.decompress(damaged, 48, 64)[0].shape == (48, 64, 3)


def test_missing_extra_is_named_and_other_models_are_served(monkeypatch, photo_directory):
    monkeypatch.setitem(sys.modules, hevc.EXTRA_MODULE, None)
    codecs = load_all_codecs()
    assert "avif-ldpc" in codecs and "hevc-ldpc" not in codecs
    with pytest.raises(UnknownModel, match="hevc-ldpc needs the 'hevc' extra"):
        get_served_codec(codecs, "hevc-ldpc")
    for name in ("hevc-ldpc", "hevc-bound"):
        with pytest.raises(UnknownModel, match=f"{name} needs the 'hevc' extra"):
            hana_models.evaluate(name, photo_directory)
