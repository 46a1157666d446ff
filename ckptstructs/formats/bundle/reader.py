"""Reads tensors from a bundle, each against its checksum, and names any damage."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from ckptstructs import threads
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import (
    decode,
    files,
    index,
    location,
    slices,
    spans,
    strings,
)
from ckptstructs.formats.bundle.index import Entry
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, Spec

_WITH_LENGTHS = (dtypes.STRING, dtypes.VARIANT)
# A protocol buffer cannot be larger.
_MOST_TEXT_BYTES = 2 << 30


# A tensor's key and entry, and the array to fill, or None if it is only to be checked.
_Request = tuple[str, Entry, "Array | None"]


class Reader(WeightsFile):
    """One version of a bundle. Opening it reads the index alone."""

    def __init__(self, prefix: Path) -> None:
        self.name, self._prefix = str(prefix), prefix
        self._shard_sizes: dict[int, int] = {}
        try:
            self._version = files.Version(location.store_of(prefix), prefix.name)
            try:
                self._read_index()
            except BaseException:
                self.close()
                raise
        except Malformed as error:
            location.refuse_other_format(location.index_of(prefix))
            raise self.damaged(
                f"{prefix.name}.index cannot be read ({error})"
            ) from None

    def _read_index(self) -> None:
        self._entries = index.entries(self._version.index)
        self.tensors = {
            key: entry.spec
            for key, entry in self._entries.items()
            if not slices.is_slice_key(key)
        }
        if not self.tensors:
            raise Malformed("it lists no tensors")

    def close(self) -> None:
        self._version.close()

    def graph(self, layer_classes: Collection[str] = ()) -> FileGraph:
        return decode.file_graph(self, layer_classes)

    def check_sizes(self, keys: Sequence[str]) -> None:
        for key in keys:
            entry = self._entries[key]
            for part in [p for _, p in self._slices(key)] if entry.slices else [entry]:
                self._check_size(key, part)

    def check(self, keys: Sequence[str]) -> None:
        # In batches, so that an interrupt has little to wait for.
        for batch in threads.batches([self._entries[key].spec.size for key in keys]):
            self._fetch([(k, self._entries[k], None) for k in keys[batch]])

    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        entries = map(self._entries.__getitem__, keys)
        self._fetch(list(zip(keys, entries, arrays, strict=True)))

    def read_text(self, key: str) -> bytes:
        entry = self._entries[key]
        if entry.spec != Spec(dtypes.STRING, ()) or entry.slices:
            raise self._unreadable(key, "it is not one string")
        self._check_size(key, entry)
        if entry.size > _MOST_TEXT_BYTES:
            raise CheckpointError(
                f"{paths.of_key(key)} in {self.name} has over {_MOST_TEXT_BYTES:,} "
                "bytes, which is the limit."
            )
        return self._read_strings(key, entry)[0]

    def _fetch(self, requests: list[_Request]) -> None:
        plain = []
        for request in requests:
            key, entry, array = request
            if entry.slices:
                self._fetch_slices(key, array)
                continue
            self._check_size(key, entry)
            if entry.spec.dtype in _WITH_LENGTHS:
                values = self._read_strings(key, entry)
                if array is not None:
                    array.reshape(-1)[:] = values
            else:
                plain.append(request)
        plain.sort(key=lambda request: request[1][1:3])
        threads.run_in_shares(self._read_plain, plain, [r[1].size for r in plain])

    def _fetch_slices(self, key: str, array: Array | None) -> None:
        for region, entry in self._slices(key):
            self._check_size(key, entry)
            if array is None:
                self._fetch([(key, entry, None)])
            else:
                self._fetch([(key, entry, part := entry.spec.empty())])
                array[region] = part[()]

    def _slices(self, key: str) -> list[tuple[slices.Region, Entry]]:
        try:
            return slices.parts(key, self._entries)
        except Malformed as error:
            raise self._unreadable(key, error) from None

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

    def _read_plain(self, requests: list[_Request]) -> None:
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
        location.refuse_other_format(self._prefix.with_name(name))
        return self._unreadable(key, f"{fault} {name}")

    def _unreadable(self, key: str, reason: object) -> CheckpointError:
        return self.damaged(f"{paths.of_key(key)} cannot be read ({reason})")
