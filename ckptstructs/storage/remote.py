"""A folder in an fsspec file system, such as a bucket, as a store.

There are no locks and no renames. What makes that safe is that one object is replaced all at
once, and that a draft's files have names that no other writer uses. A killed upload looks like
a live one, so only age tells that a file is abandoned.
"""

import contextlib
import errno
import posixpath
import secrets
import shutil
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from ckptstructs import interrupts, threads
from ckptstructs.errors import ArgumentError, ReplacedError, WriteError
from ckptstructs.storage import disk
from ckptstructs.storage.progress import Meter
from ckptstructs.storage.spool import Spool
from ckptstructs.storage.store import (
    MOST_STREAMS,
    Range,
    ReadableFile,
    Stat,
    is_on_the_web,
    not_shared_error,
    open_existing,
    probing,
    write_error,
)
from ckptstructs.storage.web import Server

ABANDONED_AFTER_SECONDS = 24 * 3600
# Each stream holds a few blocks of this size in memory.
BLOCK_BYTES = 16 << 20
# Streams wait for each other after every batch, and less long if the parts are small.
PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000 for one object.
_GONE, _FORBIDDEN = (404, 410), (401, 403)
_AZURE = {"abfs", "abfss", "az"}
_SECONDS_FOR_A_COPY, _SECONDS_BETWEEN_LOOKS = 3600, 0.2
_TIMES = ("LastModified", "mtime", "last_modified", "created")


@contextlib.contextmanager
def _asking(url: Any) -> Iterator[None]:
    """Wraps a request to the store.

    Whatever a client raises becomes an OSError, which is never taken for damage.
    """
    try:
        yield
    except MemoryError:
        raise
    except FileNotFoundError as error:
        # Over HTTP, fsspec reports every failure in this way.
        cause = error.__cause__ if is_on_the_web(url) else None
        if cause and getattr(cause, "status", None) not in _GONE:
            raise _failure(cause, url) from error
        reason = "No such file" if is_on_the_web(url) else str(error)
        raise FileNotFoundError(errno.ENOENT, reason, str(url)) from error
    except OSError as error:
        if error.errno is not None:
            raise
        number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        raise OSError(number, str(error), str(url)) from error
    except Exception as error:
        raise _failure(error, url) from error


def _failure(error: BaseException, url: Any) -> OSError:
    if is_on_the_web(url) and (status := getattr(error, "status", None)):
        # The error's own text has the query.
        number = errno.EACCES if status in _FORBIDDEN else errno.EIO
        return OSError(number, f"The server answers {status}", str(url))
    return OSError(errno.EIO, f"{type(error).__name__}: {error}", str(url))


