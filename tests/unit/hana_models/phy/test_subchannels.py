"""The mapping between real symbols and subchannels."""

import numpy as np
import pytest
import torch

from hana_models.phy.hybrid.subchannels import Subchannels
from hana_models.phy.sequences import SequenceId, generate_prbs


def test_subchannels_are_sorted_and_preserve_energy_at_low_papr():
    sinr = np.array([[[4.0, 1.0], [3.0, 0.0], [5.0, 2.0]]])
    subchannels = Subchannels(np.array([[8, 8, 4]]), np.array([[160, 160, 96]]), sinr, 168)
    assert subchannels.sinr.tolist() == [[5, 4, 3, 2, 1, 0]]
    assert subchannels.real_symbol_counts.tolist() == [[192, 320, 320, 192, 320, 0]]
    real_symbols = torch.ones(1, subchannels.max_real_symbol_count)
    y = subchannels.pad_spans(subchannels.modulate_symbols(real_symbols), 168)
    assert float(y.abs().square().sum()) == pytest.approx(1344 / 2) and not y[0, 1, 1].any()
    assert y.abs().square().max() < 10
    demodulated = subchannels.demodulate_symbols(y, torch.eye(2).expand(1, 3, 2, 2))[0]
    assert torch.allclose(demodulated[:1344], torch.ones(1344), atol=1e-5)
    assert not demodulated[1344:].any()


@pytest.mark.parametrize("max_length", [15, 16, 95, 96, 200])
def test_each_frame_is_spread_by_a_dft_of_its_own_length(max_length):
    lengths = np.array([[1], [7], [max_length - 1], [max_length]])
    subchannels = Subchannels(max_length - lengths, lengths, np.ones((4, 1, 1)), max_length)
    real_symbols = torch.randn(4, 2 * max_length, generator=torch.Generator().manual_seed(0))
    y = subchannels.pad_spans(subchannels.modulate_symbols(real_symbols), max_length)
    signs = 1 - 2.0 * torch.tensor(generate_prbs(2 * max_length, SequenceId.SIGNS))
    spectra = torch.view_as_complex((real_symbols * signs / 2**0.5).view(4, -1, 2))
    for row, spectrum, [length] in zip(y[:, 0, 0], spectra, lengths, strict=True):
        expected = torch.fft.ifft(spectrum[:length], norm="ortho")
        assert torch.allclose(row[-length:], expected, atol=1e-5)
        assert not row[:-length].any()
