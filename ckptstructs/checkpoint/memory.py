"""How saves and loads deal with memory: Python's collector, huge pages, and glibc's heap."""

import contextlib
import ctypes
import gc
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ckptstructs.graph.dtypes import Array

# Memory that is given back is dear to get again, so a little growth is let be.
_SLACK_BYTES = 64 << 20
_SIZES = Path("/proc/self/statm")
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_HUGE_PAGE_BYTES = 2 << 20


def prefer_huge_pages(arrays: Iterable[Array]) -> None:
    """Has fresh memory come in few faults. NumPy asks for that, but TensorFlow and torch do not."""
    for array in arrays:
        if _LIBC and array.nbytes >= 2 * _HUGE_PAGE_BYTES:
            start = ctypes.c_void_p(array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE)
            _LIBC.madvise(start, ctypes.c_size_t(array.nbytes), mmap.MADV_HUGEPAGE)


def trimmer() -> Callable[[], None]:
    """Returns a function that trims the heap, if the process has grown since now.

    An aligned block needs a little more room than an old one of its size has left. So the heap
    can grow by the whole model in a load that never holds more than one batch.
    """
    if not (_SIZES.exists() and (trim := getattr(_LIBC, "malloc_trim", None))):
        return lambda: None
    limit = _resident() + _SLACK_BYTES

    def trim_if_grown() -> None:
        if _resident() > limit:
            trim(0)

    return trim_if_grown


def _resident() -> int:
    return int(_SIZES.read_text().split()[1]) * mmap.PAGESIZE


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns Python's cycle collector off for a while.

    Each burst of new nodes would have it scan the whole model, and find no garbage.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
