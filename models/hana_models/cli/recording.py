"""`hana-models encode` and `hana-models decode`."""

import argparse
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hana.cli.command import escape_unprintable
from hana.cli.link_flags import parse_channel_args, parse_codec_args
from hana.errors import InvalidInput, Mismatch, UnknownModel, UsageError
from hana.settings import BLOCK_COLUMNS, ChannelSettings
from hana_channel.mimo import Channel, Csi, mean_power, papr_db
from hana_imaging.files import write_transaction
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import PROVENANCE_TAG, ResultKind
from hana_imaging.read import read_picture
from hana_imaging.write import WRITABLE_SUFFIXES, write_image
from hana_models.codec import Codec
from hana_models.inference import decode_pixels, encode_pixels, plan_for_channel
from hana_models.model_loader import list_referenced_files, load, load_registered_codec
from hana_models.phy.waveform.carrier_offset import list_qam_drifts, remove_drift
from hana_models.phy.waveform.recording import read_frame_info, write_recording
from hana_models.phy.waveform.sample_reader import ReceivedSamples, read_samples
from hana_models.phy.waveform.sigmf_metadata import DATA_SUFFIX, META_SUFFIX, is_sigmf
from hana_models.transmission_config import FrameInfo, TransmissionConfig

SCALE_WARNING_THRESHOLD_DB = 6
"""The deviation from the power that the CSI predicts at which a pilotless frame gets a warning."""
RESCALE_THRESHOLD_DB = 30
"""The deviation at which a frame with pilots is rescaled, to keep float32 within its range."""
MAX_REMOVED_DC_RATIO = 1e-3
"""A mean under this fraction of the mean that random samples would have has been subtracted."""


def run_encode(args: argparse.Namespace) -> None:
    """Write one image's antenna signals as a recording, as the flags in `args` specify."""
    settings = _parse_channel_settings(args)
    codec_settings = parse_codec_args(args, args.model)
    output_policy = OutputPolicy(
        [args.image, args.matrices, *list_referenced_files(args.model)], args.force
    )
    for path in filter(None, (args.output, args.received)):
        output_policy.reserve_path(path, ResultKind.RECORDING, [META_SUFFIX])
        output_policy.reserve_path(path.with_suffix(DATA_SUFFIX), ResultKind.RECORDING)
    pixels = torch.from_numpy(read_picture(args.image))
    codec = load(args.model, args.device)
    height, width, _ = pixels.shape
    settings, plan = plan_for_channel(codec, height, width, settings, codec_settings)
    columns = plan.layout.columns
    channel = None if args.estimate else Channel.from_settings(settings, columns=columns)
    csi = channel.receiver_csi if channel else _build_estimated_csi(settings, columns)
    x, info = encode_pixels(codec, pixels[None], csi.for_transmitter(), plan)
    info = replace(info, csi=csi)  # decode reads the receiver's CSI from the recording
    with write_transaction():
        write_recording(args.output, x[0], info)
        if channel and args.received:
            write_recording(args.received, channel.propagate(x)[0], info)
    summary = _build_summary(args.output, info, columns)
    summary |= {"power": float(mean_power(x)), "papr_db": float(papr_db(x))}
    text = (
        f"wrote {args.output}: {csi.n_tx} antennas x {columns} samples, "
        f"{info.pilot_columns[0]} pilots, PAPR {summary['papr_db']:.1f} dB"
    )
    print(json.dumps(summary) if args.json else escape_unprintable(text))
    if not info.pilot_columns[0]:
        _print_warning(
            "this frame has no pilots, so decode needs its samples at their true scale and phase"
        )


def run_decode(args: argparse.Namespace) -> None:
    """Decode received samples as an image, as the flags in `args` specify."""
    if not (args.frame or is_sigmf(args.samples)):
        raise UsageError(
            f"raw samples need --frame, with the {META_SUFFIX} file that encode wrote, "
            "or --waveform ofdm"
        )
    metadata_path = args.frame or args.samples
    recording_paths = [
        path.with_suffix(suffix)
        for path in (args.samples, metadata_path)
        for suffix in (META_SUFFIX, DATA_SUFFIX)
    ]
    output_policy = OutputPolicy(
        [args.samples, metadata_path, *recording_paths, *list_referenced_files(args.model or "")],
        args.force,
    )
    output_policy.reserve_path(args.output, ResultKind.IMAGE, WRITABLE_SUFFIXES)
    info = read_frame_info(metadata_path)
    codec = _load_codec(args, info)
    plan = codec.plan_from_info(info)
    samples = read_samples(args.samples, info.csi.n_rx, plan.layout.columns)
    y = _normalize_samples(samples.signals[None], info)
    _warn_about_dc(samples, plan)
    pixels, outage, drift = _receive_with_drift_correction(codec, y, info.csi, plan)
    if drift:
        offset = drift / (2 * math.pi * plan.layout.columns)
        _print_warning(
            f"corrected a phase drift of {math.degrees(drift):+.0f} degrees over the frame, "
            f"which is a carrier offset of {offset:+.2g} cycles per sample"
        )
    write_image(args.output, pixels[0].numpy(), PROVENANCE_TAG)
    summary = _build_summary(args.output, info, plan.layout.columns) | {"outage": bool(outage)}
    summary["phase_drift_deg"] = math.degrees(drift)
    cause = "to noise, interference, a timing error or a phase drift"
    outage_note = f", an outage: the frame's digital part was lost {cause}" if outage else ""
    text = f"wrote {args.output}: {info.width} x {info.height} pixels{outage_note}"
    print(json.dumps(summary) if args.json else escape_unprintable(text))


