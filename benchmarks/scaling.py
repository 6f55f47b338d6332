"""Time and peak memory through the services, from a Kodak image to the 64-megapixel limit."""

import functools
import re
from pathlib import Path

from common import (
    ERROR_VARIANCE,
    SNR_DB,
    build_mosaic,
    measure_medians,
    parse_arguments,
    start_link,
)
from hana_imaging.write import encode_image
from hana_models.data.datasets import load_dataset

SIZES = ((512, 768), (1600, 2464), (3000, 4000), (8000, 8000))


def read_peak_memory_gb(pid: int) -> float:
    """The most memory that a process has held, on Linux."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e9


def main() -> None:
    args = parse_arguments(__doc__, "kodak")
    images = [image.numpy() for image in load_dataset(args.kodak, "test").images]
    per_pixel = []
    with start_link(args) as (client, processes):

        def send_files(files: list[bytes]) -> None:
            for file in files:
                client.send(file, snr_db=SNR_DB, sigma_e2=ERROR_VARIANCE, seed=0)

        for height, width in SIZES:
            sent = [build_mosaic(images, height, width)] if per_pixel else images
            files = [encode_image(image) for image in sent]
            function = functools.partial(send_files, files)
            seconds_per_file = measure_medians(2, function)[0] / len(files)
            if not per_pixel:
                before = [sum(process.cpu_times()[:2]) for process in processes]
                function()
                used = [
                    sum(p.cpu_times()[:2]) - earlier
                    for p, earlier in zip(processes, before, strict=True)
                ]
                print(
                    "CPU ms a Kodak image:",
                    ", ".join(f"{1000 * s / len(files):.0f}" for s in used),
                )
            per_pixel.append(seconds_per_file / (height * width))
            peaks = ", ".join(f"{read_peak_memory_gb(process.pid):.2f}" for process in processes)
            print(
                f"{height * width / 1e6:5.1f} MP: {seconds_per_file:6.2f} s, "
                f"{per_pixel[-1] / per_pixel[0]:.2f} x "
                f"Kodak's time per pixel; peak GB in transmitter, channel, receiver: {peaks}"
            )


if __name__ == "__main__":
    main()
