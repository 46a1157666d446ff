"""What a format asks of the folder or bucket where its files are kept."""

import contextlib
import errno
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from ckptstructs import threads
from ckptstructs.errors import ReplacedError, WriteError

# An offset and a size.
Range = tuple[int, int]
_Chore = TypeVar("_Chore")
_Result = TypeVar("_Result")
_MOST_TRIES = 50


class Stat(NamedTuple):
    size: int
    modified: float  # In seconds since 1970.


class ReadableFile(Protocol):
    """One version of a file. If that is taken away, a read works or raises ReplacedError."""

    size: int

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> bool:
        """Fills the buffers in turn. Returns False if the file ends first."""

    def is_unchanged(self) -> bool:
        """Whether all that it has read is of one version, as far as the store tells."""

    def is_current(self) -> bool:
        """Whether its name still leads to this version."""

    def close(self) -> None: ...


class WritableFile(Protocol):
    def expect(self, size: int) -> None:
        """Says that so many more bytes will follow. It is only a hint."""

    def append(self, data: memoryview) -> None: ...

    def finish(self) -> None:
        """Ends the file. In a durable draft, waits until it would survive a power cut."""


class Draft(Protocol):
    """Files that nothing refers to yet. Unless they are published or handed over, they go."""

    def create(self, name: str) -> WritableFile: ...

    def only_file(self, name: str) -> AbstractContextManager[WritableFile]:
        """A file of any size, which takes its place all at once when it is complete."""

    def hand_over(self) -> None:
        """Leaves its finished files to the draft of the process that will publish."""

    def adopt(self, names: Sequence[str]) -> None:
        """Takes on files that were handed over. Raises WriteError if one is not there."""

    def publish(self, name: str, content: bytes) -> None:
        """Puts its files in place, and then, all at once, one more with this content."""


class Store(Protocol):
    """One folder of files."""

    def names(self) -> list[str]: ...

    def has(self, name: str) -> bool:
        """Whether there is a file of that name."""

    def has_folder(self, name: str) -> bool:
        """Whether there is a subfolder of that name."""

    def stats(self) -> dict[str, Stat]:
        """The size and time of each of its files."""

    def open(self, name: str) -> ReadableFile:
        """Raises FileNotFoundError if there is no such file."""

    def local_path(self, name: str) -> str | None:
        """A path for a library that maps the file, where that keeps out no writer."""

    def identity(self, name: str) -> Hashable:
        """A key that is equal for all the ways to spell, or link to, one file that is there."""

    def open_some(
        self, names: Sequence[str], already_open: int
    ) -> dict[str, ReadableFile]:
        """Opens those that exist, or as many as it can beside those `already_open`."""

    def pin(self, names: Iterable[str]) -> dict[str, ReadableFile]:
        """Opens all that exist if that keeps them readable once replaced, or else none."""

    def fetch(self, wanted: Iterable[tuple[ReadableFile, Range]]) -> None:
        """Brings these bytes near, so that reading them, however often, needs no request.

        A store whose bytes are near already does not look at `wanted`.
        """

    def worth_copying(self, summarize: Callable[[], str]) -> str:
        """A summary of many files, or "" if reading each of them costs no request."""

    def affordable(self, chores: Sequence[_Chore]) -> Sequence[_Chore]:
        """Picks the chores, of a few requests each, that one save should take on."""

    def forget(self) -> None:
        """Drops all that was fetched."""

    def make(self, *, durable: bool) -> None:
        """Makes the folder, before anything in it is changed."""

    def delete(self, name: str) -> None:
        """Deletes the file, if there is one."""

    def move(self, names: Sequence[str], folder: str) -> None:
        """Moves files or folders that it has listed, in this order, to a subfolder."""

    def sole_writer(self, lock: str) -> AbstractContextManager[None]:
        """Keeps out others who ask for this lock, if the store has locks."""

    def changing(self, name: str) -> AbstractContextManager[bool]:
        """Locks the files that go by `name`, and clears a crashed draft of theirs.

        It gives whether other writers are really kept out.
        """

    def is_changing(self, name: str) -> bool:
        """Whether a change may be under way, or was when its process died."""

    def is_abandoned(self, name: str) -> bool:
        """Inside `changing`: whether a file that nothing refers to is no live writer's."""

    def publishing(self, name: str, version: int) -> AbstractContextManager[None]:
        """Wraps the draft that publishes one version of the files that go by `name`."""

    def may_be_published_again(self, name: str, version: int) -> bool:
        """Whether its writer may yet repeat its commit, as a client does that got no answer."""

    def streams_for(self, sizes: Sequence[int]) -> int:
        """How many files to write tensors of these sizes to, at once."""

    def draft(
        self, name: str, *, durable: bool, size: int = 0
    ) -> AbstractContextManager[Draft]:
        """Starts files of about `size` in all, while some process is `changing(name)`."""


MOST_STREAMS = 8
_UNCHANGED = "What was there before is unchanged."


def first_bytes(store: Store, name: str) -> bytes:
    """A file's first few bytes, or none if it is not there."""
    with (
        contextlib.suppress(FileNotFoundError),
        contextlib.closing(store.open(name)) as file,
    ):
        start = bytearray(min(32, file.size))
        file.read_into([memoryview(start)], 0)
        return bytes(start)
    return b""


def open_existing(
    store: Store, names: Sequence[str], *, streams: int
) -> dict[str, ReadableFile]:
    """Opens those of these files that exist, so many at a time."""
    found: dict[str, ReadableFile] = {}

    def open_one(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            found[name] = store.open(name)

    try:
        threads.run_queued([partial(open_one, name) for name in names], streams)
    except BaseException:
        for file in found.values():
            file.close()
        raise
    return found


def read_whole(store: Store, name: str) -> bytes:
    """The content of one version of a small file."""
    while True:
        with (
            contextlib.closing(store.open(name)) as file,
            contextlib.suppress(ReplacedError),
        ):
            content = bytearray(file.size)
            file.read_into([memoryview(content)], 0)
            if file.is_unchanged():
                return bytes(content)


def write_error(error: OSError, folder: object) -> WriteError:
    return WriteError(
        error.errno or errno.EIO,
        f"Cannot write a checkpoint in {folder}: {error.strerror or error}. {_UNCHANGED}",
    )


def cause_of(error: OSError) -> str:
    """The error's text, for a caller that has changed something before it."""
    return (error.strerror or str(error)).removesuffix(_UNCHANGED).rstrip(". ")


def not_shared_error(name: str, folder: object) -> WriteError:
    reason = (
        f"another process wrote {name}, but it is not there. All must share the folder"
    )
    return write_error(OSError(errno.ENOENT, reason), folder)


def is_on_the_web(location: object) -> bool:
    """Whether this is an HTTP URL, where files can be neither listed nor written."""
    return getattr(location, "protocol", "") in ("http", "https")


def retried(read: Callable[[], _Result]) -> _Result:
    """Calls `read`, and again while the file is replaced under it.

    A bucket cannot hold a file open, so a reader starts again if a writer overtakes it.
    """
    for _ in range(_MOST_TRIES):
        try:
            return read()
        except ReplacedError as error:
            reason, name = error.strerror or error, error.filename
    # Not a FileNotFoundError, which a caller would take for a reason to start over.
    raise OSError(errno.EBUSY, f"{reason}, in each of {_MOST_TRIES} tries", name)


def probing(location: object) -> AbstractContextManager[None]:
    """Wraps a try at a file that may well be absent. A server may refuse to say that it is."""
    absences = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
    return contextlib.suppress(*absences, *[PermissionError] * is_on_the_web(location))
