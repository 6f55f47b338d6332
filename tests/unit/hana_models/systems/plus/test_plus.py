"""The shipped hana-plus, on a photograph that it was not trained on."""

from itertools import product

import numpy as np
import pytest
import torch

from hana.settings import Fading
from hana_channel.mimo import Channel
from hana_models.inference import transmit_pixels
from hana_models.systems.plus.photo import source_coder
from helpers import transmit_in_process

SNRS_DB = (-20, -15, -10, -6, 0, 6, 12, 18, 24, 30, 40, 60)


def test_sample_image_reaches_expected_psnr(codecs, photo):
    assert transmit_in_process(codecs, photo, 5, 0.0025)[1] > 28.7
    assert transmit_in_process(codecs, photo[40:360:10, 130:450:10], 5, 0.0025)[1] > 21


@pytest.mark.parametrize("error_variance", [0, 0.1])
@pytest.mark.parametrize("step", [2, 19])
def test_psnr_is_monotonic_in_snr(codecs, photo, error_variance, step):
    pixels = photo[::step, ::step]
    scores = [
        np.mean(
            [transmit_in_process(codecs, pixels, snr, error_variance, seed)[1] for seed in range(3)]
        )
        for snr in SNRS_DB
    ]
    assert np.diff(scores).min() > -0.03  # the sampling noise where the curve is flat
    assert scores[-1] > scores[0] + 4


def test_psnr_increases_with_bandwidth_ratio(codecs, photo):
    scores = [
        transmit_in_process(codecs, photo, 6, 0.05, ratio=1 / divisor)[1]
        for divisor in (192, 96, 48, 24, 12, 6)
    ]
    assert np.diff(scores).min() > 0.8


def test_pilots_compensate_for_csi_error(codecs, photo):
    perfect, with_pilots, without_pilots = (
        transmit_in_process(codecs, photo, 18, v, pilots=p)[1]
        for v, p in ((0, 0), (0.1, None), (0.1, 0))
    )
    assert perfect > with_pilots > perfect - 1.5
    assert with_pilots > without_pilots + 2


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (120, 120, 120), (10, 200, 90)])
def test_flat_images_exceed_48_db(codecs, color):
    assert transmit_in_process(codecs, np.full((300, 200, 3), color, np.uint8), 0, 0.05)[1] > 48


@pytest.mark.parametrize(
    "fading",
    [
        *(Fading(*array) for array in ((2, 2), (4, 4), (64, 64), (2, 64), (16, 8), (5, 7))),
        Fading(rician_k=10),
        Fading(tx_correlation=0.9, rx_correlation=0.9),
        Fading(tx_correlation=1),
    ],
    ids=Fading.format_label,
)
@pytest.mark.parametrize("pilots", [None, 0])
def test_no_outage_on_other_arrays_and_fading(codecs, photo, fading, pilots):
    for seed, (snr_db, error_variance) in enumerate(((0, 0.01), (10, 0.05), (18, 0.1), (30, 0.1))):
        _, psnr_db, outage = transmit_in_process(
            codecs, photo, snr_db, error_variance, seed, fading, pilots=pilots
        )
        assert not outage and psnr_db > 20


@pytest.mark.parametrize("size", [1, 7, 16, 33, 40, 65, 80, 100])
def test_flat_colors_reach_30_db_in_smallest_frames(codecs, size):
    system = codecs["hana-plus"].get_loaded_model("photos").scheme
    colors = torch.tensor(list(product((5, 250), repeat=3)), dtype=torch.uint8)
    pixels = colors[:, None, None].expand(-1, size, size, -1)
    received = transmit_pixels(system, pixels, Channel.draw(range(8), 10, 0)).pictures
    assert (received.float() - pixels).square().mean((1, 2, 3)).max() < 255**2 / 1000


@pytest.mark.parametrize(
    ("size", "array", "ratio", "columns"),
    [
        (40, (16, 16), 1 / 12, 25),
        (40, (16, 16), 1 / 48, 6),
        (16, (16, 16), 1 / 12, 4),
        (8, (16, 16), 1 / 12, 4),  # the minimum frame
        (32, (16, 4), 1 / 12, 64),
        (512, (1, 1), 1 / 48, 16384),
    ],
)
def test_frame_length_follows_ratio_down_to_minimum(codecs, size, array, ratio, columns):
    system = codecs["hana-plus"].get_loaded_model("photos").scheme
    assert system.layout(size, size, *array, ratio, None).columns == columns


def test_chunked_batch_with_outages_matches_individual_images(codecs, photo, monkeypatch):
    monkeypatch.setattr(source_coder, "get_chunk_superblocks", lambda _: 32)  # two images
    codec = codecs["hana-plus"]
    pixels = torch.tensor(np.stack([photo[y : y + 96, 200:328] for y in range(0, 300, 60)]))
    channel = Channel.draw(range(5), [-30, 12, -30, 20, 15], assumed_snr_db=12)
    batched = transmit_pixels(codec, pixels, channel)
    assert batched.outage.tolist() == [True, False, True, False, False]
    for index, image in enumerate(batched.pictures):
        individual = transmit_pixels(codec, pixels[index, None], channel[index : index + 1])
        difference = (image.int() - individual.pictures[0]).abs()
        assert difference.max() <= 1 and difference.float().mean() < 1e-3


def test_flat_area_next_to_texture_has_no_blocking_artifacts(codecs, photo):
    pixels = photo[:384, :576].copy()
    pixels[:, 256:] = (200, 180, 90)
    received = np.asarray(transmit_in_process(codecs, pixels, -6, 0.1)[0], float)[:, 320:]
    steps = [np.diff(received, axis=0)[31::32], np.diff(received, axis=1)[:, 31::32]]
    assert max(np.abs(step).mean() for step in steps) < 0.6  # gray levels; 1.5 without deblocking
