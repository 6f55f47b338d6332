"""The `hana-models` command. Torch is imported only after the arguments are parsed."""

import argparse
import json
from collections.abc import Sequence

from hana.cli.command import CommandParser, format_model_table, run_command
from hana_models.cli.flags import add_commands


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    Args:
        argv: The arguments, or None for `sys.argv[1:]`.
    """
    parser = CommandParser(
        prog="hana-models", description="List, train, evaluate and plot the codecs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    list_parser = commands.add_parser("list", help="show the shipped weights")
    list_parser.set_defaults(run=_list_models)
    list_parser.add_argument("--json", action="store_true")
    add_commands(commands)
    return run_command(parser, argv)


def _list_models(args: argparse.Namespace) -> None:
    """Print every set of weights, and with --json also how it was trained."""
    from hana_models.model_loader import load_all_codecs

    entries = [
        entry | {"command": codec.get_loaded_model(entry["dataset"]).training.get("command")}
        for codec in load_all_codecs().values()
        for entry in codec.describe_weights()
    ]
    print(json.dumps(entries) if args.json else format_model_table(entries))
