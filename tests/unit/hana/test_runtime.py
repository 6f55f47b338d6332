"""Process-wide behavior, each case in a fresh interpreter."""

import platform
import subprocess
import sys

import pytest

COUNT_PAGE_FAULTS = """
import resource
from hana.runtime import warm_up_allocator
{setup}
for _ in range(4):
    start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * (1 << 20) for _ in range(40)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start)
"""


def count_page_faults(setup):
    return int(
        subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS.format(setup=setup)])
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_after_the_warm_up():
    assert count_page_faults("warm_up_allocator()") < count_page_faults("") / 10
