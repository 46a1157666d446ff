"""The URL of a file on a web server, which may have a query and cannot be listed."""

import dataclasses
import posixpath
import threading
import urllib.parse
import weakref
from typing import Any

from ckptstructs.storage.spool import Spool


class Server:
    """What the URLs that come from one another share.

    Attributes:
        takes_ranges: None until a download has shown it. Until then, there is one at a time.
        whole_files: If it does not, what it has sent, by URL, so that nothing is sent twice.
    """

    def __init__(self, origin: str, query: str, fs: Any) -> None:
        self.origin, self.query, self.fs = origin, query, fs
        self.takes_ranges: bool | None = None
        self.spellings: dict[str, str] = {}
        self.turn = threading.Lock()
        self.whole_files = Spool()
        weakref.finalize(self, self.whole_files.close)


@dataclasses.dataclass(frozen=True)
class Url:
    """A URL with the few methods of a `Path` that we use.

    A file beside it gets the same query. Its text has no query, since that is often a secret.
    """

    server: Server
    _path: str

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> "Url":
        import fsspec

        parts = urllib.parse.urlsplit(text)
        # A signature holds only for the very text that was signed.
        fs = fsspec.filesystem(parts.scheme, **{"encoded": True, **options})
        query = urllib.parse.quote(parts.query, safe=_AS_GIVEN)
        server = Server(f"{parts.scheme}://{parts.netloc}", query, fs)
        url = cls(server, urllib.parse.quote(parts.path, safe=_AS_GIVEN).rstrip("/"))
        server.spellings[url.name] = url._path.rpartition("/")[2]
        return url

    def __str__(self) -> str:
        return self.server.origin + self._path

    def __truediv__(self, name: str) -> "Url":
        # The name that the user gave stays spelled as it was.
        spelled = self.server.spellings.get(name) or urllib.parse.quote(name)
        return Url(self.server, f"{self._path}/{spelled}")

    def absolute(self) -> "Url":
        return self

    def with_suffix(self, suffix: str) -> "Url":
        return Url(self.server, posixpath.splitext(self._path)[0] + suffix)

    @property
    def parent(self) -> "Url":
        return Url(self.server, self._path.rpartition("/")[0])

    @property
    def name(self) -> str:
        return urllib.parse.unquote(self._path.rpartition("/")[2])

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def protocol(self) -> str:
        return self.server.origin.partition(":")[0]

    @property
    def fs(self) -> Any:
        return self.server.fs

    @property
    def path(self) -> str:
        """What to ask the server for."""
        return f"{self}?{self.server.query}" if self.server.query else str(self)


_AS_GIVEN = "%/:=&?~+!$,;'@()*[]"