class RemoteStore:
    def __init__(self, folder: Any) -> None:
        """`folder` is a `UPath`."""
        self._folder, self._fs = folder, folder.fs
        self._spool = Spool()
        self._listed: dict[str, Stat] = {}
        self._subfolders: set[str] = set()  # From the last listing.

    def names(self) -> list[str]:
        return sorted(self.stats())

    def stats(self) -> dict[str, Stat]:
        if is_on_the_web(self._folder):
            return {}
        try:
            with _asking(self._folder):
                listed = self._fs.ls(self._folder.path, detail=True)
        except FileNotFoundError:
            return {}
        self._listed = {
            path.rpartition("/")[2]: Stat(info["size"], _time_in(info))
            for info in listed
            if (path := info["name"].strip("/")) != self._folder.path.strip("/")
        }
        self._subfolders = {
            info["name"].strip("/").rpartition("/")[2]
            for info in listed
            if info["type"] == "directory"
        }
        return self._listed

    def has(self, name: str) -> bool:
        with probing(self._folder):
            return bool(_info(self._folder / name))
        return False

    def local_path(self, name: str) -> str | None:
        return None

    def identity(self, name: str) -> Hashable:
        path = posixpath.normpath((self._folder / name).path).strip("/")
        return str(self._fs.protocol), path

    def has_folder(self, name: str) -> bool:
        return bool(RemoteStore(self._folder / name).names())

    def open(self, name: str) -> "_ReadableFile":
        return _ReadableFile(self._folder / name, self)

    def open_some(
        self, names: Sequence[str], already_open: int
    ) -> dict[str, ReadableFile]:
        return open_existing(self, names, streams=MOST_STREAMS)

    def pin(self, names: Iterable[str]) -> dict[str, ReadableFile]:
        return {}

    def worth_copying(self, summarize: Callable[[], str]) -> str:
        return summarize()

    def affordable(self, chores: Sequence[Any]) -> Sequence[Any]:
        return chores[:1]

    def fetch(self, wanted: Iterable[tuple[Any, Range]]) -> None:
        by_file: dict[_ReadableFile, list[Range]] = {}
        for file, part in wanted:
            by_file.setdefault(file, []).append(part)
        blocks = [
            (file, at, min(BLOCK_BYTES, offset + size - at))
            for file, ranges in by_file.items()
            for offset, size in self._spool.missing(file, ranges)
            for at in range(offset, offset + size, BLOCK_BYTES)
        ]

        def download(file: _ReadableFile, offset: int, size: int) -> None:
            if not self._spool.find(file, offset, size) and (
                data := file.download(offset, size)
            ):
                self._spool.put(file, file.size, offset, data)
            meter.advance(size)

        with Meter("Downloading", sum(size for _, _, size in blocks)) as meter:
            jobs = [partial(download, *block) for block in blocks]
            threads.run_queued(jobs, MOST_STREAMS)

    def fetched(self, file: object, offset: int, size: int) -> tuple[int, int] | None:
        return self._spool.find(file, offset, size)

    def forget(self) -> None:
        spool, self._spool = self._spool, Spool()
        spool.close()

    def make(self, *, durable: bool) -> None:
        """Refuses a folder that cannot be written, and makes nothing.

        A bucket has no folders, and `makedirs` would make the bucket itself.
        """
        if is_on_the_web(self._folder):
            raise ArgumentError(f"Cannot save in {self._folder}: HTTP is for reading.")

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _asking(self._folder / name):
            self._fs.rm_file((self._folder / name).path)

    def move(self, names: Sequence[str], folder: str) -> None:
        names = [file for name in names for file in self._files_under(name)]
        for name in names:
            # Not `mv`, which would expand a `*`.
            _copy(self._folder / name, self._folder / folder / name)
        for name in reversed(names):
            self.delete(name)

    def _files_under(self, name: str) -> list[str]:
        """The files in that subfolder at any depth, or else the name itself."""
        if name not in self._subfolders:
            return [name]
        with _asking(self._folder / name):
            found = self._fs.find((self._folder / name).path)
        above = self._folder.path.strip("/")
        return [path.strip("/").removeprefix(above).strip("/") for path in found]

    def sole_writer(self, lock: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def changing(self, name: str) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)

    def is_changing(self, name: str) -> bool:
        return True

    def is_abandoned(self, name: str) -> bool:
        """Whether the file is over a day old.

        By the last listing, so that many such files cost no more requests than one.
        """
        found = self._listed.get(name) or self.stats().get(name)
        return bool(found and time.time() - found.modified > ABANDONED_AFTER_SECONDS)

    @contextlib.contextmanager
    def publishing(self, name: str, version: int) -> Iterator[None]:
        """Leaves a mark until the commit is answered. After a failure, it may yet arrive."""
        mark = self._folder / _mark(name, version)
        with _asking(mark):
            self._fs.pipe_file(mark.path, b"")
        try:
            yield
        except _Unanswered:
            raise
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(mark.name)
            raise
        with contextlib.suppress(OSError):
            marks = [n for n in self._listed if n.startswith(_mark(name, ""))]
            for done in (mark.name, *filter(self.is_abandoned, marks)):
                self.delete(done)

    def may_be_published_again(self, name: str, version: int) -> bool:
        """A mark is there before its data is, and so is in any listing that has that."""
        mark = _mark(name, version)
        return mark in self._listed and not self.is_abandoned(mark) and self.has(mark)

    def streams_for(self, sizes: Sequence[int]) -> int:
        return max(1, min(MOST_STREAMS, len(sizes), sum(sizes) * 4 // BLOCK_BYTES))

    @contextlib.contextmanager
    def draft(self, name: str, *, durable: bool, size: int = 0) -> Iterator["_Draft"]:
        with Meter("Uploading", size) as meter:
            draft = _Draft(self, self._folder, meter, size)
            try:
                yield draft
            finally:
                draft.discard()


class _Unanswered(WriteError):
    """A commit has failed, and may or may not have been carried out."""


def _mark(name: str, version: int | str) -> str:
    return f".{name}.ckptstructs-publishing-{version}"


def _copy(source: Any, target: Any) -> None:
    """Returns once the copy is whole. Azure answers as soon as it has begun one."""
    size = _info(source)["size"]
    with _asking(source):
        try:
            source.fs.cp_file(source.path, target.path)
        except NotImplementedError:  # As in a zonal bucket of GCS.
            with (
                source.fs.open(source.path) as old,
                source.fs.open(target.path, "wb") as new,
            ):
                shutil.copyfileobj(old, new, BLOCK_BYTES)
    deadline = time.monotonic() + _SECONDS_FOR_A_COPY
    while _version_at(target).get("size") != size:
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, "A copy has not ended", str(target))
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _version_at(location: Any) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError):
        return {
            name: value
            for name, value in _info(location).items()
            if name in _VERSION_MARKS
        }
    return {}


