"""Writes a bundle so that its path always holds one whole version.

A data file's name includes the number of shards. So the new version gets another number
than the old one, its data files are published beside the old ones, and publishing its
index in place of the old index is the commit.
"""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ckptstructs import threads
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import files, index, location, writer
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.formats.bundle.writer import ShardWriter, Tensor
from ckptstructs.storage import disk
from ckptstructs.storage.store import Store

_DELETING_THREADS = 8


def write(
    prefix: Path,
    batches: Iterable[Sequence[Tensor]],
    sizes: Sequence[int],
    texts: Mapping[str, bytes],
    *,
    durable: bool,
    names: Sequence[str] | None = None,
) -> None:
    """Saves tensors of about these `sizes`, and the small `texts` that describe them.

    A batch is let go before the next one is asked for, and `texts` is read after the
    last. A caller that keeps other writers out can give the `names` of the present files.
    """
    disk.make_folder(prefix.parent, durable=durable)
    store, name = location.store_of(prefix), prefix.name
    with store.changing(name):
        data = files.data_names(store.names() if names is None else names, name)
        taken = _clear_stale_data(store, name, data)
        busy = threads.worth_starting(sizes)
        count = next(n for n in itertools.count(busy) if n not in taken)
        with store.draft(name, durable=durable) as draft:
            shards = [
                ShardWriter(shard, draft.create(files.data_name(name, shard, count)))
                for shard in range(count)
            ]
            for batch in batches:
                writer.write_together(shards[:busy], batch)
                del batch
            shards[-1].write([writer.text(*named) for named in texts.items()])
            threads.run(shard.finish for shard in shards)
            written = (tensor for shard in shards for tensor in shard.written)
            index_file = draft.create(files.index_name(name))
            index_file.append(memoryview(index.encode(count, written)))
            index_file.finish()
            draft.publish()
        _remove_data(store, data, keep=count)


def remove(prefix: Path, names: Sequence[str]) -> None:
    """Deletes a checkpoint with these files, index first, and what a crashed save left."""
    store, name = location.store_of(prefix), prefix.name
    with store.changing(name):
        store.delete(files.index_name(name))
        _remove_data(store, files.data_names(names, name), keep=None)


def tidy(prefix: Path) -> None:
    """Clears what a crashed save left beside a checkpoint, if it left anything."""
    store, name = location.store_of(prefix), prefix.name
    if store.is_changing(name):
        with store.changing(name):
            _clear_stale_data(store, name, files.data_names(store.names(), name))


def _remove_data(store: Store, data: dict[int, list[str]], keep: int | None) -> None:
    stale = [file for count, listed in data.items() if count != keep for file in listed]

    def delete(share: list[str]) -> None:
        for file in share:
            store.delete(file)

    # Freeing a large file's pages takes a third of the time that writing it does.
    shares = (stale[n::_DELETING_THREADS] for n in range(_DELETING_THREADS))
    threads.run(partial(delete, share) for share in shares if share)


def _clear_stale_data(store: Store, name: str, data: dict[int, list[str]]) -> set[int]:
    """Deletes data files that no index refers to. Returns the shard counts left."""
    counts = set(data)
    try:
        with contextlib.closing(store.open(files.index_name(name))) as file:
            in_use = index.header(files.read_index(file)).shards
    except FileNotFoundError:
        in_use = None
    except (Malformed, CheckpointError):
        return counts  # There is no telling. The commit clears them all.
    if counts - {in_use}:
        _remove_data(store, data, keep=in_use)
    return set() if in_use is None else {in_use}
