"""The handlers of `hana-models eval` and `hana-models profile`."""

import argparse
import json
import shlex
import sys

import torch

from hana.cli.command import escape_unprintable
from hana.cli.link_flags import parse_channel_args, parse_channel_grid_args, parse_codec_args
from hana.errors import InvalidInput, convert_to_usage_errors
from hana.settings import DEFAULT_MODEL
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.read import read_picture, validate_image_size
from hana_imaging.reporting import keys
from hana_imaging.reporting.results import Row
from hana_imaging.reporting.statistics import Estimate
from hana_imaging.reporting.tables import Table, TableColumn
from hana_models.cli.reporting import output_table, reserve_table_output
from hana_models.codec import Codec
from hana_models.data.datasets import load_dataset
from hana_models.data.images import generate_test_image
from hana_models.devices import select_device
from hana_models.evaluation.planning import (
    EvaluationRequest,
    build_job,
    get_result_name,
    load_system,
    load_systems,
)
from hana_models.evaluation.runner import ResultFiles, run_job
from hana_models.evaluation.targets import load_propagate_function
from hana_models.evaluation.waveform import IMPAIRMENT_KEYS, build_waveform_grid
from hana_models.inference import plan_for_channel
from hana_models.model_loader import list_referenced_files

PROFILE_COLUMNS = {
    "parameters": ("Parameters", 0),
    "multiply_adds": ("Multiply-adds", 0),
    "ms": ("Time (ms)", 1),
}


def run_evaluation(args: argparse.Namespace) -> None:
    """Run `eval`. The flags in `args` and the models are validated before any image is read."""
    if args.waveform and not (args.sigma_e or args.sigma_e2):
        args.sigma_e2 = [0.0]  # the modem has no CSI feedback
    channels = parse_channel_grid_args(args)
    with convert_to_usage_errors():
        request = EvaluationRequest(
            models=args.models or [DEFAULT_MODEL],
            channels=channels,
            csi_conditions=args.csi,
            ratios=args.ratio or [None],
            pilot_counts=args.pilots or [None],
            modulations=args.modulation or [None],
            code_rates=args.code_rate or [None],
            seed=args.seed,
            draw_count=args.draws,
            waveforms=build_waveform_grid(
                args.waveform, **{key: getattr(args, key) for key in IMPAIRMENT_KEYS}
            ),
            metrics=["ms_ssim"] * args.ms_ssim + args.metrics,
            propagate=None if args.propagate is None else load_propagate_function(args.propagate),
        )
    command = shlex.join(["hana-models", *sys.argv[1:]])
    inputs = [path for reference in args.models for path in list_referenced_files(reference)]
    files = ResultFiles(args.output, OutputPolicy([*inputs, args.matrices], args.force), command)
    device = select_device(args.device)
    systems = load_systems(request, device)
    data = load_dataset(args.data, args.split, args.limit)
    _print_status(data.format_description())
    job = build_job(request, systems, data, device)
    summary = run_job(job, data, files, args.ray, _print_status, args.save_images).summary
    # Each line names the channel settings that vary between the rows.
    channel_keys = [*channels[0].to_dict(), *IMPAIRMENT_KEYS]
    varying_keys = [key for key in channel_keys if keys.is_varying(summary, key)]
    for row in summary:
        print(
            json.dumps(row)
            if args.json
            else escape_unprintable(_format_summary_line(row, varying_keys))
        )
    _print_status(f"wrote {files.json_path}, {files.csv_path} and {files.scores_path}")
    if args.save_images:
        _print_status(f"saved the received images in {args.save_images}")


def _print_status(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr)


