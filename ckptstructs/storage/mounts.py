"""What a mounted file system may lack, and telling the user of that once."""

import errno
from pathlib import Path

from ckptstructs import errors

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
