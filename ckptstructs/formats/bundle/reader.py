"""Reads tensors from a bundle, each against its checksum, and names any damage."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckptstructs import threads
from ckptstructs.errors import CheckpointError, CorruptCheckpointError
from ckptstructs.formats.bundle import (
    decode,
    files,
    index,
    prefixes,
    slices,
    spans,
    strings,
)
from ckptstructs.formats.bundle.index import Entry
from ckptstructs.formats.bundle.keys import (
    GRAPH_KEY,
    NOTES_KEY,
    PROCESSES_KEY,
    of_process,
)
from ckptstructs.formats.bundle.wire import Malformed, crc
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes, paths, regions
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.regions import Region
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location
from ckptstructs.storage.store import Range, ReadableFile

_WITH_LENGTHS = (dtypes.STRING, dtypes.VARIANT)
# A protocol buffer cannot be larger.
_MOST_TEXT_BYTES = 2 << 30


# A tensor's key and entry, and the array to fill, or None if it is only to be checked.
_Request = tuple[str, Entry, "Array | None"]


class Reader(WeightsFile):
    """One version of a bundle. Opening it reads the index alone."""

    def __init__(self, prefix: Location) -> None:
        self.name, self._prefix = str(prefix), prefix
        self._shard_sizes: dict[int, int] = {}
        self._stand_ins: Mapping[str, str] = {}
        self._is_detached = False
        self._store = locations.store_of(prefix)
        try:
            self._version = files.Version(self._store, prefix.name)
            try:
                self._read_index()
            except BaseException:
                self.close()
                raise
        except Malformed as error:
            prefixes.refuse_pointer(prefixes.index_of(prefix))
            raise self.damaged(
                f"{prefix.name}.index cannot be read ({error})"
            ) from None

    def _read_index(self) -> None:
        self.shards = self._version.header.shards
        self.fingerprint = crc(self._version.index)
        self._entries, self._of_slices = index.entries(self._version.index)
        self.tensors = {key: entry.spec for key, entry in self._entries.items()}
        if not self.tensors:
            raise Malformed("it lists no tensors")

    def close(self) -> None:
        if not self._is_detached:
            self._version.close()

    def detached(self) -> Reader:
        """A reader of the same version, which stays open when this one is closed."""
        other, self._is_detached = copy.copy(self), True
        return other

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        texts = [key for key in (GRAPH_KEY, NOTES_KEY) if key in self._entries]
        self._download(self._stored(texts))
        return decode.file_graph(self, layer_classes)

    def as_process(self, rank: int, size: int) -> tuple[int, Collection[str]]:
        if PROCESSES_KEY not in self._entries:
            return 1, ()
        try:
            noted = json.loads(self.read_text(PROCESSES_KEY))
            count, differing = int(noted["count"]), set(noted["keys"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self.damaged(f"{PROCESSES_KEY} cannot be parsed") from None
        if rank and count == size:
            own, entries = of_process(rank, ""), self._entries.items()
            self._entries = {k: entry for k, entry in entries if k not in differing} | {
                k.removeprefix(own): entry for k, entry in entries if k.startswith(own)
            }
            self.tensors = {key: entry.spec for key, entry in self._entries.items()}
        return count, differing

    def substitute(self, stand_ins: Mapping[str, str]) -> None:
        """From now on gives, for each of these keys, the tensor under the other."""
        self._stand_ins = stand_ins
        self._entries |= {key: self._entries[other] for key, other in stand_ins.items()}
        self.tensors = {key: entry.spec for key, entry in self._entries.items()}

    def files(self) -> list[str]:
        shards = {entry.shard for _, entry, _ in self._stored(list(self._entries))}
        return [
            files.index_name(self._prefix.name),
            *map(self._version.name_of, shards),
        ]

    def size_of(self, key: str) -> int:
        spec = self.tensors[key]
        is_text = spec.dtype.holds_bytes
        return (
            sum(entry.size for _, entry, _ in self._stored([key]))
            if is_text
            else spec.size
        )

    def check_sizes(self, keys: Sequence[str]) -> None:
        self._check_sizes(self._stored(keys))

    def check(self, keys: Sequence[str]) -> None:
        self.check_regions(dict.fromkeys(keys), {})

    def check_regions(
        self, wanted: Mapping[str, Sequence[Region] | None], into: Mapping[str, Array]
    ) -> None:
        requests = self._stored([key for key, some in wanted.items() if some is None])
        for key, some in wanted.items():
            if some is not None:
                requests += [(key, e, None) for e in self._slices(key, some).values()]
        self._download([*requests, *self._stored(list(into))])
        self.read_into(list(into), list(into.values()))
        self._fetch(requests)

    def in_turn(self, keys: Sequence[str]) -> Iterator[str]:
        for batch in threads.batches([self.tensors[key].size for key in keys]):
            self._store.forget()
            # The read will say which tensor is damaged.
            with contextlib.suppress(CorruptCheckpointError):
                self._download(self._stored(keys[batch]))
            yield from keys[batch]

    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        entries = map(self._entries.__getitem__, keys)
        requests: list[_Request] = list(zip(keys, entries, arrays, strict=True))
        if sliced := [
            (key, regions.whole(entry.spec.shape), array)
            for key, entry, array in requests
            if entry.slices and array is not None
        ]:
            self.read_regions(sliced)
            requests = [request for request in requests if not request[1].slices]
        self._download(requests)
        self._fetch(requests)

    def read_regions(self, wanted: Sequence[tuple[str, Region, Array]]) -> None:
        by_key: dict[str, list[tuple[Region, Array]]] = {}
        for key, region, array in wanted:
            by_key.setdefault(key, []).append((region, array))
        pieces = [
            (key, stored, entry, targets)
            for key, targets in by_key.items()
            for stored, entry in self._slices(key, [r for r, _ in targets]).items()
        ]
        self._download([(key, entry, None) for key, _, entry, _ in pieces])
        for batch in threads.batches([entry.size for _, _, entry, _ in pieces]):
            requests: list[_Request] = []
            copies = []
            for key, stored, entry, targets in pieces[batch]:
                views = {
                    common: array[regions.index(common, region)]
                    for region, array in targets
                    if (common := regions.overlap(stored, region)) is not None
                }
                # A checksum is of a whole slice, so one that sticks out takes a detour.
                view = views.get(stored)
                if view is None or not view.flags.c_contiguous:
                    self._check_size(key, entry)
                    view = entry.spec.empty()
                requests.append((key, entry, view))
                copies += [
                    (target, view[regions.index(common, stored)])
                    for common, target in views.items()
                    if target is not view
                ]
            self._fetch(requests)
            for target, source in copies:
                target[...] = source

    def read_text(self, key: str) -> bytes:
        entry = self._entries[key]
        if entry.spec != Spec(dtypes.STRING, ()) or entry.slices:
            raise self._unreadable(key, "it is not one string")
        self._check_sizes([(key, entry, None)])
        if entry.size > _MOST_TEXT_BYTES:
            raise CheckpointError(
                f"{paths.of_key(key)} in {self.name} has over {_MOST_TEXT_BYTES:,} "
                "bytes, which is the limit."
            )
        return self._read_strings(key, entry)[0]

    def _stored(self, keys: Sequence[str]) -> list[_Request]:
        """Requests to check these tensors, or each slice of them."""
        found: list[_Request] = []
        for key in keys:
            if (entry := self._entries[key]).slices:
                found += [(key, part, None) for part in self._slices(key).values()]
            else:
                found.append((key, entry, None))
        return found

    def _slices(
        self, key: str, wanted: Sequence[Region] | None = None
    ) -> dict[Region, Entry]:
        """A tensor's slices that overlap a wanted region. One that has none is its own."""
        whole = self._entries[key]
        if not whole.slices:
            return {} if wanted == [] else {regions.whole(whole.spec.shape): whole}
        found = {}
        try:
            for region, extents in slices.overlapping(
                whole.spec.shape,
                whole.slices,
                None if wanted is None else tuple(wanted),
            ):
                stored_as = self._stand_ins.get(key, key)
                encoded = self._of_slices.get(slices.key_of(stored_as, extents))
                spec = Spec(whole.spec.dtype, regions.shape_of(region))
                entry = index.entry(encoded) if encoded else None
                if entry is None or entry.slices or entry.spec != spec:
                    raise Malformed("one of its slices is missing")
                found[region] = entry
        except Malformed as error:
            raise self._unreadable(key, error) from None
        return found

    def _download(self, requests: Sequence[_Request]) -> None:
        """Opens the files that hold these and, from a remote store, fetches the bytes."""
        self._version.hold({entry.shard for _, entry, _ in requests})
        self._store.fetch(self._ranges(requests))

    def _ranges(
        self, requests: Sequence[_Request]
    ) -> Iterator[tuple[ReadableFile, Range]]:
        for key, entry, _ in requests:
            self._check_size(key, entry)
            with self._version.shard(entry.shard) as file:
                yield file, (entry.offset, entry.size)

    def _fetch(self, requests: list[_Request]) -> None:
        plain = []
        for request in requests:
            key, entry, array = request
            self._check_size(key, entry)
            if entry.spec.dtype in _WITH_LENGTHS:
                values = self._read_strings(key, entry)
                if array is not None:
                    array.reshape(-1)[:] = values
            else:
                plain.append(request)
        plain.sort(key=lambda request: (request[1].shard, request[1].offset))
        threads.run_in_shares(self._read_plain, plain, [r[1].size for r in plain])

    def _check_sizes(self, requests: Sequence[_Request]) -> None:
        self._version.hold({entry.shard for _, entry, _ in requests})
        for key, entry, _ in requests:
            self._check_size(key, entry)

    def _check_size(self, key: str, entry: Entry) -> None:
        spec, shard, offset, size, _, _ = entry
        if size < spec.size or (size > spec.size and not spec.dtype.holds_bytes):
            raise self._unreadable(key, "its size does not fit its shape")
        if shard not in self._shard_sizes:
            try:
                with self._version.shard(shard) as file:
                    self._shard_sizes[shard] = file.size
            except Malformed as error:
                raise self._unreadable(key, error) from None
        if offset < 0 or offset + size > self._shard_sizes[shard]:
            raise self._wrong_bytes(key, entry, "it lies past the end of")

    def _read_plain(self, requests: Sequence[_Request]) -> None:
        for shard, group in itertools.groupby(requests, lambda r: r[1].shard):
            together = list(group)
            wanted = [
                (
                    entry.offset,
                    entry.size,
                    None if array is None else self._bytes(key, array),
                )
                for key, entry, array in together
            ]
            found = self._checksums(together[0][0], shard, wanted)
            for (key, entry, _), checksum in zip(together, found, strict=True):
                if checksum != entry.checksum:
                    raise self._wrong_bytes(key, entry, "its checksum fails in")
        if self._version.header.byte_order != sys.byteorder:
            for _, _, array in requests:
                if array is not None:
                    array.byteswap(inplace=True)

    def _bytes(self, key: str, array: Array) -> memoryview:
        if array.dtype.hasobject:
            raise CheckpointError(
                f"{paths.of_key(key)} in {self.name} is of {self.tensors[key].dtype.name}, "
                "which this ckptstructs cannot read. Upgrade ckptstructs."
            )
        return dtypes.bytes_of(array).data

    def _read_strings(self, key: str, entry: Entry) -> list[bytes]:
        data = memoryview(bytearray(entry.size))
        self._checksums(key, entry.shard, [(entry.offset, entry.size, data)])
        spec, order = entry.spec, self._version.header.byte_order
        try:
            values, checksum = strings.decode(spec.dtype, spec.size, data, order)
        except Malformed as error:
            raise self._wrong_bytes(key, entry, f"{error} in") from None
        if checksum != entry.checksum:
            raise self._wrong_bytes(key, entry, "its checksum fails in")
        return values

    def _checksums(
        self, key: str, shard: int, wanted: list[spans.Span]
    ) -> list[int | None]:
        try:
            with self._version.shard(shard) as file:
                return spans.checksums(file, wanted)
        except Malformed as error:
            raise self._unreadable(key, error) from None

    def _wrong_bytes(self, key: str, entry: Entry, fault: str) -> CheckpointError:
        name = self._version.name_of(entry.shard)
        prefixes.refuse_pointer(self._prefix.parent / name)
        return self._unreadable(key, f"{fault} {name}")

    def _unreadable(self, key: str, reason: object) -> CheckpointError:
        return self.damaged(f"{paths.of_key(key)} cannot be read ({reason})")
