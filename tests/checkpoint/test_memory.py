import platform

import pytest

from tests.support import run_python

PROGRAM = """
from ckptstructs.checkpoint import memory

trim = memory.trimmer()
blocks = [bytes([1]) * 100_000 for _ in range(2000)]
del blocks[::2]
before = memory._resident()
trim()
print(before - memory._resident())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc")
def test_the_gaps_in_a_grown_heap_are_given_back():
    assert int(run_python("-c", PROGRAM)) > 80_000_000
