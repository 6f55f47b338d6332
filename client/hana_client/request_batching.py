"""Grouping requests into calls, whose size follows the link's throughput."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from hana.errors import HanaError, InvalidInput
from hana.settings import CodecSettings
from hana.v1.transmitter_pb2 import SendRequest
from hana_client.result import Request, Result

# Images share an RPC, since an RPC costs more than a small image's codec, and a GPU needs batches.
MAX_IMAGES_PER_CALL = 128
MIN_CALL_BYTE_LIMIT = 1 << 19
MAX_CALL_BYTE_LIMIT = 1 << 23
TARGET_CALL_LATENCY_S = 0.5
"""Within its bounds, a call's byte limit is what the link last transmitted in this time."""
PreparedRequest = tuple[Request, SendRequest] | HanaError
"""A request with its message, or the error that prevented building the message."""
ResultOrError = Result | HanaError


def prepare_request(request: object) -> PreparedRequest:
    """Read a request's image and build its message, or return the error.

    Args:
        request: The caller's object, which should be a `Request`.
    """
    if not isinstance(request, Request):
        return InvalidInput(f"each request must be a Request, not {type(request).__name__}")
    try:
        return request, request.to_message()
    except HanaError as error:
        return error


def batch_requests(
    requests: Iterable[Request], byte_limits: Mapping[CodecSettings, float]
) -> Iterator[list[PreparedRequest]]:
    """Group consecutive requests into batches. A request above its limit forms its own batch.

    Args:
        requests: The requests, in order.
        byte_limits: The batch size limit by codec, which may change during the iteration. The
            default is `MIN_CALL_BYTE_LIMIT`.
    """
    batch: list[PreparedRequest] = []
    batch_bytes = 0
    for prepared in map(prepare_request, requests):
        request_bytes = 0
        byte_limit = math.inf
        if not isinstance(prepared, HanaError):
            request_bytes = prepared[1].ByteSize()
            byte_limit = byte_limits.get(prepared[0].codec, MIN_CALL_BYTE_LIMIT)
        if batch and (
            len(batch) == MAX_IMAGES_PER_CALL or batch_bytes + request_bytes > byte_limit
        ):
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(prepared)
        batch_bytes += request_bytes
    if batch:
        yield batch


def update_byte_limit(
    byte_limits: dict[CodecSettings, float],
    batch: list[PreparedRequest],
    results: list[ResultOrError],
) -> None:
    """Derive the byte limit of later batches from the throughput of a completed one.

    A fast link thus gets several photographs in a call, and a slow one gets them singly, so that
    it does not reach the service's timeout for a call.

    Args:
        byte_limits: The limits by codec, which are updated in place.
        batch: The requests of one call.
        results: Their results. Errors are ignored, since a rejection is no measure of throughput.
    """
    size_bytes: Counter[CodecSettings] = Counter()
    latency_ms = 1.0
    for prepared, result in zip(batch, results, strict=True):
        if isinstance(prepared, tuple) and isinstance(result, Result):
            size_bytes[prepared[0].codec] += prepared[1].ByteSize()
            latency_ms = max(latency_ms, result.latency_ms)
    for codec, byte_count in size_bytes.items():
        limit = byte_count * 1000 * TARGET_CALL_LATENCY_S / latency_ms
        byte_limits[codec] = min(max(limit, MIN_CALL_BYTE_LIMIT), MAX_CALL_BYTE_LIMIT)
