"""Selection of the link that a command connects to."""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hana.cli.service_flags import parse_tls_args
from hana.errors import UsageError
from hana.model_reference import split_model_reference
from hana.service.addresses import DEFAULT_PORT, DEFAULT_SERVER, LOOPBACK_HOST, is_listening
from hana.service.launcher import launch_private_link
from hana_client.api import Client


@contextmanager
def open_client(args: argparse.Namespace, can_start_link: bool = True) -> Iterator[Client]:
    """Connect to `--server`, else to the default port, else to a link started for this command.

    Args:
        args: The parsed command-line flags.
        can_start_link: Whether to start a private link if none is running.
    """
    tls = parse_tls_args(args)
    with ExitStack() as stack:
        if can_start_link and not args.server and not is_listening(LOOPBACK_HOST, DEFAULT_PORT):
            print(
                f"hana-client: no link on {DEFAULT_SERVER}, so starting one for this command "
                "('hana-server up' keeps one running)",
                file=sys.stderr,
            )
            address, _ = stack.enter_context(launch_private_link(_get_private_link_environment()))
            yield stack.enter_context(Client(address, timeout_s=args.timeout))
        else:
            yield stack.enter_context(Client(args.server or DEFAULT_SERVER, tls, args.timeout))


@contextmanager
def open_client_for_models(
    args: argparse.Namespace, models: Sequence[str]
) -> Iterator[tuple[Client, list[str]]]:
    """Connect to a link that serves `models`.

    A request can name only a registered model, so a checkpoint or plugin needs a private link.

    Args:
        args: The parsed command-line flags.
        models: Model names, checkpoint paths or plugin references.

    Returns:
        The client, and the link's name for each of `models`.
    """
    file_models = [model for model in models if any(split_model_reference(model))]
    if not file_models:
        with open_client(args) as client:
            yield client, list(models)
        return
    if args.server:
        raise UsageError(
            f"a running link cannot load {file_models[0]!r}: "
            "name no server, or start it with --weights"
        )
    environment = _get_private_link_environment()
    with launch_private_link(environment, file_models) as (address, served_names):
        names = [
            dict(zip(file_models, served_names, strict=True)).get(model, model) for model in models
        ]
        if len(set(names)) < len(set(models)):
            raise UsageError(f"--model needs distinct model names, not {names}; rename a file")
        with Client(address, timeout_s=args.timeout) as client:
            yield client, names


def list_input_files(args: argparse.Namespace, models: Sequence[str]) -> list[str | None]:
    """List the non-image files that a command reads, so that no output replaces one.

    Args:
        args: The parsed command-line flags.
        models: Model names, checkpoint paths or plugin references.
    """
    parts = [part for model in models for part in re.split(r"(?<=\.py):\w+@?", model)]
    return [args.matrices, args.tls_ca, args.tls_cert, args.tls_key, *parts]


def _get_private_link_environment() -> dict[str, str]:
    """Return the codec's environment variables. Address and TLS variables do not apply."""
    names = ("HANA_DEVICE", "HANA_WEIGHTS", "HANA_THREADS")
    return {name: os.environ.get(name, "") for name in names} | {"HANA_LOG_LEVEL": "error"}
