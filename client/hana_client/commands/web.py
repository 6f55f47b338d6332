"""`hana-client web`."""

import argparse
import os
import signal
import socket
import ssl
from contextlib import suppress

import uvicorn

from hana.cli.service_flags import get_environment_variable_name, validate_listen_address
from hana.service.addresses import format_address, open_listening_socket
from hana_client.commands.connection import open_client
from hana_client.web.app import create_app

DRAIN_TIMEOUT_S = 2
"""The time for responses in flight at shutdown. It is short because the server holds no state."""
CONNECTION_FLAGS = ("--server", "--tls-ca", "--tls-cert", "--tls-key", "--tls-server-name")


def run_web(args: argparse.Namespace) -> None:
    """Serve the web UI until a signal arrives.

    The port is bound first, so that a conflict is reported before the slow start of a link.

    Args:
        args: The parsed flags of `hana-client web`.
    """
    validate_listen_address(args)
    # uvicorn raises the signal again once it has stopped. KeyboardInterrupt then stops the link.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_listening_socket(args.host, args.port) as listener, open_client(args) as client:
        # asyncio sets this only on sockets that it made. Without it a response lags by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            create_app(client, [args.host, *args.allow_host], _build_connection_arguments(args)),
            lifespan="off",
            ws="none",
            log_level="warning",  # the access log would hold users' file names
            proxy_headers=False,
            timeout_graceful_shutdown=DRAIN_TIMEOUT_S,
            ssl_certfile=args.tls_cert,
            ssl_keyfile=args.tls_key,
            ssl_ca_certs=args.tls_ca if args.tls_mutual else None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if args.tls_mutual else ssl.CERT_NONE,
        )
        is_wildcard = args.host.strip("[]") in ("0.0.0.0", "::")
        host = [*args.allow_host, "localhost"][0] if is_wildcard else args.host
        address = format_address(host, listener.getsockname()[1])
        scheme = "https" if args.tls_cert else "http"
        print(f"The web UI is at {scheme}://{address}/ (Ctrl-C stops it)", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _build_connection_arguments(args: argparse.Namespace) -> list[str]:
    """Build the flags that connect `send` to the same link, except those in the environment."""
    arguments = []
    for flag in CONNECTION_FLAGS:
        value = getattr(args, flag.removeprefix("--").replace("-", "_"))
        if value and str(value) != os.environ.get(get_environment_variable_name(flag)):
            arguments += [flag, str(value)]
    return arguments
