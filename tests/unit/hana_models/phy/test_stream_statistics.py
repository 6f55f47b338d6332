"""Stream gains and stream selection, from the CSI alone."""

import numpy as np

from hana.settings import Fading
from hana_channel.mimo import Channel, Csi
from hana_models.phy.stream_statistics import StreamStatistics


def sample_complex_normal(rng, *shape):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(2)


def test_shrinkage_matches_rayleigh_theory():
    csi = Channel.draw(range(30), 10, 0.1).csi
    gains = np.concatenate([StreamStatistics.from_csi(csi[i : i + 1]).gains for i in range(30)])
    assert np.allclose(gains.mean(0)[:12], csi.s.mean(0)[:12] / 1.1, rtol=0.04)


def test_gain_lower_bound_excludes_error_only_streams():
    matrices = sample_complex_normal(np.random.default_rng(0), 40, 16, 16).astype(np.complex64)
    matrices[:, :, 10:] = 0  # six dead antennas
    csi = Channel.draw(range(40), 18, 0.055, Fading(matrices=matrices)).csi
    for index in range(40):
        statistics = StreamStatistics.from_csi(csi[index : index + 1])
        assert (
            statistics.gain_lower_bound[0, :8].min() > 1
            and statistics.gain_lower_bound[0, 10:].max() < 0.2
        )


def test_open_loop_stream_count_follows_pilot_count():
    statistics = StreamStatistics.from_csi(Csi.open_loop((1, 16, 16), 10))
    assert [statistics.select_active_streams(count).sum() for count in (1, 4, 16, 64)] == [
        1,
        4,
        12,
        12,
    ]
