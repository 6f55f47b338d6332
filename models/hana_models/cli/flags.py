"""The flags of the `hana-models` subcommands. This module does not import torch."""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hana.cli.command import (
    add_force_flag,
    create_lazy_handler,
    create_positive_parser,
    set_type_name,
)
from hana.cli.link_flags import add_channel_flags, add_codec_flags, parse_antennas, parse_ratio
from hana.errors import UsageError
from hana.settings import DEFAULT_MODEL
from hana_models.evaluation import CSI_CONDITIONS

MAX_WORKER_COUNT = 256
_MODELS_HELP = "names, .safetensors files or mine.py:MODEL"
_parse_count = create_positive_parser(int)


def add_commands(commands: argparse._SubParsersAction) -> None:
    """Add every subcommand but `list`, each with its flags and its handler.

    Args:
        commands: The subparsers of `hana-models`.
    """
    add = commands.add_parser
    _add_train_flags(add("train", help="train a model, or resume its run"))
    _add_eval_flags(add("eval", help="score systems over a grid of channels"))
    _add_plot_flags(add("plot", help="plot result files, or a training run's history"))
    _add_table_flags(add("table", help="tabulate result files, with paired differences"))
    _add_profile_flags(add("profile", help="measure the size and speed of each endpoint"))
    _add_encode_flags(add("encode", help="write an image's antenna signals as SigMF"))
    _add_decode_flags(add("decode", help="decode received samples as an image"))


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_build_handler("hana_models.cli.training:run_training"))
    add = parser.add_argument
    add("model", help="a name, or mine.py:MODEL")
    add("--preset", choices=["paper", "compact", "tiny"], default="compact")
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument(
        "--minutes", type=create_positive_parser(float), help="time budget of all stages"
    )
    budget.add_argument("--steps", type=_parse_count, help="step budget of all stages")
    add("--cpu-time", action="store_true", help="count minutes of CPU time, for a shared machine")
    add("--out", type=Path, help="run directory (default: runs/MODEL.DATASET); a rerun resumes")
    add("--init", metavar="WEIGHTS", help="initial weights: a checkpoint, or a model's name")
    add("--reuse", type=Path, metavar="DIR", help="copy this run's identical first stages")
    add("--config", type=_parse_object, default={}, metavar="JSON", help="architecture overrides")
    add("--workers", type=_parse_worker_count, metavar="N", help="prefetchers; default 4 on a GPU")
    add("--compile", action="store_true", help="use torch.compile on the blocks, for a GPU")
    _add_compute_flags(parser)
    _add_preset_flags(parser.add_argument_group("overrides of the preset"))
    _add_link_flags(parser.add_argument_group("the link; each image samples from a list"))
    add_channel_flags(parser, has_noise_flags=False)


def _add_preset_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    count: dict[str, Any] = {"type": _parse_count}
    add("--batch", dest="batch_size", metavar="N", help="crops per step, in all", **count)
    add("--side", dest="crop_size", metavar="PIXELS", help="size of the square crops", **count)
    add("--learning-rate", type=create_positive_parser(float), metavar="RATE")
    add("--loss", metavar="NAME", help="l1, mse, log-mse, ms-ssim, lpips or file.py:function")
    add("--kl-weight", type=_parse_weight, metavar="BETA", help="in Stage II (eq. 19)")
    add("--shares", type=_parse_weight, nargs="+", metavar="S", help="each stage's budget share")
    add("--distil", action="store_true", help="run the recipe's optional distillation stages")


def _add_link_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    numbers: dict[str, Any] = {"type": float, "nargs": "+"}
    add("--ratio", type=parse_ratio, metavar="1/6", help="symbols per colour value")
    add("--propagate", metavar="FILE.py:FUNCTION", help="a differentiable channel of your own")
    add("--snr", default=[], metavar="DB", help="default -7 to 19", **numbers)
    add_error = group.add_mutually_exclusive_group().add_argument
    add_error("--sigma-e", metavar="S", help="deviations of the estimation error", **numbers)
    add_error("--sigma-e2", metavar="V", help="its variances; default 0.01 to 0.1", **numbers)


