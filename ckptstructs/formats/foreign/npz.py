"""Reads NumPy's `.npz` files. Nothing in them is unpickled."""

import zipfile
from collections.abc import Collection
from functools import partial

import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.foreign import trees
from ckptstructs.formats.foreign.base import MOST_COMPRESSION, ForeignFile
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.schemes import Scheme


class NpzFile(ForeignFile):
    format_name = ".npz"
    has_checksums = True

    def _list_tensors(self) -> None:
        stream = self.open(self.location.name)
        self.store.fetch([(stream.file, (0, stream.size))])
        with self.parsing("its zip", zipfile.BadZipFile):
            self._zip = self.resources.enter_context(zipfile.ZipFile(stream))
            for member in self._zip.infolist():
                key, spec = member.filename.removesuffix(".npy"), self._spec_of(member)
                if spec.size > min(member.file_size, stream.size * MOST_COMPRESSION):
                    raise self.damaged(f"it lacks the bytes of {paths.printable(key)}")
                self.add(key, spec, partial(self._values, member))

    def _spec_of(self, member: zipfile.ZipInfo) -> Spec:
        headers = np.lib.format
        with self._zip.open(member) as file:
            is_first = headers.read_magic(file) == (1, 0)
            read = (
                headers.read_array_header_1_0
                if is_first
                else headers.read_array_header_2_0
            )
            shape, _, stored = read(file)
        dtype = dtypes.STRING if stored.kind in "SU" else dtypes.named(stored.name)
        if not (dtype.is_number or dtype is dtypes.STRING):
            held = "pickled objects" if stored.hasobject else f"the type {stored}"
            raise CheckpointError(
                f"{self.name} has {held} in {paths.printable(member.filename)}, which we "
                "do not read."
            )
        return Spec(dtype, shape)

    def _values(self, member: zipfile.ZipInfo) -> Array:
        name = paths.printable(member.filename)
        with self.parsing(name, zipfile.BadZipFile), self._zip.open(member) as file:
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
        if array.dtype.kind in "SU":
            return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(
                object
            )
        return array

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        return FileGraph(
            trees.of_keys(self, self.tensors, layer_classes), scheme=Scheme.PATHS
        )
