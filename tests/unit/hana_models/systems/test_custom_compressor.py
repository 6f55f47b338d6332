"""A user's compressor on the LDPC link and at the capacity bound."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hana_models
from hana.errors import InvalidInput
from hana_channel import Channel
from hana_models import CapacityBound, Codec
from hana_models.model_loader import load_all_codecs
from helpers import ROOT

IMAGES = torch.full((1, 3, 32, 32), 0.2)
BLACK_IMAGE = np.zeros((32, 32, 3), np.uint8)
SOURCE = """
import numpy as np

class MeanColor:
    def compress(self, image, max_bytes):
        return image.mean((0, 1)).astype(np.uint8).tobytes() if max_bytes >= 3 else None

    def decompress(self, data, height, width):
        return np.tile(np.frombuffer(data, np.uint8), (height, width, 1))

MEAN = MeanColor()
"""


class RecordingCompressor:
    def __init__(self, build_payload, decoded=BLACK_IMAGE):
        self.build_payload = build_payload
        self.decoded = decoded
        self.sent = []
        self.received = []

    def compress(self, image, max_bytes):
        image[:] = 0  # must not reach the reference of the metrics
        self.sent.append(self.build_payload(max_bytes))
        return self.sent[-1]

    def decompress(self, data, height, width):
        self.received.append(data)
        return self.decoded


def evaluate_link_and_bound(compressor):
    models = [compressor, CapacityBound.from_compressor(compressor)]
    return hana_models.evaluate(models, IMAGES, snr_db=10, sigma_e2=0, metrics=[])


@pytest.mark.parametrize(
    "build_payload",
    [lambda _: b"", lambda _: b"\0a\x80\0\0", bytes, lambda size: b"\x80" * size],
    ids=["empty", "trailing zeros", "full of zeros", "full of markers"],
)
def test_decompress_receives_exactly_the_compressed_bytes(build_payload):
    compressor = RecordingCompressor(build_payload)
    rows = evaluate_link_and_bound(compressor)
    assert len(compressor.sent) == 2 and compressor.received == compressor.sent
    assert [row["model"] for row in rows] == ["RecordingCompressor", "RecordingCompressor-bound"]
    assert [row["psnr_db"] for row in rows] == pytest.approx([13.98] * 2, abs=0.01)


def test_none_from_either_method_is_an_outage():
    for compressor in (RecordingCompressor(lambda _: None), RecordingCompressor(bytes, None)):
        assert [row["outage_rate"] for row in evaluate_link_and_bound(compressor)] == [1, 1]


@pytest.mark.parametrize(
    ("compressor", "message"),
    [
        (RecordingCompressor(lambda size: bytes(size + 1)), r"returned \d+ bytes.*max_bytes=\d+"),
        (RecordingCompressor(lambda _: "text"), "compress returned str, expected bytes"),
        (RecordingCompressor(bytes, np.zeros((32, 32, 3))), r"returned float64 \[32, 32, 3\]"),
        (RecordingCompressor(bytes, np.zeros((3, 32, 32), np.uint8)), r"uint8 \[3, 32, 32\]"),
        (RecordingCompressor(bytes, b"pixels"), "decompress returned bytes"),
        (RecordingCompressor, "expected an instance"),
        (SimpleNamespace(compress=print), r"no method decompress\(data, height, width\)"),
    ],
)
def test_invalid_compressor_is_named(compressor, message):
    with pytest.raises(InvalidInput, match=message):
        Codec.from_compressor(compressor)(IMAGES, Channel.draw([0], 10))


def test_plugin_compressor_is_evaluated_and_served(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    reference = f"{tmp_path / 'mine.py'}:MEAN"
    rows = hana_models.evaluate(
        [reference, f"{reference}.bound"], IMAGES, snr_db=10, sigma_e2=0, metrics=[]
    )
    scores = {row["model"]: row["psnr_db"] for row in rows}
    assert scores == {"mine-mean": 100, "mine-mean-bound": 100}
    codec = load_all_codecs(extra_models=[reference])["mine-mean"]
    assert torch.allclose(codec(IMAGES, Channel.draw([0], 10)).pictures, IMAGES)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in codec uses dd and cp")
def test_command_line_example_selects_the_highest_quality_that_fits(photo):
    example = runpy.run_path(str(ROOT / "examples" / "command_line_codec.py"))
    # The stand-in encoder truncates the PPM file to `quality` bytes.
    codec = example["CommandLineCodec"](
        ["dd", "if={input}", "of={output}", "bs={quality}", "count=1"],
        ["cp", "{input}", "{output}"],
        [10, 20, 40, 1000],
    )
    image = photo[:4, :6]
    assert codec.compress(image, 9) is None
    assert [len(codec.compress(image, size)) for size in (10, 39, 40)] == [10, 20, 40]
    assert np.array_equal(codec.decompress(codec.compress(image, 1000), 4, 6), image)
