"""Results that the transmissions of an evaluation batch share."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

import hana_models
from hana_models import CapacityBound, Codec, result_cache
from hana_models.result_cache import get_or_compute, read_uncached_clock, share_results
from hana_models.systems.digital import ldpc_link
from hana_models.systems.digital.compression import JPEG, PayloadFormat


def test_results_are_stored_only_inside_the_block_and_until_their_last_use():
    compute = itertools.count().__next__
    with share_results():
        results = [get_or_compute("key", compute, is_last_use=index == 1) for index in range(4)]
    results += [get_or_compute("key", compute) for _ in range(2)]
    assert results == [0, 0, 1, 1, 2, 3]


def test_the_clock_counts_the_time_of_a_reused_result(monkeypatch):
    clock = SimpleNamespace(seconds=0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(result_cache, "time", clock)

    def compute():
        clock.seconds += 5

    with share_results():
        for _ in range(3):
            get_or_compute("key", compute)
        assert (clock.seconds, read_uncached_clock()) == (5, 15)


def test_a_grid_shares_encodes_and_plans_without_changing_a_score(photo, monkeypatch):
    encode = Mock(wraps=JPEG.encode)
    image_format = PayloadFormat(
        encode, JPEG.decode, JPEG.typical_bpp, JPEG.downscale_threshold_level
    )
    plan_frame = Mock(wraps=ldpc_link.plan_frame)
    monkeypatch.setattr(ldpc_link, "plan_frame", plan_frame)
    link = Codec.from_scheme(ldpc_link.LdpcLink(image_format))
    models = [link, CapacityBound("bound", image_format)]
    images = np.stack([photo[:72, :96], photo[100:172, 200:296]])

    def compute_psnrs(models, snrs_db):
        channel = {"snr_db": snrs_db, "sigma_e2": 0.01, "n_tx": 4, "n_rx": 4}
        rows = hana_models.evaluate(models, images, ratio=1 / 12, metrics=[], **channel)
        return [row["psnr_db"] for row in rows]

    shared_psnrs = compute_psnrs(models, [10, 11])

    encodes = [(call.args[0].tobytes(), call.args[1]) for call in encode.call_args_list]
    assert len(encodes) == len(set(encodes))
    assert plan_frame.call_count == 2 * len(images)
    assert shared_psnrs == [
        compute_psnrs(model, snr_db)[0] for model in models for snr_db in (10, 11)
    ]


def test_frames_with_equal_csi_share_one_plan(photo, monkeypatch):
    plan_frame = Mock(wraps=ldpc_link.plan_frame)
    monkeypatch.setattr(ldpc_link, "plan_frame", plan_frame)
    images = np.stack([photo[:32, offset : offset + 32] for offset in (0, 100, 200)])
    channel = {"snr_db": 10, "sigma_e2": 0, "fading": "awgn", "n_tx": 1, "n_rx": 1}

    [row] = hana_models.evaluate("avif-ldpc", images, metrics=[], **channel)

    assert (plan_frame.call_count, row["outage_rate"]) == (1, 0)
