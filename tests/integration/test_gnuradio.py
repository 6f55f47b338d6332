"""The modem against GNU Radio's channel models, and the example flowgraphs.

Debian's GNU Radio is built for the system's Python, so each flowgraph is a subprocess.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import hana_models
from hana.settings import Fading
from hana_channel.mimo import Channel
from hana_models.phy.waveform.ofdm.receiver import receive_frames
from hana_models.phy.waveform.ofdm.transmitter import modulate_frame
from hana_models.phy.waveform.recording import write_waveform
from hana_models.radio import receive_images, transmit_image
from helpers import ROOT, SAMPLE

SYSTEM_PYTHON = "/usr/bin/python3"
PROGRAM_DIRECTORY = ROOT / "tests" / "programs"
PADDING = 3000

pytestmark = pytest.mark.skipif(
    not Path("/usr/lib/python3/dist-packages/gnuradio").exists() and os.environ.get("CI") != "true",
    reason="needs Debian's gnuradio package",
)


def run_flowgraph(script_name, *arguments):
    subprocess.run(
        [SYSTEM_PYTHON, "-B", PROGRAM_DIRECTORY / script_name, *arguments], check=True, timeout=60
    )


def apply_channel(directory, transmission, block_name, **arguments):
    input_path = directory / "tx.cf32"
    output_path = directory / "rx.cf32"
    np.pad(transmission.samples[0], PADDING).tofile(input_path)
    run_flowgraph("gnuradio_channel.py", input_path, output_path, block_name, json.dumps(arguments))
    return np.fromfile(output_path, np.complex64)


def compute_noise_voltage(transmission, snr_db):
    return (transmission.symbol_power * 10 ** (-snr_db / 10)) ** 0.5


def compute_psnr(image, original):
    return float(-10 * (image - original).square().mean().log10())


def draw_qpsk(shape):
    return np.exp(0.5j * np.pi * np.random.default_rng(0).integers(4, size=shape))


def test_an_image_survives_channel_model(tmp_path):
    codec = hana_models.load("hana-plus")
    image = hana_models.read_pictures(SAMPLE)
    transmission = transmit_image(codec, image, 10)
    taps = np.zeros((12, 2))
    taps[0, 0] = (1 / 1.1) ** 0.5
    taps[11, 1] = (0.1 / 1.1) ** 0.5
    capture = apply_channel(
        tmp_path,
        transmission,
        "channel_model",
        noise_voltage=compute_noise_voltage(transmission, 10),
        frequency_offset=0.005,
        epsilon=1.00004,
        taps=taps.tolist(),
        noise_seed=1,
    )

    (received,) = receive_images(capture, codec)

    report = received.frame.report
    assert report.start == pytest.approx(PADDING, abs=5)
    assert report.carrier_offset == pytest.approx(0.005, abs=2e-6)
    assert report.clock_offset_ppm == pytest.approx(40, abs=5)
    assert report.snr_db == pytest.approx(10, abs=0.7)
    assert received.warning is None
    with torch.no_grad():
        awgn = Channel.draw([0], 10, fading=Fading(n_tx=1, n_rx=1, model="awgn"))
        expected_psnr = compute_psnr(codec(image, awgn).pictures, image)
    # 0.6 dB for the impairments, and 0.2 for the droop of GNU Radio's resampler.
    assert compute_psnr(received.image, image) > expected_psnr - 0.8


def test_symbols_survive_dynamic_channel_model(tmp_path):
    symbols = draw_qpsk((1, 50_000))
    transmission = modulate_frame(symbols)
    capture = apply_channel(
        tmp_path,
        transmission,
        "dynamic_channel_model",
        samp_rate=1e6,
        sro_std_dev=0.1,
        sro_max_dev=40,
        cfo_std_dev=0.1,
        cfo_max_dev=5000,
        N=8,
        doppler_freq=5,
        LOS_model=True,
        K=4,
        delays=[4, 6.5, 11],
        mags=[0.93, 0.29, 0.2],
        ntaps_mpath=16,
        noise_amp=compute_noise_voltage(transmission, 20),
        noise_seed=1,
    )

    (frame,) = receive_frames(capture)

    snr_db = -10 * np.log10(np.mean(np.abs(frame.symbols - symbols) ** 2))
    assert snr_db > 11
    assert frame.report.effective_snr_db == pytest.approx(snr_db, abs=1)


@pytest.mark.parametrize(("sample_format", "n_tx"), [("cf32", 1), ("ci16", 4), ("ci8", 2)])
def test_the_examples_play_and_record_a_frame(tmp_path, sample_format, n_tx):
    symbols = draw_qpsk((n_tx, 500))
    samples = modulate_frame(symbols).samples
    write_waveform(tmp_path / "tx.sigmf-meta", samples, sample_format)

    run_flowgraph(
        "gnuradio_loopback.py",
        ROOT / "examples/gnuradio",
        tmp_path / "tx.sigmf-meta",
        tmp_path / "rx.sigmf-meta",
    )

    capture = np.fromfile(tmp_path / "rx.sigmf-data", np.complex64).reshape(-1, n_tx).T
    np.testing.assert_allclose(capture, np.pad(samples, ((0, 0), (1000, 1000))), atol=0.01)
    (frame,) = receive_frames(capture)
    np.testing.assert_allclose(frame.symbols, symbols, atol=0.1)
