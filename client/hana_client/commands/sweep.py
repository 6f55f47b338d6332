"""`hana-client sweep`: one image over a grid of channels."""

import argparse
import json
import os
from dataclasses import replace
from itertools import product
from pathlib import Path

from tqdm import tqdm

from hana.cli.command import escape_unprintable
from hana.cli.link_flags import parse_channel_grid_args, parse_codec_args
from hana.errors import HanaError, TooLarge, convert_to_usage_errors
from hana.settings import ChannelSettings, CodecSettings, draw_seed
from hana_client.commands.connection import list_input_files, open_client_for_models
from hana_client.commands.send import format_caption
from hana_client.result import Request
from hana_imaging.files import read_file, require_writable, write_transaction
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import compute_provenance_tag
from hana_imaging.read import read_picture
from hana_imaging.reporting.contact_sheets import build_contact_sheet, build_preview
from hana_imaging.reporting.results import write_csv
from hana_imaging.write import write_image

MAX_SWEEP_POINTS = 1000
"""The point limit, at which a contact sheet has 100 megapixels.

`hana-models eval` handles larger grids.
"""
AXIS_KEYS = (
    *("snr_db", "sigma_e2", "assumed_snr_db", "assumed_sigma_e2", "csi_delay_ms", "feedback_bits"),
    *("clip_db", "speed_kmh", "delay_spread_ns", "carrier_ghz", "correlation", "rician_k"),
    "antennas",
)
"""The candidates for the plot's x axis. The first that varies is selected."""
_FADING_LABEL_KEYS = ("correlation", "rician_k", "antennas")
"""The settings that are included in the label in the `fading` column."""


def run_sweep(args: argparse.Namespace) -> None:
    """Send one image at every grid point, with one seed so that only the settings differ.

    Args:
        args: The parsed flags of `hana-client sweep`.
    """
    seed = draw_seed() if args.seed is None else args.seed
    channels = parse_channel_grid_args(args, seed)
    codec = parse_codec_args(args)
    with convert_to_usage_errors():
        if (point_count := len(args.model) * len(channels)) > MAX_SWEEP_POINTS:
            raise TooLarge(
                f"a sweep of {point_count} points is past the limit of {MAX_SWEEP_POINTS}"
            )
    original = build_preview(read_picture(args.image))
    provenance_tag = _compute_provenance_tag(args, codec, channels)
    output_policy = OutputPolicy([args.image, *list_input_files(args, args.model)], args.force)
    csv_path, plot_path, sheet_path = output_policy.reserve_default_paths(
        Path(args.output),
        args.image.stem,
        (".sweep.csv", ".sweep.png", ".sheet.png"),
        provenance_tag,
    )
    require_writable(csv_path)
    x_key, series_keys = _select_axes(channels)
    rows = []
    previews = []
    image_data = read_file(args.image)
    with open_client_for_models(args, args.model) as (client, models):
        requests = [
            Request(image_data, channel, replace(codec, model=model))
            for model, channel in product(models, channels)
        ]
        for result in tqdm(client.send_many(requests), total=point_count, disable=None):
            if isinstance(result, HanaError):
                raise result
            rows.append({"input": str(args.image), **result.to_dict()})
            caption_keys = dict.fromkeys(["snr_db", "sigma_e2", x_key, *series_keys])
            setting = ", ".join(f"{key}={_format_value(rows[-1][key])}" for key in caption_keys)
            previews.append((build_preview(result.pixels), f"{format_caption(result)}\n{setting}"))
    from hana_imaging.reporting.plots import write_plot

    column_count = len({row[x_key] for row in rows})
    with write_transaction():
        write_csv(csv_path, rows, provenance_tag)
        write_image(
            sheet_path,
            build_contact_sheet((original, "original"), previews, column_count),
            provenance_tag,
        )
        write_plot(
            plot_path,
            rows,
            x_key,
            "psnr_db",
            ("model", *series_keys),
            args.image.name,
            provenance_tag=provenance_tag,
        )
    if args.json:
        print(*map(json.dumps, rows), sep="\n")
    else:
        print(
            escape_unprintable(
                f"{len(rows)} transmissions with seed {seed}: {plot_path}, {sheet_path}, {csv_path}"
            )
        )


def _compute_provenance_tag(
    args: argparse.Namespace, codec: CodecSettings, channels: list[ChannelSettings]
) -> str:
    """Identify the sweep by its image, models and settings. A randomly drawn seed is excluded."""
    names = (args.image, args.matrices, *args.model)
    file_tags = [
        compute_provenance_tag(Path(name)) for name in names if name and os.path.isfile(name)
    ]
    settings = [replace(channel, seed=args.seed).to_dict() for channel in channels]
    mcs = [codec.modulation, codec.code_rate] if codec.modulation else []
    return compute_provenance_tag(
        json.dumps([file_tags, args.model, codec.ratio, codec.pilots, *mcs, settings])
    )


def _select_axes(channels: list[ChannelSettings]) -> tuple[str, list[str]]:
    """Select the key of the x axis, and the other keys that distinguish the channels."""
    rows = [channel.to_dict() for channel in channels]

    def is_varying(key: str) -> bool:
        return len({row[key] for row in rows} - {None}) > 1

    defined_keys = (key for key in AXIS_KEYS if all(row[key] is not None for row in rows))
    x_key = next(filter(is_varying, defined_keys), AXIS_KEYS[0])
    series_keys = [
        key
        for key in (*AXIS_KEYS, "csi_at")
        if key != x_key and key not in _FADING_LABEL_KEYS and is_varying(key)
    ]
    # If there is one fading label per value of x, x already distinguishes them.
    fading_count = len({row["fading"] for row in rows})
    if fading_count > (len({row[x_key] for row in rows}) if x_key in _FADING_LABEL_KEYS else 1):
        series_keys.append("fading")
    return x_key, series_keys


def _format_value(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
