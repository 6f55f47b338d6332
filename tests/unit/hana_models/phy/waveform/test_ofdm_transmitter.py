import numpy as np
import pytest

from hana.errors import InvalidInput
from hana_models.phy.waveform.ofdm.transmitter import modulate_frame

PREAMBLE_LENGTH = 1024


@pytest.mark.parametrize("n_tx", [1, 2, 4])
def test_a_frame_has_prefixes_guard_bands_and_no_dc(draw_symbols, n_tx):
    samples = modulate_frame(draw_symbols(n_tx, 6000)).samples

    ofdm_symbols = samples[:, PREAMBLE_LENGTH:].reshape(n_tx, -1, 288)
    np.testing.assert_array_equal(ofdm_symbols[..., :32], ofdm_symbols[..., -32:])
    power = (np.abs(np.fft.fft(ofdm_symbols[..., 32:])) ** 2).mean((0, 1))
    is_active = power > 1e-9 * power.max()
    assert np.flatnonzero(~is_active).tolist() == [0, *range(105, 152)]


@pytest.mark.parametrize("kind", ["gaussian", "constant", "impulse", "zeros"])
def test_any_payload_stays_within_full_scale_at_a_gaussian_papr(draw_symbols, kind):
    symbols = {
        "gaussian": draw_symbols(1, 24576),
        "constant": np.ones((1, 24576), complex),
        "impulse": np.eye(1, 24576, dtype=complex) * 24576**0.5,
        "zeros": np.zeros((1, 24576), complex),
    }[kind]

    transmission = modulate_frame(symbols)

    power = np.abs(transmission.samples) ** 2
    assert power.max() <= 1
    assert transmission.papr_db == pytest.approx(
        10 * np.log10(power.max() / power.mean()), abs=1e-3
    )
    assert transmission.papr_db < (18 if kind == "zeros" else 13)


def test_overhead_and_symbol_power_describe_the_samples(draw_symbols):
    transmission = modulate_frame(draw_symbols(1, 24576))

    assert transmission.samples.shape == (1, 42208)
    assert transmission.overhead == pytest.approx(42208 / 24576 - 1)
    assert transmission.mean_power / transmission.symbol_power == pytest.approx(208 / 256, rel=0.02)


def test_the_waveform_of_revision_1_is_unchanged():
    """Recordings store it. A change needs a new WAVEFORM_REVISION, and a receiver for both."""
    samples = modulate_frame(np.exp(1j * np.arange(600)).reshape(2, -1), b"metadata").samples

    checksum = (samples * np.exp(1j * np.arange(samples.size) ** 1.5).reshape(2, -1)).sum()
    assert checksum == pytest.approx(40.9648 + 9.4739j, abs=1e-3)


@pytest.mark.parametrize(
    ("symbols", "metadata", "message"),
    [
        (np.ones((3, 8), complex), b"", r"shape\[0\] is 3, expected 1, 2 or 4"),
        (np.ones((1, 0), complex), b"", "d > 0"),
        (np.ones((1, 8)), b"", "float64"),
        ([[1j]], b"", "is a list"),
        (np.full((1, 8), 2j), b"", "mean power of 4"),
        (np.full((1, 8), complex("nan")), b"", "mean power of nan"),
        (np.ones((1, 8), complex), bytes(55), "55 bytes, expected at most 54"),
    ],
)
def test_invalid_arguments_are_rejected(symbols, metadata, message):
    with pytest.raises(InvalidInput, match=message):
        modulate_frame(symbols, metadata)
