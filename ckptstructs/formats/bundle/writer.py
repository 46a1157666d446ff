"""Writes tensors to a bundle's data files, one thread for each file."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptstructs import threads
from ckptstructs.formats.bundle import strings
from ckptstructs.formats.bundle.index import Entry
from ckptstructs.formats.bundle.wire import crc, masked
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Spec
from ckptstructs.storage.store import WritableFile

_BUFFER_BYTES = 1 << 20


class Tensor(NamedTuple):
    key: str
    dtype: DType
    array: Array


def text(key: str, content: bytes) -> Tensor:
    return Tensor(key, dtypes.STRING, np.array(content, object))


class ShardWriter:
    """Fills one data file, through a buffer that stays in the processor's cache.

    Checksums are taken from that buffer. So they fit the bytes on disk even if another
    thread or process changes a tensor meanwhile.
    """

    def __init__(self, shard: int, file: WritableFile) -> None:
        self.entries: dict[str, Entry] = {}
        self._shard, self._file = shard, file
        self._buffer = np.empty(_BUFFER_BYTES, "u1")
        self._size = 0

    def write(self, tensors: Sequence[Tensor]) -> None:
        if (size := sum(t.array.size * t.dtype.width for t in tensors)) > _BUFFER_BYTES:
            self._file.expect(size)
        for key, dtype, array in tensors:
            offset = self._size
            if dtype.holds_bytes:
                data, checksum = strings.encode(dtype, array.ravel().tolist())
                self._append(np.frombuffer(data, "u1"))
            else:
                checksum = masked(self._append(dtypes.bytes_of(array)))
            self.entries[key] = Entry(
                Spec(dtype, array.shape),
                self._shard,
                offset,
                self._size - offset,
                checksum,
            )

    def _append(self, data: Array) -> int:
        """Returns the checksum."""
        checksum = done = 0
        while done < len(data):
            filled = self._size % _BUFFER_BYTES
            part = self._buffer[filled : filled + len(data) - done]
            part[:] = data[done : (done := done + len(part))]
            checksum = crc(part.data, checksum)
            self._size += len(part)
            if self._size % _BUFFER_BYTES == 0:
                self._file.append(self._buffer.data)
        return checksum

    def finish(self) -> None:
        self._file.append(self._buffer.data[: self._size % _BUFFER_BYTES])
        self._file.finish()


def write_together(writers: Sequence[ShardWriter], tensors: Sequence[Tensor]) -> None:
    sizes = [tensor.array.nbytes for tensor in tensors]
    shares = threads.share_out(tensors, sizes, len(writers))
    threads.run(partial(w.write, s) for w, s in zip(writers, shares, strict=True) if s)