def _is_zonal(location: Any) -> bool:
    """Whether it is in a zonal bucket of GCS, where an upload drops the old object at once."""
    look_up = getattr(location.fs, "_is_zonal_bucket", None)
    if look_up is None:
        return False
    from fsspec.asyn import sync

    with _asking(location):
        return bool(
            sync(location.fs.loop, look_up, location.path.strip("/").partition("/")[0])
        )


def _refuse_unsafe_overwrite(location: Any) -> None:
    if _is_zonal(location) and _version_at(location):
        raise ArgumentError(
            f"Cannot replace {location}: in a zonal bucket, a failure would lose both versions. "
            "Save under a new name."
        )


def _info(location: Any) -> dict[str, Any]:
    with _asking(location):
        info: dict[str, Any] = location.fs.info(location.path)
    if info["type"] != "file":
        raise FileNotFoundError(errno.ENOENT, "It is a folder", str(location))
    return info


def _time_in(info: dict[str, Any]) -> float:
    """When a file was written, by any file system's name for that. With none, it counts as new."""
    found = next(filter(None, map(info.get, _TIMES)), time.time())
    return float(found.timestamp() if hasattr(found, "timestamp") else found)


class _ReadableFile:
    def __init__(self, location: Any, store: RemoteStore) -> None:
        self._location, self._store, self._info = location, store, _info(location)
        if self._info["size"] is None:
            raise OSError(
                errno.EIO, "The server does not tell the size of", str(location)
            )
        self.size: int = self._info["size"]
        self._is_unconfirmed = False

    def download(self, offset: int, size: int) -> bytes | None:
        """A range of bytes. None if the server sends only whole files, and has sent this."""
        server: Server | None = getattr(self._location, "server", None)
        if server is None or server.takes_ranges:
            data = self._request(offset, size)
            return data if len(data) == size else data[offset : offset + size]
        with server.turn:
            if self._among_whole_files(offset, size):
                return None
            data = self._request(offset, size)
            if size < self.size:
                server.takes_ranges = len(data) == size
            if len(data) < self.size:
                return data
            server.whole_files.put(self._version(), self.size, 0, data)
            return None

    def _version(self) -> Hashable:
        return str(self._location), *map(self._info.get, _VERSION_MARKS)

    def _among_whole_files(self, offset: int, size: int) -> tuple[int, int] | None:
        server: Server | None = getattr(self._location, "server", None)
        return (
            server.whole_files.find(self._version(), offset, size) if server else None
        )

    def _request(self, offset: int, size: int) -> bytes:
        try:
            with _asking(self._location):
                data: bytes = self._location.fs.cat_file(
                    self._location.path, start=offset, end=offset + size
                )
            if len(data) not in (size, self.size):
                raise OSError(errno.EIO, "A download ended early", str(self._location))
        except OSError as error:
            if self.is_current():
                raise
            raise ReplacedError(
                errno.ENOENT, "Replaced as it was read", str(self._location)
            ) from error
        self._is_unconfirmed = True
        return data

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> bool:
        size = sum(map(len, buffers))
        if not size or offset + size > self.size:
            return not size
        found = self._store.fetched(self, offset, size)
        data = None if found else self.download(offset, size)
        if found := found or (None if data else self._among_whole_files(offset, size)):
            return disk.read_into(found[0], buffers, found[1])
        rest = memoryview(data or b"")
        for buffer in buffers:
            buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]
        return True

    def is_unchanged(self) -> bool:
        """Whether this is still the version. It asks only if something was downloaded meanwhile."""
        if self._is_unconfirmed:
            self._is_unconfirmed = not self.is_current()
        return not self._is_unconfirmed

    def is_current(self) -> bool:
        try:
            info = _info(self._location)
        except FileNotFoundError:
            return False
        return all(info.get(name) == self._info.get(name) for name in _VERSION_MARKS)

    def close(self) -> None:
        pass


