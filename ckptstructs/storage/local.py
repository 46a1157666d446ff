"""A folder on a local or mounted file system, as a store.

Publishing is by rename. A draft's files are written in a hidden folder and moved into
place in order, so the last rename is the commit. Writers take turns by a lock file.
Readers take no lock: a file that is open stays readable when it is replaced.
"""

import contextlib
import errno
import itertools
import os
import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from ckptstructs import interrupts, threads
from ckptstructs.errors import ReplacedError
from ckptstructs.storage import disk, locks, windows
from ckptstructs.storage.store import (
    Range,
    ReadableFile,
    Stat,
    not_shared_error,
    open_existing,
    write_error,
)

_FLUSH_BYTES = 8 << 20
# A process may have only so many files open. Further ones are opened for each read.
_MOST_HELD_OPEN = 256
_MOST_BYTES_OF_A_COPY = 1 << 20


class LocalStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._folder))
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and self._folder.is_dir():
                raise
            return []

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file()

    def has_folder(self, name: str) -> bool:
        return (self._folder / name).is_dir()

    def stats(self) -> dict[str, Stat]:
        found = {}
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):
                stat = (self._folder / name).stat()
                found[name] = Stat(stat.st_size, stat.st_mtime)
        return found

    def open_some(
        self, names: Sequence[str], already_open: int
    ) -> dict[str, ReadableFile]:
        return open_existing(
            self, names[: max(0, _MOST_HELD_OPEN - already_open)], streams=1
        )

    def pin(self, names: Iterable[str]) -> dict[str, ReadableFile]:
        listed = list(itertools.islice(names, _MOST_HELD_OPEN + 1))
        return {} if listed[_MOST_HELD_OPEN:] else self.open_some(listed, 0)

    def fetch(self, wanted: Iterable[tuple[ReadableFile, Range]]) -> None:
        pass

    def worth_copying(self, summarize: Callable[[], str]) -> str:
        return ""

    def affordable(self, chores: Sequence[Any]) -> Sequence[Any]:
        return chores

    def forget(self) -> None:
        pass

    def make(self, *, durable: bool) -> None:
        disk.make_folder(self._folder, durable=durable)

    def open(self, name: str) -> ReadableFile:
        path = self._folder / name
        if not windows.IS_WINDOWS:
            with _stale_as_replaced(path):
                return OpenFile(open(path, "rb", buffering=0), path)
        file = OpenFile(windows.open_to_read(path), path)
        if name.endswith(".index") or file.size <= _MOST_BYTES_OF_A_COPY:
            with contextlib.closing(file):
                return _Copy(file, path)
        return file

    def local_path(self, name: str) -> str | None:
        return None if windows.IS_WINDOWS else str(self._folder / name)

    def identity(self, name: str) -> Hashable:
        stat = (self._folder / name).stat()
        return stat.st_dev, stat.st_ino or (self._folder / name).resolve()

    def delete(self, name: str) -> None:
        if windows.IS_WINDOWS:
            windows.delete(self._folder / name)
        else:
            (self._folder / name).unlink(missing_ok=True)

    def move(self, names: Sequence[str], folder: str) -> None:
        target = self._folder / folder
        for name in names:
            disk.make_folder(target, durable=True)
            windows.patiently(partial(os.rename, self._folder / name, target / name))
            disk.flush_path(target, self._folder)

    def _scratch(self, name: str, purpose: str) -> Path:
        return self._folder / f".{name}.ckptstructs-{purpose}"

    def sole_writer(self, lock: str) -> contextlib.AbstractContextManager[None]:
        return locks.sole_writer(self._folder / lock)

    @contextlib.contextmanager
    def changing(self, name: str) -> Iterator[bool]:
        with locks.sole_writer(self._scratch(name, "lock")):
            # A crashed save may have left this.
            shutil.rmtree(self._scratch(name, "staging"), ignore_errors=True)
            try:
                yield True
            except PermissionError:
                # Another program holds a file. This says that the change is not over.
                with contextlib.suppress(OSError):
                    if windows.IS_WINDOWS:
                        self._scratch(name, "staging").mkdir()
                raise

    def is_changing(self, name: str) -> bool:
        return any(self._scratch(name, p).exists() for p in ("lock", "staging"))

    def is_abandoned(self, name: str) -> bool:
        return True

    def publishing(
        self, name: str, version: int
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def may_be_published_again(self, name: str, version: int) -> bool:
        return False

    def streams_for(self, sizes: Sequence[int]) -> int:
        return threads.worth_starting(sizes)

    @contextlib.contextmanager
    def draft(self, name: str, *, durable: bool, size: int = 0) -> Iterator["_Draft"]:
        draft = _Draft(self._scratch(name, "staging"), durable)
        try:
            draft.staging.mkdir(exist_ok=True)  # All processes of a save share it.
            yield draft
        finally:
            draft.discard()


@contextlib.contextmanager
def _stale_as_replaced(path: Path) -> Iterator[None]:
    """NFS and gcsfuse do not keep an open file that another host deletes."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        message = "Replaced or deleted as it was read"
        raise ReplacedError(errno.ENOENT, message, str(path)) from error


class OpenFile:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self.stat = os.fstat(file.fileno())
        self.size = self.stat.st_size

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> bool:
        with _stale_as_replaced(self._path):
            return disk.read_into(self._file.fileno(), buffers, offset)

    def is_unchanged(self) -> bool:
        with _stale_as_replaced(self._path):
            return _version(os.fstat(self._file.fileno())) == _version(self.stat)

    def is_current(self) -> bool:
        return locks.is_at(self._file.fileno(), self._path)

    def close(self) -> None:
        self._file.close()


def _version(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


class _Copy:
    """A file's bytes in memory, so that a writer can replace the file."""

    def __init__(self, file: OpenFile, path: Path) -> None:
        self.size, self._stat, self._path = file.size, file.stat, path
        self._bytes = memoryview(bytearray(file.size))
        self._is_whole = file.read_into([self._bytes], 0) and file.is_unchanged()

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> bool:
        for buffer in buffers:
            if buffer and offset + len(buffer) > self.size:
                return False
            buffer[:] = self._bytes[offset : offset + len(buffer)]
            offset += len(buffer)
        return True

    def is_unchanged(self) -> bool:
        return self._is_whole

    def is_current(self) -> bool:
        try:
            stat = windows.patiently(self._path.stat)
        except FileNotFoundError:
            return False
        return os.path.samestat(stat, self._stat) and _version(stat) == _version(
            self._stat
        )

    def close(self) -> None:
        pass


class _Draft:
    def __init__(self, staging: Path, durable: bool) -> None:
        self.staging, self._folder, self._durable = staging, staging.parent, durable
        self._files: list[_WritableFile] = []
        self._names: list[str] = []
        self._last: str | None = None
        self._is_handed_over = False

    def create(self, name: str) -> "_WritableFile":
        self._files.append(_WritableFile(self.staging / name, self._durable))
        self._names.append(name)
        return self._files[-1]

    @contextlib.contextmanager
    def only_file(self, name: str) -> Iterator["_WritableFile"]:
        yield (file := self.create(name))
        file.finish()
        self._move([name])

    def hand_over(self) -> None:
        self._is_handed_over = True

    def adopt(self, names: Sequence[str]) -> None:
        for name in names:
            if not (self.staging / name).exists():
                raise not_shared_error(name, self._folder)
        self._names += names

    def publish(self, name: str, content: bytes) -> None:
        others, file = self._names.copy(), self.create(name)
        file.append(memoryview(content))
        file.finish()
        self._last = name
        for names in filter(None, (others, [name])):
            self._move(names)

    def _move(self, names: Sequence[str]) -> None:
        for name in names:
            windows.patiently(
                partial(os.replace, self.staging / name, self._folder / name)
            )
        if self._durable:
            disk.flush_path(self._folder, self._folder)

    def discard(self) -> None:
        """Deletes the files, also those already moved, unless the last one was."""
        if self._is_handed_over:
            return
        with interrupts.deferred():
            for file in self._files:
                file.abandon()
            if self._last and (self.staging / self._last).exists():
                for name in self._names:
                    if not (self.staging / name).exists():
                        (self._folder / name).unlink(missing_ok=True)
            shutil.rmtree(self.staging, ignore_errors=True)


class _WritableFile:
    def __init__(self, path: Path, durable: bool) -> None:
        self._folder, self._durable = path.parent.parent, durable
        self._size = self._flushed = 0
        with self._explaining_failure():
            self._file = open(path, "xb", buffering=0)  # noqa: SIM115

    def expect(self, size: int) -> None:
        disk.reserve(self._file.fileno(), self._size, size)

    def append(self, data: memoryview) -> None:
        self._size += len(data)
        with self._explaining_failure():
            while data:
                data = data[os.write(self._file.fileno(), data[: disk.MOST_BYTES]) :]
        if self._durable and (new := self._size - self._flushed) >= _FLUSH_BYTES:
            disk.start_flushing(self._file.fileno(), self._flushed, new)
            self._flushed = self._size

    def finish(self) -> None:
        with self._explaining_failure():
            if self._durable:
                disk.flush(self._file.fileno(), self._folder)
            self._file.close()  # Network file systems report a full disk here.

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(error, self._folder) from error
