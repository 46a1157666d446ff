"""File locks that end with their process, and that survive a rename or an unlink."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from ckptstructs import errors

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(path: Path, flags: int) -> Iterator[None]:
    """Locks the file now at `path`: shared if `flags` is `O_RDONLY`, or exclusive."""
    import fcntl  # Here, so that the containers can be imported on Windows.

    shared = flags == os.O_RDONLY
    while True:
        descriptor = os.open(path, flags, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                if not shared:
                    errors.warn(
                        f"The file system of {path.parent} has no locks. Let only "
                        "one process at a time use this checkpoint."
                    )
            # The holder that we waited for may have replaced the file.
            if _is_at(descriptor, path):
                yield
                return
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def sole_writer(lock_file: Path) -> Iterator[None]:
    """Keeps other writers waiting, and leaves no file behind."""
    with locked(lock_file, os.O_RDWR | os.O_CREAT):
        try:
            yield
        finally:
            lock_file.unlink(missing_ok=True)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
