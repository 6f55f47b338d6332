"""Server-side handling of every RPC: metrics, logs, errors, deadlines and capacity limits."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from itertools import product
from typing import Any

import grpc
from google.protobuf import descriptor_pool

from hana.errors import HanaError, Overloaded, TimedOut
from hana.service.addresses import get_grpc_service_name
from hana.service.client import APPLICATION_ERROR_METADATA
from hana.service.observability import (
    CALL_TIME_HISTOGRAM,
    COMPUTE_TIME_HISTOGRAM,
    IN_FLIGHT_GAUGE,
    QUEUE_TIME_HISTOGRAM,
    REQUEST_COUNTER,
    STATUS_NAMES,
    log_event,
    logger,
)


def convert_to_hana_error(error: Exception) -> HanaError:
    """Convert any exception to a HanaError that is safe to return to a client.

    Args:
        error: A HanaError is returned unchanged. Any other is a bug, and its traceback is logged.
    """
    if isinstance(error, HanaError):
        return error
    logger.error("fault", exc_info=error)
    return HanaError(f"a service had an internal error ({type(error).__name__}); see its log")


class CapacityLimiter:
    """A thread-safe limit on a resource that calls reserve, such as images or pixels.

    Args:
        service: The service's name, for the error message.
        unit: The resource's name in the plural, for the error message.
        limit: The maximum total amount reserved.
    """

    def __init__(self, service: str, unit: str, limit: int) -> None:
        self.error_message = f"the {service} is overloaded: its queue of {limit} {unit} is full"
        self.limit = limit
        self.reserved = 0
        self.lock = threading.Lock()

    def acquire_capacity(self, amount: int) -> None:
        """Reserve capacity, or raise Overloaded if that would exceed the limit.

        Args:
            amount: The amount to reserve. Any amount is accepted while nothing is reserved.
        """
        with self.lock:
            if self.reserved and self.reserved + amount > self.limit:
                raise Overloaded(self.error_message)
            self.reserved += amount

    def release_capacity(self, amount: int) -> None:
        """Release reserved capacity.

        Args:
            amount: The amount passed to `acquire_capacity`.
        """
        with self.lock:
            self.reserved -= amount

    @contextmanager
    def reserve_capacity(self, amount: int) -> Iterator[None]:
        """Reserve capacity for the duration of the block.

        Args:
            amount: As for `acquire_capacity`.
        """
        self.acquire_capacity(amount)
        try:
            yield
        finally:
            self.release_capacity(amount)


class RpcHandler:
    """The wrapper around one service's RPCs, and its single worker thread.

    Args:
        service: One of SERVICE_NAMES.
        timeout_s: The maximum duration of a call.
    """

    def __init__(self, service: str, timeout_s: float) -> None:
        self.service_name = service
        self.timeout_s = timeout_s
        self.executor = ThreadPoolExecutor(1, "compute")
        self._in_flight = IN_FLIGHT_GAUGE.labels(service)
        self._call_time = CALL_TIME_HISTOGRAM.labels(service)
        self._queue_time = QUEUE_TIME_HISTOGRAM.labels(service)
        self._compute_time = COMPUTE_TIME_HISTOGRAM.labels(service)
        # Export each series at zero, or Prometheus's rate() would miss its first event.
        methods = (
            descriptor_pool.Default()
            .FindServiceByName(get_grpc_service_name(service))
            .methods_by_name
        )
        for method, status in product(methods, STATUS_NAMES):
            REQUEST_COUNTER.labels(service, method, status)

    @asynccontextmanager
    async def handle_call(self, method: str, context: Any) -> AsyncIterator[float]:
        """Count, log and time a call, enforce its deadline, and convert its error to a status.

        Args:
            method: The RPC's name.
            context: The call's gRPC servicer context.

        Yields:
            The time until the deadline, in seconds.
        """
        start_time = time.perf_counter()
        status = "CANCELLED"
        failure = None
        remaining_s = context.time_remaining()
        timeout_s = self.timeout_s if remaining_s is None else min(remaining_s, self.timeout_s)
        try:
            with self._in_flight.track_inprogress():
                async with asyncio.timeout(timeout_s):
                    yield timeout_s
            status = "OK"
        except Exception as error:
            timeout_error = TimedOut(
                f"the {self.service_name} timed out on a call after {timeout_s:.3g} s"
            )
            failure = (
                timeout_error if isinstance(error, TimeoutError) else convert_to_hana_error(error)
            )
            status = failure.status
        finally:
            elapsed = time.perf_counter() - start_time
            REQUEST_COUNTER.labels(self.service_name, method, status).inc()
            self._call_time.observe(elapsed)
            log_fields = {"error": str(failure)[:500]} if failure else {}
            level = logging.WARNING if failure else logging.INFO
            log_event(
                "call", level, method=method, code=status, ms=round(1000 * elapsed, 2), **log_fields
            )
        if failure:
            await context.abort(
                grpc.StatusCode[status], str(failure)[:500], (APPLICATION_ERROR_METADATA,)
            )

    async def run_inline[T](self, work: Callable[[], T]) -> T:
        """Run a function on the event loop, with the signature and metrics of `run_on_worker`.

        Args:
            work: A function of at most about 2 ms, for which a thread handoff would be significant.
        """
        return self._run_timed(work, time.perf_counter())

    async def run_on_worker[T](self, work: Callable[[], T]) -> T:
        """Run a function on the worker thread, and return its result.

        If the call is cancelled, work that has not started is dropped. Running work cannot be
        interrupted, so this waits for it, and the call keeps its reserved capacity until then.

        Args:
            work: The function, which takes no arguments.
        """
        future = self.executor.submit(self._run_timed, work, time.perf_counter())
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if not future.cancel():
                await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
            raise

    def _run_timed[T](self, work: Callable[[], T], queued_at: float) -> T:
        start_time = time.perf_counter()
        try:
            return work()
        finally:
            self._queue_time.observe(start_time - queued_at)
            self._compute_time.observe(time.perf_counter() - start_time)
