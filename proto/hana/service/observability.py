"""The Prometheus metrics that all services export, and their JSON logs on stderr."""

import json
import logging
from datetime import UTC, datetime

from prometheus_client import Counter, Gauge, Histogram

from hana import errors

logger = logging.getLogger("hana")

STATUS_NAMES = (
    "OK",
    "CANCELLED",
    *{error_type.status for error_type in vars(errors).values() if hasattr(error_type, "status")},
)
"""Every gRPC status name that a call or an image can end with."""
_LATENCY_BUCKETS_S = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    120,
)
REQUEST_COUNTER = Counter("hana_requests", "Completed calls.", ["service", "method", "code"])
IN_FLIGHT_GAUGE = Gauge("hana_requests_in_flight", "Calls being served.", ["service"])
CALL_TIME_HISTOGRAM = Histogram(
    "hana_request_seconds", "Call latency.", ["service"], buckets=_LATENCY_BUCKETS_S
)
QUEUE_TIME_HISTOGRAM = Histogram(
    "hana_queue_seconds",
    "Time queued for the worker thread.",
    ["service"],
    buckets=_LATENCY_BUCKETS_S,
)
COMPUTE_TIME_HISTOGRAM = Histogram(
    "hana_compute_seconds", "Compute time per batch.", ["service"], buckets=_LATENCY_BUCKETS_S
)


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self.service_name = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self.service_name,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(service: str, level: str) -> None:
    """Write this process's log records and warnings to stderr as JSON lines.

    Args:
        service: The value of each record's `service` key.
        level: The level of the "hana" logger, such as 'INFO'.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(service))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logger.setLevel(level)


def log_event(name: str, level: int = logging.INFO, **fields: object) -> None:
    """Log a structured event.

    Args:
        name: The value of the record's `event` key.
        level: A level of the `logging` module.
        **fields: Additional JSON-serializable keys of the record.
    """
    logger.log(level, name, extra={"fields": fields})
