"""Process-wide settings: HANA_PRECISION, the allocator, BLAS threads and the garbage collector.

Library code may read the precision and warm up the allocator. Only commands may change a setting.
"""

import ctypes
import functools
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from hana.errors import InvalidInput

PRECISION_VARIABLE = "HANA_PRECISION"
# The mallopt parameters of glibc's <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MAX_MMAP_THRESHOLD = 32 << 20


def is_float32_forced() -> bool:
    """Return whether HANA_PRECISION disables bfloat16.

    Raises:
        InvalidInput: The variable is neither 'auto' nor 'float32'.
    """
    precision = os.environ.get(PRECISION_VARIABLE) or "auto"
    if precision not in ("auto", "float32"):
        raise InvalidInput(f"{PRECISION_VARIABLE} must be auto or float32, not {precision!r}")
    return precision == "float32"


@functools.cache
def configure_allocator() -> None:
    """Make glibc reuse blocks of up to 32 MiB, instead of mapping new pages for every tensor.

    Page faults otherwise take a third of the time to transmit a photograph.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_ARENA_MAX, 1)  # other arenas release their pages regardless of the threshold


@functools.cache
def warm_up_allocator() -> None:
    """Allocate and free one large block, without touching its pages or any setting.

    glibc adapts to the largest block that a program has freed: it reuses smaller ones, and keeps
    twice that size of free memory. That often holds a Kodak image, which is then 1.4 x as fast.
    """
    bytes(_MAX_MMAP_THRESHOLD - (1 << 16))


def enable_huge_pages() -> None:
    """Make PyTorch request huge pages on Linux, which avoids most page faults on large images.

    PyTorch reads this at its first allocation, so call it before importing torch.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def disable_blas_threads() -> None:
    """Make NumPy and SciPy compute on the calling thread, so that PyTorch's is the only pool.

    Otherwise OpenBLAS starts a thread per core, whatever `--threads` is, and they busy-wait after
    each product. OpenBLAS reads this when it is loaded, so call it before importing NumPy.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Exclude the objects created by the block's imports from garbage collection, permanently.

    PyTorch creates a few hundred thousand, which all live as long as the process.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
