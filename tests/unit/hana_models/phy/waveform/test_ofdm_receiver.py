import dataclasses
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from hana.errors import InvalidInput
from hana_models.phy.waveform.ofdm.impairments import Echo, Impairments, simulate_capture
from hana_models.phy.waveform.ofdm.plot import build_frame_figure
from hana_models.phy.waveform.ofdm.receiver import FailureReason, ReceivedFrame, receive_frames
from hana_models.phy.waveform.ofdm.signal_field import SignalField
from hana_models.phy.waveform.ofdm.transmitter import modulate_frame

KODAK_COLUMNS = 24576
OFFSETS = Impairments(
    snr_db=20,
    delay=700.3,
    gain_db=-30,
    phase_deg=None,
    carrier_offset=0.005,
    clock_offset_ppm=40,
    dc_db=-20,
    sample_bits=8,
)
ECHO = replace(OFFSETS, echoes=(Echo(17.4, -10),))


def measure_snr_db(frame, symbols):
    return -10 * np.log10(np.mean(np.abs(frame.symbols - symbols) ** 2))


@pytest.fixture
def symbols(draw_symbols):
    return draw_symbols(1, KODAK_COLUMNS)


@pytest.fixture
def capture(symbols, generator):
    return simulate_capture(modulate_frame(symbols), OFFSETS, generator)[0]


@pytest.mark.parametrize("n_tx", [1, 2, 4])
@pytest.mark.parametrize("column_count", [1, 4992, 4993])
def test_an_exact_loopback_returns_the_symbols_and_the_metadata(n_tx, column_count):
    symbols = np.exp(1j * np.arange(n_tx * column_count) ** 2.0).reshape(n_tx, -1)

    (frame,) = receive_frames(modulate_frame(symbols, b"abc").samples)

    np.testing.assert_allclose(frame.symbols, symbols, atol=0.01)
    assert frame.metadata == b"abc".ljust(54, b"\0")
    assert frame.report.start == 0


@pytest.mark.parametrize(("snr_db", "max_loss_db"), [(-3, 0.3), (10, 0.2), (20, 0.25), (40, 3)])
def test_offsets_are_measured_and_cost_little(symbols, generator, snr_db, max_loss_db):
    impairments = replace(OFFSETS, snr_db=snr_db, sample_bits=None)

    (frame,) = receive_frames(simulate_capture(modulate_frame(symbols), impairments, generator))

    report = frame.report
    assert measure_snr_db(frame, symbols) > snr_db - max_loss_db
    assert report.effective_snr_db == pytest.approx(measure_snr_db(frame, symbols), abs=0.5)
    assert report.start == 700
    assert report.carrier_offset == pytest.approx(0.005, abs=5e-6)
    assert report.clock_offset_ppm == pytest.approx(40, abs=15 if snr_db < 0 else 2)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["lost_fraction"] == 0


def test_the_prefix_lowers_the_noise_but_not_the_reported_snr(draw_symbols, generator):
    symbols = draw_symbols(1, 100_000)
    capture = simulate_capture(modulate_frame(symbols), Impairments(10), generator)

    (frame,) = receive_frames(capture)

    assert measure_snr_db(frame, symbols) > 10.15  # averaging 32 of 256 samples gains 0.28 dB
    assert frame.report.snr_db == pytest.approx(10, abs=0.15)


@pytest.mark.parametrize(("delay", "gain_db"), [(5, -10), (30, -10), (25, 6), (9, 0)])
def test_an_echo_costs_what_an_ideal_mmse_equalizer_loses(symbols, generator, delay, gain_db):
    impairments = replace(OFFSETS, snr_db=10, echoes=(Echo(delay, gain_db, 0),))

    (frame,) = receive_frames(simulate_capture(modulate_frame(symbols), impairments, generator))

    amplitude = 10 ** (gain_db / 20)
    response = 1 + amplitude * np.exp(2j * np.pi * delay * np.arange(1, 105) / 256)
    error = np.mean(1 / (1 + 10 * np.abs(response) ** 2 / (1 + amplitude**2)))
    assert measure_snr_db(frame, symbols) == pytest.approx(10 * np.log10(1 / error - 1), abs=0.35)


