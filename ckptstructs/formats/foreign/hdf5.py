"""Lists the tensors of an HDF5 file. h5py finds them, and we read those that lie plain."""

import io
from functools import partial
from typing import Any

import h5py
import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.foreign.base import (
    MOST_COMPRESSION,
    Extent,
    ForeignFile,
    Source,
)
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, DType, Spec
from ckptstructs.graph.nodes import check_count
from ckptstructs.storage.stream import Stream

_BUFFER_BYTES = 4096


class Contents:
    """One HDF5 file, open for as long as `owner` is, to which it adds its tensors.

    Attributes:
        groups: The path of every group but the root.
    """

    def __init__(self, owner: ForeignFile, stream: Stream) -> None:
        self._owner, self._stream = owner, stream
        self.groups: list[str] = []
        # Its description is scattered all over it.
        owner.store.fetch([(stream.file, (stream.start, stream.size))])
        with owner.parsing("its HDF5"):
            self._file = h5py.File(io.BufferedReader(stream, _BUFFER_BYTES), "r")
            owner.resources.callback(self._file.close)
            for name in self._hard_links():
                found = h5py.h5o.open(self._file.id, name)
                if isinstance(found, h5py.h5d.DatasetID):
                    owner.add(name.decode(), *self._tensor(name.decode(), found))
                else:
                    self.groups.append(name.decode())

    def attribute(self, group: str, name: str) -> Any:
        with self._owner.parsing(f"the attribute {name}"):
            return self._file[group or "/"].attrs.get(name)

    def text(self, group: str, name: str) -> str | None:
        found = self.attribute(group, name)
        with self._owner.parsing(f"the attribute {name}"):
            return None if found is None else _text(found)

    def texts(self, group: str, name: str) -> list[str] | None:
        """Reads an attribute that is a list of names.

        Keras 2 cuts a list that is too long for one attribute into `name0` and so on.
        """
        parts = [self.attribute(group, name)]
        if parts[0] is None:
            parts.clear()
            while (part := self.attribute(group, f"{name}{len(parts)}")) is not None:
                parts.append(part)
        with self._owner.parsing(f"the attribute {name}"):
            return [_text(item) for part in parts for item in part] if parts else None

    def _hard_links(self) -> list[bytes]:
        links: list[tuple[bytes, int]] = []
        self._file.id.links.visit(
            lambda name, link: links.append((name, link.type)), info=True
        )
        check_count(len(links))
        for name, kind in links:
            if kind != h5py.h5l.TYPE_HARD:
                raise self._owner.link_error(name.decode())
        return [name for name, _ in links]

    def _tensor(self, name: str, dataset: Any) -> tuple[Spec, Source]:
        stored = dataset.dtype
        spec = Spec(self._type_of(name, stored), tuple(dataset.shape))
        offset, size = dataset.get_offset(), dataset.get_storage_size()
        is_plain = stored.isnative and not spec.dtype.holds_bytes
        if offset is not None and size == spec.size and is_plain:
            return spec, Extent(self._stream.file, self._stream.start + offset)
        making = dataset.get_create_plist()
        if making.get_external_count() or making.get_layout() == h5py.h5d.VIRTUAL:
            raise self._owner.link_error(name)
        # HDF5 would fill in zeros for what was never written.
        is_whole = (
            dataset.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED
            if making.get_layout() != h5py.h5d.CHUNKED
            else dataset.get_num_chunks() == _chunks(spec, making.get_chunk())
        )
        most = min(size, self._stream.size) * MOST_COMPRESSION
        if spec.size and not (is_whole and spec.size <= most):
            raise self._owner.damaged(f"it lacks the values of {paths.printable(name)}")
        return spec, partial(self._decoded, name, spec.dtype)

    def _type_of(self, name: str, stored: Any) -> DType:
        if stored.kind in "SO" and h5py.check_string_dtype(stored):
            return dtypes.STRING
        if stored == np.dtype("V2") and self.text(name, "dtype") == "bfloat16":
            return dtypes.named("bfloat16")
        if not (dtype := dtypes.named(stored.name)).is_number:
            raise CheckpointError(
                f"{self._owner.name} has {paths.printable(name)} in the type {stored}, "
                "which we cannot read."
            )
        return dtype

    def _decoded(self, name: str, dtype: DType) -> Array:
        array = np.asarray(self._file[name][...])
        return array.view(dtype.numpy) if array.dtype.kind == "V" else array


def _chunks(spec: Spec, chunk: tuple[int, ...]) -> int:
    return int(np.prod([-(-n // c) for n, c in zip(spec.shape, chunk, strict=True)]))


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