def _add_eval_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_build_handler("hana_models.cli.evaluation:run_evaluation"))
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        help=f"{_MODELS_HELP}, jpeg-bound, avif-bound, hevc-bound or FILE.py:COMPRESSOR.bound",
    )
    output_help = (
        "a CSV file and each image's scores go beside it; default results.json, numbered if taken"
    )
    add("-o", "--output", type=Path, help=output_help)
    add_force_flag(parser)
    add_codec_flags(parser, "+")
    add("--csi", nargs="+", choices=CSI_CONDITIONS, default=["finetuned"])
    add("--draws", type=_parse_count, default=1, metavar="N", help="channels for each image")
    add("--split", choices=["test", "validation"], default="test")
    add("--limit", type=_parse_count, metavar="N", help="only the first N images")
    metrics_help = (
        "add ms_ssim_db, ssimulacra2, lpips, or your FILE.py:FUNCTION(received, original)"
    )
    add("--metrics", nargs="+", default=[], metavar="NAME", help=metrics_help)
    add("--propagate", metavar="FILE.py:FUNCTION", help="your own channel, (channel, x) -> y")
    add("--save-images", type=Path, metavar="DIR", help="keep the received images, as PNG")
    add("--no-ms-ssim", dest="ms_ssim", action="store_false", help="skip MS-SSIM, which is slow")
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="run on a Ray cluster")
    add("--json", action="store_true", help="print the summary as JSON lines")
    _add_compute_flags(parser)
    add_channel_flags(parser, is_grid=True)
    _add_impairment_flags(_add_waveform_group(parser), "+")


def _add_plot_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=create_lazy_handler("hana_models.cli.reporting:run_plot"))
    add = parser.add_argument
    add("-o", "--output", type=Path, help=".png, .svg or .pdf; default plot.png, numbered if taken")
    add_force_flag(parser)
    add("-x", metavar="KEY[,KEY]", help="one panel each; default snr_db, or a history's step")
    add("-y", metavar="KEY[,KEY]", help="one panel each; default psnr_db")
    add("--title", default="")
    add("--no-bands", dest="bands", action="store_false", help="omit the 95%% intervals")
    _add_row_flags(parser)


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=create_lazy_handler("hana_models.cli.reporting:run_table"))
    _add_table_output_flags(parser)
    add = parser.add_argument
    add("-y", nargs="+", default=(), metavar="KEY", help="measures; default PSNR and other scores")
    add("--columns", metavar="KEY", help="a column for each value of this setting, such as snr_db")
    _add_row_flags(parser)


def _add_profile_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_build_handler("hana_models.cli.evaluation:run_profile"))
    add = parser.add_argument
    add("models", nargs="*", help=_MODELS_HELP)
    add_source = parser.add_mutually_exclusive_group().add_argument
    add_source("--picture", type=Path, metavar="FILE", help="the image to send")
    size_help = "size of a synthetic image; default 768x512"
    add_source("--size", type=_parse_size, default=(768, 512), metavar="WxH", help=size_help)
    add("--repeats", type=_parse_count, default=5, metavar="N", help="timed runs; default 5")
    _add_device_flags(parser)
    add("--json", action="store_true", help="print JSON lines")
    add_codec_flags(parser)
    _add_table_output_flags(parser)
    add_channel_flags(parser)


def _add_table_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, help=".md, .tex or .csv; without it, the table is printed")
    add("--format", choices=["markdown", "latex", "csv"], help="default: by the name, or markdown")
    add_force_flag(parser)


def _add_row_flags(parser: argparse.ArgumentParser) -> None:
    files_help = ".json or .csv; a CSV file of two columns is a series named after the file"
    parser.add_argument("results", nargs="*", type=Path, metavar="FILE", help=files_help)
    parser.add_argument("--published", action="store_true", help="add comparable published figures")
    parser.add_argument("--label", nargs="+", action="extend", default=[], metavar="OLD=NEW",
        help="rename a model or a series")  # fmt: skip
    add = parser.add_argument_group("choosing and combining rows").add_argument
    add("--models", nargs="+", metavar="NAME", help="only these models")
    add("--where", nargs="+", type=_parse_setting, action="extend", default=[], metavar="KEY=V[,V]",
        help="only the rows with these values")  # fmt: skip
    add("--mean-over", nargs="+", default=(), metavar="KEY", help="average over these settings")
    add("--series", nargs="+", default=(), metavar="KEY", help="the keys that identify a series")
    add(
        "--against",
        type=_parse_reference,
        metavar="MODEL|KEY=V",
        help="paired differences from this",
    )


def _add_encode_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", type=Path)
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="TX.sigmf-meta",
        help="with --waveform, TX.sigmf-collection writes one recording for each antenna",
    )
    add("--model", default=DEFAULT_MODEL, help="a name, a checkpoint or mine.py:MODEL")
    add_codec_flags(parser)
    add(
        "--estimate",
        metavar="FILE",
        help="your own H_est, in a .npy, .npz or .mat file, with --snr and --sigma-e2 as the "
        "assumed values: one matrix, or one for each block of 168 columns",
    )
    add(
        "--received",
        type=Path,
        metavar="RX.sigmf-meta",
        help="also write the simulated channel's output",
    )
    add("--seed", type=_parse_seed, default=0, help="seed of the simulated channel; default 0")
    _add_recording_flags(parser)
    add_channel_flags(parser)
    group = _add_waveform_group(parser)
    format_help = "the type of I and Q; default cf32"
    actions = [
        group.add_argument("--sample-format", choices=["cf32", "ci16", "ci8"], help=format_help),
        _add_sample_rate_flag(group, "for the metadata"),
        *_add_impairment_flags(group, None),
    ]
    parser.set_defaults(run=_build_waveform_handler("run_encode", actions))


