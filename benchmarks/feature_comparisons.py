"""The features that `features.py` times, each with its floor.

Each `compare_` function takes uint8 images [N, H, W, 3], and returns the two functions to time.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from matplotlib.figure import Figure
from PIL import Image
from pytorch_msssim import ms_ssim

import hana_models
from common import REFERENCE_GRID, run_command, start_link
from hana_channel import Channel
from hana_imaging.read import read_picture
from hana_imaging.write import encode_image, write_image
from hana_models import Codec, cli, radio
from hana_models.data.images import convert_to_float
from hana_models.systems.digital import hevc

THUMBNAIL_COUNT = 1024
CHANNEL: dict[str, Any] = {"snr_db": 10, "sigma_e2": 0.01}
CHANNEL_FLAGS = ("--snr", 10, "--sigma-e2", 0.01)
RADIO = radio.Impairments(snr_db=15, delay=700.3, carrier_offset=0.005, clock_offset_ppm=40)
CAPTURE_LENGTH = 5_000_000
HEVC_LEVEL = 16
"""Gives a photograph about the bytes that the link carries."""
MODULES = f"{Path(__file__).parents[1] / 'examples/own_system/cnn_jscc.py'}:MODEL"

type Function = Callable[[], object]


class Comparison(NamedTuple):
    """A feature, its floor, and any services whose CPU time counts."""

    feature: Function
    floor: Function
    services: list[psutil.Process] | None = None


class TruncatingCompressor:
    """A compressor that takes no time, so that only the link is measured."""

    def compress(self, image: np.ndarray, max_bytes: int) -> bytes:
        return image.tobytes()[:max_bytes]

    def decompress(self, data: bytes, height: int, width: int) -> np.ndarray:
        return np.zeros((height, width, 3), np.uint8)


load_codec = functools.cache(hana_models.load)
cleanup = contextlib.ExitStack()


def evaluate(model: Any, data: Any, **keywords: Any) -> None:
    codec = load_codec(model) if model in (MODULES, "hana-plus") else model
    hana_models.evaluate(codec, data, **{"metrics": [], **CHANNEL, **keywords})


def run_in_process(*argv: object) -> None:
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(io.StringIO()) as errors:
        assert not cli.main(list(map(str, argv))), errors.getvalue()


def convert_images(pixels: np.ndarray) -> torch.Tensor:
    return convert_to_float(torch.from_numpy(pixels)).contiguous()


@torch.no_grad()
def run_modules(images: torch.Tensor) -> None:
    system = load_codec(MODULES).systems[0]
    for batch in images.split(128):
        system.decoder(system.encoder(batch))


@torch.no_grad()
def send_image(codec: Codec, image: torch.Tensor) -> None:
    channel = Channel.draw([0], *CHANNEL.values())
    x, info = codec.encode(image, channel.csi)
    codec.decode(channel.propagate(x), info)


def compute_mean_error(received: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    return (received - original).abs().mean((1, 2, 3))


def write_directory(pixels: np.ndarray) -> Path:
    directory = Path(tempfile.mkdtemp(dir="."))
    for index, image in enumerate(pixels):
        (directory / f"{index}.png").write_bytes(encode_image(image))
    return directory


def compare_module_calls(pixels: np.ndarray) -> Comparison:
    images = convert_images(pixels[:1])
    return Comparison(lambda: send_image(load_codec(MODULES), images), lambda: run_modules(images))


def compare_module_evaluation(pixels: np.ndarray) -> Comparison:
    images = convert_images(pixels)
    return Comparison(lambda: evaluate(MODULES, pixels), lambda: run_modules(images))


@functools.cache
def start_module_link() -> Any:
    return cleanup.enter_context(
        start_link(argparse.Namespace(threads=1, device="cpu"), weights=MODULES)
    )


def compare_module_services(pixels: np.ndarray) -> Comparison:
    client, services = start_module_link()
    # The services' CPU time has a resolution of 10 ms, so small images are repeated.
    paths = [write_directory(pixels[:1]) / "0.png"] * (1 if pixels[0].size > 1e6 else 30)

    def send_through_services() -> None:
        for path in paths:
            client.send(path, model=load_codec(MODULES).name, **CHANNEL).save(Path("out.png"))

    def send_in_process() -> None:
        for path in paths:
            image = read_picture(path)
            send_image(load_codec(MODULES), convert_images(image[None]))
            write_image(Path("out.png"), image)

    return Comparison(send_through_services, send_in_process, services)


def compare_training(pixels: np.ndarray, **keywords: Any) -> Comparison:
    def train(**options: Any) -> None:
        with contextlib.redirect_stdout(None):
            hana_models.train(load_codec(MODULES), pixels, steps=20, n_tx=2, n_rx=2, **options)

    train()  # pays for the optimizer's imports
    return Comparison(lambda: train(**keywords), train)


def compare_options(model: Any, pixels: np.ndarray, **keywords: Any) -> Comparison:
    pixels = pixels if model == MODULES else pixels[:16]
    return Comparison(lambda: evaluate(model, pixels, **keywords), lambda: evaluate(model, pixels))


def compare_ms_ssim(pixels: np.ndarray) -> Comparison:
    def run_floor() -> None:
        evaluate(MODULES, pixels)
        ms_ssim(*(convert_to_float(torch.from_numpy(x)) for x in (pixels, pixels // 2)), 1)

    return Comparison(
        lambda: evaluate(MODULES, pixels, metrics=["ms_ssim", "ms_ssim_db"]), run_floor
    )


def compare_saved_images(pixels: np.ndarray) -> Comparison:
    def run_floor() -> None:
        evaluate(MODULES, pixels)
        write_directory(pixels)

    return Comparison(
        lambda: evaluate(MODULES, pixels, save_images=tempfile.mkdtemp(dir=".")), run_floor
    )


def compare_directory(pixels: np.ndarray) -> Comparison:
    directory = write_directory(pixels)
    return Comparison(
        lambda: evaluate(MODULES, directory, output="results.json"),
        lambda: evaluate(
            MODULES, np.stack([np.asarray(Image.open(path)) for path in directory.iterdir()])
        ),
    )


def compare_hevc(model: str, pixels: np.ndarray, **keywords: Any) -> Comparison:
    pixels = pixels[:: THUMBNAIL_COUNT // 8]

    def run_hevc() -> None:
        for image in map(Image.fromarray, pixels):
            hevc.decode_payload(hevc.encode_payload(image, HEVC_LEVEL), image.size)

    return Comparison(lambda: evaluate(model, pixels, **keywords), run_hevc)


def compare_hevc_grid(pixels: np.ndarray) -> Comparison:
    pixels = pixels[:: THUMBNAIL_COUNT // 2]

    def evaluate_points() -> None:
        for snr_db, error_variance in REFERENCE_GRID:
            evaluate("hevc-ldpc", pixels, snr_db=snr_db, sigma_e2=error_variance)

    return Comparison(
        lambda: evaluate("hevc-ldpc", pixels, snr_db=None, sigma_e2=None), evaluate_points
    )


def compare_link(pixels: np.ndarray, **keywords: Any) -> Comparison:
    link = Codec.from_compressor(TruncatingCompressor())
    pixels = pixels[:16]
    return Comparison(
        lambda: evaluate(link, pixels, **keywords), lambda: evaluate("hana-plus", pixels)
    )


def compare_modem(antenna_count: int, pixels: np.ndarray) -> Comparison:
    """Several images are the frames of one capture."""
    codec = load_codec("hana-plus")
    images = convert_images(pixels[:16])
    generator = np.random.default_rng(0)

    def run_modem() -> None:
        frames = (radio.transmit_image(codec, x, 15, n_tx=antenna_count) for x in images.split(1))
        capture = [radio.simulate_capture(frame, RADIO, generator) for frame in frames]
        results = list(radio.receive_images(capture, codec))
        assert [type(result) for result in results] == [radio.ReceivedImage] * len(images)

    def run_codec() -> None:
        channel = Channel.draw([0], 15, 0, n_tx=antenna_count, n_rx=antenna_count)
        for image in images.split(1):
            with torch.no_grad():
                codec(image, channel)

    return Comparison(run_modem, run_codec)


def compare_modem_evaluation(pixels: np.ndarray) -> Comparison:
    channel: dict[str, Any] = {"fading": "awgn", "n_tx": 1, "n_rx": 1, "sigma_e2": 0}
    return Comparison(
        lambda: evaluate("hana-plus", pixels[:16], waveform="ofdm", **channel),
        lambda: evaluate("hana-plus", pixels[:16], **channel),
    )


def compare_capture(sample_format: str, tone_amplitude: float, pixels: np.ndarray) -> Comparison:
    codec = load_codec("hana-plus")
    [frame] = radio.transmit_image(codec, convert_images(pixels), 15).samples
    noise = np.random.default_rng(0).standard_normal(2 * CAPTURE_LENGTH, np.float32)
    capture = 0.01 * noise.view(np.complex64)
    capture += tone_amplitude * np.resize(np.exp(0.026j * np.pi * np.arange(1000)), len(capture))
    capture[CAPTURE_LENGTH // 3 :][: len(frame)] += frame
    radio.write_waveform("capture.sigmf-meta", capture[None], sample_format)

    def receive_capture() -> None:
        with radio.open_capture("capture.sigmf-meta") as stream:
            [result] = radio.receive_images(stream, codec)
        assert isinstance(result, radio.ReceivedImage)

    def run_floor() -> None:
        dtype = {"cf32": "<f4", "ci16": "<i2", "ci8": "i1"}[sample_format]
        np.fromfile("capture.sigmf-data", dtype).astype(np.float32, copy=False)
        list(radio.receive_images(frame, codec))

    return Comparison(receive_capture, run_floor)


def compare_recording(drift: float, offset: float, pixels: np.ndarray) -> Comparison:
    """`drift` is the phase rotation over the frame in radians, and `offset` the DC."""
    write_image(Path("in.png"), pixels[0])
    flags = ("-o", "tx.sigmf-meta", "--received", "rx.sigmf-meta", *CHANNEL_FLAGS)
    run_in_process("encode", "in.png", *flags)
    samples = np.fromfile("rx.sigmf-data", "<c8").reshape(-1, 16)
    rotation = np.exp(1j * np.linspace(0, drift, len(samples), endpoint=False))
    (samples * rotation[:, None] + offset).astype("<c8").tofile("rx.cf32")
    images = convert_images(pixels)

    def run_commands() -> None:
        run_in_process("encode", "in.png", *flags)
        run_in_process("decode", "rx.cf32", "--frame", "tx.sigmf-meta", "-o", "out.png", "--force")

    def run_library() -> None:
        hana_models.load("hana-plus")  # each command loads it
        send_image(hana_models.load("hana-plus"), images)
        write_image(Path("out.png"), read_picture("in.png"))

    return Comparison(run_commands, run_library)


@functools.cache
def write_result_files() -> list[Any]:
    """Write 300 rows and a user's curve, and return the arguments of `table` and `plot`."""
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    grid = {"snr_db": range(-5, 20), "sigma_e2": [0, 0.01, 0.05, 0.1], "correlation": [0, 0.3, 0.6]}
    evaluate(MODULES, pixels, n_tx=2, n_rx=2, output="grid.json", **grid)
    Path("curve.csv").write_text("SNR,PSNR\n0,24.1\n10,28.3\n")
    return ["grid.json", "curve.csv", "--label", "curve=Theirs"]


