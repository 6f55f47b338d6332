"""The `hana-client` command. Heavy imports come after the arguments are parsed."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hana.cli.command import (
    add_force_flag,
    create_lazy_handler,
    create_positive_parser,
    run_command,
)
from hana.cli.link_flags import add_channel_flags, add_codec_flags
from hana.cli.service_flags import (
    EnvironmentParser,
    add_environment_flag,
    add_tls_flags,
    parse_port,
)
from hana.settings import DEFAULT_MODEL

DEFAULT_WEB_PORT = 8080
_MODEL_HELP = f"a name that 'info' lists, a checkpoint, or mine.py:MODEL; default {DEFAULT_MODEL}"


def _add_send_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE", help="image files, or directories of them")
    add("--model", default=DEFAULT_MODEL, metavar="NAME", help=_MODEL_HELP)
    add("-o", "--output", default=".", metavar="FILE_OR_DIR", help="default ./NAME.received.png")
    add("--compare", type=Path, metavar="FILE.png", help="draw the original beside the result")
    add("--trace", type=Path, metavar="FILE.npz", help="save the signals and the channel")


def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", type=Path, metavar="IMAGE")
    add("--model", nargs="+", default=[DEFAULT_MODEL], metavar="NAME", help=_MODEL_HELP)
    add("-o", "--output", default=".", metavar="DIR", help="for NAME.sweep.png, .csv, .sheet.png")


def _add_web_flags(parser: argparse.ArgumentParser) -> None:
    """Add the web UI's listening flags. HANA_HOST and HANA_PORT apply only to the services."""
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="address to listen on; default %(default)s")
    add(
        "--port",
        type=parse_port,
        default=DEFAULT_WEB_PORT,
        help="default %(default)s; 0 selects a free port",
    )
    add(
        "--allow-host",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="names or addresses by which browsers reach the web UI, besides --host and loopback",
    )
    add_environment_flag(
        parser, "--trusted-network", False, "allow listening beyond loopback without TLS"
    )
    add_environment_flag(parser, "--tls-mutual", False, "require a certificate of each browser")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `hana-client` and return its exit status.

    Args:
        argv: The command-line arguments. Defaults to `sys.argv[1:]`.
    """
    parser = EnvironmentParser(
        prog="hana-client", description="Send images over a simulated MIMO link."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, target: str, help_text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=help_text, description=help_text)
        subparser.set_defaults(run=create_lazy_handler(target))
        return subparser

    send = add_command(
        "send", "hana_client.commands.send:run_send", "send images, and write the received images"
    )
    sweep = add_command(
        "sweep",
        "hana_client.commands.sweep:run_sweep",
        "send one image over a grid; draw a plot and a contact sheet",
    )
    info = add_command(
        "info", "hana_client.commands.status:run_info", "show the link's models and limits"
    )
    health = add_command(
        "health", "hana_client.commands.status:run_health", "check the three services"
    )
    web = add_command(
        "web", "hana_client.commands.web:run_web", "serve a web UI that shows the link live"
    )
    _add_web_flags(web)
    _add_send_flags(send)
    _add_sweep_flags(sweep)
    health.add_argument("--alone", action="store_true", help="only the service at --server")
    for subparser in (send, sweep):
        add_force_flag(subparser)
        add_codec_flags(subparser)
        subparser.add_argument(
            "--seed", type=int, metavar="N", help="fixes the channel and the noise"
        )
        add_channel_flags(subparser, is_grid=subparser is sweep)
    for subparser in (send, sweep, info, health):
        subparser.add_argument(
            "--json", action="store_true", help="print JSON, one line per result"
        )
    for subparser in (send, sweep, info, health, web):
        add_environment_flag(subparser, "--server", None, "the transmitter", metavar="HOST:PORT")
        subparser.add_argument(
            "--timeout",
            type=create_positive_parser(float),
            default=300,
            metavar="SECONDS",
            help="for each image; default 300",
        )
        add_tls_flags(subparser)
    return run_command(parser, argv)
