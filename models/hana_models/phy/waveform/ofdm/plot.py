"""The figure of a received frame: its spectrum, its channel and its constellations."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hana_models.phy.waveform.ofdm.numerology import FFT_SIZE, SUBCARRIERS, compute_power
from hana_models.phy.waveform.ofdm.receiver import ReceivedFrame

MAX_POINTS = 4000
MAX_LEGEND_ENTRIES = 4
MIN_POWER = 1e-9  # relative to the mean, as the floor of the logarithm


def build_frame_figure(frame: ReceivedFrame, sample_rate: float | None = None) -> Figure:
    """Draw what the receiver saw of a frame.

    Args:
        frame: From `receive_frames`, or `ReceivedImage.frame`.
        sample_rate: In Hz. Without it, frequencies are in cycles a sample.

    Returns:
        Four panels, for `Figure.savefig`. Frequencies are relative to the transmitter's carrier.
    """
    report = frame.report
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    figure.suptitle(
        f"Frame at sample {report.start:,}: SNR {report.snr_db:.1f} dB, carrier "
        f"{report.carrier_offset:+.5f} cycles/sample, clock {report.clock_offset_ppm:+.1f} ppm",
        fontsize="medium",
    )
    spectrum_axes, channel_axes, field_axes, payload_axes = figure.subplots(2, 2).flat
    bin_width = (sample_rate / 1e3 if sample_rate else 1) / FFT_SIZE
    frequency_label = "Frequency (kHz)" if sample_rate else "Frequency (cycles/sample)"

    bins = np.arange(-FFT_SIZE // 2, FFT_SIZE // 2)
    spectrum_axes.plot(bins * bin_width, _convert_to_relative_db(frame.spectrum))
    spectrum_axes.set(title="Spectrum", xlabel=frequency_label, ylabel="Relative power (dB)")

    gains_db = _convert_to_relative_db(compute_power(frame.channel_response))
    for rx, tx in np.ndindex(gains_db.shape[:2]):
        channel_axes.plot(SUBCARRIERS * bin_width, gains_db[rx, tx], label=f"TX {tx} to RX {rx}")
    lower, upper = channel_axes.get_ylim()
    channel_axes.set_ylim(min(lower, -3), max(upper, 3))  # a flat channel then looks flat
    channel_axes.set(title="Channel", xlabel=frequency_label, ylabel="Relative gain (dB)")
    if 1 < len(channel_axes.lines) <= MAX_LEGEND_ENTRIES:
        channel_axes.legend(fontsize="small")

    _draw_constellation(field_axes, frame.field_symbols, "Signal field (QPSK)")
    _draw_constellation(payload_axes, frame.symbols.ravel(), "Payload")
    return figure


def _draw_constellation(axes: Axes, symbols: np.ndarray, title: str) -> None:
    points = symbols[np.linspace(0, len(symbols) - 1, min(len(symbols), MAX_POINTS), dtype=int)]
    limit = 1.2 * max(float(np.quantile(np.abs(points), 0.995)), 1.0)
    axes.plot(points.real, points.imag, ".", markersize=2, alpha=0.5)
    axes.set(title=title, xlabel="I", ylabel="Q", xlim=(-limit, limit), ylim=(-limit, limit))
    axes.set_aspect("equal")


def _convert_to_relative_db(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(power / (power.mean() or 1.0), MIN_POWER))
