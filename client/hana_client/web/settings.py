"""The web UI's settings, which are the flags of `hana-client send`.

They go through the command's parser, so an invalid value gets the command's error message, and the
displayed command reproduces the displayed image.
"""

import argparse
import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePosixPath

from hana.cli.link_flags import add_channel_flags, add_codec_flags, parse_channel_args
from hana.errors import UsageError, convert_to_usage_errors
from hana.settings import DEFAULT_MODEL, CodecSettings
from hana_client.commands.send import RECEIVED_SUFFIX
from hana_client.result import Request

FlagValues = Mapping[str, str]
"""Values by the flag's name, without its dashes."""

ALLOWED_FLAGS = frozenset(
    {
        *("model", "ratio", "pilots", "seed", "snr", "sigma-e", "sigma-e2", "clip-db"),
        *("fading", "antennas", "rician-k", "correlation", "delay-spread", "speed", "carrier"),
        *("assume-snr", "assume-sigma-e2", "no-csi", "csi-delay", "feedback-bits"),
    }
)
"""The flags that static/index.html has controls for. None may ever take a file path."""
BOOLEAN_FLAGS = frozenset({"no-csi"})
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Characters that a terminal acts on, or that reorder the displayed command."""
MAX_STEM_BYTES = 80
MAX_SETTINGS_BYTES = 140
"""The limit that keeps a download's name, with stem, digest and suffix, within 255 bytes."""


class SettingError(UsageError):
    """An invalid setting. `flag_names` are the flags that cause it."""

    def __init__(self, message: str, flag_names: Sequence[str]) -> None:
        super().__init__(message)
        self.flag_names = flag_names


@cache
def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(exit_on_error=False, suggest_on_error=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seed", type=int)
    add_codec_flags(parser)
    add_channel_flags(parser)
    return parser


def build_request(image: bytes, flags: FlagValues, trace: bool = False) -> Request:
    """Build the request that `hana-client send` would send.

    Args:
        image: The image file's bytes.
        flags: The flag values, which must include `seed`.
        trace: Whether to request the signals and channel matrices.

    Raises:
        SettingError: If a flag is unknown or invalid.
    """
    if unknown := flags.keys() - ALLOWED_FLAGS:
        raise SettingError(f"the web UI has no setting {min(unknown)!r:.40}", [])
    if "seed" not in flags:
        raise SettingError("seed is required, so that both systems get the same channel", ["seed"])
    try:
        return _parse_request(image, flags, trace)
    except UsageError as error:
        message = str(error)
        causes = [name for name in flags if _get_error_without(name, flags) != message]
        raise SettingError(message, causes) from error


def _get_error_without(flag_name: str, flags: FlagValues) -> str | None:
    """Return the error message for `flags` without `flag_name`, or None if they are valid."""
    try:
        _parse_request(b"", {key: flags[key] for key in flags if key != flag_name}, trace=False)
    except UsageError as error:
        return str(error)
    return None


def _parse_request(image: bytes, flags: FlagValues, trace: bool) -> Request:
    arguments = [
        f"--{key}" if key in BOOLEAN_FLAGS else f"--{key}={value}" for key, value in flags.items()
    ]
    try:
        args = _build_parser().parse_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from error
    with convert_to_usage_errors():
        codec = CodecSettings(args.model, args.ratio, args.pilots)
    return Request(image, parse_channel_args(args, args.seed), codec, trace)


def build_send_command(
    name: str, flags: FlagValues, connection_arguments: Sequence[str] = ()
) -> str:
    """Build the equivalent `hana-client send` command, quoted for a POSIX shell.

    Args:
        name: The image's file name.
        flags: The flag values.
        connection_arguments: The flags that select the link.
    """
    arguments = ["hana-client", "send", f"./{name}" if name.startswith(("-", "=")) else name]
    for key, value in flags.items():
        if key in BOOLEAN_FLAGS:
            arguments.append(f"--{key}")
        elif value.startswith("-") and not value[1:2].isdigit():  # would parse as a flag
            arguments.append(f"--{key}={value}")
        else:
            arguments += [f"--{key}", value]
    return " ".join(map(_quote_argument, [*arguments, *connection_arguments]))


def _quote_argument(argument: str) -> str:
    """Quote `argument` for a shell, with octal escapes in $'...' for control characters."""
    if not CONTROL_CHARACTERS.search(argument):
        return shlex.quote(argument)
    escaped = CONTROL_CHARACTERS.sub(
        lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode()),
        re.sub(r"['\\]", r"\\\g<0>", argument),
    )
    return f"$'{escaped}'"


def build_download_name(name: str, flags: FlagValues) -> str:
    """Build the received image's file name, which differs whenever `flags` differ.

    Args:
        name: The original image's file name.
        flags: The flag values. Text past `MAX_SETTINGS_BYTES` is replaced by a digest.
    """
    stem = PurePosixPath(name).stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
    pairs = [
        key if key in BOOLEAN_FLAGS else f"{key}={value}"
        for key, value in flags.items()
        if key != "model"
    ]
    settings = f"{flags.get('model', DEFAULT_MODEL)}.{'_'.join(pairs)}".replace(
        "/", "over"
    ).encode()
    if len(settings) > MAX_SETTINGS_BYTES:
        digest = hashlib.sha256(settings).hexdigest()[:12]
        settings = settings[:MAX_SETTINGS_BYTES] + f"_{digest}".encode()
    return f"{stem}.{settings.decode(errors='ignore')}{RECEIVED_SUFFIX}"
