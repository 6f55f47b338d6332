"""Service names, default addresses and socket helpers."""

import socket
from contextlib import suppress

from hana.errors import HanaError

SERVICE_NAMES = ("transmitter", "channel", "receiver")
"""The services in signal order, which is also the order of their default ports."""
LOOPBACK_HOST = "127.0.0.1"
DEFAULT_PORT = 50051
DEFAULT_METRICS_PORT = 9464
DEFAULT_SERVER = f"{LOOPBACK_HOST}:{DEFAULT_PORT}"


def get_grpc_service_name(service: str) -> str:
    """Return a service's fully qualified gRPC name.

    Args:
        service: One of SERVICE_NAMES.
    """
    return f"hana.v1.{service.capitalize()}"


def format_address(host: str, port: int) -> str:
    """Format HOST:PORT, with brackets around an IPv6 host.

    Args:
        host: A host name or an IP address.
        port: The TCP port.
    """
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def open_listening_socket(host: str, port: int) -> socket.socket:
    """Open a listening TCP socket.

    Args:
        host: A host name or an IP address.
        port: The TCP port, or 0 for any free port.

    Raises:
        HanaError: The address cannot be bound. The message gives the reason.
    """
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0].lower()
        if isinstance(error, PermissionError):  # Windows reserves many ports near the defaults
            reason = "the system reserves this port, so choose another"
        raise HanaError(f"cannot listen on {format_address(host, port)}: {reason}") from error


def is_listening(host: str, port: int) -> bool:
    """Return whether an address accepts connections. A service listens only after its warm-up.

    Args:
        host: A host name or an IP address.
        port: The TCP port.
    """
    # Windows takes two seconds to refuse a connection, even on loopback.
    with suppress(OSError), socket.create_connection((host, port), timeout=0.3):
        return True
    return False
