"""The capacity bounds of the digital baseline."""

import numpy as np
import pytest
import torch

import hana_models
from hana.errors import InvalidInput, UnknownModel
from hana.settings import Fading
from hana_channel import Channel, Csi
from hana_models.systems.digital.bounds import (
    CAPACITY_BOUNDS,
    compute_capacity_bits,
    compute_open_loop_bits,
    compute_water_filling_bits,
)


@pytest.fixture(scope="module")
def small_pixels(photo):
    return photo[::3, ::3].copy()


def test_capacity_matches_water_filling():
    assert compute_water_filling_bits(np.array([3.0, 3.0])) == pytest.approx(4)
    assert compute_water_filling_bits(np.array([1.5, 0.01])) == pytest.approx(2)
    csi = Channel.draw([0], 60, 0).csi
    expected = 10 * float((1 + 1e6 * csi.s**2).log2().sum())
    assert compute_capacity_bits(csi, 10, 0) == pytest.approx(expected, rel=1e-3)


def test_blocks_share_power_and_have_separate_pilots():
    csi = Csi.from_estimate(torch.tensor([1, 1, 0j]).reshape(1, 3, 1, 1), 0)
    # The two nonzero blocks take the power of the third, whose 92 columns have no gain.
    assert compute_capacity_bits(csi, 428, 0) == pytest.approx(336 * np.log2(1 + 428 / 336))
    assert compute_capacity_bits(csi, 428, 8) == pytest.approx(320 * np.log2(1 + 404 / 320))


def test_open_loop_capacity_is_most_of_closed_loop():
    closed_loop, open_loop = (Channel.draw([0], 10, no_csi=case) for case in (False, True))
    bits = compute_open_loop_bits(open_loop.h_true[0], open_loop.csi, 1536, None)
    assert 0.8 < bits / compute_capacity_bits(closed_loop.csi, 1536, None) < 1
    assert compute_open_loop_bits(open_loop.h_true[0], open_loop.csi, 1536, 0) == 0


def test_bounds_rank_in_order_and_report_outages(photo_directory):
    rows = hana_models.evaluate(
        list(CAPACITY_BOUNDS),
        photo_directory,
        limit=1,
        pilots=[None, 0],
        sigma_e2=0.1,
        snr_db=[-40, 18],
    )
    rows_by_key = {(row["model"], row["pilots"], row["snr_db"]): row for row in rows}
    order = [("avif-bound", "auto"), ("avif-bound", 0), ("jpeg-bound", 0)]
    first, second, third = (rows_by_key[*case, 18]["psnr_db"] for case in order)
    assert first > second > third
    assert (
        rows_by_key["jpeg-bound", 0, -40]["outage_rate"] == 1
        and rows_by_key["jpeg-bound", 0, -40]["psnr_db"] < 12
    )


def test_thumbnails_have_no_outage_at_low_snr(cifar_directory):
    rows = hana_models.evaluate(
        list(CAPACITY_BOUNDS), cifar_directory, limit=8, snr_db=-6, sigma_e2=0.1
    )
    assert all(row["outage_rate"] == 0 and row["psnr_db"] > 20 for row in rows)


def test_bound_ignores_assumed_variances(small_pixels):
    bound = CAPACITY_BOUNDS["jpeg-bound"]
    target = bound.build_target(134, 200, Fading(), None, None)
    pixels = torch.from_numpy(small_pixels)[None]
    matched = Channel.draw([0], 0, 0.1)
    optimistic = Channel.draw([0], 0, 0.1, assumed_snr_db=20, assumed_sigma_e2=0)
    first, second = (target.transmit_batch(pixels, case).decoded for case in (matched, optimistic))
    assert torch.equal(first.pictures, second.pictures)


def test_bound_rejects_excess_pilots_and_cannot_be_loaded():
    with pytest.raises(InvalidInput, match="frame of 16 columns takes at most 15 pilots"):
        CAPACITY_BOUNDS["avif-bound"].build_target(32, 32, Fading(), None, 16)
    with pytest.raises(InvalidInput, match="block of 168 columns takes at most 167 pilots"):
        CAPACITY_BOUNDS["avif-bound"].build_target(512, 768, Fading(model="tdl-a"), None, 200)
    with pytest.raises(UnknownModel):
        hana_models.load("avif-bound")
