"""An object graph that another format carries as text, so that it loses no wiring."""

import base64
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ckptstructs.formats.bundle import decode, keys
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import StoredNode
from ckptstructs.graph.traversal import reachable


def as_json(
    texts: Mapping[str, bytes],
    names: Mapping[str, str],
    strings: Mapping[str, Array],
    copies: Collection[str],
    *,
    has_paths: bool,
) -> dict[str, Any]:
    """The metadata for safetensors. `names` has each tensor's name, by its key in the graph.

    `strings` are the tensors that the format has no type for, and `copies` are further
    names of tensors that torch ties. With `has_paths`, a dot in a name is part of a key.
    """
    return {
        "graph": base64.b64encode(texts[keys.GRAPH_KEY]).decode(),
        "notes": texts[keys.NOTES_KEY].decode(),
        "names": names,
        "strings": {
            name: [
                array.shape,
                [s.decode(errors="surrogateescape") for s in array.flat],
            ]
            for name, array in strings.items()
        },
        "copies": list(copies),
        "has_paths": has_paths,
    }


class Carried:
    """Shows the decoder a file as the checkpoint that its graph describes."""

    def __init__(self, file: WeightsFile, noted: Any) -> None:
        self._file, self.name, self.damaged = file, file.name, file.damaged
        self._names = {str(key): str(name) for key, name in noted["names"].items()}
        self._texts = {
            keys.GRAPH_KEY: base64.b64decode(noted["graph"]),
            keys.NOTES_KEY: noted["notes"].encode(),
        }
        # Version 2 has none of these.
        self._strings: Mapping[str, Any] | None = noted.get("strings")
        self.copies = set(map(str, noted.get("copies", ())))
        self.has_paths = bool(noted.get("has_paths", True))
        # False if another program has added, dropped or renamed a tensor.
        in_file = {*self._names.values(), *self.copies}.difference(self._strings or ())
        self.is_true = in_file == file.tensors.keys()

    def read_text(self, key: str) -> bytes:
        return self._texts.get(key) or self._file.read_text(self._names[key])

    def texts(self) -> dict[str, Array]:
        """The tensors of strings, by name."""
        found = {}
        for name, (shape, items) in (self._strings or {}).items():
            encoded = [item.encode(errors="surrogateescape") for item in items]
            found[name] = np.array(encoded, object).reshape(shape)
        return found

    def graph(self, layer_classes: Collection[str]) -> FileGraph:
        self.tensors = {key: self._file.tensors[n] for key, n in self._names.items()}
        self.tensors |= dict.fromkeys(self._texts, Spec(dtypes.STRING, ()))
        graph = decode.file_graph(self, layer_classes)
        for node in reachable(graph.root):
            if isinstance(node, StoredNode):
                node.keys = {end: self._names[key] for end, key in node.keys.items()}
                node.specs = self._file.tensors if node.describe else node.specs
        return graph._replace(holds_text=self._strings is not None)
