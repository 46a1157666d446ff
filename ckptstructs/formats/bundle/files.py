"""The files of a bundle: their names, and opening one whole version of them."""

import contextlib
import errno
import re
from collections.abc import Iterable, Iterator

from ckptstructs.errors import ReplacedError
from ckptstructs.formats.bundle import index, table
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.storage.store import ReadableFile, Store

DATA_SUFFIX = r"\.data-\d{5,}-of-(\d{5,})"
# Far more shards than any job writes, and few enough for TensorFlow's 32 bits.
RANDOM_COUNTS = range(10**8, 10**9)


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

    Many processes, or a save to a bucket, use a large number of shards that is theirs alone,
    and of which few exist. Those are opened when they are needed, and may be gone by then.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.store, self._name = store, name
        while True:
            self._opened = contextlib.ExitStack()
            with self._opened, contextlib.suppress(ReplacedError):
                self._open()
                # With nothing pinned, there is nothing that could be of another version.
                if not self._open_files or self._index_file.is_current():
                    self._opened = self._opened.pop_all()
                    return

    def close(self) -> None:
        self.store.forget()
        self._opened.close()

    def _open(self) -> None:
        self._index_file = self.store.open(index_name(self._name))
        self._opened.callback(self._index_file.close)
        self._open_files: dict[str, ReadableFile] = {}
        try:
            self.index = read_index(self._index_file)
            self.header = index.header(self.index)
        except Malformed:
            self._refuse_if_replaced()
            raise
        self._keep(self.store.pin(map(self.name_of, range(self.header.shards))))

    def name_of(self, shard: int) -> str:
        return data_name(self._name, shard, self.header.shards)

    def hold(self, shards: Iterable[int]) -> None:
        """Opens these shards, and keeps them open.

        Not every shard has to exist. That is damage only if a tensor is in it.
        """
        names = (self.name_of(n) for n in shards if 0 <= n < self.header.shards)
        if new := [name for name in names if name not in self._open_files]:
            self._keep(self.store.open_some(new, len(self._open_files)))
            # Unless their number was drawn, a later version may have files of these names.
            if self.header.shards not in RANDOM_COUNTS:
                self._refuse_if_replaced()

    def _keep(self, opened: dict[str, ReadableFile]) -> None:
        self._open_files |= opened
        for file in opened.values():
            self._opened.callback(file.close)

    @contextlib.contextmanager
    def shard(self, shard: int) -> Iterator[ReadableFile]:
        with contextlib.ExitStack() as opened:
            file = self._open_files.get(self.name_of(shard))
            if file is None and 0 <= shard < self.header.shards:
                with contextlib.suppress(FileNotFoundError):
                    file = self.store.open(self.name_of(shard))
                    opened.callback(file.close)
                self._refuse_if_replaced()
            if file is None:
                raise Malformed(f"{self.name_of(shard)} is missing")
            yield file

    def _refuse_if_replaced(self) -> None:
        if not self._index_file.is_current():
            message = "The checkpoint was replaced or deleted while it was being read"
            raise ReplacedError(errno.ENOENT, message, self._name)
