"""The client side of gRPC connections: channel options, TLS, reconnection and error conversion."""

import asyncio
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any

import grpc

from hana.errors import HanaError, InvalidInput, TimedOut, Unavailable, convert_status_to_error
from hana.settings import require_type

MAX_REPLY_BYTES = 384 << 20
"""The maximum response size, which fits a 64-megapixel image with its trace."""
MIN_RECONNECT_INTERVAL_S = 1.0
"""The minimum time between two recreations of a failed gRPC channel."""
APPLICATION_ERROR_METADATA = ("hana-error", "1")
"""Trailing metadata that marks a status as a HanaError, whose message names the cause."""


@dataclass(frozen=True)
class Tls:
    """TLS settings, as paths of PEM files. With none, connections are plaintext.

    `cert` and `key` identify this endpoint, and `ca` verifies the peer. `server_name` is the name
    expected in a server's certificate, if it differs from the host in the address.
    """

    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        files = (self.ca, self.cert, self.key)
        for name, path in zip(("ca", "cert", "key"), files, strict=True):
            require_type(f"the TLS {name}", path, str | Path | None, "a path")
        require_type("the TLS server_name", self.server_name, str | None, "a string")
        if bool(self.cert) != bool(self.key):
            missing = "key" if self.cert else "certificate"
            raise InvalidInput(
                f"a TLS certificate and its key must be given together; the {missing} is missing"
            )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if self.is_enabled else None
        try:
            if context and self.ca:
                context.load_verify_locations(self.ca)
            if context and self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            names = ", ".join(repr(str(path)) for path in files if path)
            raise InvalidInput(f"cannot use the TLS files {names}: {error}") from error

    @property
    def is_enabled(self) -> bool:
        """Whether outgoing connections use TLS."""
        return bool(self.ca or self.cert or self.server_name)

    def read_pem_files(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Return the contents of `ca`, `key` and `cert`, with None for each that is unset."""
        ca, key, cert = (
            Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert)
        )
        return ca, key, cert


def create_grpc_channel(address: str, tls: Tls, grpc_module: Any = grpc) -> Any:
    """Create a gRPC channel that balances calls over every replica at an address.

    Args:
        address: HOST:PORT, or several IP:PORT separated by commas.
        tls: The TLS settings.
        grpc_module: `grpc` for a synchronous channel, or `grpc.aio`.
    """
    options: list[tuple[str, int | str]] = [
        ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
        ("grpc.enable_http_proxy", 0),
        ("grpc.lb_policy_name", "round_robin"),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.min_reconnect_backoff_ms", 4000),  # gRPC uses this as the connection timeout
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        # Keepalive pings detect an unresponsive peer long before a call's deadline.
        ("grpc.keepalive_time_ms", 3000),
        ("grpc.keepalive_timeout_ms", 10_000),
        ("grpc.http2.ping_timeout_ms", 10_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    target = f"ipv4:{address}" if "," in address else address
    if not tls.is_enabled:
        return grpc_module.insecure_channel(target, options)
    if tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return grpc_module.secure_channel(
        target, grpc.ssl_channel_credentials(*tls.read_pem_files()), options
    )


class Connection:
    """A proxy for a gRPC channel, usable in any stub, that can recreate it after a failure.

    Once a DNS name has stopped resolving, gRPC backs off for up to 120 s before the next query, and
    no option changes that. A new channel queries immediately.

    Args:
        address: The address, as for `create_grpc_channel`.
        tls: The TLS settings.
    """

    grpc_module: Any = grpc

    def __init__(self, address: str, tls: Tls) -> None:
        self._address = address
        self._tls = tls
        self._is_closed = False
        self._channel = create_grpc_channel(address, tls, self.grpc_module)
        self._created_at = time.monotonic()

    def recreate_channel(self) -> Any:
        """Replace the channel for later calls, at most once per MIN_RECONNECT_INTERVAL_S.

        Returns:
            The old channel, which the caller must close, or None if it was not replaced.
        """
        if self._is_closed or time.monotonic() - self._created_at < MIN_RECONNECT_INTERVAL_S:
            return None
        old_channel = self._channel
        self._created_at = time.monotonic()
        self._channel = create_grpc_channel(self._address, self._tls, self.grpc_module)
        return old_channel

    def close(self) -> Any:
        """Close the channel, which cancels the calls in flight."""
        self._is_closed = True
        return self._channel.close()

    def _get_channel(self) -> Any:
        return self._channel

    def _create_method(self, rpc_type: str, path: str, **method_options: Any) -> Callable[..., Any]:
        def call_method(*message: Any, **options: Any) -> Any:
            return getattr(self._get_channel(), rpc_type)(path, **method_options)(
                *message, **options
            )

        return call_method

    unary_unary = partialmethod(_create_method, "unary_unary")
    unary_stream = partialmethod(_create_method, "unary_stream")
    stream_stream = partialmethod(_create_method, "stream_stream")


class AsyncConnection(Connection):
    """A Connection for `grpc.aio`, which reads the channel's state and reconnects by itself."""

    grpc_module = grpc.aio

    def _get_channel(self) -> Any:
        has_failed = self._channel.get_state() == grpc.ChannelConnectivity.TRANSIENT_FAILURE
        if has_failed and (old_channel := self.recreate_channel()):
            self._close_task = asyncio.create_task(old_channel.close(MIN_RECONNECT_INTERVAL_S))
        return self._channel


def convert_rpc_error(error: Any, peer: str) -> HanaError:
    """Convert a failed call's gRPC error to a HanaError.

    Args:
        error: The `grpc.RpcError`.
        peer: The called service, for the message, such as 'the receiver at HOST:PORT'.
    """
    code = error.code()
    details = error.details() or ""
    if APPLICATION_ERROR_METADATA in [tuple(entry) for entry in error.trailing_metadata() or ()]:
        return convert_status_to_error(code.name, details)
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return TimedOut(f"{peer} did not answer in time")
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        if any(word in details.lower() for word in ("ssl", "tls", "peer name")):
            return Unavailable(f"the TLS handshake with {peer} failed; check the certificates")
        if "refused" in details:
            return Unavailable(f"{peer} is down: the connection was refused")
        return Unavailable(f"{peer} is down or unreachable, or expects other TLS settings")
    return HanaError(f"{peer} failed with {code.name}: {details}")
