"""What other writers' files have in common: tensors with no checksums of their own."""

import contextlib
import errno
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ckptstructs import threads
from ckptstructs.errors import CheckpointError, CorruptCheckpointError, ReplacedError
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import check_count
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location
from ckptstructs.storage.store import ReadableFile, first_bytes, is_on_the_web
from ckptstructs.storage.stream import Stream

MOST_TEXT_BYTES = 100 << 20
# No real data shrinks further under deflate, so a larger claim is a damaged one.
MOST_COMPRESSION = 1100
# What a library raises for bytes that make no sense to it.
_NONSENSE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zlib.error,
)


class Extent(NamedTuple):
    """Where a tensor's values lie in a file, just as they do in memory."""

    file: ReadableFile
    offset: int


# Any other tensor comes with the function that reads it.
Source = Extent | Callable[[], Array]


class ForeignFile(WeightsFile):
    """A format adds its tensors, and draws the graph."""

    has_checksums = False

    def __init__(self, location: Location) -> None:
        self.name, self.location = str(location), location
        self.tensors: dict[str, Spec] = {}
        self.descriptions: set[str] = set()
        self.store = locations.store_of(location)
        self.resources = contextlib.ExitStack()
        self._sources: dict[str, Source] = {}
        self._streams: list[Stream] = []
        self._shards: list[str] = []
        self.resources.callback(self.store.forget)
        try:
            self._list_tensors()
        except BaseException:
            self.close()
            raise
        sizes = [stream.size for stream in self._streams]
        self.fingerprint = zlib.crc32(repr([sizes, list(self.tensors)]).encode())

    def _list_tensors(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.resources.close()

    def open(self, name: str) -> Stream:
        """Opens this file, or one beside it, until `close`."""
        file = self.store.open(name)
        self.resources.callback(file.close)
        return self.watched(Stream(file))

    def watched(self, stream: Stream) -> Stream:
        self._streams.append(stream)
        return stream

    def add(self, key: str, spec: Spec, source: Source) -> None:
        if key in self.tensors:
            raise self.damaged(f"it has {paths.printable(key)} twice")
        check_count(len(self.tensors))
        self.tensors[key], self._sources[key] = spec, source

    @contextlib.contextmanager
    def parsing(self, what: str, *others: type[Exception]) -> Iterator[None]:
        """Reports what a library raises as damage, unless the storage failed under it."""
        damage: tuple[type[Exception], ...] = (*_NONSENSE, *others)
        try:
            yield
        except CheckpointError:
            raise
        except damage as error:
            for stream in self._streams:
                failure, stream.failure = stream.failure, None
                if failure:
                    raise failure from None
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # The system lacks something. A library gives no such number.
            raise self.damaged(f"{what} cannot be read ({error})") from None

    def shards(self) -> dict[str, list[str]]:
        """Reads this file as an index. Returns what it lists, by the file that has it."""
        stream, found = self.open(self.location.name), dict[str, list[str]]()
        with self.parsing("its list of shards"):
            for key, names in self.json_in(stream, stream.size)["weight_map"].items():
                for name in [names] if isinstance(names, str) else names:
                    found.setdefault(name, []).append(key)
            for name in found:
                if {"/", "\\", "\0"} & set(name):
                    raise self.link_error(name)
        for name in found:
            if not (name and self.store.has(name)):
                if is_on_the_web(self.location):
                    first_bytes(self.store, name)  # Raises if the server refuses it.
                raise self.damaged(f"its shard {paths.printable(name)} is missing")
        self._shards = list(found)
        return found

    def json_in(self, source: Any, size: int) -> Any:
        if size > MOST_TEXT_BYTES:
            raise CheckpointError(
                f"{self.name} describes itself in over {MOST_TEXT_BYTES:,} bytes, which "
                "is the limit."
            )
        return json.loads(source.read(size))

    def link_error(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} has a link to data that lies elsewhere, which we do not "
            f"follow: {paths.printable(what)}."
        )

    def check_sizes(self, keys: Sequence[str]) -> None:
        for key in keys:
            at = self._sources[key]
            if isinstance(at, Extent) and (
                at.offset + self.tensors[key].size > at.file.size
            ):
                raise self._cut_short(key)

    def _cut_short(self, key: str) -> CorruptCheckpointError:
        return self.damaged(f"it ends before {paths.printable(key)} does")

    def check(self, keys: Sequence[str]) -> None:
        """Reads the tensors, and keeps none.

        With no checksums, this only finds out that the tensors can be read.
        """
        self.check_sizes(keys)
        wanted = []
        for key in keys:
            if isinstance(at := self._sources[key], Extent):
                wanted.append((at.file, (at.offset, self.tensors[key].size)))
            else:
                self._decoded(key, at)
        self.store.fetch(wanted)
        self._check_version()

    def _check_version(self) -> None:
        """Raises if the file has changed since it was opened.

        With no checksums, nothing else would show parts of two versions.
        """
        if not all(file.is_unchanged() for file in {s.file for s in self._streams}):
            raise ReplacedError(errno.ENOENT, "Replaced as it was read", self.name)

    def _decoded(self, key: str, read: Callable[[], Array]) -> Array:
        with self.parsing(paths.printable(key)):
            return read()

    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        plain = []
        for key, array in zip(keys, arrays, strict=True):
            if not isinstance(at := self._sources[key], Extent):
                array[...] = self._decoded(key, at)
            elif array.size:
                plain.append((key, at, dtypes.bytes_of(array).data))

        def read(share: Sequence[tuple[str, Extent, memoryview]]) -> None:
            for key, at, buffer in share:
                if not at.file.read_into([buffer], at.offset):
                    raise self._cut_short(key)

        threads.run_in_shares(read, plain, [len(buffer) for _, _, buffer in plain])
        self._check_version()

    def files(self) -> list[str]:
        return [self.location.name, *self._shards]

    def size_of(self, key: str) -> int:
        if not self.tensors[key].dtype.holds_bytes:
            return self.tensors[key].size
        return sum(map(len, self.read(key).flat))

    def read_text(self, key: str) -> bytes:
        return bytes(self.read(key).item())