@pytest.mark.parametrize(("carrier_offset", "clock_offset_ppm"), [(0.09, -200), (-0.0039, 200)])
def test_a_long_frame_is_tracked_past_many_prefixes_of_drift(
    draw_symbols, generator, carrier_offset, clock_offset_ppm
):
    symbols = draw_symbols(1, 200_000)
    impairments = replace(OFFSETS, carrier_offset=carrier_offset, clock_offset_ppm=clock_offset_ppm)

    (frame,) = receive_frames(simulate_capture(modulate_frame(symbols), impairments, generator))

    assert measure_snr_db(frame, symbols) > 19.5
    assert frame.report.clock_offset_ppm == pytest.approx(clock_offset_ppm, abs=1)


def test_phase_noise_is_tracked(symbols, capture, generator):
    phase = np.cumsum(generator.normal(0, 0.003, len(capture)))  # about 0.6 rad over the frame

    (frame,) = receive_frames((capture - capture.mean()) * np.exp(1j * phase))

    assert measure_snr_db(frame, symbols) > 18.5


@pytest.mark.parametrize(("n_rx", "n_tx"), [(2, 1), (2, 2), (4, 4), (4, 2)])
def test_streams_have_the_noise_of_zero_forcing(draw_symbols, generator, n_rx, n_tx):
    symbols = draw_symbols(n_tx, 10_000)
    matrix = np.eye(n_rx, n_tx) + 0.4 * draw_symbols(n_rx, n_tx)
    capture = simulate_capture(modulate_frame(symbols), OFFSETS, generator, matrix)

    (frame,) = receive_frames(capture)

    expected = 0.01 * np.linalg.inv(matrix.conj().T @ matrix)
    for covariance in (np.cov(frame.symbols - symbols), frame.noise_covariance):
        assert np.linalg.norm(covariance - expected) < 0.25 * np.linalg.norm(expected)


def test_a_dead_antenna_does_not_inflate_the_effective_snr(symbols, capture):
    (frame,) = receive_frames(np.stack([capture, np.zeros_like(capture)]))

    assert frame.report.effective_snr_db == pytest.approx(measure_snr_db(frame, symbols), abs=0.5)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_a_capture_does_not_matter(symbols, capture, scale):
    (frame,) = receive_frames(capture * scale)

    assert measure_snr_db(frame, symbols) > 19.5


def test_frames_are_found_at_0_db_whatever_their_neighbors_gain(draw_symbols, generator):
    transmission = modulate_frame(draw_symbols(1, 64))
    captures = [
        simulate_capture(
            transmission,
            replace(ECHO, snr_db=0, delay=9 * index, gain_db=index % 2 * 40),
            generator,
        )
        for index in range(30)
    ]

    starts = [frame.report.start for frame in receive_frames(captures)]

    offsets = np.cumsum([0] + [each.shape[1] for each in captures[:-1]])
    assert starts == (offsets + 9 * np.arange(30)).tolist()


@pytest.mark.parametrize("chunk_length", [97, 4096, 65_537])
def test_chunk_borders_change_nothing_even_in_a_reused_buffer(draw_symbols, chunk_length):
    frames = [modulate_frame(draw_symbols(1, count)).samples[0] for count in (64, 30_000, 7000)]
    capture = np.concatenate([np.zeros(63_900, np.complex64), *frames])

    def generate_chunks():
        buffer = np.empty(chunk_length, np.complex64)
        for start in range(0, len(capture), chunk_length):
            chunk = capture[start : start + chunk_length]
            buffer[: len(chunk)] = chunk
            yield buffer[: len(chunk)]

    expected = list(receive_frames(capture))
    assert [frame.symbols.shape[1] for frame in expected] == [64, 30_000, 7000]
    for frame, expected_frame in zip(receive_frames(generate_chunks()), expected, strict=True):
        assert frame.report.start == expected_frame.report.start
        np.testing.assert_allclose(frame.symbols, expected_frame.symbols, atol=1e-4)


def test_a_long_capture_of_noise_has_no_frame_and_takes_little_memory(draw_symbols):
    tracemalloc.start()
    (failure,) = receive_frames(draw_symbols(1, 50_000) for _ in range(80))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert failure.reason == FailureReason.NO_FRAME
    assert "4,000,000 samples" in failure.message
    assert peak_bytes < 5e6  # the capture has 32e6


