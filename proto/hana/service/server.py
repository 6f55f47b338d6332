"""The gRPC server of a service: its settings, base class, health check, startup and shutdown."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hana.errors import HanaError
from hana.service.addresses import (
    SERVICE_NAMES,
    format_address,
    get_grpc_service_name,
    open_listening_socket,
)
from hana.service.client import AsyncConnection, Tls
from hana.service.launcher import STOP_SIGNALS
from hana.service.observability import configure_logging, log_event
from hana.service.rpc_handler import CapacityLimiter, RpcHandler

if sys.platform == "win32":  # uvloop does not support Windows
    from asyncio import run as run_event_loop
else:
    from uvloop import run as run_event_loop

DRAIN_TIMEOUT_S = 8
"""The time for calls to finish at shutdown. Compose kills a container after 10 s."""
SIGNAL_POLL_INTERVAL_S = 0.1
"""The polling interval for stop signals, which cannot wake the event loop on Windows."""


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """A service's configuration. The flags of the same names define the defaults."""

    host: str
    port: int  # 0 selects a free port
    metrics_port: int  # 0 disables the metrics server
    downstream_address: str | None  # the address of the next service along the link
    max_queue: int
    timeout: float  # in seconds
    log_level: str
    tls: Tls
    tls_mutual: bool
    # The channel service runs no codec, so it has no flags for these fields.
    device: str = "auto"
    weights: tuple[str, ...] = ()
    threads: int | None = None


