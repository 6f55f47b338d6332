"""The service and TLS flags, each of which has a HANA_* environment variable.

Only commands may import this module: ConfigArgParse patches argparse for the whole process.
"""

import argparse
import ipaddress
import os
import pkgutil
import socket
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import configargparse

from hana.cli.command import CommandParser, create_positive_parser, set_type_name
from hana.errors import UsageError, convert_to_usage_errors
from hana.runtime import freeze_imported_objects
from hana.service.addresses import DEFAULT_METRICS_PORT, DEFAULT_PORT, LOOPBACK_HOST, SERVICE_NAMES
from hana.service.launcher import stop_with_parent

if TYPE_CHECKING:
    from hana.service.client import Tls
    from hana.service.server import ServiceSettings


class EnvironmentParser(CommandParser, configargparse.ArgumentParser):
    """A parser for the flags of `add_environment_flag`. An empty variable counts as unset."""

    def __init__(self, **options: Any) -> None:
        super().__init__(add_env_var_help=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None, **options: Any) -> Any:
        options["env_vars"] = {name: value for name, value in os.environ.items() if value}
        return super().parse_known_args(args, namespace, **options)


def get_environment_variable_name(flag: str) -> str:
    """Return the name of the environment variable that sets a flag.

    Args:
        flag: The flag or its destination, such as '--max-queue' or 'max_queue'.
    """
    return "HANA_" + flag.removeprefix("--").replace("-", "_").upper()


def add_environment_flag(
    parser: Any, flag: str, default: object, help_text: str, **options: Any
) -> None:
    """Add a flag that its environment variable can also set.

    Args:
        parser: An EnvironmentParser or one of its argument groups.
        flag: The flag, such as '--max-queue'.
        default: The default value. False makes the flag a boolean switch.
        help_text: The help text, to which the variable and the default are appended.
        **options: Passed to `add_argument`.
    """
    default_suffix = "" if default in (None, False) else f"; default {default}"
    if default is False:
        options |= {"type": parse_switch, "nargs": "?", "const": True, "metavar": "1|0"}
    help_text = f"{help_text} [{get_environment_variable_name(flag)}{default_suffix}]"
    parser.add_argument(
        flag,
        default=default,
        env_var=get_environment_variable_name(flag),
        help=help_text,
        **options,
    )


@set_type_name("switch")
def parse_switch(text: str) -> bool:
    """Parse a boolean.

    Args:
        text: One of 0, 1, false, true, no, yes, off and on, in any case.
    """
    return ["0", "1", "false", "true", "no", "yes", "off", "on"].index(text.lower()) % 2 == 1


@set_type_name("port")
def parse_port(text: str) -> int:
    """Parse a TCP port.

    Args:
        text: An integer from 0 to 65535.
    """
    return range(65536).index(int(text))


