"""Reads and writes safetensors, with one tensor in memory at a time."""

import contextlib
import errno
import json
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import safetensors

from ckptstructs.errors import ArgumentError, CheckpointError, ReplacedError
from ckptstructs.formats.bundle.carried import Carried
from ckptstructs.formats.foreign import trees
from ckptstructs.formats.foreign.base import Extent, ForeignFile
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.keras_names import in_natural_order
from ckptstructs.graph.schemes import Scheme
from ckptstructs.storage import disk, locations
from ckptstructs.storage.locations import Location
from ckptstructs.storage.store import first_bytes

_TYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
    "C64": "complex64",
}
SUFFIX = ".safetensors"
_CODES = {dtypes.named(name): code for code, name in _TYPES.items()}
# The file has two values in a byte, the first in its low half. NumPy gives each its own.
_PACKED = dtypes.named(_TYPES["F4"])
_METADATA = "__metadata__"
_MOST_HEADER_BYTES = 100_000_000
# In the metadata of a file that we wrote: its object graph, and its text.
_OURS = "ckptstructs"


class SafetensorsFile(ForeignFile):
    format_name = "safetensors"
    _carried: Carried | None = None

    def _list_tensors(self) -> None:
        self._add_file(self.location.name)

    def _add_file(self, name: str) -> None:
        stream = self.open(name)
        with self.parsing("its header", safetensors.SafetensorError):
            size = int.from_bytes(stream.read(8), "little")
            if 8 + size > stream.size:
                raise self.damaged("it ends before its header does")
            header = self.json_in(stream, size)
            stream.seek(0)
            start = stream.read(8 + size)
            noted = (header.pop(_METADATA, None) or {}).get(_OURS)
            for key, facts in header.items():
                if facts["dtype"] not in _TYPES:
                    raise CheckpointError(
                        f"{self.name} has {paths.printable(key)} in the type "
                        f"{facts['dtype']}, which we cannot read."
                    )
        self._validate(name, start, stream.size)
        for key in sorted(header, key=in_natural_order):
            facts = header[key]
            spec = Spec(dtypes.named(_TYPES[facts["dtype"]]), tuple(facts["shape"]))
            at = Extent(stream.file, len(start) + facts["data_offsets"][0])
            self.add(
                key, spec, partial(_unpacked, at, spec) if spec.dtype is _PACKED else at
            )
        if noted:
            with self.parsing("its metadata"):
                self._add_carried(Carried(self, json.loads(noted)))

    def _add_carried(self, carried: Carried) -> None:
        self._carried = carried
        if carried.is_true:
            self.descriptions.update(carried.copies)
            for key, texts in carried.texts().items():
                self.add(key, Spec(dtypes.STRING, texts.shape), texts.copy)

    def _validate(self, name: str, start: bytes, size: int) -> None:
        """The library takes only a path. For a remote file, it gets one with a hole in it."""
        with contextlib.ExitStack() as stack:
            if not (path := self.store.local_path(name)):
                try:
                    path = (
                        f"{stack.enter_context(tempfile.TemporaryDirectory())}/{name}"
                    )
                    with Path(path).open("wb") as copy:
                        copy.write(start)
                        copy.truncate(size)
                except OSError as error:
                    raise disk.no_room_error(error, "a header") from error
            try:
                with safetensors.safe_open(path, "numpy"):
                    return
            except safetensors.SafetensorError as error:
                self._check_version()
                raise self.damaged(f"its header is not valid ({error})") from None
            except FileNotFoundError:
                # The library says so whatever keeps it from the file.
                Path(path).open("rb").close()
                raise ReplacedError(
                    errno.ENOENT, "Replaced as it was read", path
                ) from None

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        carried = self._carried
        if carried and carried.is_true:
            return carried.graph(layer_classes)
        options = {"split": paths.split} if carried and carried.has_paths else {}
        root = trees.of_keys(self, self.tensors, layer_classes, **options)
        return FileGraph(root, scheme=Scheme.PATHS)


def _unpacked(at: Extent, spec: Spec) -> Array:
    pairs = np.empty(spec.size // 2, "u1")
    if not at.file.read_into([pairs.data], at.offset):
        raise EOFError("the file ends first")
    return (
        np.stack([pairs & 15, pairs >> 4], -1).reshape(spec.shape).view(_PACKED.numpy)
    )


class ShardedSafetensorsFile(SafetensorsFile):
    def _list_tensors(self) -> None:
        for name, keys in self.shards().items():
            self._add_file(name)
            for key in set(keys) - self.tensors.keys():
                raise self.damaged(f"{name} has lost {paths.printable(key)}")


def objection(path: str, spec: Spec) -> str | None:
    """Why the format cannot hold such a tensor, if it cannot."""
    if path == _METADATA:
        return "safetensors keeps that name for itself"
    if spec.dtype is _PACKED and spec.size % 2:
        return "safetensors cannot hold half a byte"
    return (
        None if spec.dtype in _CODES else f"safetensors has no type {spec.dtype.name}"
    )


def write(
    location: Location,
    specs: Mapping[str, Spec],
    values: Callable[[Sequence[str]], Iterable[Array]],
    graph: object = None,
    *,
    durable: bool = True,
) -> None:
    """Replaces `location` all at once. The library's own writer would hold every tensor.

    `values` gives the arrays of these names in turn.
    """
    noted = {} if graph is None else {_OURS: json.dumps(graph)}
    header: dict[str, object] = {_METADATA: {**noted, "format": "pt"}}
    # The widest come first, so that each lies at a multiple of its width.
    names, end = sorted(specs, key=lambda name: -specs[name].dtype.width), 0
    for name in names:
        spec = specs[name]
        offsets = [end, end := end + spec.size // (2 if spec.dtype is _PACKED else 1)]
        header[name] = {
            "dtype": _CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise CheckpointError(
            f"Cannot write {location}: its text and plain state are over the 100 MB that "
            "safetensors allows. Skip some, or write a checkpoint under another name."
        )
    store = locations.store_of(location)
    store.make(durable=durable)
    start = first_bytes(store, location.name)
    if (
        start
        and start[8:9] != b"{"
        and not start.startswith(b"version https://git-lfs")
    ):
        raise ArgumentError(
            f"A save would replace {location}, which is not a safetensors file. Choose "
            "another name, or move that file away."
        )
    with (
        store.changing(location.name),
        store.draft(location.name, durable=durable, size=end) as draft,
        draft.only_file(location.name) as file,
    ):
        file.expect(8 + len(text) + end)
        file.append(memoryview(len(text).to_bytes(8, "little") + text))
        for array in values(names):
            data = dtypes.bytes_of(array)
            if dtypes.of_array(array) is _PACKED:
                data = data[::2] | data[1::2] << 4
            file.append(data.data)
            del array, data