@pytest.mark.parametrize("kind", ["empty", "zeros", "dc", "tone", "periodic"])
def test_other_signals_are_no_frame(draw_symbols, kind):
    capture = {
        "empty": np.zeros(0, complex),
        "zeros": np.zeros(20_000, complex),
        "dc": np.full(20_000, 0.3 + 0.1j),
        "tone": np.exp(0.07j * np.arange(20_000)),
        "periodic": np.tile(draw_symbols(1, 128), 150),
    }[kind]

    assert [failure.reason for failure in receive_frames(capture)] == [FailureReason.NO_FRAME]


@pytest.mark.parametrize("length", [1400, 3000, 6000, 42_800])
def test_a_capture_that_ends_early_is_reported_as_cut(capture, length):
    (failure,) = receive_frames(capture[:length])

    assert failure.reason == FailureReason.TRUNCATED
    assert failure.start == 700
    assert f"ends at sample {length:,}" in failure.message


def test_a_capture_may_begin_within_the_preamble(symbols, capture):
    (frame,) = receive_frames(capture[1100:])

    assert frame.report.start == -400
    assert measure_snr_db(frame, symbols) > 19.5


def test_a_cut_frame_does_not_hide_the_next(symbols, capture):
    first, second = receive_frames(np.concatenate([capture[:25_000], capture]))

    assert first.report.lost_fraction >= 0.3
    assert second.report.start == 25_700
    assert measure_snr_db(second, symbols) > 19.5


def test_a_jammed_signal_field_is_reported(capture, draw_symbols):
    capture[1800:5400] += 5 * capture.std() * draw_symbols(1, 3600)[0]

    (failure,) = receive_frames(capture)

    assert failure.reason == FailureReason.SIGNAL_FIELD
    assert "at sample 700 failed its CRC" in failure.message


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"revision": 2}, "revision 2, expected 1"), ({"column_count": 2**31}, "2147483648 symbols")],
)
def test_an_unknown_signal_field_is_reported(monkeypatch, draw_symbols, changes, message):
    modulate = SignalField.modulate
    monkeypatch.setattr(SignalField, "modulate", lambda field: modulate(replace(field, **changes)))

    (failure,) = receive_frames(modulate_frame(draw_symbols(1, 64)).samples)

    assert failure.reason == FailureReason.UNSUPPORTED
    assert message in failure.message


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        (np.zeros(100), r"float64 \[100\], expected complex"),
        (np.zeros((5000, 2), complex), r"\[5000, 2\], expected complex \[n\] or \[n_rx, n\]"),
        (np.array([0, 0, complex("nan")]), "NaN or a value beyond .* at sample 2"),
        (np.array([0, 1e30j]), "at sample 1; check the sample format"),
        ([np.zeros((1, 9), complex), np.zeros((2, 9), complex)], "2 antennas at sample 9"),
    ],
)
def test_an_invalid_capture_is_rejected(capture, message):
    with pytest.raises(InvalidInput, match=message):
        list(receive_frames(capture))


def test_the_figure_shows_the_ripple_of_an_echo(symbols, generator):
    (frame,) = receive_frames(simulate_capture(modulate_frame(symbols), ECHO, generator))
    assert isinstance(frame, ReceivedFrame)

    figure = build_frame_figure(frame, sample_rate=1e6)

    frequencies_khz, gains_db = figure.axes[1].lines[0].get_data()
    assert frequencies_khz.max() == pytest.approx(406.25)
    assert np.ptp(gains_db) == pytest.approx(20 * np.log10(1.316 / 0.684), abs=0.6)
    assert [len(axes.lines) for axes in figure.axes] == [1, 1, 1, 1]


def test_frames_are_found_among_the_candidates_of_a_continuous_tone(draw_symbols):
    frame = modulate_frame(draw_symbols(1, 100)).samples[0]
    starts = [20_000, 40_003, 65_000]  # the last preamble spans two scans
    amplitude = 0.1 * frame.std()
    capture = amplitude * np.exp(2j * np.pi * 0.013 * np.arange(90_000))
    for start in starts:
        capture[start : start + len(frame)] += frame

    assert [result.report.start for result in receive_frames(capture)] == starts
