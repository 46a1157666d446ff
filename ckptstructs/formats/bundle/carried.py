"""An object graph that another format carries as text, so that it loses no wiring."""

import base64
from collections.abc import Collection, Mapping
from typing import Any

from ckptstructs.formats.bundle import decode, keys
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Spec
from ckptstructs.graph.nodes import StoredNode
from ckptstructs.graph.traversal import reach


def as_json(texts: Mapping[str, bytes], names: Mapping[str, str]) -> dict[str, Any]:
    """`names` has the file's name for each tensor, by its key in the graph."""
    return {
        "graph": base64.b64encode(texts[keys.GRAPH_KEY]).decode(),
        "notes": texts[keys.NOTES_KEY].decode(),
        "names": names,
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
        self.read_text = self._texts.__getitem__

    @property
    def is_true(self) -> bool:
        """False if another program has added, dropped or renamed a tensor."""
        return set(self._names.values()) == self._file.tensors.keys()

    def graph(self, layer_classes: Collection[str]) -> FileGraph:
        self.tensors = {key: self._file.tensors[n] for key, n in self._names.items()}
        self.tensors |= dict.fromkeys(self._texts, Spec(dtypes.STRING, ()))
        graph = decode.file_graph(self, layer_classes)
        for node in reach(graph.root):
            if isinstance(node, StoredNode):
                node.keys = {end: self._names[key] for end, key in node.keys.items()}
        return graph._replace(holds_text=False)
