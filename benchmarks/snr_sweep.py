"""Check that a better channel never gives a worse image: every system, fading model, SNR and σe².

The CSI feedback states its own error. Each line is one curve of mean PSNR over the SNR, with its
outages in brackets. The exit status is 1 if a curve breaks a limit.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hana_models
from hana.errors import InvalidInput
from hana.settings import FADING_MODELS
from hana_models.data.datasets import load_dataset
from hana_models.model_loader import load_all_codecs

SNRS_DB = (-6, 0, 6, 12, 18, 24, 30, 40)
CSI_SETTINGS = ({"sigma_e2": 0}, {"sigma_e2": 0.01}, {"sigma_e2": 0.1}, {"no_csi": True})
MAX_PSNR_DROP_DB = 0.1
MAX_OUTAGE_RATE = 0.02
"""From 0 dB up, over a system's curves on one fading model."""
MAX_FEW_STREAM_OUTAGE_RATE = 0.1
"""The same on one or two streams, which have no diversity."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="images, or CIFAR-10")
    parser.add_argument("--limit", type=int, default=8, help="images (default 8)")
    parser.add_argument("--side", type=int, default=256, help="of the central crop (default 256)")
    parser.add_argument("--models", nargs="+", default=list(load_all_codecs()))
    parser.add_argument("--fading", nargs="+", default=FADING_MODELS)
    parser.add_argument("--antennas", type=int, default=16, help="at each end (default 16)")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def read_crops(directory: Path, count: int, side: int) -> torch.Tensor:
    """The centres of the first `count` images: float [count, 3, side, side]."""
    crops = []
    for pixels in load_dataset(directory, "test").images[:count]:
        top, left = ((length - side) // 2 for length in pixels.shape[:2])
        crops.append(pixels[top : top + side, left : left + side])
    return torch.stack(crops).permute(0, 3, 1, 2) / 255


def check_curve(label: str, rows: list[dict[str, Any]]) -> bool:
    """Print one curve. Returns whether its PSNR stays within the limit of every earlier one."""
    psnr_db = np.array([row["psnr_db"] for row in rows])
    drop_db = (np.maximum.accumulate(psnr_db) - psnr_db).max()
    points = [
        f"{row['psnr_db']:.2f}" + (f" ({row['outage_rate']:.0%})" if row["outage_rate"] else "")
        for row in rows
    ]
    verdict = f"  FALLS by {drop_db:.2f} dB" if drop_db > MAX_PSNR_DROP_DB else ""
    print(f"{label}: {' '.join(points)}{verdict}", flush=True)
    return not verdict


def check_system(model: str, fading: str, images: torch.Tensor, args: argparse.Namespace) -> bool:
    """Sweep one system on one fading model. Returns whether it keeps both limits."""
    channel = {"fading": fading, "n_tx": args.antennas, "n_rx": args.antennas, "snr_db": SNRS_DB}
    is_passing = True
    outage_rates = []
    for csi in CSI_SETTINGS:
        label = f"{model} {fading} {csi}"
        try:
            rows = hana_models.evaluate(
                model, images, metrics=(), device=args.device, **channel, **{"sigma_e2": 0} | csi
            )
        except InvalidInput as error:
            print(f"{label}: not supported: {error}")
            continue
        is_passing &= check_curve(label, rows)
        outage_rates += [row["outage_rate"] for row in rows if row["snr_db"] >= 0]
    limit = MAX_OUTAGE_RATE if args.antennas > 2 else MAX_FEW_STREAM_OUTAGE_RATE
    if outage_rates and (rate := np.mean(outage_rates)) >= limit:
        print(f"{model} {fading}: OUTAGES of {rate:.1%} from 0 dB up")
        return False
    return is_passing


def main() -> None:
    args = parse_arguments()
    images = read_crops(args.data, args.limit, args.side)
    results = [
        check_system(model, fading, images, args) for model in args.models for fading in args.fading
    ]
    print(f"{sum(results)} of {len(results)} pairs of a system and a fading model keep the limits")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
