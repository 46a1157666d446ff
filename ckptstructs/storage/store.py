"""What a format asks of the place where its files are kept."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol


class ReadableFile(Protocol):
    """One version of a file. It stays readable if the file is replaced or deleted."""

    size: int

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> bool:
        """Fills the buffers in turn. Returns False if the file ends first."""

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
    """Files that nobody sees until they are published. Left unpublished, they go."""

    def create(self, name: str) -> WritableFile: ...

    def publish(self) -> None:
        """Puts each file in place at once, and the last one only after all the others."""


class Store(Protocol):
    """One folder of files."""

    def names(self) -> list[str]: ...

    def open(self, name: str) -> ReadableFile:
        """Raises FileNotFoundError if there is no such file."""

    def delete(self, name: str) -> None:
        """Deletes the file, if there is one."""

    def move(self, names: Sequence[str], folder: str) -> None:
        """Moves the files, in this order, to a subfolder, which it makes."""

    def changing(self, name: str) -> AbstractContextManager[None]:
        """Keeps out others who would change the files that go by `name`."""

    def is_changing(self, name: str) -> bool:
        """Whether a change is under way, or was when its process died."""

    def draft(self, name: str, *, durable: bool) -> AbstractContextManager[Draft]:
        """Starts new files. Call it inside `changing(name)`."""
