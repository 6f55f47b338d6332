"""The `hana-channel` command."""

from collections.abc import Sequence

from hana.cli.command import run_command
from hana.cli.service_flags import EnvironmentParser, add_service_flags


def main(argv: Sequence[str] | None = None) -> int:
    """Run `hana-channel` and return its exit status.

    Args:
        argv: The command-line arguments. Defaults to `sys.argv[1:]`.
    """
    parser = EnvironmentParser(prog="hana-channel", description="Run the MIMO channel simulator.")
    add_service_flags(parser, "channel", "hana_channel.service:ChannelService")
    return run_command(parser, argv)
