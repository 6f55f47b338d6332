"""`hana-client send`."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from hana.cli.command import escape_unprintable
from hana.cli.link_flags import parse_channel_args, parse_codec_args
from hana.errors import HanaError, InvalidInput, Unavailable, UnknownModel, UsageError
from hana.settings import ChannelSettings, derive_seed, draw_seed
from hana_client.commands.connection import list_input_files, open_client_for_models
from hana_client.result import Request, Result
from hana_imaging.files import (
    IMAGE_SUFFIXES,
    require_readable,
    require_writable,
    write_transaction,
)
from hana_imaging.listing import list_images
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import PROVENANCE_TAG, ResultKind, compute_provenance_tag, write_arrays
from hana_imaging.read import read_picture
from hana_imaging.reporting.contact_sheets import build_comparison
from hana_imaging.write import WRITABLE_SUFFIXES, write_image

RECEIVED_SUFFIX = ".received.png"
_OPTIONAL_SETTING_KEYS = (
    "fading",
    "assumed_snr_db",
    "assumed_sigma_e2",
    "no_csi",
    "csi_at",
    "feedback_bits",
    "clip_db",
)


def run_send(args: argparse.Namespace) -> int:
    """Send every image, continuing after errors. Return 1 if any failed, else 0.

    Args:
        args: The parsed flags of `hana-client send`.
    """
    seed = draw_seed() if args.seed is None else args.seed
    channel = parse_channel_args(args, seed)
    codec = parse_codec_args(args, args.model)
    inputs, failure_count = _expand_input_paths(args.images)
    if not inputs:
        return 1
    if len(inputs) == 1:  # no need to start a link for a missing file
        require_readable(inputs[0])
    writer = _ResultWriter(args, inputs)
    sent_count = 0
    with open_client_for_models(args, [codec.model]) as (client, [model]):
        codec = replace(codec, model=model)
        requests = (
            Request(path, replace(channel, seed=derive_seed(seed, index)), codec, bool(args.trace))
            for index, path in enumerate(inputs)
        )
        results = zip(inputs, client.send_many(requests), strict=True)
        disable_progress = len(inputs) == 1 or None
        for path, result in tqdm(
            results, total=len(inputs), unit="image", disable=disable_progress
        ):
            if isinstance(result, Unavailable | UnknownModel) and not sent_count:
                raise result  # report it once, not for each image
            try:
                if isinstance(result, HanaError):
                    raise result
                sent_count += 1
                _print_result(path, writer.write_result(path, result), result, args.json)
            except HanaError as error:
                failure_count += 1
                _print_error(f"{path}: {error}")
    return 1 if failure_count else 0


def format_caption(result: Result) -> str:
    """Format the caption of a received image.

    Args:
        result: The transmission's result.
    """
    return escape_unprintable(
        f"{result.model}: {result.psnr_db:.2f} dB{', outage' if result.outage else ''}"
    )


def _expand_input_paths(paths: Iterable[Path]) -> tuple[list[Path], int]:
    """Expand directories to their images. Also return how many directories yielded none."""
    inputs = []
    failure_count = 0
    for path in paths:
        if not os.path.isdir(path):
            inputs.append(path)
            continue
        try:
            listing = list_images(path)
        except InvalidInput as error:
            _print_error(str(error))
            failure_count += 1
        else:
            _print_error(listing.format_summary())
            inputs += listing.image_paths
            failure_count += not listing.image_paths
    return inputs, failure_count


class _ResultWriter:
    """The writer of the output files. Its constructor rejects paths that would lose user data."""

    def __init__(self, args: argparse.Namespace, inputs: list[Path]) -> None:
        self.output_path = Path(args.output)
        self.comparison_path = args.compare
        self.trace_path = args.trace
        self.is_single_file = _is_file_output(args.output)
        if len(inputs) > 1 and (self.is_single_file or self.comparison_path or self.trace_path):
            raise UsageError(
                f"-o FILE, --compare and --trace take one image, not {len(inputs)}; "
                "give -o a directory for more"
            )
        self.output_policy = OutputPolicy(
            [*inputs, *list_input_files(args, [args.model])], args.force
        )
        if self.comparison_path:
            self.output_policy.reserve_path(
                self.comparison_path, ResultKind.IMAGE, WRITABLE_SUFFIXES
            )
        if self.trace_path and self.trace_path.suffix.lower() in IMAGE_SUFFIXES:
            raise UsageError(
                f"--trace writes a .npz file, so it cannot be {str(self.trace_path)!r}"
            )
        if self.trace_path:
            self.output_policy.reserve_path(self.trace_path, ResultKind.TRACE)
        if self.is_single_file:
            self.output_policy.reserve_path(self.output_path, ResultKind.IMAGE, WRITABLE_SUFFIXES)
        else:
            require_writable(self.output_path / f"{inputs[0].stem}{RECEIVED_SUFFIX}")

    def write_result(self, source: Path, result: Result) -> Path:
        """Write one image's output files, and return the path of the received image.

        Args:
            source: The path of the original image.
            result: The transmission's result.
        """
        provenance_tag = compute_provenance_tag(source)
        target = self.output_path
        if not self.is_single_file:
            [target] = self.output_policy.reserve_default_paths(
                self.output_path, source.stem, [RECEIVED_SUFFIX], provenance_tag
            )
        with write_transaction():
            write_image(target, result.pixels, provenance_tag)
            if self.comparison_path:
                comparison = build_comparison(
                    read_picture(source), result.pixels, format_caption(result)
                )
                write_image(self.comparison_path, comparison, PROVENANCE_TAG)
            if self.trace_path:
                write_arrays(self.trace_path, result.trace)
        return target


def _is_file_output(output: str) -> bool:
    """Return whether `-o` names one image file rather than a directory."""
    real_path = os.path.realpath(output)
    is_directory = output.endswith(("/", os.sep)) or os.path.isdir(real_path)
    return not is_directory and (
        Path(output).suffix.lower() in IMAGE_SUFFIXES or os.path.exists(real_path)
    )


def _print_result(source: Path, target: Path, result: Result, as_json: bool) -> None:
    if as_json:
        line = json.dumps({"input": str(source), "output": str(target), **result.to_dict()})
    else:
        line = escape_unprintable(f"{source} -> {target}: {_format_result(result)}")
    tqdm.write(line) if sys.stdout.isatty() else print(line)


def _format_result(result: Result) -> str:
    """Format a result as one line. Optional settings appear only if not at their default."""
    defaults = ChannelSettings().to_dict()
    metadata = result.to_dict()
    non_default_keys = [key for key in _OPTIONAL_SETTING_KEYS if metadata[key] != defaults[key]]
    weights = "" if result.weights == "none" else f", {result.weights} weights"
    return (
        ("OUTAGE, " if result.outage else "")
        + f"PSNR {result.psnr_db:.2f} dB, {result.symbols} symbols "
        f"(ratio 1/{1 / result.bandwidth_ratio:.3g}), {result.latency_ms:.0f} ms; "
        f"{result.model}{weights}{' tile by tile' if result.tiled else ''}, "
        f"SNR {result.snr_db:g} dB, sigma_e {result.sigma_e:.3g} (variance {result.sigma_e2:.3g}), "
        + "".join(f"{key} {metadata[key]}, " for key in non_default_keys)
        + f"seed {result.seed}"
    )


def _print_error(message: str) -> None:
    tqdm.write(f"hana-client: {escape_unprintable(message)}", file=sys.stderr)
