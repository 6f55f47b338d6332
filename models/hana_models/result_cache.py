"""Sharing deterministic results between the transmissions of one evaluation batch.

A digital link encodes an image at the same quality levels for many points of a grid, and both of
its ends derive the same plan. Outside `share_results`, nothing is stored.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class _ResultCache:
    entries: dict[Hashable, tuple[Any, float]] = field(default_factory=dict)  # result and seconds
    saved_seconds: float = 0.0


_active_cache = ContextVar[_ResultCache | None]("result_cache", default=None)


@contextmanager
def share_results() -> Iterator[None]:
    """Store the results of `get_or_compute` until the block ends."""
    token = _active_cache.set(_ResultCache())
    try:
        yield
    finally:
        _active_cache.reset(token)


def get_or_compute[T](key: Hashable, compute: Callable[[], T], *, is_last_use: bool = False) -> T:
    """Return the stored result for `key`, or else call `compute`.

    Args:
        key: Everything that the result depends on.
        compute: Returns the result, which callers must not modify.
        is_last_use: Whether to remove the result from the cache.
    """
    cache = _active_cache.get()
    if cache is None:
        return compute()
    result: T
    if key in cache.entries:
        result, seconds = cache.entries.pop(key)
        cache.saved_seconds += seconds
    else:
        start_time = read_uncached_clock()
        result = compute()
        seconds = read_uncached_clock() - start_time
    if not is_last_use:
        cache.entries[key] = result, seconds
    return result


def read_uncached_clock() -> float:
    """Return `time.perf_counter` plus the seconds that the cache has saved.

    Durations on this clock are those of a link that computes every result itself.
    """
    cache = _active_cache.get()
    return time.perf_counter() + (cache.saved_seconds if cache else 0.0)