# What S3, GCS, Azure, web servers and fsspec's own file systems tell versions apart by.
_VERSION_MARKS = (
    "size",
    "ETag",
    "etag",
    "generation",
    "Last-Modified",
    "created",
    "mtime",
)


class _Draft:
    def __init__(
        self, store: RemoteStore, folder: Any, meter: Meter, size: int
    ) -> None:
        self._store, self._folder, self._meter = store, folder, meter
        self._block = max(PART_BYTES, size // _MOST_PARTS)
        self._files: list[_WritableFile] = []
        self._unwanted: list[str] = []

    def create(self, name: str) -> "_WritableFile":
        self._unwanted.append(name)
        self._files.append(_WritableFile(self._folder / name, self._block, self._meter))
        return self._files[-1]

    @contextlib.contextmanager
    def only_file(self, name: str) -> Iterator["_WritableFile"]:
        location = self._folder / name
        _refuse_unsafe_overwrite(location)
        # Not every file system hides a file that is half written, but a copy is one step.
        # On Azure it is the other way round.
        is_direct = self._folder.protocol in _AZURE or _is_zonal(location)
        first = name if is_direct else f".{name}.ckptstructs-{secrets.token_hex(8)}"
        self._files.append(
            file := _WritableFile(self._folder / first, self._block, self._meter)
        )
        self._unwanted += [] if self._folder.protocol in _AZURE else [first]
        yield file
        file.finish()
        if is_direct:
            self._unwanted = []
        else:
            _copy(self._folder / first, location)

    def hand_over(self) -> None:
        self._unwanted = []

    def adopt(self, names: Sequence[str]) -> None:
        self._unwanted += names
        if absent := names and set(names).difference(self._store.names()):
            raise not_shared_error(min(absent), self._folder)

    def publish(self, name: str, content: bytes) -> None:
        if name.endswith(".index"):
            _refuse_unsafe_overwrite(self._folder / name)
        # A request that fails may still have been carried out, so the files must stay.
        self._unwanted = []
        try:
            with _asking(self._folder / name):
                self._folder.fs.pipe_file((self._folder / name).path, content)
        except OSError as error:
            raise _Unanswered(
                error.errno,
                f"Cannot write {self._folder / name}: {error.strerror}. It is whole, "
                "as it was before or as it was meant to be.",
            ) from error

    def discard(self) -> None:
        """What cannot be deleted now goes with a save on another day."""
        with interrupts.deferred():
            for file in self._files:
                file.abandon()
            with contextlib.suppress(OSError):
                for name in self._unwanted:
                    self._store.delete(name)


class _WritableFile:
    def __init__(self, location: Any, block: int, meter: Meter) -> None:
        self._location, self._meter = location, meter
        with self._explaining_failure():
            self._file = location.fs.open(location.path, "wb", block_size=block)

    def expect(self, size: int) -> None:
        pass

    def append(self, data: memoryview) -> None:
        with self._explaining_failure():
            self._file.write(data)
        self._meter.advance(len(data))

    def finish(self) -> None:
        with self._explaining_failure():
            self._file.close()

    def abandon(self) -> None:
        """Drops the upload, if it is not finished.

        Closing a half-written file would publish it, and so would the collector.
        """
        if not self._file.closed:
            with contextlib.suppress(Exception):
                self._file.discard()
            with contextlib.suppress(AttributeError):
                self._file.closed = True

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            with _asking(self._location):
                yield
        except OSError as error:
            raise write_error(error, self._location.parent) from error
