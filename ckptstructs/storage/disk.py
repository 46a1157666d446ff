"""The system calls that get bytes off and onto a disk, and what a mount may lack."""

import ctypes
import errno
import functools
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ckptstructs import errors
from ckptstructs.storage.windows import IS_WINDOWS

# Linux keeps ENOTSUPP for its own use, but some cluster file systems let it out.
_ENOTSUPP = 524
_UNSUPPORTED = {
    *(errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP),
    *(errno.EINVAL, errno.ENOTTY, _ENOTSUPP),
}
_told: set[str] = set()


def is_unsupported(error: OSError) -> bool:
    return error.errno in _UNSUPPORTED


def warn_once(folder: Path, lack: str) -> None:
    message = f"The file system of {folder.absolute()} {lack}"
    if message not in _told:
        _told.add(message)
        errors.warn(message)


_MOST_BUFFERS = 1024  # The limit of one system call.
MOST_BYTES = 1 << 30  # macOS refuses a call of 2 GiB.
# On Windows, a read or a write goes by the file's position.
_POSITION = threading.Lock()
_KEEP_SIZE = 1
_START_WRITING = 2


def read_into(descriptor: int, buffers: Sequence[memoryview], offset: int) -> bool:
    """Fills the buffers in turn. Returns False if the file ends first."""
    pending = [buffer for buffer in buffers if buffer]
    while pending:
        count = _read_some(descriptor, pending[:_MOST_BUFFERS], offset)
        if not count:
            return False
        if count == sum(map(len, pending)):
            break
        offset += count
        filled = 0
        while count and count >= len(pending[filled]):
            count -= len(pending[filled])
            filled += 1
        del pending[:filled]
        if count:
            pending[0] = pending[0][count:]
    return True


def _read_some(descriptor: int, buffers: list[memoryview], offset: int) -> int:
    if IS_WINDOWS:
        with _POSITION, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffers[0][:MOST_BYTES]) or 0
    if sum(map(len, buffers)) > MOST_BYTES:
        buffers = [buffers[0][:MOST_BYTES]]
    return os.preadv(descriptor, buffers, offset)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        if IS_WINDOWS:
            with _POSITION:
                os.lseek(descriptor, offset, os.SEEK_SET)
                count = os.write(descriptor, data[:MOST_BYTES])
        else:
            count = os.pwrite(descriptor, data[:MOST_BYTES], offset)
        data, offset = data[count:], offset + count


def no_room_error(error: OSError, what: str) -> OSError:
    """The error for a temporary folder that is full.

    If Python can write in no temporary folder, it says that there is none.
    """
    folder = tempfile.tempdir or "a temporary folder"
    return OSError(
        errno.ENOSPC if error.errno == errno.ENOENT else error.errno,
        f"Cannot keep {what} in {folder}: {error.strerror}. Nothing was loaded. "
        "Set TMPDIR to a folder with room for it.",
    )


def flush(descriptor: int, folder: Path) -> None:
    """Waits until an open file or folder would survive a power cut.

    A mount that cannot promise that gets a warning, which names `folder`.
    """
    try:
        if not _flush_drive_cache(descriptor):
            os.fsync(descriptor)
    except OSError as error:
        if not is_unsupported(error):
            raise
        lack = "lacks fsync for folders or files, so a power cut may undo a save."
        warn_once(folder, lack)


def _flush_drive_cache(descriptor: int) -> bool:
    """Has the drive write out what it holds, where the system can.

    On macOS, fsync leaves the bytes in the drive's own cache.
    """
    fcntl: Any = None if IS_WINDOWS else importlib.import_module("fcntl")
    if not hasattr(fcntl, "F_FULLFSYNC"):
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if not is_unsupported(error):
            raise
        return False
    return True


def flush_path(path: Path, folder: Path) -> None:
    if IS_WINDOWS:  # A folder cannot be opened. NTFS logs its changes in order.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor, folder)
    finally:
        os.close(descriptor)


def make_folder(folder: Path, *, durable: bool) -> None:
    new = [above for above in (folder, *folder.parents) if not above.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for made in new if durable else ():
        flush_path(made.parent, folder)


# The two below only buy speed, so their failures are ignored: the write will tell.


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Allocates blocks in one go, and not page by page.

    Where a mount cannot do that, `os.posix_fallocate` would write to every block.
    """
    if sys.platform == "linux":
        _libc().fallocate(descriptor, _KEEP_SIZE, *map(ctypes.c_long, (offset, size)))


def start_flushing(descriptor: int, offset: int, size: int) -> None:
    """Has the disk work while the next bytes are prepared."""
    if sys.platform == "linux":
        span = map(ctypes.c_int64, (offset, size))
        _libc().sync_file_range(descriptor, *span, _START_WRITING)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