def _receive_with_drift_correction(
    codec: Codec, y: Tensor, csi: Csi, plan: TransmissionConfig
) -> tuple[Tensor, Tensor, float]:
    """Return the pixels, the outage flag, and the phase drift removed (radians, possibly 0)."""
    scheme = plan.weights.scheme
    has_dc_null = scheme.is_dc_free and plan.layout.avoids_dc
    with torch.inference_mode():
        drift = scheme.estimate_phase_drift(y, scheme.adapt_csi(csi, plan.layout), plan.layout)
    if drift is not None:
        corrected = remove_drift(y, drift, has_dc_null) if drift else y
        pixels, outage = decode_pixels(codec, corrected, csi, plan)
        return pixels, outage, drift
    pixels, outage = decode_pixels(codec, y, csi, plan)
    for drift in list_qam_drifts(y, csi) if outage else ():
        corrected = remove_drift(y, drift, has_dc_null)
        corrected_pixels, is_lost = decode_pixels(codec, corrected, csi, plan)
        if not is_lost:
            return corrected_pixels, is_lost, drift
    return pixels, outage, 0.0


def _warn_about_dc(samples: ReceivedSamples, plan: TransmissionConfig) -> None:
    """Warn if the samples' DC is unreliable and the frame carries image data there."""
    if plan.layout.avoids_dc:
        return
    signals = samples.signals.to(torch.complex128)
    random_mean = (signals.abs().square().mean() / signals.shape[1]).sqrt()
    if samples.is_unsigned:
        cause = "the zero level of unsigned samples is only assumed to be the middle of their range"
    elif signals.mean(1).abs().max() < MAX_REMOVED_DC_RATIO * random_mean:
        cause = "the samples' mean has been removed"
    else:
        return
    _print_warning(
        f"{cause}, but this frame carries image data at DC, as revision 1 and thumbnails do, "
        "so the image may be degraded"
    )


def _parse_channel_settings(args: argparse.Namespace) -> ChannelSettings:
    """Parse the channel flags. --estimate is read and scaled as --matrices is."""
    if args.estimate:
        if args.matrices or args.received or args.no_csi or args.feedback_bits:
            raise UsageError(
                "--estimate is the CSI feedback, and there is no simulated channel: "
                "it excludes --matrices, --received, --no-csi and --feedback-bits"
            )
        args.matrices = args.estimate
    if args.clip_db is not None and not args.received:
        raise UsageError("--clip-db acts in the simulated channel, so it needs --received")
    return parse_channel_args(args, args.seed)


def _build_estimated_csi(settings: ChannelSettings, columns: int) -> Csi:
    h_est = torch.tensor(settings.fading.matrices)
    block_count = math.ceil(columns / BLOCK_COLUMNS)
    if len(h_est) not in (1, block_count):
        raise InvalidInput(
            f"--estimate holds {len(h_est)} matrices, but a frame of {columns} columns takes "
            f"one, or one for each block of {BLOCK_COLUMNS} columns, which is {block_count}"
        )
    snr_db = settings.assumed_snr_db
    variance = settings.assumed_error_variance
    csi = Csi.from_estimate(
        h_est if len(h_est) == 1 else h_est[None],
        settings.snr_db if snr_db is None else snr_db,
        settings.error_variance if variance is None else variance,
    )
    return csi.without_feedback() if settings.csi_at == "receiver" else csi


def _load_codec(args: argparse.Namespace, info: FrameInfo) -> Codec:
    """Load --model, or else the recording's model, whose untrusted name is only looked up."""
    if args.model:
        return load(args.model, args.device)
    try:
        codec = load_registered_codec(info.model, args.device)
        codec.plan_from_info(info)
    except (UnknownModel, Mismatch) as error:
        raise type(error)(f"{error}; give --model what encode was given") from error
    return codec


def _normalize_samples(y: Tensor, info: FrameInfo) -> Tensor:
    """Rescale samples [1, n_rx, d] far from the expected power, or warn if that needs pilots."""
    csi = info.csi
    samples = y.to(torch.complex128)
    power = float(samples.abs().square().mean())
    if not power:
        raise InvalidInput("the samples are all zero")
    # A frame lies between equal power on every stream, and all of it on the strongest.
    max_gain = torch.linalg.matrix_norm(csi.h_est, 2).max() ** 2 / csi.n_rx
    gains = (1, 1) if csi.is_open_loop else (mean_power(csi.h_est), max_gain)
    min_power, max_power = (float(csi.n_tx * gain + csi.noise_variance) for gain in gains)
    deviation_db = 10 * math.log10(power / min(max(power, min_power), max_power))
    if all(info.pilot_columns):
        return (
            y
            if abs(deviation_db) < RESCALE_THRESHOLD_DB
            else (samples * 10 ** (deviation_db / -20)).to(y)
        )
    if abs(deviation_db) > SCALE_WARNING_THRESHOLD_DB:
        _print_warning(
            f"the samples' power is {deviation_db:+.0f} dB from what the CSI predicts, and a frame "
            "with no pilots needs its true scale; scale them, or encode with hana-plus and --pilots"
        )
    return y


def _build_summary(output: Path, info: FrameInfo, columns: int) -> dict[str, Any]:
    field_names = ("model", "weights", "fingerprint", "width", "height")
    return {
        "output": str(output),
        **{key: getattr(info, key) for key in field_names},
        "n_tx": info.csi.n_tx,
        "n_rx": info.csi.n_rx,
        "columns": columns,
        "pilots": info.pilot_columns[0],
        "modulation": info.modulation,
        "code_rate": info.code_rate,
    }


def _print_warning(text: str) -> None:
    print(f"hana-models: {text}", file=sys.stderr)
