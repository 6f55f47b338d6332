"""The `hana-server` command."""

import argparse
from collections.abc import Sequence
from functools import partial

from hana.cli.command import run_command
from hana.cli.service_flags import EnvironmentParser, add_service_flags

COMMANDS = {
    "up": ("hana_server.up:run_up", "run all three services, on three consecutive ports"),
    "transmitter": ("hana_server.transmitter:TransmitterService", "run the transmitter"),
    "receiver": ("hana_server.receiver:ReceiverService", "run the receiver"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `hana-server` and return its exit status.

    Args:
        argv: The arguments, or None for `sys.argv[1:]`.
    """
    parser = EnvironmentParser(
        prog="hana-server", description="Run the link, or only its transmitter or receiver."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (target, help_text) in COMMANDS.items():
        add_service_flags(
            commands.add_parser(name, help=help_text, description=help_text), name, target
        )
    add_hidden_flag = partial(commands.choices["up"].add_argument, help=argparse.SUPPRESS)
    add_hidden_flag("--private", action="store_true")
    add_hidden_flag("--model-reference", dest="model_references", action="append", default=[])
    return run_command(parser, argv)
