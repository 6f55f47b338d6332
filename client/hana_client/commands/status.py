"""`hana-client info` and `hana-client health`."""

import argparse
import json

from hana.cli.command import format_model_table
from hana.service.addresses import SERVICE_NAMES
from hana_client.api import require_serving
from hana_client.commands.connection import open_client


def run_info(args: argparse.Namespace) -> None:
    """Print the link's version, models and limits.

    Args:
        args: The parsed flags of `hana-client info`.
    """
    with open_client(args) as client:
        info = client.get_info()
    if args.json:
        print(json.dumps(info))
        return
    print(f"hana-jscc {info['version']} at {client.server}, on {info['device']}")
    print(format_model_table(info["models"]))
    print("limits:", ", ".join(f"{name} {value}" for name, value in info["limits"].items()))


def run_health(args: argparse.Namespace) -> None:
    """Print each service's state, and fail unless all are serving.

    Args:
        args: The parsed flags of `hana-client health`.
    """
    with open_client(args, can_start_link=False) as client:
        states = client.get_health([""] if args.alone else SERVICE_NAMES)
    states = {service or client.server: serving for service, serving in states.items()}
    lines = [
        f"{service}: {'' if is_serving else 'not '}serving"
        for service, is_serving in states.items()
    ]
    print(json.dumps(states) if args.json else "\n".join(lines))
    require_serving(states)
