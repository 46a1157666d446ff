"""A mapping of paths to arrays, seen as a file."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from ckptstructs.formats.foreign import trees
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes, lookup, paths, torch_names
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import DESCRIPTION, LayerNode, StoredNode
from ckptstructs.graph.schemes import Scheme


class ArraysFile(WeightsFile):
    name = "the dict of arrays"
    has_checksums = False

    def __init__(
        self,
        values: Mapping[str, Mapping[str, Array]],
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Each value is its tensors by suffix. Only a torch `state_dict` has `metadata`."""
        self._values, self._metadata = values, metadata
        self._arrays = arrays = {
            path + suffix: array
            for path, tensors in values.items()
            for suffix, array in tensors.items()
        }
        self.tensors = {
            path: Spec(dtypes.of_array(array), array.shape)
            for path, array in arrays.items()
        }

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        root = LayerNode()
        for path, tensors in self._values.items():
            leaf = StoredNode({s: path + s for s in tensors}, self.tensors.get(path))
            if DESCRIPTION in tensors:
                leaf.describe = partial(json.loads, self.read_text(path + DESCRIPTION))
                leaf.specs = self.tensors
            names = paths.split(path) if self._metadata is None else path.split(".")
            trees.insert(root, names, leaf, ())
        for prefix, metadata in (self._metadata or {}).items():
            names = [n for n in prefix.split(".") if n != torch_names.CHECKPOINTED]
            if module := lookup.find(root, "/".join(map(paths.escape, names))):
                module.facts = {"metadata": metadata}
        return FileGraph(root, scheme=Scheme.OWN_PATHS)

    def check_sizes(self, keys: Sequence[str]) -> None:
        pass

    def check(self, keys: Sequence[str]) -> None:
        pass

    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        for key, array in zip(keys, arrays, strict=True):
            array[...] = self._arrays[key]

    def read_text(self, key: str) -> bytes:
        return bytes(self._arrays[key].item())
