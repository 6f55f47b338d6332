"""`hana-models encode` and `hana-models decode` with --waveform ofdm."""

import argparse
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from hana.cli.command import escape_unprintable
from hana.cli.link_flags import parse_channel_args
from hana.errors import InvalidInput, UsageError, convert_to_usage_errors
from hana.settings import ChannelSettings, CodecSettings
from hana_channel.mimo import Channel
from hana_imaging.files import open_atomic, write_transaction
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import PROVENANCE_TAG, ResultKind, build_figure_metadata
from hana_imaging.read import read_picture
from hana_imaging.write import WRITABLE_SUFFIXES, write_image
from hana_models.data.images import convert_to_float, convert_to_pixels
from hana_models.devices import select_device
from hana_models.evaluation.waveform import (
    DEFAULT_ARRAY,
    IMPAIRMENT_KEYS,
    build_waveform_grid,
    compute_planned_snr_db,
    propagate_samples,
    validate_waveform_channel,
)
from hana_models.model_loader import list_referenced_files, load
from hana_models.phy.waveform.ofdm.descriptor import round_snr
from hana_models.phy.waveform.ofdm.receiver import Failure, FailureReason
from hana_models.phy.waveform.recording import list_recording_paths, write_waveform
from hana_models.phy.waveform.sample_reader import open_capture
from hana_models.phy.waveform.sigmf_metadata import COLLECTION_SUFFIX, DATA_SUFFIX, META_SUFFIX
from hana_models.radio import ReceivedImage, receive_images, transmit_image, uses_open_loop


def run_encode(args: argparse.Namespace) -> None:
    """Write one image as an OFDM frame, as the flags in `args` specify."""
    settings = _parse_channel_settings(args)
    with convert_to_usage_errors():
        CodecSettings(args.model, args.ratio, args.pilots)
        if args.modulation or args.code_rate is not None:
            raise InvalidInput("--modulation and --code-rate do not apply with --waveform ofdm")
        options = {key: getattr(args, key) for key in IMPAIRMENT_KEYS}
        [impairments] = build_waveform_grid(args.waveform, **options)
    assert impairments is not None
    n_tx = settings.fading.n_tx
    output_policy = OutputPolicy(
        [args.image, args.matrices, *list_referenced_files(args.model)], args.force
    )
    _reserve_recording(output_policy, args.output, n_tx)
    if args.received:
        _reserve_recording(output_policy, args.received, settings.fading.n_rx)
    pixels = torch.from_numpy(read_picture(args.image))
    codec = load(args.model, args.device)
    channel = Channel.from_settings(settings)
    is_identity = settings.fading.model == "awgn"
    snr_db = compute_planned_snr_db(
        channel, is_identity and uses_open_loop(codec, n_tx, args.pilots)
    )
    image = convert_to_float(pixels[None].to(codec.device))
    transmission = transmit_image(
        codec, image, snr_db, n_tx=n_tx, ratio=args.ratio, pilots=args.pilots
    )
    sample_format = args.sample_format or "cf32"
    with write_transaction():
        write_waveform(args.output, transmission.samples, sample_format, args.sample_rate)
        if args.received:
            capture = propagate_samples(transmission, channel, impairments)
            peak = abs(capture).max() / abs(transmission.samples).max()  # as a gain control would
            write_waveform(args.received, capture / peak, sample_format, args.sample_rate)
    sample_count = transmission.samples.shape[1]
    summary = {
        "output": str(args.output),
        "model": codec.name,
        "width": pixels.shape[1],
        "height": pixels.shape[0],
        "n_tx": n_tx,
        "columns": transmission.column_count,
        "planned_snr_db": round_snr(snr_db),
        "sample_count": sample_count,
        "sample_format": sample_format,
        "sample_rate": args.sample_rate,
        "overhead": transmission.overhead,
        "papr_db": transmission.papr_db,
    }
    duration = f" ({1e3 * sample_count / args.sample_rate:,.1f} ms)" if args.sample_rate else ""
    text = (
        f"wrote {args.output}: {n_tx} x {sample_count:,} {sample_format} samples{duration} for "
        f"{n_tx} x {transmission.column_count:,} symbols, overhead {transmission.overhead:.0%}, "
        f"PAPR {transmission.papr_db:.1f} dB"
    )
    print(json.dumps(summary) if args.json else escape_unprintable(text))


