"""`hana-models train`: converts the flags to the arguments of `hana_models.train`."""

import argparse
import shlex
import sys
from dataclasses import fields
from typing import Any

from hana.cli.link_flags import parse_channel_grid_args
from hana_models.training.api import DefaultRunDirectory, train


def run_training(args: argparse.Namespace) -> None:
    """Run the command. The flags in `args` are validated before any file is written."""
    train(
        args.model,
        args.data,
        steps=args.steps,
        minutes=args.minutes,
        loss=args.loss,
        propagate=args.propagate,
        output_directory=args.out or DefaultRunDirectory(),
        ratio=args.ratio,
        batch_size=args.batch_size,
        crop_size=args.crop_size,
        learning_rate=args.learning_rate,
        seed=args.seed,
        device=args.device,
        preset=args.preset,
        init=args.init,
        config=args.config,
        shares=args.shares,
        distill=args.distil,
        kl_weight=args.kl_weight,
        reuse=args.reuse,
        cpu_time=args.cpu_time,
        worker_count=args.workers,
        compile_blocks=args.compile,
        command=shlex.join(["hana-models", *sys.argv[1:]]),
        **_parse_channel_keywords(args),
    )


def _parse_channel_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Convert the link's flags. Apart from the noise, only the fading can have several values."""
    channels = parse_channel_grid_args(args)
    keywords = {entry.name: getattr(channels[0], entry.name) for entry in fields(channels[0])}
    del keywords["seed"], keywords["error_variance"]
    return keywords | {
        "fading": [channel.fading for channel in channels],
        "snr_db": args.snr or None,
        "sigma_e": args.sigma_e,
        "sigma_e2": args.sigma_e2,
    }
