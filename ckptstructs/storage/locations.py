"""From a path or a URL, as people give it, to a store."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, cast

from ckptstructs.errors import ArgumentError
from ckptstructs.storage.local import LocalStore
from ckptstructs.storage.store import Store
from ckptstructs.storage.web import Url

# Also a `UPath`.
PathLike = str | os.PathLike[str] | Any
# A `Path`, a `UPath` or a `Url`. Only what makes one path of another is used on it.
Location = Path

# One slash is enough: pathlib folds the two in a URL.
_URL = re.compile(r"((?:\w+::)*[a-zA-Z][a-zA-Z0-9+.-]+):/(/?)")
_LOCAL = ("", "file", "local")
_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "http": "http",
    "https": "http",
}


def text_of(path: PathLike) -> str:
    is_url = hasattr(path, "storage_options") or isinstance(path, Url)
    return str(path) if is_url else os.fsdecode(path)


def resolve(path: PathLike) -> Location:
    if isinstance(path, Url):
        return cast(Location, path)
    text = text_of(path)
    if not (url := _URL.match(text)):
        return Path(text).expanduser()
    if not url[2]:
        raise ArgumentError(
            f"{text} looks like a URL that pathlib has taken a slash from. Pass it as "
            "text, or as a UPath."
        )
    return _of_url(text, url[1], getattr(path, "storage_options", {}))


def _of_url(url: str, protocol: str, options: dict[str, Any]) -> Location:
    import fsspec  # Here, since these are slow to import.
    from upath import UPath

    try:
        # This refuses a chain too, whose caches would hide what others write.
        fsspec.get_filesystem_class(protocol)
        if protocol in ("http", "https"):
            return cast(Location, Url.parse(url, dict(options)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* not explicitly implemented")
            # A cached listing would hide what another client has written.
            location = UPath(url, **{**options, "use_listings_cache": False})
        location.fs  # noqa: B018  Made once, and shared by the paths that come from this.
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        advice = f"Run: pip install 'ckptstructs[{extra}]'" if extra else str(error)
        raise ArgumentError(
            f"{url} needs a package that is missing. {advice}"
        ) from error
    except ValueError as error:
        raise ArgumentError(f"fsspec cannot open the URL {url}: {error}.") from None
    return Path(location.path) if protocol in _LOCAL else cast(Location, location)


def store_of(location: Location) -> Store:
    """The store of the folder in which `location` lies."""
    if _is_local(location):
        return LocalStore(location.parent)
    from ckptstructs.storage.remote import RemoteStore

    return RemoteStore(location.parent)


def _is_local(location: Location) -> bool:
    return isinstance(location, Path) and not hasattr(location, "storage_options")


def identity(location: Location) -> str:
    """Text that is the same for all the ways to spell one file."""
    return str(location.resolve() if _is_local(location) else location)


def is_file(location: Location) -> bool:
    return bool(location.name) and store_of(location).has(location.name)


def names_in(folder: Location) -> list[str]:
    return store_of(folder / "any").names()
