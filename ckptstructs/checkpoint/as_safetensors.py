"""Saves what has been captured as safetensors, by the code that converts a file to it."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from ckptstructs.exchange import copying
from ckptstructs.formats.bundle import commit, decode, prefixes
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location


class CapturedFile(WeightsFile):
    """The checkpoint that these tensors would make. On a CPU, they are views of the weights."""

    name = "the root"

    def __init__(self, tensors: Sequence[Tensor], texts: dict[str, bytes]) -> None:
        self.arrays = {tensor.key: tensor.array for tensor in tensors}
        self.tensors = {t.key: Spec(t.dtype, t.array.shape) for t in tensors}
        self.arrays |= {key: np.array(text, object) for key, text in texts.items()}
        self.tensors |= dict.fromkeys(texts, Spec(dtypes.STRING, ()))

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        return decode.file_graph(self, layer_classes)

    def check_sizes(self, keys: Sequence[str]) -> None:
        pass

    def check(self, keys: Sequence[str]) -> None:
        pass

    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        for key, array in zip(keys, arrays, strict=True):
            array[...] = self.arrays[key]

    def read_text(self, key: str) -> bytes:
        return bytes(self.arrays[key].item())


def write(
    location: Location,
    file: CapturedFile,
    confirm: Callable[[], object],
    *,
    durable: bool,
) -> None:
    """Writes a captured root. `confirm` raises if that has changed since it was captured."""

    def values(keys: Sequence[str]) -> Iterator[Array]:
        yield from map(file.arrays.__getitem__, keys)
        confirm()

    copying.copy(file, location, values, durable=durable)
    # Version 2 took the name for a prefix.
    if locations.is_file(prefixes.index_of(location)):
        commit.remove(location, locations.names_in(location.parent))
