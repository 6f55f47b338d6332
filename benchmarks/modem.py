"""The OFDM modem's speed against GNU Radio's, its loss against AWGN, and its detection rates."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import hana_models
from hana.settings import Fading
from hana_channel.mimo import Channel
from hana_models.phy.waveform.ofdm.impairments import Echo, Impairments, simulate_capture
from hana_models.phy.waveform.ofdm.receiver import ReceivedFrame, receive_frames
from hana_models.phy.waveform.ofdm.transmitter import modulate_frame
from hana_models.radio import simulate_link

KODAK_COLUMNS = 768 * 512 * 3 // 48
SPEED_FRAME_COUNT = 50
SPEED_ROUND_COUNT = 5
SPEED_SNR_DB = 20.0
AVIF_MARGIN_DB = 3.0
NOISE_CHUNK_LENGTH = 100_000
ECHO_CASES_DB = ((), (-10,), (-14.77, -14.77, -14.77), (-10, -10))  # the third sums to -10 dB


def draw_impairments(
    snr_db: float, generator: np.random.Generator, echoes_db: tuple[float, ...] = (-10,)
) -> Impairments:
    """Draw a delay, a gain and a phase. With echoes, add every other impairment too."""
    aligned = Impairments(
        snr_db, generator.uniform(0, 5000), generator.uniform(-40, 20), phase_deg=None
    )
    if not echoes_db:
        return aligned
    return replace(
        aligned,
        carrier_offset=generator.choice([-0.005, 0.005]),
        clock_offset_ppm=generator.choice([-40, 40]),
        echoes=tuple(Echo(generator.uniform(1, 32), gain_db) for gain_db in echoes_db),
        dc_db=-20,
        sample_bits=8,
    )


def draw_symbols(count: int, generator: np.random.Generator) -> np.ndarray:
    """Draw complex Gaussian values of unit power, complex64 [1, count]."""
    return (generator.standard_normal((1, 2 * count), np.float32) * 0.5**0.5).view(np.complex64)


def compute_psnr(image: torch.Tensor, original: torch.Tensor) -> float:
    """Return the PSNR in dB, after rounding to 8 bits."""
    return float(-10 * ((image * 255).round() / 255 - original).square().mean().log10())


def measure_speed(generator: np.random.Generator) -> None:
    """Compare CPU seconds a sample. The two modems take turns, so that drift affects both."""
    payloads = [draw_symbols(KODAK_COLUMNS, generator) for _ in range(SPEED_FRAME_COUNT)]
    frames = [modulate_frame(payload) for payload in payloads]
    channels = [replace(draw_impairments(SPEED_SNR_DB, generator), delay=0.5) for _ in frames]
    capture = np.hstack(
        [simulate_capture(*pair, generator) for pair in zip(frames, channels, strict=True)]
    )
    sample_count = sum(frame.samples.shape[1] for frame in frames)
    script = Path(__file__).with_name("modem_gnuradio.py")
    command = ["/usr/bin/python3", script, str(sample_count), str(SPEED_SNR_DB)]
    rates: dict[str, list[tuple[float, float]]] = {"transmit": [], "receive": []}
    for _ in range(SPEED_ROUND_COUNT):
        started = time.process_time()
        for payload in payloads:
            modulate_frame(payload, generator.bytes(54))
        transmitted = time.process_time()
        received_count = sum(isinstance(each, ReceivedFrame) for each in receive_frames(capture))
        seconds = {"transmit": transmitted - started, "receive": time.process_time() - transmitted}
        assert received_count == SPEED_FRAME_COUNT
        output = subprocess.run(command, check=True, capture_output=True, timeout=120).stdout
        baseline = json.loads(output.splitlines()[-1])
        for direction, pairs in rates.items():
            baseline_rate = baseline["sample_count"] / baseline[f"{direction}_seconds"]
            pairs.append((sample_count / seconds[direction], baseline_rate))
    for direction, pairs in rates.items():
        rate, baseline_rate = np.median(pairs, 0) / 1e6
        ratios = [ours / theirs for ours, theirs in pairs]
        print(
            f"{direction}: {rate:.1f} MS/s, GNU Radio {baseline_rate:.1f} MS/s, "
            f"{statistics.median(ratios):.1f} x ({min(ratios):.1f} to {max(ratios):.1f})"
        )
    print(f"ofdm_rx delivered {baseline['delivered_fraction']:.0%} of its bytes")


def measure_detection(generator: np.random.Generator) -> None:
    """Count the frames that are found with every impairment, and those found in noise alone."""
    frame = modulate_frame(draw_symbols(64, generator))
    for snr_db in (0, -3, -5):
        captures = (
            simulate_capture(frame, draw_impairments(snr_db, generator), generator)
            for _ in range(200)
        )
        count = sum(isinstance(each, ReceivedFrame) for each in receive_frames(captures))
        print(f"{snr_db} dB: {count} of 200 frames found, with an intact signal field")

    def generate_noise() -> Iterator[np.ndarray]:
        for _ in range(10**8 // NOISE_CHUNK_LENGTH):
            yield draw_symbols(NOISE_CHUNK_LENGTH, generator)

    count = sum(
        isinstance(each, ReceivedFrame) or each.start is not None
        for each in receive_frames(generate_noise())
    )
    print(f"10^8 samples of noise: {count} preambles found")


def measure_quality(paths: list[Path], generator: np.random.Generator) -> None:
    """Compare hana-plus through the modem with the same codec on AWGN, image by image."""
    codec = hana_models.load("hana-plus")
    awgn = Fading(n_tx=1, n_rx=1, model="awgn")
    for snr_db in (10, 20):
        baselines = []
        losses: dict[tuple[float, ...], list[float]] = {case: [] for case in ECHO_CASES_DB}
        for seed, path in enumerate(paths):
            image = hana_models.read_pictures(path)
            channel = Channel.draw([seed], snr_db, fading=awgn)
            baselines.append(compute_psnr(codec(image, channel).pictures, image))
            for echoes_db, values in losses.items():
                impairments = draw_impairments(snr_db, generator, echoes_db)
                reception = simulate_link(codec, image, snr_db, impairments, generator)
                values.append(baselines[-1] - compute_psnr(reception.pictures, image))
        print(f"hana-plus at {snr_db} dB: {statistics.mean(baselines):.2f} dB on AWGN")
        for echoes_db, values in losses.items():
            print(
                f"  echoes of {list(echoes_db)} dB: loses {statistics.mean(values):.2f} "
                f"± {statistics.stdev(values) / len(values) ** 0.5:.2f} dB, "
                f"at most {max(values):.2f}"
            )


def measure_digital(paths: list[Path], generator: np.random.Generator) -> None:
    """Count the outages of avif-ldpc, with every impairment and a margin on the planned SNR."""
    codec = hana_models.load("avif-ldpc")
    for snr_db in (10, 20):
        outage_count = 0
        for path in paths:
            image = hana_models.read_pictures(path)
            impairments = draw_impairments(snr_db, generator)
            reception = simulate_link(codec, image, snr_db - AVIF_MARGIN_DB, impairments, generator)
            outage_count += int(reception.outage)
        print(f"avif-ldpc at {snr_db} dB: {outage_count} outages in {len(paths)} frames")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["speed", "detection", "quality", "digital"])
    parser.add_argument("--kodak", type=Path, metavar="DIR", help="for quality and digital")
    parser.add_argument("--limit", type=int, default=24, help="of the images (default 24)")
    args = parser.parse_args()
    if {"quality", "digital"} & set(args.parts) and not args.kodak:
        parser.error("quality and digital need --kodak")
    paths = sorted(args.kodak.glob("*.[pj][np]g"))[: args.limit] if args.kodak else []
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if "speed" in args.parts:
        measure_speed(np.random.default_rng(0))
    if "detection" in args.parts:
        measure_detection(np.random.default_rng(1))
    if "quality" in args.parts:
        measure_quality(paths, np.random.default_rng(2))
    if "digital" in args.parts:
        measure_digital(paths, np.random.default_rng(3))


if __name__ == "__main__":
    main()
