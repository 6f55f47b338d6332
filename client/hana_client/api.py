"""The client of a running link, with its retries."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_before_delay,
    wait_random_exponential,
)

from hana.errors import HanaError, InvalidInput, Overloaded, Unavailable, convert_status_to_error
from hana.grid import settings_of
from hana.runtime import warm_up_allocator
from hana.service.addresses import DEFAULT_SERVER, SERVICE_NAMES, get_grpc_service_name
from hana.service.client import Connection, Tls, convert_rpc_error
from hana.settings import (
    DEFAULT_MODEL,
    ChannelSettings,
    CodecSettings,
    Fading,
    require_range,
    require_type,
)
from hana.v1 import transmitter_pb2, transmitter_pb2_grpc
from hana_client.request_batching import (
    PreparedRequest,
    ResultOrError,
    batch_requests,
    update_byte_limit,
)
from hana_client.result import ImageSource, Request, Result

__all__ = ["Client", "Request", "Result", "Tls"]

MAX_CALLS_IN_FLIGHT = 3
"""The number of concurrent RPCs: one per service, which keeps the pipeline full."""
MAX_CALL_TIMEOUT_S = 1e8
"""The longest RPC timeout, about three years. Much longer ones overflow gRPC's deadlines."""
RETRYABLE_ERRORS = (Overloaded, Unavailable)
MAX_UNAVAILABLE_ATTEMPTS = 10
"""The attempt limit for an unavailable service: about 2 s, enough to reach another replica."""
UNRESPONSIVE_THRESHOLD_S = 3.0
"""The duration after which a failure indicates an unresponsive peer. Two such end the retries."""
_RETRY_BACKOFF = wait_random_exponential(multiplier=0.04, min=0.01, max=0.6)


class _ClientConnection(Connection):
    def start_send(self, message: transmitter_pb2.SendRequest, timeout: float) -> grpc.Future:
        """Start a Send RPC that can be cancelled. A stub on a Connection can only block."""
        stub = transmitter_pb2_grpc.TransmitterStub(self._get_channel())
        return stub.Send.future(message, timeout=timeout)


