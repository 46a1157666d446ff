"""A stored file as the file object that libraries expect."""

import io
from typing import Any

from ckptstructs.storage.store import ReadableFile


class Stream(io.RawIOBase):
    """The `size` bytes of `file` from `start` on.

    Attributes:
        failure: What a read last raised. A library may report that as damage.
    """

    def __init__(self, file: ReadableFile, start: int = 0, size: int | None = None):
        self.file, self.start = file, start
        self.size = file.size - start if size is None else size
        self.failure: BaseException | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            raise OSError("A position lies before the start of the file.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        try:
            if not (
                wanted and self.file.read_into([wanted], self.start + self._position)
            ):
                return 0
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(wanted)
        return len(wanted)
