"""Reads and writes safetensors, with one tensor in memory at a time."""

import json
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping

import safetensors

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle.carried import Carried
from ckptstructs.formats.foreign import trees
from ckptstructs.formats.foreign.base import Extent, ForeignFile
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, DType, Spec
from ckptstructs.graph.keras_names import in_natural_order
from ckptstructs.graph.nodes import LayerNode
from ckptstructs.graph.schemes import Scheme
from ckptstructs.storage import places
from ckptstructs.storage.places import Place

_TYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}
SUFFIX = ".safetensors"
_CODES = {dtypes.named(name): code for code, name in _TYPES.items()}
_METADATA = "__metadata__"
# In the metadata of a file that we wrote: its object graph. Its names are our paths.
_OURS = "ckptstructs"


class SafetensorsFile(ForeignFile):
    format_name = "safetensors"
    _carried: Carried | None = None

    def _list_tensors(self) -> None:
        self._add_file(self.place.name)

    def _add_file(self, name: str) -> None:
        stream = self.open(name)
        with self.parsing("its header", safetensors.SafetensorError):
            size = int.from_bytes(stream.read(8), "little")
            if 8 + size > stream.size:
                raise self.damaged("it ends before its header does")
            header = self.json_in(stream, size)
            stream.seek(0)
            start = stream.read(8 + size)
        self._validate(start, stream.size)
        if noted := (header.pop(_METADATA, None) or {}).get(_OURS):
            with self.parsing("its metadata"):
                self._carried = Carried(self, json.loads(noted))
        for key in sorted(header, key=in_natural_order):
            facts = header[key]
            if facts["dtype"] not in _TYPES:
                raise CheckpointError(
                    f"{self.name} has {paths.printable(key)} in the type "
                    f"{facts['dtype']}, which we cannot read."
                )
            spec = Spec(dtypes.named(_TYPES[facts["dtype"]]), tuple(facts["shape"]))
            self.add(
                key, spec, Extent(stream.file, len(start) + facts["data_offsets"][0])
            )

    def _validate(self, start: bytes, size: int) -> None:
        """The library takes only local files, so it gets one with a hole for the values."""
        with tempfile.NamedTemporaryFile() as copy:
            copy.write(start)
            copy.truncate(size)
            try:
                safetensors.safe_open(copy.name, "numpy")
            except safetensors.SafetensorError as error:
                raise self.damaged(f"its header is not valid ({error})") from None

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        if self._carried and self._carried.is_true:
            return self._carried.graph(layer_classes)
        root, families = LayerNode(), trees.families_of(layer_classes)
        seen: dict[tuple[str, ...], str] = {}
        for key in self.tensors:
            names = paths.split(key) if self._carried else re.split(r"[/.]", key)
            if (other := seen.setdefault(tuple(names), key)) != key:
                raise CheckpointError(
                    f"{self.name} has both {other!r} and {key!r}, which are one path."
                )
            trees.grow(root, names, trees.stored(key, self.tensors), families)

        return FileGraph(root, scheme=Scheme.PATHS)


class ShardedSafetensorsFile(SafetensorsFile):
    def _list_tensors(self) -> None:
        for name, keys in self.shards().items():
            self._add_file(name)
            for key in set(keys) - self.tensors.keys():
                raise self.damaged(f"{name} has lost {paths.printable(key)}")


def objection(path: str, dtype: DType) -> str | None:
    """Why the format cannot hold such a tensor, if it cannot."""
    if path == _METADATA:
        return "safetensors keeps that name for itself"
    return None if dtype in _CODES else f"safetensors has no type {dtype.name}"


def write(
    place: Place,
    specs: Mapping[str, Spec],
    arrays: Iterable[Array],
    graph: object,
) -> None:
    """Replaces `place` all at once. The library's own writer would hold every tensor."""
    header: dict[str, object] = {_METADATA: {_OURS: json.dumps(graph), "format": "pt"}}
    end = 0
    for name, spec in specs.items():
        offsets = [end, end := end + spec.size]
        header[name] = {
            "dtype": _CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    store = places.store_of(place)
    store.make(durable=True)
    with (
        store.changing(place.name),
        store.draft(place.name, durable=True, size=end) as draft,
        draft.only_file(place.name) as file,
    ):
        file.append(memoryview(len(text).to_bytes(8, "little") + text))
        for array in arrays:
            file.append(dtypes.bytes_of(array).data)
            del array
