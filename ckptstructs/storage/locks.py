"""A lock among writers, which ends with its process and leaves no file behind."""

import contextlib
import errno
import io
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from ckptstructs.storage import disk, windows

_SECONDS_BETWEEN_TRIES = 0.005
# Each thread's open lock files. No thread takes a lock that it still means to hold.
_HELD: weakref.WeakValueDictionary[tuple[int, Path], io.FileIO] = (
    weakref.WeakValueDictionary()
)
# No fork comes between opening a lock file and noting it.
_OPENING = threading.RLock()


def _leave_to_parent() -> None:
    """A forked child shares its parent's locks for as long as it has their files open."""
    for file in list(_HELD.values()):
        file.close()
    _OPENING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_OPENING.acquire,
        after_in_parent=_OPENING.release,
        after_in_child=_leave_to_parent,
    )


@contextlib.contextmanager
def sole_writer(lock_file: Path) -> Iterator[None]:
    # An interrupt can leave this generator suspended, and its traceback keeps that alive.
    if abandoned := _HELD.get(key := (threading.get_ident(), lock_file)):
        abandoned.close()
    while True:
        with _OPENING:
            file = _HELD[key] = windows.patiently(lambda: io.FileIO(lock_file, "ab"))
        with file:
            # The holder that we waited for has deleted its file, so lock the new one.
            if _lock(file.fileno(), lock_file) and not is_at(file.fileno(), lock_file):
                continue
            try:
                yield
            finally:
                if not file.closed:
                    _delete(file, lock_file)
            return


def _delete(file: io.FileIO, path: Path) -> None:
    if not windows.IS_WINDOWS:
        path.unlink(missing_ok=True)
        return
    file.close()
    with contextlib.suppress(PermissionError):  # The next writer has it open.
        path.unlink(missing_ok=True)


def drop_abandoned() -> None:
    """Ends the locks that an interrupt left to this thread, which means to hold none."""
    for (thread, _), file in list(_HELD.items()):
        if thread == threading.get_ident():
            file.close()


def _lock(descriptor: int, path: Path) -> bool:
    """Waits for the lock. Returns False if the file system has none."""
    import filelock  # Here, since it is slow to import, and readers need none.

    try:
        filelock.lock_descriptor(descriptor, poll_interval=_SECONDS_BETWEEN_TRIES)
    except OSError as error:
        if not disk.is_unsupported(error):
            raise
        lack = "has no locks. Let only one process at a time save there."
        disk.warn_once(path.parent, lack)
        return False
    return True


def is_at(descriptor: int, path: Path) -> bool:
    """Whether `path` leads to the file that is open as `descriptor`."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
