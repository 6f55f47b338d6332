"""`hana-server up`: the three services under one supervisor."""

import argparse
import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

from hana.cli.service_flags import get_environment_variable_name, parse_service_args
from hana.errors import UsageError
from hana.runtime import freeze_imported_objects
from hana.service.addresses import format_address
from hana.service.launcher import STOP_SIGNALS, launch_link, require_running
from hana.service.observability import configure_logging, log_event


def run_up(args: argparse.Namespace) -> None:
    """Run the three services until a stop signal. If one exits, stop the others and fail.

    Args:
        args: The parsed flags of `hana-server up`.
    """
    if args.private:
        return _run_in_one_process(args)
    if not 0 < args.port <= 65533 or args.metrics_port > 65533:
        raise UsageError(
            f"--port ({args.port}) must be between 1 and 65533, and --metrics-port "
            f"({args.metrics_port}) at most 65533, since the next two ports are used as well"
        )
    configure_logging("up", args.log_level)
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    environment = {
        get_environment_variable_name(flag): str(value)
        for flag, value in vars(args).items()
        if value is not None and flag != "run"
    }
    ports = range(args.port, args.port + 3)
    metrics_ports = [args.metrics_port and args.metrics_port + offset for offset in range(3)]
    with suppress(KeyboardInterrupt), launch_link(ports, metrics_ports, environment) as processes:
        log_event("ready", address=format_address(args.host, args.port))
        while True:
            require_running(processes)
            time.sleep(0.2)


def _run_in_one_process(args: argparse.Namespace) -> None:
    """Run the child process of `hana.service.launcher.launch_private_link`."""
    parent_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirect stdout, so that a plugin's output does not reach the parent's pipe
    with freeze_imported_objects():
        from hana.service.server import run_private_link
        from hana_channel.service import ChannelService
        from hana_models.model_loader import load
        from hana_server.receiver import ReceiverService
        from hana_server.transmitter import TransmitterService

    model_names = [load(reference).name for reference in args.model_references]
    settings = parse_service_args(args)
    run_private_link(
        [TransmitterService, ChannelService, ReceiverService],
        replace(settings, weights=(*settings.weights, *args.model_references)),
        lambda address: print(json.dumps([address, *model_names]), file=parent_pipe, flush=True),
    )