class Client:
    """A thread-safe connection to a transmitter. It retries after overload or a lost replica.

    Args:
        server: The transmitter's HOST:PORT, or a comma-separated list of replicas.
        tls: The TLS configuration.
        timeout_s: The timeout per image, in seconds.
    """

    def __init__(
        self, server: str = DEFAULT_SERVER, tls: Tls = Tls(), timeout_s: float = 300
    ) -> None:
        if not (isinstance(server, str) and server and server.isprintable()):
            raise InvalidInput(f"server must be a string such as 'HOST:PORT', not {server!r}")
        require_type("tls", tls, Tls, "a Tls")
        require_range("timeout_s", timeout_s, 0.001, math.inf)
        warm_up_allocator()
        self.server = server
        self.timeout_s = float(timeout_s)
        self._connection = _ClientConnection(server, tls)
        self._stub = transmitter_pb2_grpc.TransmitterStub(self._connection)
        self._byte_limits: dict[CodecSettings, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, which cancels any calls in flight."""
        self._connection.close()

    def send(
        self,
        picture: ImageSource,
        *,
        snr_db: float = ChannelSettings.snr_db,
        sigma_e: float | None = None,
        sigma_e2: float | None = None,
        model: str = DEFAULT_MODEL,
        ratio: float | None = None,
        pilots: int | None = None,
        modulation: str | None = None,
        code_rate: float | None = None,
        seed: int | None = None,
        fading: Fading | str = Fading(),
        trace: bool = False,
        **channel_options: Any,
    ) -> Result:
        """Send one image over the link.

        Args:
            picture: A path, a file's bytes, or uint8 RGB pixels [height, width, 3].
            snr_db: The true SNR in dB.
            sigma_e: The standard deviation σe of the channel estimation error.
            sigma_e2: Its variance σe², as an alternative to `sigma_e`.
            model: The name of a model that the link serves.
            ratio: The bandwidth ratio, in complex symbols per color value. None selects the
                default.
            pilots: The number of pilot channel uses. None selects the model's default.
            modulation: A digital link's fixed modulation, such as "16qam". None adapts it.
            code_rate: The fixed LDPC code rate, which `modulation` requires.
            seed: The seed of the channel and the noise. None selects a random one.
            fading: The fading model, or its name.
            trace: Whether to return the signals and channel matrices in `Result.trace`.
            **channel_options: Other fields of `ChannelSettings` and `Fading`, such as
                `assumed_snr_db`, `no_csi`, `clip_db`, `speed_kmh` and `n_tx`.

        Raises:
            HanaError: If the input is invalid or the link fails.
        """
        channel = settings_of(
            snr_db=snr_db,
            sigma_e=sigma_e,
            sigma_e2=sigma_e2,
            seed=seed,
            fading=fading,
            **channel_options,
        )
        codec = CodecSettings(model, ratio, pilots, modulation, code_rate)
        request = Request(picture, channel, codec, trace)
        return self._send_single_request(request, request.to_message(), self.timeout_s)

    def send_request(self, request: Request, cancellation: Future[None]) -> Result:
        """Send one request, with support for cancellation from another thread.

        Args:
            request: The image and its settings.
            cancellation: A future whose completion cancels the RPC.

        Raises:
            HanaError: If the input is invalid or the link fails.
            concurrent.futures.CancelledError: If the RPC is cancelled.
        """

        def call_send(message: transmitter_pb2.SendRequest, timeout: float) -> Any:
            rpc = self._connection.start_send(message, timeout)
            cancellation.add_done_callback(lambda _: rpc.cancel())
            try:
                return rpc.result()
            except grpc.FutureCancelledError as error:
                raise CancelledError from error

        return self._send_single_request(request, request.to_message(), self.timeout_s, call_send)

    def send_many(self, requests: Iterable[Request]) -> Iterator[ResultOrError]:
        """Send requests in batches, with several RPCs in flight.

        Args:
            requests: The requests, which are consumed lazily.

        Returns:
            Each request's result or error, in order.
        """
        if not isinstance(requests, Iterable) or isinstance(requests, str | bytes):
            raise InvalidInput(f"requests must be a list of Request, not {type(requests).__name__}")
        return self._send_batches(requests)

    def validate_requests(self, requests: Iterable[Request], width: int, height: int) -> list[str]:
        """Ask the transmitter whether it would accept requests, without sending any image.

        Args:
            requests: The requests. Their images are ignored.
            width: The image width in pixels.
            height: The image height in pixels.

        Returns:
            Each request's error message, or '' if it is valid.
        """
        messages = [replace(request, picture=b"").to_message() for request in requests]
        check_request = transmitter_pb2.CheckRequest(width=width, height=height, requests=messages)
        return list(
            self._call_rpc_with_retries(self._stub.Check, check_request, self.timeout_s).refusals
        )

    def get_info(self) -> dict[str, Any]:
        """Return the transmitter's version, device, models and limits."""
        request = transmitter_pb2.InfoRequest()
        info = self._call_rpc_with_retries(self._stub.Info, request, self.timeout_s)
        models = [
            {field.name: getattr(model, field.name) for field in model.DESCRIPTOR.fields}
            for model in info.models
        ]
        limits = dict(sorted(info.limits.items()))
        return {"version": info.version, "device": info.device, "models": models, "limits": limits}

    def get_health(self, services: Iterable[str] = SERVICE_NAMES) -> dict[str, bool]:
        """Return whether each service is serving, as seen through the transmitter.

        Args:
            services: The service names. '' means the service at `self.server`.
        """
        services = list(services) if isinstance(services, Iterable) else [services]
        if any(service not in ("", *SERVICE_NAMES) for service in services):
            raise InvalidInput(
                f"services must be a list from {', '.join(SERVICE_NAMES)}, not {services!r:.60}"
            )
        check = health_pb2_grpc.HealthStub(self._connection).Check
        health_requests = {
            service: health_pb2.HealthCheckRequest(
                service=service and get_grpc_service_name(service)
            )
            for service in services
        }
        return {
            service: self._call_rpc(check, health_request, min(5, self.timeout_s)).status
            == health_pb2.HealthCheckResponse.SERVING
            for service, health_request in health_requests.items()
        }

    def _call_rpc(self, method: Any, message: Any, timeout_s: float) -> Any:
        try:
            return method(message, timeout=min(timeout_s, MAX_CALL_TIMEOUT_S))
        except grpc.RpcError as error:
            converted_error = convert_rpc_error(error, f"the transmitter at {self.server}")
        if isinstance(converted_error, Unavailable):
            self._connection.recreate_channel()
        raise converted_error

    def _call_rpc_with_retries(self, method: Any, message: Any, timeout_s: float) -> Any:
        return call_with_retries(
            lambda remaining_s: self._call_rpc(method, message, remaining_s), timeout_s
        )

    def _send_single_request(
        self,
        request: Request,
        message: transmitter_pb2.SendRequest,
        timeout_s: float,
        method: Any = None,
    ) -> Result:
        started = time.perf_counter()
        response = self._call_rpc_with_retries(method or self._stub.Send, message, timeout_s)
        latency_ms = 1000 * (time.perf_counter() - started)
        return Result.from_message(response, request.channel, latency_ms)

    def _send_batches(self, requests: Iterable[Request]) -> Iterator[ResultOrError]:
        pool = ThreadPoolExecutor(MAX_CALLS_IN_FLIGHT)
        in_flight: deque[Future[list[ResultOrError]]] = deque()
        batch_sizes: deque[int] = deque(maxlen=MAX_CALLS_IN_FLIGHT)

        def send_and_measure(batch: list[PreparedRequest], timeout_s: float) -> list[ResultOrError]:
            results = self._send_batch(batch, timeout_s)
            update_byte_limit(self._byte_limits, batch, results)
            return results

        try:
            for batch in batch_requests(requests, self._byte_limits):
                # The timeout is per image, and also covers the images of earlier calls in flight.
                batch_sizes.append(len(batch))
                in_flight.append(
                    pool.submit(send_and_measure, batch, self.timeout_s * sum(batch_sizes))
                )
                if len(in_flight) > MAX_CALLS_IN_FLIGHT:
                    yield from in_flight.popleft().result()
            while in_flight:
                yield from in_flight.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _send_batch(self, batch: list[PreparedRequest], timeout_s: float) -> list[ResultOrError]:
        started = time.perf_counter()
        results: dict[int, ResultOrError] = {
            index: item for index, item in enumerate(batch) if isinstance(item, HanaError)
        }
        pending = {index: item for index, item in enumerate(batch) if isinstance(item, tuple)}

        def send_pending(remaining_s: float) -> None:
            """Send the pending requests, and raise if any must be retried."""
            batch_request = transmitter_pb2.SendBatchRequest(
                requests=[message for _, message in pending.values()]
            )
            response = self._call_rpc(self._stub.SendBatch, batch_request, remaining_s)
            retry_error = None
            latency_ms = 1000 * (time.perf_counter() - started)
            for index, item in zip(list(pending), response.outcomes, strict=True):
                if item.status == "OK":
                    request, _ = pending.pop(index)
                    results[index] = Result.from_message(item.response, request.channel, latency_ms)
                elif isinstance(
                    error := convert_status_to_error(item.status, item.error), RETRYABLE_ERRORS
                ):
                    retry_error = error
                else:
                    results[index] = error
                    del pending[index]
            if retry_error:
                raise retry_error

        try:
            if len(pending) == 1:
                [(index, prepared)] = pending.items()
                results[index] = self._send_single_request(*prepared, timeout_s)
            elif pending:
                call_with_retries(send_pending, timeout_s)
        except HanaError as error:
            results |= dict.fromkeys(pending, error)
        return [results[index] for index in range(len(batch))]


def call_with_retries[T](attempt: Callable[[float], T], timeout_s: float) -> T:
    """Call `attempt` until it succeeds.

    A seed determines a transmission, so every call is idempotent. Overload is retried until the
    timeout, and an unavailable service up to `MAX_UNAVAILABLE_ATTEMPTS` times.

    Args:
        attempt: The function to call. It receives the remaining time in seconds.
        timeout_s: The total time for all attempts, in seconds.
    """
    deadline = time.monotonic() + timeout_s
    attempt_start = 0.0
    failure_count = 0
    # The last attempt needs time of its own, or an overload would be reported as a timeout.
    is_past_deadline = stop_before_delay(0.9 * timeout_s)

    def run_attempt() -> T:
        nonlocal attempt_start
        attempt_start = time.monotonic()
        return attempt(deadline - attempt_start)

    def has_exhausted_attempts(state: RetryCallState) -> bool:
        nonlocal failure_count
        if state.outcome and isinstance(state.outcome.exception(), Unavailable):
            failure_count += (
                MAX_UNAVAILABLE_ATTEMPTS // 2
                if time.monotonic() - attempt_start > UNRESPONSIVE_THRESHOLD_S
                else 1
            )
        return failure_count >= MAX_UNAVAILABLE_ATTEMPTS

    return Retrying(
        retry=retry_if_exception_type(RETRYABLE_ERRORS),
        wait=_RETRY_BACKOFF,
        stop=lambda state: has_exhausted_attempts(state) or is_past_deadline(state),
        reraise=True,
    )(run_attempt)


def require_serving(states: dict[str, bool]) -> None:
    """Raise `Unavailable`, naming the first service that is not serving, if there is one.

    Args:
        states: Whether each service is serving, by name.
    """
    if down := [service for service, serving in states.items() if not serving]:
        raise Unavailable(f"the {down[0]} is down or cannot be reached")
