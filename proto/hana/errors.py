"""Exceptions with one-sentence, user-facing messages, and their gRPC status codes."""

from collections.abc import Iterator
from contextlib import contextmanager


class HanaError(Exception):
    """An error with a known cause. `status` is the name of its gRPC status code."""

    status = "INTERNAL"


class InvalidInput(HanaError, ValueError):
    """An invalid setting, image, tensor or file."""

    status = "INVALID_ARGUMENT"


class UsageError(InvalidInput):
    """Invalid command-line usage, which gives exit status 2."""


class TooLarge(InvalidInput):
    """Input that exceeds a documented limit. Unlike Overloaded, a retry cannot succeed."""

    status = "OUT_OF_RANGE"


class UnknownModel(InvalidInput):
    """A model name that is not registered, or that has no weights."""

    status = "NOT_FOUND"


class Mismatch(HanaError):
    """A difference between the transmitter's and the receiver's weights."""

    status = "FAILED_PRECONDITION"


class Unavailable(HanaError):
    """A failure to reach a service."""

    status = "UNAVAILABLE"


class TimedOut(HanaError):
    """A timeout while waiting for a service or a client."""

    status = "DEADLINE_EXCEEDED"


class Overloaded(HanaError):
    """A rejection because a service's queue is full. A later retry can succeed."""

    status = "RESOURCE_EXHAUSTED"


def convert_status_to_error(status: str, message: str) -> HanaError:
    """Return the exception that corresponds to a gRPC status.

    Args:
        status: The name of a gRPC status code. An unknown name gives a plain HanaError.
        message: The exception's message.
    """
    error_types = (
        InvalidInput,
        TooLarge,
        UnknownModel,
        Mismatch,
        Unavailable,
        TimedOut,
        Overloaded,
    )
    return next((cls for cls in error_types if cls.status == status), HanaError)(message)


@contextmanager
def convert_to_usage_errors() -> Iterator[None]:
    """Re-raise any InvalidInput from the block as a UsageError."""
    try:
        yield
    except InvalidInput as error:
        raise UsageError(str(error)) from error