def parse_device(text: str) -> str:
    """Validate the name of a compute device.

    Args:
        text: 'auto', 'cpu' or 'cuda'.
    """
    if text not in ("auto", "cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"must be auto, cpu or cuda, not {text!r}")
    return text


def add_tls_flags(parser: argparse.ArgumentParser) -> Any:
    """Add the TLS flags of one endpoint, and return their argument group.

    Args:
        parser: An EnvironmentParser.
    """
    group = parser.add_argument_group("TLS")
    add_environment_flag(
        group, "--tls-ca", None, "CA certificate that verifies peers", type=Path, metavar="PEM"
    )
    add_environment_flag(
        group, "--tls-cert", None, "this endpoint's certificate", type=Path, metavar="PEM"
    )
    add_environment_flag(
        group, "--tls-key", None, "private key of --tls-cert", type=Path, metavar="PEM"
    )
    add_environment_flag(
        group, "--tls-server-name", None, "name expected in server certificates", metavar="NAME"
    )
    return group


def add_service_flags(parser: argparse.ArgumentParser, service: str, target: str) -> None:
    """Add the flags and the `run` handler of a service command.

    Args:
        parser: An EnvironmentParser.
        service: One of SERVICE_NAMES, or 'up'.
        target: The service's class, or the function of 'up', as 'module:name'.
    """
    parser.set_defaults(run=partial(_run_service_command, service, target))
    offset = SERVICE_NAMES.index(service) if service in SERVICE_NAMES else 0
    add_environment_flag(parser, "--host", LOOPBACK_HOST, "address to listen on")
    add_environment_flag(parser, "--port", DEFAULT_PORT + offset, "gRPC port", type=parse_port)
    add_environment_flag(
        parser,
        "--metrics-port",
        DEFAULT_METRICS_PORT + offset,
        "Prometheus port; 0 disables it",
        type=parse_port,
    )
    if service in SERVICE_NAMES[:-1]:
        peer = SERVICE_NAMES[offset + 1]
        address = f"{LOOPBACK_HOST}:{DEFAULT_PORT + offset + 1}"
        add_environment_flag(
            parser, f"--{peer}", address, f"the {peer}'s address", metavar="HOST:PORT"
        )
    if service != "channel":
        add_environment_flag(parser, "--device", "auto", "auto, cpu or cuda", type=parse_device)
        add_environment_flag(
            parser,
            "--weights",
            None,
            "extra checkpoints (a file or a directory), or a plugin such as mine.py:MODEL",
            type=Path,
        )
        add_environment_flag(
            parser,
            "--threads",
            None,
            "CPU threads (default: half the cores)",
            type=create_positive_parser(int),
        )
    add_environment_flag(
        parser,
        "--max-queue",
        1024,
        "maximum number of queued images",
        type=create_positive_parser(int),
    )
    add_environment_flag(
        parser,
        "--timeout",
        300,
        "timeout of one call, in seconds",
        type=create_positive_parser(float),
    )
    add_environment_flag(
        parser, "--log-level", "info", "info, warning or error", type=parse_log_level
    )
    add_environment_flag(
        parser, "--trusted-network", False, "allow listening beyond loopback without TLS"
    )
    add_environment_flag(
        add_tls_flags(parser), "--tls-mutual", False, "require client certificates"
    )
    parser.add_argument("--until-stdin-closes", action="store_true", help=argparse.SUPPRESS)


def parse_tls_args(args: argparse.Namespace) -> Tls:
    """Build the TLS settings from parsed flags.

    Args:
        args: The parsed flags of `add_tls_flags`.
    """
    from hana.service.client import Tls

    with convert_to_usage_errors():
        return Tls(args.tls_ca, args.tls_cert, args.tls_key, args.tls_server_name)


def parse_service_args(args: argparse.Namespace) -> ServiceSettings:
    """Build a service's settings from parsed flags.

    Args:
        args: The parsed flags of `add_service_flags`.
    """
    from hana.service.server import ServiceSettings

    flags = vars(args)
    values = {name: flags[name] for name in ServiceSettings.__dataclass_fields__ if name in flags}
    downstream_address = flags.get("channel") or flags.get("receiver")
    values["weights"] = (str(args.weights),) if flags.get("weights") else ()
    return ServiceSettings(
        **values, downstream_address=downstream_address, tls=parse_tls_args(args)
    )


def validate_listen_address(args: argparse.Namespace) -> None:
    """Reject settings that would expose a service by accident.

    Args:
        args: The parsed flags of `add_service_flags`.

    Raises:
        UsageError: --tls-mutual lacks its files, the host does not resolve, or it is not a loopback
            address and neither TLS nor --trusted-network is given.
    """
    tls = parse_tls_args(args)
    if args.tls_mutual and not (tls.cert and tls.ca):
        raise UsageError("--tls-mutual needs --tls-cert, --tls-key and --tls-ca")
    try:
        addresses = socket.getaddrinfo(args.host.strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot resolve the host {args.host!r}") from error
    is_loopback = all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in addresses)
    if not (is_loopback or tls.cert or args.trusted_network):
        raise UsageError(
            f"listening on {args.host} without TLS is refused; "
            "give --tls-cert and --tls-key, or declare --trusted-network"
        )


def _run_service_command(service: str, target: str, args: argparse.Namespace) -> None:
    """Validate the flags, then import and run `target`, whose imports are slow."""
    if args.until_stdin_closes:
        stop_with_parent()
    validate_listen_address(args)
    with freeze_imported_objects():
        entry_point = pkgutil.resolve_name(target)
    if service not in SERVICE_NAMES:
        return entry_point(args)
    from hana.service.server import run_service

    run_service(entry_point, parse_service_args(args))


@set_type_name("log_level")
def parse_log_level(text: str) -> str:
    """Parse a log level into its name in the `logging` module.

    Args:
        text: 'info', 'warning' or 'error', in any case.
    """
    return ("INFO", "WARNING", "ERROR")[("info", "warning", "error").index(text.lower())]
