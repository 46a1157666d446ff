"""A mapping of paths to arrays, seen as a file."""

from collections.abc import Collection, Mapping, Sequence

from ckptstructs.formats.foreign import trees
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import LayerNode
from ckptstructs.graph.schemes import Scheme


class ArraysFile(WeightsFile):
    name = "the dict of arrays"
    has_checksums = False

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self.tensors = {
            path: Spec(dtypes.of_array(array), array.shape)
            for path, array in arrays.items()
        }

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        root = LayerNode()
        for path in self.tensors:
            trees.grow(root, paths.split(path), trees.stored(path, self.tensors), ())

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
