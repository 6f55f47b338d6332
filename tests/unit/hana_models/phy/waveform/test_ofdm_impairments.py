import numpy as np
import pytest

from hana.errors import InvalidInput
from hana_models.phy.waveform.ofdm.impairments import Echo, Impairments, simulate_capture
from hana_models.phy.waveform.ofdm.transmitter import Transmission, modulate_frame

TONE_FREQUENCY = 0.39


@pytest.fixture
def transmission(draw_symbols):
    return modulate_frame(draw_symbols(1, 24576))


def test_the_snr_counts_only_the_noise_in_the_occupied_band(transmission, generator):
    samples = transmission.samples[0]

    capture = simulate_capture(transmission, Impairments(snr_db=10), generator)[0]

    noise_spectrum = np.fft.fft(capture[: len(samples)] - samples, norm="ortho")
    is_occupied = np.abs(np.fft.fftfreq(len(samples))) < 104 / 256
    noise_power = np.mean(np.abs(noise_spectrum * is_occupied) ** 2)
    assert 10 * np.log10(transmission.mean_power / noise_power) == pytest.approx(10, abs=0.1)


def test_a_tone_is_delayed_resampled_shifted_and_echoed_exactly(generator):
    def compute_tone(times):
        return np.exp(2j * np.pi * TONE_FREQUENCY * times)

    tone = Transmission(compute_tone(np.arange(4000)).astype(np.complex64)[None], 1, 1.0)
    impairments = Impairments(
        delay=10.3,
        gain_db=20,
        phase_deg=90,
        carrier_offset=0.01,
        clock_offset_ppm=500,
        echoes=(Echo(3.5, -20, 180),),
    )

    capture = simulate_capture(tone, impairments, generator)[0]

    indices = np.arange(100, 3900)
    times = (indices - 10.3) * 1.0005
    paths = (compute_tone(times) - 0.1 * compute_tone(times - 3.5)) / 1.01**0.5
    expected = 10j * paths * np.exp(0.02j * np.pi * indices)
    np.testing.assert_allclose(capture[indices], expected, atol=0.02)


def test_clipping_limits_the_time_samples(transmission, generator):
    capture = simulate_capture(transmission, Impairments(clip_db=3), generator)

    peak_power = np.abs(capture).max() ** 2
    assert 10 * np.log10(peak_power / transmission.mean_power) == pytest.approx(3, abs=0.02)


def test_dc_and_quantization_have_their_levels(transmission, generator):
    impairments = Impairments(snr_db=10, dc_db=-20, sample_bits=4)

    capture = simulate_capture(transmission, impairments, generator)

    assert abs(capture.mean()) ** 2 / transmission.mean_power == pytest.approx(0.01, rel=0.2)
    assert 10 < len(np.unique(capture.real)) <= 16


@pytest.mark.parametrize(
    "arguments", [{"delay": -1}, {"carrier_offset": 5000}, {"snr_db": float("nan")}]
)
def test_a_value_out_of_range_is_named(arguments):
    ((name, value),) = arguments.items()

    with pytest.raises(InvalidInput, match=f"{name} must be between .*, not {value}"):
        Impairments(**arguments)


def test_a_matrix_for_another_array_is_rejected(transmission, generator):
    with pytest.raises(InvalidInput, match=r"\[2, 2\], expected finite \[n_rx, 1\]"):
        simulate_capture(transmission, Impairments(), generator, np.eye(2))
