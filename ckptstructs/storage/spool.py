"""Keeps downloaded bytes in a temporary file, so that a second pass needs no download."""

import bisect
import contextlib
import tempfile
import threading
from collections.abc import Hashable, Iterable, Iterator

from ckptstructs.storage import disk
from ckptstructs.storage.store import Range

# Fetching so many bytes that nobody wants is quicker than another request.
_GAP_BYTES = 256 << 10


class Spool:
    """One sparse file, in which each remote file has a stretch of its own size."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closing = contextlib.ExitStack()
        self._descriptor: int | None = None
        self._bases: dict[Hashable, int] = {}
        self._end = 0
        # For each file, where the runs that are here start and end, in turn.
        self._edges: dict[Hashable, list[int]] = {}

    def missing(self, file: Hashable, ranges: Iterable[Range]) -> Iterator[Range]:
        """What to download, so that all of `ranges` is here."""
        joined: list[list[int]] = []
        for offset, size in sorted(r for r in ranges if r[1]):
            if joined and offset <= joined[-1][1] + _GAP_BYTES:
                joined[-1][1] = max(joined[-1][1], offset + size)
            else:
                joined.append([offset, offset + size])
        edges = self._edges.get(file, [])
        for start, end in joined:
            first = bisect.bisect_right(edges, start)
            last = bisect.bisect_left(edges, end)
            cuts = edges[first:last]
            # At an even place among the edges, a position lies outside every run.
            if first % 2 == 0:
                cuts.insert(0, start)
            if last % 2 == 0:
                cuts.append(end)
            yield from ((a, b - a) for a, b in zip(cuts[::2], cuts[1::2], strict=True))

    def put(self, file: Hashable, size: int, offset: int, data: bytes) -> None:
        """Keeps bytes that were downloaded. `size` is that of the whole file."""
        try:
            with self._lock:
                if self._descriptor is None:
                    made = self._closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                    self._descriptor = made.fileno()
                if file not in self._bases:
                    self._bases[file], self._end = self._end, self._end + size
            disk.write_at(
                self._descriptor, memoryview(data), self._bases[file] + offset
            )
        except OSError as error:
            raise disk.no_room_error(error, "a download") from error
        with self._lock:
            edges, end = self._edges.setdefault(file, []), offset + len(data)
            first = bisect.bisect_left(edges, offset)
            last = bisect.bisect_right(edges, end)
            ends = ((first, offset), (last, end))
            edges[first:last] = [at for index, at in ends if index % 2 == 0]

    def find(self, file: Hashable, offset: int, size: int) -> tuple[int, int] | None:
        """The descriptor and the position to read these bytes at, if they are here."""
        if self._descriptor is None or file not in self._edges:
            return None
        is_here = not any(self.missing(file, [(offset, size)]))
        return (self._descriptor, self._bases[file] + offset) if is_here else None

    def close(self) -> None:
        self._closing.close()