class Service:
    """The base class of the three services. Construct it inside the event loop.

    Args:
        settings: The service's configuration.
    """

    name: str
    max_request_bytes: int
    max_queue_bytes = 256 << 20
    """The maximum total size of the calls in flight: four frames of the maximum size."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.settings = settings
        self.rpc_handler = RpcHandler(self.name, settings.timeout)
        self.image_limiter = CapacityLimiter(self.name, "images", settings.max_queue)
        self.byte_limiter = CapacityLimiter(self.name, "bytes", self.max_queue_bytes)
        self.downstream_services = SERVICE_NAMES[SERVICE_NAMES.index(self.name) + 1 :]
        self.downstream_connection: Any = None
        if settings.downstream_address:
            self.downstream_connection = AsyncConnection(settings.downstream_address, settings.tls)
            self.downstream_label = (
                f"the {self.downstream_services[0]} at {settings.downstream_address}"
            )

    def register_handlers(self, server: grpc.aio.Server) -> None:
        """Register this service's RPC handlers.

        Args:
            server: The gRPC server, which has not started yet.
        """
        raise NotImplementedError

    def prepare_worker(self) -> None:
        """Initialize the worker thread. This runs on that thread before any other work."""

    def warm_up(self) -> None:
        """Run dummy work so that the first call is not slower. A private link skips this."""

    @contextmanager
    def reserve_capacity(self, image_count: int, size_bytes: int) -> Iterator[None]:
        """Reserve queue capacity for the duration of the block.

        Args:
            image_count: The number of images or frames in the call.
            size_bytes: The call's size.

        Raises:
            Overloaded: Either limit would be exceeded.
        """
        with (
            self.image_limiter.reserve_capacity(image_count),
            self.byte_limiter.reserve_capacity(size_bytes),
        ):
            yield


class ForwardingHealthServicer(health.aio.HealthServicer):
    """A health servicer that forwards checks of downstream services along the link."""

    def __init__(self, service: Service) -> None:
        super().__init__()
        self.service = service

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in map(get_grpc_service_name, self.service.downstream_services):
            return await super().Check(request, context)
        stub = health_pb2_grpc.HealthStub(self.service.downstream_connection)
        try:
            return await stub.Check(request, timeout=len(self.service.downstream_services))
        except grpc.RpcError:
            response_type = health_pb2.HealthCheckResponse
            return response_type(status=response_type.NOT_SERVING)


ServiceFactory = Callable[[ServiceSettings], Service]


def run_service(factory: ServiceFactory, settings: ServiceSettings) -> NoReturn:
    """Run a service until SIGTERM or SIGINT, drain its calls, and exit the process.

    Args:
        factory: The service's constructor.
        settings: The service's configuration.
    """
    stop = threading.Event()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: stop.set())

    async def serve_requests() -> None:
        service = factory(settings)
        configure_logging(service.name, settings.log_level)
        async with _run_grpc_server(service, should_warm_up=True) as address:
            log_event("serving", address=address, metrics_port=settings.metrics_port)
            while not stop.is_set():
                await asyncio.sleep(SIGNAL_POLL_INTERVAL_S)
        log_event("stopped")

    run_event_loop(serve_requests())
    # No state needs saving, so wait for neither cancelled work nor PyTorch's teardown.
    os._exit(0)


def run_private_link(
    factories: Sequence[ServiceFactory],
    settings: ServiceSettings,
    on_ready: Callable[[str], object],
) -> None:
    """Run all services in this process, on free ports, until the process is terminated.

    This imports PyTorch once instead of three times, which is most of a link's startup time.

    Args:
        factories: The services' constructors, in signal order.
        settings: The configuration of every service. Its ports and downstream address are ignored.
        on_ready: Called with the first service's address once all are listening.
    """

    async def serve_requests() -> None:
        configure_logging("link", settings.log_level)
        async with AsyncExitStack() as stack:
            address = ""
            for factory in reversed(factories):
                service = factory(
                    replace(settings, port=0, metrics_port=0, downstream_address=address or None)
                )
                address = await stack.enter_async_context(
                    _run_grpc_server(service, should_warm_up=False)
                )
            on_ready(address)
            await asyncio.Event().wait()

    run_event_loop(serve_requests())


@asynccontextmanager
async def _run_grpc_server(service: Service, should_warm_up: bool) -> AsyncIterator[str]:
    """Serve calls for the duration of the block, and yield the listening address."""
    loop = asyncio.get_running_loop()
    settings = service.settings
    await loop.run_in_executor(service.rpc_handler.executor, service.prepare_worker)
    if should_warm_up:
        await loop.run_in_executor(service.rpc_handler.executor, service.warm_up)
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", service.max_request_bytes),
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ("grpc.keepalive_permit_without_calls", 1),
            # Clients discover new replicas only when a connection closes.
            ("grpc.max_connection_age_ms", 60_000),
            ("grpc.max_connection_age_grace_ms", int(min(1000 * settings.timeout, 2e9))),
        ]
    )
    service.register_handlers(server)
    health_servicer = ForwardingHealthServicer(service)
    await health_servicer.set(
        get_grpc_service_name(service.name), health_pb2.HealthCheckResponse.SERVING
    )
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    service_names = (
        get_grpc_service_name(service.name),
        health.SERVICE_NAME,
        reflection.SERVICE_NAME,
    )
    reflection.enable_server_reflection(service_names, server)
    port = _bind_ports(server, settings)
    await server.start()
    yield format_address(settings.host, port)
    await health_servicer.enter_graceful_shutdown()
    await server.stop(DRAIN_TIMEOUT_S)
    if service.downstream_connection:
        await service.downstream_connection.close()


def _bind_ports(server: grpc.aio.Server, settings: ServiceSettings) -> int:
    """Bind the gRPC port and start the metrics server. Return the gRPC port."""
    tls = settings.tls
    is_mutual = settings.tls_mutual
    host = settings.host.strip("[]")
    ca, key, cert = tls.read_pem_files()
    # Probe the ports first, because the libraries' bind errors omit the reason.
    for port in filter(None, (settings.port, settings.metrics_port)):
        open_listening_socket(host, port).close()
    address = format_address(host, settings.port)
    try:
        if key and cert:
            credentials = grpc.ssl_server_credentials(
                [(key, cert)], ca if is_mutual else None, is_mutual
            )
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
        if settings.metrics_port:
            prometheus_client.disable_created_metrics()
            prometheus_client.start_http_server(
                settings.metrics_port,
                host,
                certfile=str(tls.cert) if cert else None,
                keyfile=str(tls.key) if key else None,
                client_cafile=str(tls.ca) if is_mutual else None,
                client_auth_required=is_mutual,
            )
    except (OSError, RuntimeError) as error:
        raise HanaError(f"cannot listen on {address}: {error}") from error
    return port
