"""What differs for files on Windows, where an open file holds on to its name.

`open` there keeps others from deleting or replacing the file. So a reader opens with leave to
delete, and a writer renames a file before it deletes it, which frees the name at once. No such
leave lets a file be replaced, so a reader holds no index open, and a writer tries again.
"""

import contextlib
import importlib
import io
import os
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")
IS_WINDOWS = sys.platform == "win32"
_SHARED_WITH_ALL = 7  # Reading, writing and deleting.
# A virus scanner or a reader has a file open for less than this.
_PATIENCE_SECONDS, _SECONDS_BETWEEN_TRIES = 3.0, 0.01


def patiently(action: Callable[[], _Result]) -> _Result:
    """On Windows, tries again while another program has the file open. Elsewhere, once."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return action()
        except PermissionError:
            if not IS_WINDOWS or time.monotonic() > deadline:
                raise
        time.sleep(_SECONDS_BETWEEN_TRIES)


def open_to_read(path: Path) -> io.FileIO:
    if path.is_dir():  # Windows would say that access is denied.
        raise IsADirectoryError(path)
    api: Any = importlib.import_module("_winapi")
    how = api.GENERIC_READ, _SHARED_WITH_ALL, api.NULL, api.OPEN_EXISTING, 0, api.NULL
    try:
        handle = patiently(lambda: api.CreateFile(str(path), *how))
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    return io.FileIO(
        importlib.import_module("msvcrt").open_osfhandle(handle, os.O_RDONLY)
    )


def delete(path: Path) -> None:
    doomed = path.with_name(f".{secrets.token_hex(8)}.ckptstructs-deleted")
    with contextlib.suppress(FileNotFoundError):
        patiently(lambda: path.rename(doomed))
        doomed.unlink()
