"""The link as users call it: file to file, directories, sweeps and start-up."""

import argparse
import functools
import io
import tempfile
from pathlib import Path

import torch
from PIL import Image

import hana_models
from common import (
    ERROR_VARIANCE,
    SNR_DB,
    build_reference_network,
    measure_medians,
    measure_seconds,
    parse_arguments,
    run_command,
    start_link,
)
from hana_channel.mimo import Channel
from hana_client import Client
from hana_imaging.listing import list_images
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import read_picture
from hana_imaging.write import encode_image, write_image
from hana_models.checkpoint import save_checkpoint
from hana_models.data.datasets import load_dataset
from hana_models.inference import transmit_pixels

THUMBNAIL_COUNT = 3000
AVIF_QUALITY = 35
"""Gives files of about the size that the link's capacity allows."""


def measure_photographs(args: argparse.Namespace, client: Client, output_directory: Path) -> None:
    files = list_images(args.kodak).image_paths
    codec = hana_models.load("hana-plus", args.device)

    def send_through_services() -> None:
        for file in files:
            client.send(file, snr_db=SNR_DB, sigma_e2=ERROR_VARIANCE, seed=0).save(
                output_directory / "a.png"
            )

    def send_in_process() -> None:
        for file in files:
            pixels = read_picture(file)
            channel = Channel.draw([0], SNR_DB, ERROR_VARIANCE)
            received = (
                transmit_pixels(codec, torch.from_numpy(pixels)[None], channel).pictures[0].numpy()
            )
            compute_psnr_db(pixels, received)
            write_image(output_directory / "a.png", received)

    def run_avif(threads: int) -> None:
        for pixels in decoded:
            coded = io.BytesIO()
            Image.fromarray(pixels).save(
                coded, "AVIF", quality=AVIF_QUALITY, speed=6, max_threads=threads
            )
            Image.open(coded).load()

    decoded = [read_picture(file) for file in files]
    functions = (
        send_through_services,
        send_in_process,
        functools.partial(run_avif, args.threads),
        functools.partial(run_avif, 2 * args.threads),
    )
    services_ms, in_process_ms, avif_ms, avif_parallel_ms = (
        1000 * duration / len(files) for duration in measure_medians(2, *functions)
    )
    print(f"Kodak, file to file: {services_ms:.1f} ms through the services")
    print(f"  {services_ms / in_process_ms:.2f} x the time in one process ({in_process_ms:.1f} ms)")
    print(
        f"  {avif_ms / services_ms:.2f} x as fast as AVIF in memory, "
        f"on as many threads ({avif_ms:.1f} ms)"
    )
    print(
        f"  {avif_parallel_ms / services_ms:.2f} x as fast as AVIF on twice the "
        f"threads ({avif_parallel_ms:.1f} ms)"
    )
    sweep = functools.partial(
        run_command,
        "hana-client",
        "sweep",
        files[0],
        "--server",
        client.server,
        "-o",
        output_directory,
    )
    print(
        f"sweep: {(t := measure_medians(2, sweep)[0]):.2f} s, "
        f"{1000 * t / 15 / services_ms:.2f} x 15 sends"
    )


def measure_thumbnails(args: argparse.Namespace, client: Client, output_directory: Path) -> None:
    for index, pixels in enumerate(load_dataset(args.cifar10, "test").images[:THUMBNAIL_COUNT]):
        write_image(output_directory / "in" / f"{index}.png", pixels.numpy())
    send = (
        "hana-client",
        "send",
        output_directory / "in",
        "--server",
        client.server,
        "-o",
        output_directory / "received",
    )
    our_seconds = measure_medians(2, functools.partial(run_command, *send))[0]
    reference_seconds = measure_seconds(functools.partial(run_command, *send, "--model", "paper"))
    print(
        f"a directory of {THUMBNAIL_COUNT} thumbnails: "
        f"{1000 * our_seconds / THUMBNAIL_COUNT:.2f} ms each, "
        f"{reference_seconds / our_seconds:.1f} x the reference network "
        f"({1000 * reference_seconds / THUMBNAIL_COUNT:.2f} ms)"
    )


def measure_small_images(args: argparse.Namespace, client: Client) -> None:
    pixels = read_picture(list_images(args.kodak).image_paths[0])
    files = [encode_image(duration) for duration in (pixels, pixels[:128, :128], pixels[:32, :32])]
    send = functools.partial(client.send, snr_db=SNR_DB, sigma_e2=ERROR_VARIANCE, seed=0)
    kodak, *small = measure_medians(30, *(functools.partial(send, file) for file in files))
    for side, duration in zip((128, 32), small, strict=True):
        print(
            f"{side} x {side} alone: {1000 * duration:.1f} ms, "
            f"{duration / kodak:.2f} x a Kodak image"
        )


def measure_startup(args: argparse.Namespace, output_directory: Path) -> None:
    """No link may be running on the default port."""
    image = list_images(args.kodak).image_paths[0]
    help_seconds, import_seconds, cold_send_seconds = measure_medians(
        3,
        lambda: run_command("hana-client", "--help"),
        lambda: run_command("python", "-c", "import torch"),
        lambda: run_command("hana-client", "send", image, "-o", output_directory),
    )
    print(
        f"hana-client --help: "
        f"{help_seconds / import_seconds:.2f} x `import torch` ({import_seconds:.2f} s)"
    )
    print(f"send with no link running: {cold_send_seconds / import_seconds:.1f} x `import torch`")


def main() -> None:
    args = parse_arguments(__doc__, "kodak", "cifar10")
    with tempfile.TemporaryDirectory() as directory:
        measure_startup(args, Path(directory))
        paper = Path(directory, "paper.safetensors")
        save_checkpoint(paper, build_reference_network("hana", "cifar10"), "hana", "cifar10", {})
        with start_link(args, weights=paper) as (client, _):
            measure_photographs(args, client, Path(directory))
            measure_small_images(args, client)
            measure_thumbnails(args, client, Path(directory))


if __name__ == "__main__":
    main()
