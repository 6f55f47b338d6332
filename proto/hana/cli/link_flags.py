"""The flags that describe a transmission: the codec, the grid and the channel."""

import argparse
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any

from hana.cli.command import escape_unprintable, set_type_name
from hana.errors import InvalidInput, convert_to_usage_errors
from hana.grid import build_grid
from hana.settings import (
    MAX_ANTENNAS,
    MODULATION_BITS,
    REFERENCE_ERROR_VARIANCES,
    REFERENCE_SNR_DB,
    ChannelSettings,
    CodecSettings,
    Fading,
)

# Each flag maps to its settings field, type, metavar and help text.
_MOBILITY_FLAGS = {
    "--delay-spread": ("delay_spread_ns", float, "NS", "RMS, for tdl and cdl; default 100"),
    "--speed": ("speed_kmh", float, "KMH", "receiver speed, for tdl and cdl; default 3"),
    "--carrier": ("carrier_ghz", float, "GHZ", "frequency, for tdl and cdl; default 3.5"),
}
_IMPAIRMENT_FLAGS = {
    "--csi-at": ("csi_at", str, "ENDS", "the ends that hold H_est: both (default) or receiver"),
    "--assume-snr": ("assumed_snr_db", float, "DB", "SNR that both ends assume"),
    "--assume-sigma-e2": ("assumed_error_variance", float, "V", "assumed error variance"),
    "--csi-delay": ("csi_delay_ms", float, "MS", "CSI age, for tdl and cdl; default 0"),
    "--feedback-bits": ("feedback_bits", int, "N", "bits per real value of the CSI feedback"),
    "--clip-db": ("clip_db", float, "DB", "clip each antenna this far above the mean power"),
}
_PASSTHROUGH_KEYS = (
    "no_csi",
    *(key for key, *_ in (_MOBILITY_FLAGS | _IMPAIRMENT_FLAGS).values()),
)


@set_type_name("ratio")
def parse_ratio(text: str) -> float:
    """Parse a bandwidth ratio or a code rate.

    Args:
        text: A fraction or a decimal number, such as '1/48' or '0.02'.
    """
    try:
        # Fraction would expand all the digits of a number such as 1e999999999.
        return float(Fraction(text) if "/" in text else text)
    except ArithmeticError as error:
        raise ValueError(text) from error


@set_type_name("antennas")
def parse_antennas(text: str) -> tuple[int, int]:
    """Parse an array size into (n_tx, n_rx).

    Args:
        text: The antenna counts, such as '8x16'.
    """
    n_tx, n_rx = text.lower().split("x")
    return int(n_tx), int(n_rx)


@set_type_name("pilots")
def parse_pilots(text: str) -> int | None:
    """Parse a pilot count.

    Args:
        text: A number of channel uses, or 'auto', which gives None.
    """
    return None if text == "auto" else int(text)


