"""Bundles of bare tensors, and ways to take their files apart."""

import pathlib

from ckptstructs.formats.bundle import commit, table
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.opening import opened
from ckptstructs.graph import dtypes


def write(path, arrays, types=None):
    tensors = [
        Tensor(key, dtypes.named(types[key]) if types else dtypes.of_array(a), a)
        for key, a in arrays.items()
    ]
    sizes = [array.nbytes for array in arrays.values()]
    commit.write(path, [tensors], sizes, {}, durable=False)


def read(path):
    with opened(path) as file:
        file.check(list(file.tensors))
        return {key: file.read(key) for key in file.tensors}


def index_of(path):
    return pathlib.Path(f"{path}.index")


def rows_of(path):
    return dict(table.decode(index_of(path).read_bytes()))


def write_rows(path, rows):
    """With the right checksums, whatever the rows hold."""
    index_of(path).write_bytes(table.encode(sorted(rows.items())))
