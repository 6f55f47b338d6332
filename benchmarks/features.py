"""Each feature's CPU time over that of its floor, as the rows of the table in docs/speed.md.

A floor is the work that the feature cannot avoid, or the same call without the feature.
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common import build_mosaic
from feature_comparisons import (
    MODULES,
    THUMBNAIL_COUNT,
    Comparison,
    Function,
    cleanup,
    compare_capture,
    compare_directory,
    compare_hevc,
    compare_hevc_grid,
    compare_link,
    compare_modem,
    compare_modem_evaluation,
    compare_module_calls,
    compare_module_evaluation,
    compare_module_services,
    compare_ms_ssim,
    compare_options,
    compare_plot,
    compare_recording,
    compare_saved_images,
    compare_start_up,
    compare_table,
    compare_training,
    compute_mean_error,
)
from hana_imaging.listing import list_images
from hana_imaging.read import read_picture

SIZES = {"thumbnails": (32, 32), "small": (97, 131), "large": (1237, 1741)}
MIN_MEASURED_SECONDS = 0.8
MAX_ROUNDS = 9


@dataclass(frozen=True)
class Benchmark:
    """One row of the table."""

    title: str
    floor_title: str
    build: Callable[[np.ndarray], Comparison]
    sizes: tuple[str, ...] = tuple(SIZES)


def list_benchmarks() -> list[Benchmark]:
    partial = functools.partial
    photos = ("small", "large")
    own_channel = {"propagate": lambda channel, x: channel.propagate(x)}
    fixed_mcs = {"modulation": "16qam", "code_rate": 0.5}
    commands = {
        "eval --waveform ofdm": "--data {data} --snr 10 -o ofdm.json",
        "encode --waveform ofdm": "{data}/0.png -o tx.sigmf-meta --received rx.sigmf-meta",
        "decode --waveform ofdm": "ofdm.sigmf-meta -o frame.png",
        "train": "{modules} --data {data} --steps 2 --out run{index}",
    }
    return [
        Benchmark("Two modules: `encode` and `decode`", "The bare modules", compare_module_calls),
        Benchmark("Two modules: `evaluate`", "The same", compare_module_evaluation),
        Benchmark("Two modules: served, file to file", "In one process", compare_module_services),
        Benchmark(
            "`train` with a loss and a channel of your own",
            "Without them",
            partial(compare_training, loss=compute_mean_error, **own_channel),
            ("thumbnails",),
        ),
        Benchmark(
            "`evaluate` with a metric and a channel of your own",
            "Without them",
            partial(compare_options, MODULES, metrics=compute_mean_error, **own_channel),
        ),
        Benchmark(
            "`ms_ssim` and `ms_ssim_db`",
            "Without them, plus `pytorch-msssim`",
            compare_ms_ssim,
            ("large",),
        ),
        Benchmark("`--save-images`", "Without it, plus PNG files", compare_saved_images),
        Benchmark(
            "A directory, with result files and resumption",
            "Pillow, and `evaluate` on an array",
            compare_directory,
        ),
        Benchmark(
            "`--csi-at receiver`, `hana-plus`",
            "Without it",
            partial(compare_options, "hana-plus", csi_at="receiver"),
        ),
        Benchmark(
            "`hevc-bound`", "One HEVC encode and decode", partial(compare_hevc, "hevc-bound")
        ),
        Benchmark("`hevc-ldpc`", "The same", partial(compare_hevc, "hevc-ldpc")),
        Benchmark(
            "`hevc-ldpc` on the reference grid",
            "Its 15 points separately",
            compare_hevc_grid,
            ("thumbnails", "small"),
        ),
        Benchmark("The link of a compressor of your own", "`hana-plus`", compare_link),
        Benchmark(
            "The link with `--modulation` and `--code-rate`",
            "The same",
            partial(compare_link, **fixed_mcs),
        ),
        *(
            Benchmark(
                f"OFDM on {count}x{count}, with simulated radios",
                "`hana-plus` on symbols",
                partial(compare_modem, count),
            )
            for count in (1, 2, 4)
        ),
        Benchmark("`evaluate` with OFDM", "Without it", compare_modem_evaluation),
        *(
            Benchmark(
                f"One frame in 5 M `{sample_format}` samples of noise" + " and a tone" * bool(tone),
                "Reading them, plus the frame alone",
                partial(compare_capture, sample_format, tone),
                ("small",),
            )
            for sample_format, tone in (("cf32", 0), ("ci16", 0), ("ci8", 0), ("ci16", 0.02))
        ),
        Benchmark(
            "SigMF `encode` and `decode`", "The library", partial(compare_recording, 0, 0), photos
        ),
        Benchmark(
            "SigMF with DC and a drift of 400°",
            "The same",
            partial(compare_recording, 7, 0.05),
            photos,
        ),
        Benchmark(
            "`plot` of 300 rows, a CSV curve and a label",
            "Four lines in Matplotlib",
            compare_plot,
            ("small",),
        ),
        Benchmark(
            "The `table` command on those", "`import scipy.special`", compare_table, ("small",)
        ),
        *(
            Benchmark(
                f"The command `{name}`",
                "`import torch`, plus the call",
                partial(compare_start_up, f"{name} {arguments}"),
                ("small",),
            )
            for name, arguments in commands.items()
        ),
    ]


def measure_ratio(comparison: Comparison) -> float:
    """Return the median ratio of CPU times. The first round is a warm-up, unless it is long."""

    def read_clock() -> float:
        services = (sum(process.cpu_times()[:2]) for process in comparison.services or ())
        return time.process_time() + sum(os.times()[2:4]) + sum(services)

    def measure_cpu_seconds(function: Function) -> float:
        start_time = read_clock()
        function()
        return read_clock() - start_time

    rounds: list[tuple[float, float]] = []
    while len(rounds) <= MAX_ROUNDS and sum(map(sum, rounds[1:])) < MIN_MEASURED_SECONDS:
        rounds.append(
            (measure_cpu_seconds(comparison.feature), measure_cpu_seconds(comparison.floor))
        )
        if sum(rounds[0]) > 3 * MIN_MEASURED_SECONDS:
            break
    return statistics.median(feature / floor for feature, floor in rounds[1:] or rounds)


def build_inputs(directory: Path) -> dict[str, np.ndarray]:
    """Return a mosaic of photographs, one of them scaled down, and scaled crops as thumbnails."""
    photos = [read_picture(path) for path in list_images(directory).image_paths[:16]]
    mosaic = build_mosaic(photos, *SIZES["large"])
    small = Image.fromarray(photos[0]).resize(SIZES["small"][::-1])
    corners = np.random.default_rng(0).integers(0, min(SIZES["large"]) - 128, (THUMBNAIL_COUNT, 2))
    thumbnails = [
        np.asarray(Image.fromarray(mosaic[y : y + 128, x : x + 128]).reduce(4)) for y, x in corners
    ]
    return {
        "thumbnails": np.stack(thumbnails),
        "small": np.array(small)[None],
        "large": mosaic[None],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("filter", nargs="?", default="", help="run only titles with this text")
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the commands
    inputs = build_inputs(args.photos)
    print("| Feature | Floor | " + " | ".join(f"{w} x {h}" for h, w in SIZES.values()) + " |")
    print("|---" * (2 + len(SIZES)) + "|")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), cleanup:
        for benchmark in list_benchmarks():
            if args.filter.lower() in benchmark.title.lower():
                cells = [
                    f"{measure_ratio(benchmark.build(pixels)):.2f}"
                    if size in benchmark.sizes
                    else ""
                    for size, pixels in inputs.items()
                ]
                print(
                    "|",
                    " | ".join([benchmark.title, benchmark.floor_title, *cells]),
                    "|",
                    flush=True,
                )


if __name__ == "__main__":
    main()
