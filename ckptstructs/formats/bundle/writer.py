"""Writes tensors to a bundle's data files, one thread for each file."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptstructs import threads
from ckptstructs.formats.bundle import strings
from ckptstructs.formats.bundle.index import Written
from ckptstructs.formats.bundle.wire import crc, masked
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Shape
from ckptstructs.graph.regions import Region
from ckptstructs.storage.store import WritableFile

_BUFFER_BYTES = 1 << 20
_SMALL_BYTES = 16 << 10


class Tensor(NamedTuple):
    """A tensor to write. For a slice, `part` is its region and the shape of the whole."""

    key: str
    dtype: DType
    array: Array
    part: tuple[Region, Shape] | None = None


def text(key: str, content: bytes) -> Tensor:
    return Tensor(key, dtypes.STRING, np.array(content, object))


class ShardWriter:
    """Fills one data file, through a buffer that stays in the processor's cache.

    Checksums are taken from that buffer. So they fit the bytes on disk even if another
    thread or process changes a tensor meanwhile.
    """

    def __init__(self, shard: int, file: WritableFile) -> None:
        self.written: list[Written] = []
        self._shard, self._file = shard, file
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._size = 0

    def write(self, tensors: Sequence[Tensor]) -> None:
        if (size := sum(t.array.size * t.dtype.width for t in tensors)) > _BUFFER_BYTES:
            self._file.expect(size)
        for key, dtype, array, part in tensors:
            offset, filled = self._size, self._size % _BUFFER_BYTES
            if dtype.holds_bytes:
                data, checksum = strings.encode(dtype, array.ravel().tolist())
                self._append(np.frombuffer(data, "u1"))
            elif array.nbytes < min(_SMALL_BYTES, _BUFFER_BYTES - filled):
                data = array.tobytes()  # Cheaper than making views.
                self._buffer[filled : filled + len(data)] = data
                self._size += len(data)
                checksum = masked(crc(data))
            else:
                checksum = masked(self._append(dtypes.bytes_of(array)))
            size = self._size - offset
            self.written.append(
                (key, dtype, array.shape, self._shard, offset, size, checksum, part)
            )

    def _append(self, data: Array) -> int:
        """Returns the checksum."""
        checksum = done = 0
        while done < len(data):
            filled = self._size % _BUFFER_BYTES
            part = self._buffer[filled : filled + len(data) - done]
            # NumPy lets other threads run while it copies.
            np.asarray(part)[:] = data[done : (done := done + len(part))]
            checksum = crc(part, checksum)
            self._size += len(part)
            if self._size % _BUFFER_BYTES == 0:
                self._file.append(self._buffer)
        return checksum

    def finish(self) -> None:
        self._file.append(self._buffer[: self._size % _BUFFER_BYTES])
        self._file.finish()


def write_together(writers: Sequence[ShardWriter], tensors: Sequence[Tensor]) -> None:
    sizes = [tensor.array.nbytes for tensor in tensors]
    shares = threads.share_out(tensors, sizes, len(writers))
    threads.run(partial(w.write, s) for w, s in zip(writers, shares, strict=True) if s)
