"""Gives the memory of replaced values back to the system, where glibc would keep it.

An aligned block needs a little more room than an old one of its size has left. So the heap
can grow by the whole model in a load that never holds more than one batch.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from pathlib import Path

# Memory that is given back is dear to get again, so a little growth is let be.
_SLACK_BYTES = 64 << 20
_SIZES = Path("/proc/self/statm")


def trimmer() -> Callable[[], None]:
    """Returns a function that trims the heap, if the process has grown since now."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" and _SIZES.exists() else None
    if not (trim := getattr(libc, "malloc_trim", None)):
        return lambda: None
    limit = _resident() + _SLACK_BYTES

    def trim_if_grown() -> None:
        if _resident() > limit:
            trim(0)

    return trim_if_grown


def _resident() -> int:
    return int(_SIZES.read_text().split()[1]) * mmap.PAGESIZE
