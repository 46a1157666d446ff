"""The names under which entries appear in Keras's own files. Part of our format."""

import hashlib
import re
import urllib.parse
from collections.abc import Iterable

# No real attribute of a layer starts like this.
_PREFIX = "key_"
# An asset folder is named after its entry, and file names end at 255 bytes.
_LONGEST = 120


def entry_name(*path: str) -> str:
    """Escapes keys one-to-one, safely for HDF5 and for case-insensitive disks."""
    name = _PREFIX + ".".join(re.sub(r"[^a-z0-9_]", _escape, key) for key in path)
    if len(name) > _LONGEST:
        return f"{name[:48]}--{hashlib.sha256(name.encode()).hexdigest()}"
    return name


def path_of(name: str, contents: Iterable[str]) -> list[str]:
    """Undoes `entry_name`. A name that was cut short is sought among the `contents`."""
    if "--" in name:
        known = (path for key in contents for path in ([key], key.split("/")))
        return next((path for path in known if entry_name(*path) == name), [name])
    escaped = name.removeprefix(_PREFIX).replace("-", "%").split(".")
    return [urllib.parse.unquote(key) for key in escaped]


def _escape(match: re.Match[str]) -> str:
    return "".join(f"-{byte:02x}" for byte in match[0].encode())
