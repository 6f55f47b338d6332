"""A better channel never gives a worse image. `benchmarks/snr_sweep.py` runs the full sweep."""

import numpy as np
import pytest
import torch

import hana_models
from hana.settings import FADING_MODELS

SNRS_DB = [-6, 0, 18, 40]
OTHER_SYSTEMS = [
    "hana-plus-large",
    "hana",
    "hana-no-distill",
    "swinjscc",
    "swinjscc-no-sa",
    "deepjscc-mimo",
    "deepjscc-v",
    "deepjscc",
]


def check_sweep(codec, images, **settings):
    rows = hana_models.evaluate(codec, images, snr_db=SNRS_DB, metrics=(), **settings)
    assert [row["snr_db"] for row in rows] == SNRS_DB
    psnr_db = np.array([row["psnr_db"] for row in rows])
    assert (np.maximum.accumulate(psnr_db) - psnr_db).max() <= 0.1, psnr_db
    assert [row["outage_rate"] for row in rows[1:]] == [0] * len(rows[1:])


@pytest.fixture(scope="module")
def image(photo):
    """An image whose frame has three full OFDM blocks at a ratio of 1/6."""
    return torch.tensor(photo[:384:3, 100:484:3]).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("fading", FADING_MODELS)
@pytest.mark.parametrize("model", ["hana-plus", "avif-ldpc"])
def test_psnr_rises_with_snr_on_every_fading_model(codecs, image, model, fading):
    for sigma_e2 in (0, 0.1):
        settings = {"fading": fading, "sigma_e2": sigma_e2, "ratio": 1 / 6}
        # A new analog allocation moves one draw of hana-plus by up to 0.2 dB either way.
        check_sweep(codecs[model], image, draws=2 if model == "hana-plus" else 1, **settings)


@pytest.mark.parametrize("fading", ["rayleigh", "awgn", "tdl-a", "tdl-d", "cdl-c"])
@pytest.mark.parametrize("model", ["hana-plus", "avif-ldpc"])
def test_psnr_rises_with_snr_in_open_loop(codecs, image, model, fading):
    check_sweep(codecs[model], image, fading=fading, sigma_e2=0, no_csi=True, ratio=1 / 6)


def test_a_long_header_survives_the_variation_within_a_block(codecs, photo):
    images = torch.tensor(photo[:384, :512]).permute(2, 0, 1)[None] / 255
    check_sweep(codecs["hana-plus"], images, fading="tdl-a", sigma_e2=0.1, ratio=1 / 24)


@pytest.mark.parametrize("model", OTHER_SYSTEMS)
def test_psnr_rises_with_snr_for_the_other_systems(codecs, image, model):
    thumbnails = torch.cat(image[..., :32, :].split(32, 3))
    images = image if model == "hana-plus-large" else thumbnails
    for fading in ("rayleigh", "tdl-a"):
        check_sweep(codecs[model], images, fading=fading, sigma_e2=0.1)