def compare_plot(_: np.ndarray) -> Comparison:
    arguments = write_result_files()

    def draw_lines() -> None:
        figure = Figure((3.5, 2.6), layout="constrained")
        rows = json.loads(Path("grid.json").read_text())["rows"]
        axes = figure.subplots()
        axes.plot(np.reshape([row["psnr_db"] for row in rows[:100]], (-1, 4)), label=list("abcd"))
        axes.legend()
        figure.savefig("floor.png", dpi=300)

    return Comparison(lambda: run_in_process("plot", *arguments, "-o", "plot.png"), draw_lines)


def compare_table(_: np.ndarray) -> Comparison:
    arguments = [*write_result_files(), "--columns", "snr_db"]
    return Comparison(
        lambda: run_command("hana-models", "table", *arguments),
        lambda: subprocess.run([sys.executable, "-c", "import scipy.special"], check=True),
    )


def compare_start_up(command_line: str, pixels: np.ndarray) -> Comparison:
    directory = write_directory(pixels.repeat(2, 0))
    run_in_process("encode", directory / "0.png", "--waveform", "ofdm", "-o", "ofdm.sigmf-meta")
    run_indices = itertools.count()

    def build_argv() -> list[str]:
        fields = {"data": directory, "modules": MODULES, "index": next(run_indices)}
        return [word.format(**fields) for word in command_line.split()]

    def run_floor() -> None:
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        run_in_process(*build_argv())

    run_in_process(*build_argv())  # pays for this process's imports
    return Comparison(lambda: run_command("hana-models", *build_argv()), run_floor)
