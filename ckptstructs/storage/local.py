"""A folder on a local or mounted file system, as a store.

Publishing is by rename. A draft's files are written in a hidden folder and moved into
place in order, so the last rename is the commit. Writers take turns by a lock file.
Readers take no lock: a file that is open stays readable when it is replaced.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckptstructs import interrupts
from ckptstructs.errors import WriteError
from ckptstructs.storage import disk, locks

_MOST_BUFFERS = 1024  # That one system call takes.
_FLUSH_BYTES = 8 << 20


class LocalStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self, name: str) -> "_ReadableFile":
        return _ReadableFile(self._folder / name)

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def move(self, names: Sequence[str], folder: str) -> None:
        target = self._folder / folder
        for name in names:
            disk.make_folder(target, durable=True)
            os.rename(self._folder / name, target / name)
            disk.flush_path(target, self._folder)

    def _scratch(self, name: str, purpose: str) -> Path:
        return self._folder / f".{name}.ckptstructs-{purpose}"

    @contextlib.contextmanager
    def changing(self, name: str) -> Iterator[None]:
        with locks.sole_writer(self._scratch(name, "lock")):
            # A crashed save may have left this.
            shutil.rmtree(self._scratch(name, "staging"), ignore_errors=True)
            yield

    def is_changing(self, name: str) -> bool:
        return any(self._scratch(name, p).exists() for p in ("lock", "staging"))

    @contextlib.contextmanager
    def draft(self, name: str, *, durable: bool) -> Iterator["_Draft"]:
        draft = _Draft(self._scratch(name, "staging"), durable)
        try:
            draft.staging.mkdir()
            yield draft
        finally:
            draft.discard()


class _ReadableFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> bool:
        pending = [buffer for buffer in buffers if buffer]
        while pending:
            count = os.preadv(self._file.fileno(), pending[:_MOST_BUFFERS], offset)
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

    def is_current(self) -> bool:
        return locks.is_at(self._file.fileno(), self._path)

    def close(self) -> None:
        self._file.close()


class _Draft:
    def __init__(self, staging: Path, durable: bool) -> None:
        self.staging, self._folder, self._durable = staging, staging.parent, durable
        self._files: dict[str, _WritableFile] = {}

    def create(self, name: str) -> "_WritableFile":
        self._files[name] = _WritableFile(self.staging / name, self._durable)
        return self._files[name]

    def publish(self) -> None:
        *others, last = self._files
        for names in (others, [last]):
            for name in names:
                os.replace(self.staging / name, self._folder / name)
            if self._durable:
                disk.flush_path(self._folder, self._folder)

    def discard(self) -> None:
        """Deletes the files, also those already moved, unless the last one was."""
        with interrupts.held():
            names = list(self._files)
            is_unpublished = bool(names) and (self.staging / names[-1]).exists()
            for name, file in self._files.items():
                file.abandon()
                if is_unpublished and not (self.staging / name).exists():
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
                data = data[os.write(self._file.fileno(), data) :]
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
            raise WriteError(
                error.errno,
                f"Cannot write a checkpoint in {self._folder}: "
                f"{error.strerror or error}. What was there before is unchanged.",
            ) from error