def add_codec_flags(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    """Add --ratio, --pilots, --modulation and --code-rate.

    Args:
        parser: The parser to extend.
        nargs: The `nargs` of these flags: '+' for lists, None for single values.
    """
    parser.add_argument(
        "--ratio",
        type=parse_ratio,
        nargs=nargs,
        metavar="1/48",
        help="bandwidth ratio: complex symbols per colour value",
    )
    parser.add_argument(
        "--pilots",
        type=parse_pilots,
        nargs=nargs,
        metavar="N",
        help="channel uses for pilots; 0 is the paper's setting",
    )
    parser.add_argument(
        "--modulation",
        type=str.lower,
        choices=MODULATION_BITS,
        nargs=nargs,
        help="with --code-rate, fixes a digital link's scheme; by default both follow the CSI",
    )
    parser.add_argument(
        "--code-rate", type=parse_ratio, nargs=nargs, metavar="1/2", help="LDPC code rate"
    )


def parse_codec_args(args: argparse.Namespace, model: str = CodecSettings.model) -> CodecSettings:
    """Build the codec settings from the flags of `add_codec_flags`, with single values.

    Args:
        args: The parsed flags.
        model: The model's name.

    Raises:
        UsageError: A value is out of range.
    """
    with convert_to_usage_errors():
        return CodecSettings(model, args.ratio, args.pilots, args.modulation, args.code_rate)


def add_channel_flags(
    parser: argparse.ArgumentParser, *, is_grid: bool = False, has_noise_flags: bool = True
) -> None:
    """Add every channel flag except --seed.

    Read the flags with `parse_channel_args` or, with `is_grid`, `parse_channel_grid_args`.

    Args:
        parser: The parser to extend.
        is_grid: Whether the flags take lists, and default to the reference grid.
        has_noise_flags: Whether to add --snr, --sigma-e and --sigma-e2. Training samples these
            values instead, and its --correlation takes a list to sample from.
    """
    parser.set_defaults(is_channel_grid=is_grid, has_noise_flags=has_noise_flags)
    if has_noise_flags:
        _add_noise_flags(parser, is_grid)
    fading_group = parser.add_argument_group("fading (default: 16x16 Rayleigh)")
    _add_fading_flags(fading_group, is_grid, has_noise_flags)
    impairment_group = parser.add_argument_group("CSI feedback and amplifier impairments")
    impairment_group.add_argument(
        "--no-csi", action="store_true", help="open loop: no CSI feedback"
    )
    for group, flags in ((fading_group, _MOBILITY_FLAGS), (impairment_group, _IMPAIRMENT_FLAGS)):
        for flag, (key, value_type, metavar, help_text) in flags.items():
            nargs = "+" if is_grid else None
            group.add_argument(
                flag, dest=key, type=value_type, nargs=nargs, metavar=metavar, help=help_text
            )


def _add_noise_flags(parser: argparse.ArgumentParser, is_grid: bool) -> None:
    options: dict[str, Any] = {"type": float, "nargs": "+" if is_grid else None}
    default_snr_db = "-6 0 6 12 18" if is_grid else "10"
    default_variance = "0.01 0.055 0.1" if is_grid else "0"
    parser.add_argument(
        "--snr", metavar="DB", help=f"the true SNR; default {default_snr_db}", **options
    )
    add_error_flag = parser.add_mutually_exclusive_group().add_argument
    add_error_flag(
        "--sigma-e",
        metavar="S",
        help="standard deviation of the channel estimation error",
        **options,
    )
    add_error_flag(
        "--sigma-e2",
        metavar="V",
        help=f"its variance instead; default {default_variance}",
        **options,
    )


def _add_fading_flags(group: argparse._ArgumentGroup, is_grid: bool, has_noise_flags: bool) -> None:
    add_flag = group.add_argument
    add_list_flag = partial(add_flag, nargs="+" if is_grid else 1)
    fading_help = "rayleigh, awgn, or 3GPP's tdl-a to tdl-e and cdl-a to cdl-e over OFDM"
    add_list_flag("--fading", type=str.lower, metavar="NAME", help=fading_help)
    add_list_flag(
        "--antennas", type=parse_antennas, metavar="TXxRX", help="array size, from 1x1 to 64x64"
    )
    add_list_flag("--rician-k", type=float, metavar="K", help="line-of-sight power ratio, linear")
    correlation_help = "correlation of adjacent antennas, 0 to 1"
    add_flag(
        "--correlation",
        type=float,
        nargs="+" if is_grid or not has_noise_flags else 1,
        metavar="R",
        help=correlation_help,
    )
    add_flag("--tx-correlation", type=float, metavar="R", help="the correlation at the transmitter")
    add_flag("--rx-correlation", type=float, metavar="R", help="the correlation at the receiver")
    add_flag("--matrices", metavar="FILE", help="measured channels, in a .npy, .npz or .mat file")
    add_flag("--matrices-variable", metavar="NAME", help="name of the array in the --matrices file")
    add_flag(
        "--matrices-axes",
        metavar="count,rx,tx",
        help="that array's axes in order; also path, re-im",
    )
    add_flag(
        "--keep-path-loss",
        action="store_true",
        help="scale all matrices by one factor, so --snr is their mean (default: scale each)",
    )


def parse_channel_grid_args(
    args: argparse.Namespace, seed: int | None = None
) -> list[ChannelSettings]:
    """Return every channel that the flags describe, in the order of `hana.grid.build_grid`.

    Args:
        args: The parsed flags of `add_channel_flags`.
        seed: The seed of every channel, or None to draw one per transmission.

    Raises:
        UsageError: A value is out of range, or flags conflict.
    """
    options = {key: getattr(args, key) for key in _PASSTHROUGH_KEYS}
    if args.has_noise_flags:
        options |= {"snr_db": args.snr, "sigma_e": args.sigma_e, "sigma_e2": args.sigma_e2}
        if args.is_channel_grid:
            options["snr_db"] = args.snr or REFERENCE_SNR_DB
            if not args.sigma_e:
                options["sigma_e2"] = args.sigma_e2 or REFERENCE_ERROR_VARIANCES
    base_fading = Fading() if args.matrices is None else _read_measured_fading(args)
    with convert_to_usage_errors():
        file_options = args.matrices_variable, args.matrices_axes, args.keep_path_loss
        if args.matrices is None and any(file_options):
            raise InvalidInput(
                "--matrices-variable, --matrices-axes and --keep-path-loss need --matrices"
            )
        return build_grid(seed=seed, fading=_generate_fadings(args, base_fading), **options)


def _read_measured_fading(args: argparse.Namespace) -> Fading:
    """Read --matrices, and print to stderr which array was read and how."""
    from hana.matrix_files import Scaling, read_matrices

    scaling: Scaling = "keep_path_loss" if args.keep_path_loss else "per_matrix"
    if getattr(args, "estimate", None):  # `encode --estimate` reads its file with these flags
        scaling = "estimate"
    matrices, _, description = read_matrices(
        args.matrices, args.matrices_variable, args.matrices_axes, MAX_ANTENNAS, scaling
    )
    print(escape_unprintable(description), file=sys.stderr)
    return Fading(n_tx=matrices.shape[2], n_rx=matrices.shape[1], matrices=matrices)


def _generate_fadings(args: argparse.Namespace, base_fading: Fading) -> Iterator[Fading]:
    for model, (n_tx, n_rx), rician_k, correlation in product(
        args.fading or [base_fading.model],
        args.antennas or [(base_fading.n_tx, base_fading.n_rx)],
        args.rician_k or [0],
        args.correlation or [0],
    ):
        tx_correlation, rx_correlation = (
            correlation if override is None else override
            for override in (args.tx_correlation, args.rx_correlation)
        )
        yield Fading(
            n_tx, n_rx, rician_k, tx_correlation, rx_correlation, base_fading.matrices, model=model
        )


def parse_channel_args(args: argparse.Namespace, seed: int | None = None) -> ChannelSettings:
    """Return the single channel that the flags describe.

    Args:
        args: The parsed flags of `add_channel_flags`, without `is_grid`.
        seed: The channel's seed, or None to draw one per transmission.
    """
    (settings,) = parse_channel_grid_args(args, seed)
    return settings
