"""Finishes background saves as Python exits, and has a failed one fail the program.

An `atexit` function would not do. It cannot set the exit status, a `multiprocessing` child
never calls it, and by then the thread pools that an upload needs are shut down.
"""

import atexit
import functools
import importlib
import sys
import threading
import traceback
from typing import Any, Protocol


class Unfinished(Protocol):
    @property
    def failure(self) -> BaseException | None: ...

    def wait(self) -> None: ...


# The saves whose outcome nobody has asked for yet.
UNFINISHED: set[Unfinished] = set()


def has_begun() -> bool:
    return not threading.main_thread().is_alive()


@functools.cache
def watch() -> None:
    # These hooks run last to first, so that of the thread pools must be there before ours.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_finish)  # type: ignore[attr-defined]  # noqa: SLF001


def _finish() -> None:
    for save in list(UNFINISHED):
        save.wait()
    if not (failures := _failures()):
        return
    processes = sys.modules.get("multiprocessing")
    if processes and processes.parent_process():
        _report(failures)
        UNFINISHED.clear()
        sys.stdout.flush()
        raise SystemExit(1)  # The child then ends with that status.
    atexit.register(_report, failures)
    sys.stderr = _FailsLastFlush(sys.stderr)


def _failures() -> list[BaseException]:
    return [save.failure for save in list(UNFINISHED) if save.failure]


def _report(failures: list[BaseException]) -> None:
    print("ckptstructs: the last background save has failed.", file=sys.stderr)
    for failure in failures:
        traceback.print_exception(failure)
    sys.stderr.flush()


class _FailsLastFlush:
    """Python exits with 120 if its last flush fails. Unlike `os._exit`, that cuts nothing short."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing() and _failures():
            raise OSError("A background save has failed.")
