"""Writes a bundle so that its path always holds one whole version.

A data file's name includes the number of shards. So the new version gets another number
than the old one, its data files are published beside the old ones, and publishing its
index in place of the old index is the commit.

Where no lock keeps other writers out, or several processes write, that number is drawn at
random. Each process then writes a few shards of its own, and the chief the one index.
"""

import contextlib
import itertools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from ckptstructs import errors, threads
from ckptstructs.distributed.teams import ALONE, Rendezvous
from ckptstructs.errors import ArgumentError, CheckpointError, ReplacedError
from ckptstructs.formats.bundle import files, index, table, writer
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.formats.bundle.writer import ShardWriter, Tensor
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location
from ckptstructs.storage.store import MOST_STREAMS, Draft, Store

_UNKNOWN = -1
# The names of a checkpoint's data files, by the number of shards in them.
_Data = dict[int, list[str]]


def write(
    prefix: Location,
    batches: Iterable[Sequence[Tensor]],
    sizes: Sequence[int],
    texts: Mapping[str, bytes],
    *,
    durable: bool,
    names: Sequence[str] | None = None,
    rendezvous: Rendezvous = ALONE,
) -> None:
    """Saves tensors of about these `sizes`, and the small `texts` that describe them.

    A batch is let go before the next one is asked for, and `texts` is read after the
    last. A caller that has just listed the folder can give the `names` of its files.
    Only the chief knows on return that the commit is done.
    """
    store, name = locations.store_of(prefix), prefix.name
    busy = store.streams_for(sizes)
    if not rendezvous.is_chief:
        count = rendezvous.tell(None)
        with store.draft(name, durable=durable, size=sum(sizes)) as draft:
            numbers = range(rendezvous.rank * MOST_STREAMS, count)[:busy]
            written = _fill(draft, name, count, numbers, busy, batches, {})
            draft.hand_over()
        rendezvous.meet(written)
        return
    store.make(durable=durable)
    with store.changing(name) as is_sole_writer:
        data = files.data_names(store.names() if names is None else names, name)
        replaced = _clear_stale_data(store, name, data)
        if replaced == _UNKNOWN and not data:
            _refuse_if_foreign(store, prefix)
        is_random = rendezvous.size > 1 or not is_sole_writer
        counts = iter(_drawn, None) if is_random else itertools.count(busy)
        count = rendezvous.tell(
            next(n for n in counts if n not in data and n != replaced)
        )
        with (
            # A run's step has one writer.
            store.publishing(name, count)
            if names is None
            else contextlib.nullcontext(),
            store.draft(name, durable=durable, size=sum(sizes)) as draft,
        ):
            numbers = range(busy if is_random else count)
            written = _fill(draft, name, count, numbers, busy, batches, texts)
            everyones: list[tuple[list[str], index.Rows]] = []
            rendezvous.meet(written, everyones.extend)
            draft.adopt([file for made, _ in everyones[1:] for file in made])
            encoded = index.encode(count, (rows for _, rows in everyones))
            draft.publish(files.index_name(name), encoded)
        try:
            if replaced and not store.may_be_published_again(name, replaced):
                _delete(store, data.pop(replaced, []))
            if replaced == _UNKNOWN:
                _delete_abandoned(store, data)
        except OSError as error:
            errors.warn(f"{prefix} is saved, but its old data is still there: {error}")


def _refuse_if_foreign(store: Store, prefix: Location) -> None:
    """Raises if an unreadable index with no data is another program's. It may be ours, damaged."""
    name = files.index_name(prefix.name)
    with (
        contextlib.suppress(FileNotFoundError),
        contextlib.closing(store.open(name)) as file,
    ):
        end = bytearray(min(file.size, len(table.MAGIC)))
        file.read_into([memoryview(end)], file.size - len(end))
        if end and end != table.MAGIC:
            raise ArgumentError(
                f"A save would replace {prefix.parent / name}, which is not a checkpoint's "
                "index. Choose another name, or move that file away."
            )


def _drawn() -> int:
    return secrets.choice(files.RANDOM_COUNTS)


def _fill(
    draft: Draft,
    name: str,
    count: int,
    numbers: range,
    busy: int,
    batches: Iterable[Sequence[Tensor]],
    texts: Mapping[str, bytes],
) -> tuple[list[str], index.Rows]:
    """Writes the shards with these `numbers`. Returns their names, and what they hold."""
    made = {shard: files.data_name(name, shard, count) for shard in numbers}
    shards = [ShardWriter(shard, draft.create(file)) for shard, file in made.items()]
    for batch in batches:
        writer.write_together(shards[:busy], batch)
        del batch
    shards[-1].write([writer.text(*named) for named in texts.items()])
    threads.run(shard.finish for shard in shards)
    written = (tensor for shard in shards for tensor in shard.written)
    return list(made.values()), index.rows(written)


def remove(prefix: Location, names: Sequence[str]) -> None:
    """Deletes a checkpoint with these files, index first, and what a crashed save left."""
    store, name = locations.store_of(prefix), prefix.name
    with store.changing(name):
        store.delete(files.index_name(name))
        _delete(store, [*itertools.chain(*files.data_names(names, name).values())])


def tidy(prefix: Location, names: Sequence[str]) -> None:
    """Clears what a crashed save left among these files of a checkpoint."""
    store, name = locations.store_of(prefix), prefix.name
    with store.changing(name):
        _clear_stale_data(store, name, files.data_names(names, name))


def _delete(store: Store, names: Sequence[str]) -> None:
    # Freeing a large file's pages takes a third of the time that writing it does.
    threads.run_queued([partial(store.delete, name) for name in names], MOST_STREAMS)


def _delete_abandoned(store: Store, data: _Data) -> None:
    for count, names in list(data.items()):
        if all(map(store.is_abandoned, names)):
            _delete(store, data.pop(count))


def _clear_stale_data(store: Store, name: str, data: _Data) -> int | None:
    """Deletes, from `data` too, abandoned files that the index does not refer to.

    Returns the index's number of shards: None if there is no index, `_UNKNOWN` if that
    is damaged or has just been replaced.
    """
    try:
        with contextlib.closing(store.open(files.index_name(name))) as file:
            in_use = index.header(files.read_index(file)).shards
    except (Malformed, CheckpointError, ReplacedError):
        return _UNKNOWN
    except FileNotFoundError:
        in_use = None
    stale = {count: data.pop(count) for count in list(data) if count != in_use}
    _delete_abandoned(store, stale)
    data.update(stale)
    return in_use