def _add_decode_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "samples",
        type=Path,
        help="a SigMF recording, collection or archive, or raw interleaved samples; "
        "they are aligned symbols unless --waveform is given",
    )
    add("-o", "--output", type=Path, required=True, metavar="OUT.png")
    add(
        "--frame",
        type=Path,
        metavar="TX.sigmf-meta",
        help="encode's output (default: the samples' own metadata)",
    )
    add("--model", help="the checkpoint or mine.py:MODEL that encode was given, if any")
    _add_recording_flags(parser)
    group = _add_waveform_group(parser)
    add = group.add_argument
    format_help = "of a raw capture; default: by its suffix, or cf32"
    plot_help = ".png, .svg or .pdf: each frame's spectrum, channel and constellation"
    actions = [
        add("--sample-format", choices=["cf32", "ci16", "ci8", "cu8"], help=format_help),
        add("--antennas", type=_parse_count, metavar="N", help="in a raw capture; default 1"),
        _add_sample_rate_flag(group, "to report frequencies in Hz; default: the recording's"),
        add("--plot", type=Path, metavar="FILE", help=plot_help),
    ]
    parser.set_defaults(run=_build_waveform_handler("run_decode", actions))


def _add_waveform_group(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the OFDM modem (default array: 1x1)")
    group.add_argument("--waveform", choices=["ofdm"], help="time samples, for a real radio")
    return group


def _add_sample_rate_flag(group: argparse._ArgumentGroup, help_text: str) -> argparse.Action:
    parse_rate = create_positive_parser(float)
    return group.add_argument("--sample-rate", type=parse_rate, metavar="HZ", help=help_text)


def _add_impairment_flags(
    group: argparse._ArgumentGroup, nargs: str | None
) -> list[argparse.Action]:
    add = group.add_argument
    number: dict[str, Any] = {"type": float, "nargs": nargs}
    return [
        add("--carrier-offset", metavar="F", help="simulated, in cycles per sample", **number),
        add("--clock-offset-ppm", metavar="PPM", help="of the simulated sample clocks", **number),
        add("--delay", metavar="SAMPLES", help="simulated; it may be fractional", **number),
    ]


def _build_waveform_handler(
    function_name: str, waveform_actions: list[argparse.Action]
) -> Callable[[argparse.Namespace], object]:
    """Return a handler that selects its module by --waveform, which `waveform_actions` need."""

    def run(args: argparse.Namespace) -> object:
        for action in waveform_actions:
            if not args.waveform and getattr(args, action.dest) is not None:
                raise UsageError(f"{action.option_strings[0]} needs --waveform ofdm")
        module_name = "radio" if args.waveform else "recording"
        return _build_handler(f"hana_models.cli.{module_name}:{function_name}")(args)

    return run


def _add_recording_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    add_force_flag(parser)
    _add_device_flags(parser)


def _build_handler(target: str) -> Callable[[argparse.Namespace], object]:
    """Return a handler that applies --threads, then imports and calls `target`."""

    def run(args: argparse.Namespace) -> object:
        if args.threads:
            import torch

            torch.set_num_threads(args.threads)
        return create_lazy_handler(target)(args)

    return run


@set_type_name("seed")
def _parse_seed(text: str) -> int:
    """Parse a seed in the range that every generator accepts."""
    return range(2**63).index(int(text))


def _add_device_flags(parser: argparse.ArgumentParser) -> None:
    """Add --device, and the --threads that `_build_handler` applies."""
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--threads", type=_parse_count, help="CPU threads (default: every core)")


def _add_compute_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data", type=Path, required=True, help="CIFAR-10's binary files, or a directory of images"
    )
    _add_device_flags(parser)
    add("--seed", type=_parse_seed, default=0)


@set_type_name("setting")
def _parse_setting(text: str) -> tuple[str, str]:
    """Parse KEY=VALUE."""
    key, value = text.split("=", 1)
    return key, value


@set_type_name("reference")
def _parse_reference(text: str) -> tuple[str, str]:
    """Parse KEY=VALUE, or a model's name."""
    return (
        _parse_setting(text)
        if text.partition("=")[0].isidentifier() and "=" in text
        else ("model", text)
    )


@set_type_name("size")
def _parse_size(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT."""
    return parse_antennas(text)


def _parse_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(values := json.loads(text), dict):
            return values
    raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}")


def _parse_weight(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (weight := float(text)) < math.inf:
            return weight
    raise argparse.ArgumentTypeError(f"expected a finite number of at least 0, not {text!r}")


def _parse_worker_count(text: str) -> int:
    with suppress(ValueError):
        if 0 <= (count := int(text)) <= MAX_WORKER_COUNT:
            return count
    raise argparse.ArgumentTypeError(f"expected 0 to {MAX_WORKER_COUNT}, not {text!r}")