def run_decode(args: argparse.Namespace) -> int:
    """Write an image for each frame of a capture, as the flags in `args` specify.

    Returns:
        The exit status: 1 if the capture has no frame, or a frame gives no image.
    """
    if args.frame:
        raise UsageError("--frame conflicts with --waveform ofdm, whose frames describe themselves")
    recording_paths = [
        args.samples.parent / f"{args.samples.stem}{suffix}"
        for suffix in (META_SUFFIX, DATA_SUFFIX)
    ]
    output_policy = OutputPolicy(
        [args.samples, *recording_paths, *list_referenced_files(args.model or "")], args.force
    )
    output_policy.reserve_path(args.output, ResultKind.IMAGE, WRITABLE_SUFFIXES)
    if args.plot:
        from hana_imaging.reporting.plots import PLOT_SUFFIXES  # imports Matplotlib

        output_policy.reserve_path(args.plot, ResultKind.PLOT, PLOT_SUFFIXES)
    device = select_device(args.device)
    codec = load(args.model, device) if args.model else None
    image_count = 0
    exit_status = 0
    with open_capture(args.samples, args.sample_format, args.antennas) as capture:
        sample_rate = args.sample_rate or capture.sample_rate
        for result in receive_images(capture, codec, device):
            if isinstance(result, Failure):
                _print_failure(result, args.json)
                exit_status = 1
                continue
            image_count += 1
            image_path, image_tag = _reserve_numbered_path(output_policy, args.output, image_count)
            write_image(image_path, convert_to_pixels(result.image)[0].numpy(force=True), image_tag)
            plot_path = None
            if args.plot:
                plot_path, plot_tag = _reserve_numbered_path(output_policy, args.plot, image_count)
                _write_plot(plot_path, result, sample_rate, plot_tag)
            summary = _build_summary(result, image_path, plot_path, sample_rate)
            print(json.dumps(summary) if args.json else _format_summary(summary))
            if result.warning:
                _print_error(f"{image_path}: {result.warning}")
    return exit_status


def _parse_channel_settings(args: argparse.Namespace) -> ChannelSettings:
    if args.estimate:
        raise UsageError("--estimate conflicts with --waveform ofdm, which has no CSI feedback")
    for key in ("clip_db", *IMPAIRMENT_KEYS):
        if getattr(args, key) is not None and not args.received:
            flag = f"--{key.replace('_', '-')}"
            raise UsageError(f"{flag} acts in the simulated channel, so it needs --received")
    settings = parse_channel_args(args, args.seed)
    with convert_to_usage_errors():
        validate_waveform_channel(settings)
    return replace(settings, fading=settings.fading.with_default_array(*DEFAULT_ARRAY))


def _reserve_recording(output_policy: OutputPolicy, path: Path, antenna_count: int) -> None:
    output_policy.reserve_path(path, ResultKind.RECORDING, [META_SUFFIX, COLLECTION_SUFFIX])
    for meta_path in list_recording_paths(path, antenna_count):
        if meta_path != path:
            output_policy.reserve_path(meta_path, ResultKind.RECORDING)
        output_policy.reserve_path(meta_path.with_suffix(DATA_SUFFIX), ResultKind.RECORDING)


def _reserve_numbered_path(
    output_policy: OutputPolicy, first_path: Path, number: int
) -> tuple[Path, str]:
    """Return the path and the provenance tag of a frame's output: NAME.png, NAME-2.png and so on.

    The user named only the first, so the others are sidecars, which never replace unrelated files.
    """
    if number == 1:
        return first_path, PROVENANCE_TAG
    return output_policy.reserve_sidecar(first_path, f"-{number}{first_path.suffix}")


def _write_plot(path: Path, result: ReceivedImage, sample_rate: float | None, tag: str) -> None:
    figure = result.build_figure(sample_rate)
    with open_atomic(path) as file:
        metadata = build_figure_metadata(path, tag)
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150, metadata=metadata)


def _build_summary(
    result: ReceivedImage, image_path: Path, plot_path: Path | None, sample_rate: float | None
) -> dict[str, Any]:
    report = result.frame.report
    n_rx, n_tx, _ = result.frame.channel_response.shape
    field_names = ("model", "fingerprint", "width", "height", "planned_snr_db")
    return {
        "output": str(image_path),
        "plot": str(plot_path) if plot_path else None,
        **{key: getattr(result.descriptor, key) for key in field_names},
        "n_tx": n_tx,
        "n_rx": n_rx,
        **asdict(report),
        "carrier_offset_hz": report.carrier_offset * sample_rate if sample_rate else None,
        "outage": result.outage,
        "warning": result.warning,
    }


def _format_summary(summary: dict[str, Any]) -> str:
    offset_hz = summary["carrier_offset_hz"]
    carrier_offset = (
        f"{summary['carrier_offset']:+z.6f} cycles per sample"
        if offset_hz is None
        else f"{offset_hz:+z,.0f} Hz"
    )
    paths = " and ".join(filter(None, (summary["output"], summary["plot"])))
    return escape_unprintable(
        f"wrote {paths}: {summary['width']} x {summary['height']} pixels from sample "
        f"{summary['start']:,}, carrier offset {carrier_offset}, clock offset "
        f"{summary['clock_offset_ppm']:+z.1f} ppm, SNR {summary['snr_db']:z.1f} dB "
        f"({summary['effective_snr_db']:z.1f} effective)"
    )


def _print_failure(failure: Failure, as_json: bool) -> None:
    hint = " as --model" if failure.reason is FailureReason.MISSING_WEIGHTS else ""
    message = failure.message + hint
    if as_json:
        summary = {"output": None, "start": failure.start, "failure": failure.reason}
        print(json.dumps(summary | {"message": message}))
    _print_error(message)


def _print_error(text: str) -> None:
    print(f"hana-models: {escape_unprintable(text)}", file=sys.stderr)