def _format_summary_line(row: Row, varying_keys: list[str]) -> str:
    label_keys = [
        key for key in varying_keys if row[key] is not None and key not in keys.INCIDENTAL_KEYS
    ]
    if "fading" in label_keys:  # its label holds these
        label_keys = [
            key for key in label_keys if key not in ("antennas", "correlation", "rician_k")
        ]
    settings = [row["csi"], f"ratio {keys.format_ratio(max(row['bandwidth_ratio'], 1e-9))}"]
    settings += [
        keys.format_setting_label(key, keys.format_value(row[key]))
        for key in ("pilots", *label_keys)
    ]
    if row["modulation"]:
        settings.append(f"{row['modulation']} {keys.format_code_rate(row['code_rate'])}")
    settings += ["tile by tile"] * row["tiled"]
    scores = [f"{row['psnr_db']:.2f}{_format_interval(row['psnr_ci95_db'], 2)} dB"]
    for key, digits in (("ms_ssim", 4), ("ms_ssim_db", 2), ("ssimulacra2", 2), ("lpips", 4)):
        if row.get(key) is not None:
            scores.append(f"{keys.get_title(key)} {row[key]:.{digits}f}")
    scores += [_format_user_metric(row, key) for key in keys.list_user_metrics([row])]
    scores.append(f"outages {row['outage_rate']:.2%}")
    if 0 < row["outage_rate"] < 1:
        scores[-1] += f" ({row['psnr_no_outage_db']:.2f} dB without them)"
    if "against" in row:
        difference = (
            f"{row['difference_psnr_db']:+.3f}{_format_interval(row['difference_psnr_ci95_db'], 3)}"
        )
        ratio = keys.format_ratio(row["against_bandwidth_ratio"])
        scores.append(f"{difference} dB against {row['against']} at {ratio}")
    return f"{row['model']} ({', '.join(settings)}): {', '.join(scores)}"


def _format_user_metric(row: Row, key: str) -> str:
    """Return the mean, and in parentheses any paired difference from the first system."""
    digits = keys.count_decimal_places(row[key], 4)
    interval_key = keys.get_interval_key(key)
    text = f"{key} {row[key]:.{digits}f}{_format_interval(row[interval_key], digits)}"
    if "against" not in row:
        return text
    interval = _format_interval(row[f"difference_{interval_key}"], digits)
    return f"{text} ({row[f'difference_{key}']:+.{digits}f}{interval} against {row['against']})"


def _format_interval(ci95: float | None, digits: int) -> str:
    return f" +/- {ci95:.{digits}f}" if ci95 else ""


def run_profile(args: argparse.Namespace) -> None:
    """Run `profile`. Every model in `args` is planned first, so an unsupported one fails early."""
    from hana_models.evaluation.profile import profile_endpoints  # imports Triton if installed

    inputs = [path for reference in args.models for path in list_referenced_files(reference)]
    settings = parse_channel_args(args, seed=0)
    table_format = reserve_table_output(args, [args.picture, *inputs])
    codec_settings = parse_codec_args(args)
    if args.picture:
        image = torch.from_numpy(read_picture(args.picture))
    else:
        with convert_to_usage_errors():
            validate_image_size(*args.size)
        image = generate_test_image(*args.size)
    device = select_device(args.device)
    height, width = image.shape[:2]
    planned = []
    for model in dict.fromkeys(args.models or [DEFAULT_MODEL]):
        codec = load_system(model, device)
        if not isinstance(codec, Codec):
            raise InvalidInput(f"{model} is a bound, which has no transmitter and no receiver")
        channel, plan = plan_for_channel(codec, height, width, settings, codec_settings)
        planned.append((get_result_name(model, codec), codec, plan, channel))
    hardware = f"{device}, threads: {torch.get_num_threads()}"
    print(escape_unprintable(f"one image of {width} x {height} on {hardware}"), file=sys.stderr)
    rows: list[Row] = [
        {"model": name, "width": width, "height": height} | measurements
        for name, codec, plan, channel in planned
        for measurements in profile_endpoints(codec, plan, channel, image[None], args.repeats)
    ]
    if args.json:
        print(*map(json.dumps, rows), sep="\n")
    if args.output or not args.json:
        columns = [
            TableColumn(key, heading, [Estimate(row[key]) for row in rows], digits)
            for key, (heading, digits) in PROFILE_COLUMNS.items()
        ]
        names = [{"model": row["model"], "half": row["half"]} for row in rows]
        output_table(Table(names, columns), table_format, args.output)
