"""The files of a bundle: their names, and opening one whole version of them."""

import contextlib
import errno
import re
from collections.abc import Iterable, Iterator

from ckptstructs.formats.bundle import index, table
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.storage.store import ReadableFile, Store

DATA_SUFFIX = r"\.data-\d{5}-of-(\d{5})"
# A process may have only so many files open. Further shards are opened as they are read.
_MOST_HELD_OPEN = 256


def index_name(name: str) -> str:
    return f"{name}.index"


def data_name(name: str, shard: int, count: int) -> str:
    return f"{name}.data-{shard:05}-of-{count:05}"


def data_names(names: Iterable[str], name: str) -> dict[int, list[str]]:
    """The data files among `names` that go by `name`, by the number of shards in their names."""
    pattern = re.compile(re.escape(name) + DATA_SUFFIX)
    found: dict[int, list[str]] = {}
    for match in filter(None, map(pattern.fullmatch, names)):
        found.setdefault(int(match[1]), []).append(match[0])
    return found


def read_index(file: ReadableFile) -> bytes:
    table.check_size(file.size)
    content = bytearray(file.size)
    if not file.read_into([memoryview(content)], 0):
        raise Malformed("it is cut short")
    return bytes(content)


class Version:
    """An index and the data files that belong to it, held open.

    It takes no lock. A writer touches a version's data only after it has replaced the
    index. So if the index is still in place once the data is open, they belong together.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        while True:
            with contextlib.ExitStack() as opened:
                self._open(opened)
                if self._index_file.is_current():
                    self.close = opened.pop_all().close
                    return

    def _open(self, opened: contextlib.ExitStack) -> None:
        self._index_file = self._store.open(index_name(self._name))
        opened.callback(self._index_file.close)
        self.index = read_index(self._index_file)
        self.header = index.header(self.index)
        self._held: dict[int, ReadableFile] = {}
        for shard in range(min(self.header.shards, _MOST_HELD_OPEN)):
            # Not every shard has to exist. That is damage only if a tensor is in it.
            with contextlib.suppress(FileNotFoundError):
                self._held[shard] = self._store.open(self.name_of(shard))
                opened.callback(self._held[shard].close)

    def name_of(self, shard: int) -> str:
        return data_name(self._name, shard, self.header.shards)

    @contextlib.contextmanager
    def shard(self, shard: int) -> Iterator[ReadableFile]:
        with contextlib.ExitStack() as opened:
            file = self._held.get(shard)
            if file is None and _MOST_HELD_OPEN <= shard < self.header.shards:
                with contextlib.suppress(FileNotFoundError):
                    file = self._store.open(self.name_of(shard))
                    opened.callback(file.close)
                if not self._index_file.is_current():
                    message = "The checkpoint was replaced while it was being read"
                    raise OSError(errno.ESTALE, message, self._name)
            if file is None:
                raise Malformed(f"{self.name_of(shard)} is missing")
            yield file
