import numpy as np
import pytest

from hana_models.phy.waveform.ofdm.resource_mapping import get_data_cells


@pytest.mark.parametrize("group_count", [1, 2, 3, 10, 13, 191, 192, 301])
def test_each_block_covers_the_band_and_the_frame_without_sharing_a_cell(group_count):
    cells = get_data_cells(group_count)

    assert np.bincount(cells).max() == 1
    assert len(cells) == group_count * 13 * 192
    blocks = cells.reshape(-1, 192)
    frequencies = np.exp(2j * np.pi * blocks / 256).mean(1)
    assert np.abs(frequencies - frequencies.mean()).max() < 0.1
    times = (blocks / (group_count * 13 * 256)).mean(1)
    assert np.abs(times - 0.5).max() < 0.05
