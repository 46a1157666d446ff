"""A quick digest of the arrays that `fit` was given, to tell one set of data from another.

Floats are summed with fixed weights and compared with a tolerance, since the same
preprocessing rounds differently on another machine or backend. A large array is sampled.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ckptstructs.adapters.imported import is_tensorflows
from ckptstructs.graph.dtypes import Array
from ckptstructs.live.leaves import as_numpy

_MOST_VALUES, _SAMPLES, _ROW = 1 << 22, 256, 1 << 12
# Far above the rounding of float32, relative to the norm of the values.
_TOLERANCE = 2e-6
# The key of a digest that is compared within a tolerance: `[sum, tolerance]`.
ABOUT = "about"


def of_arrays(data: Any) -> dict[str, Any]:
    """The shape and the digest of each array in nested data, by its place in that."""
    found = {}
    for path, array in _arrays_in(data, ()):
        # A sparse or ragged one, or one that lies across processes, may raise anything.
        with contextlib.suppress(Exception):
            entry = found[" ".join(path)] = {
                "shape": [int(n or 0) for n in array.shape]
            }
            entry["values"] = _digest(_sample(array))
    return found


def of_datasets(given: Mapping[str, Any]) -> dict[str, Any]:
    """Digests the arrays of numbers that `tf.data` pipelines start from.

    KerasHub's `fit` makes such a pipeline of arrays. Text there is often the paths of files.
    """
    sources = {
        f"source of {name}": tuple(_sources(data))
        for name, data in given.items()
        if is_tensorflows(data, "data.Dataset")
    }
    return of_arrays(sources)


def _sources(dataset: Any) -> Iterator[Any]:
    tensors = getattr(dataset, "_tensors", ())
    yield from (t for t in tensors if t.dtype.is_floating or t.dtype.is_integer)
    for inner in dataset._inputs():
        yield from _sources(inner)


def _arrays_in(
    data: Any, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(data, Mapping):
        for key, inner in data.items():
            yield from _arrays_in(inner, (*path, str(key)))
    elif isinstance(data, list | tuple):
        if isinstance(data, tuple) or not data or getattr(data[0], "shape", ()) != ():
            for number, inner in enumerate(data):
                yield from _arrays_in(inner, (*path, str(number)))
        else:
            with contextlib.suppress(ValueError):
                yield path, np.array(data)
    elif hasattr(data, "shape") and not hasattr(data, "on_epoch_end"):
        yield path, data


def _sample(array: Any) -> Array:
    """An array's values to digest: all of them, or runs of rows at even distances."""
    rows, row_size = array.shape[0], math.prod(n or 1 for n in array.shape[1:])
    array = array.tocsr() if hasattr(array, "tocsr") else getattr(array, "iloc", array)
    wanted = max(_MOST_VALUES // max(row_size, 1), 1)
    if rows <= wanted:
        return _on_host(array[:])
    count = min(_SAMPLES, wanted)
    starts = (
        np.linspace(0, rows - (each := wanted // count), count).astype(int).tolist()
    )
    return np.concatenate([_on_host(array[start : start + each]) for start in starts])


def _on_host(part: Any) -> Array:
    part = (
        part.toarray()
        if hasattr(part, "toarray")
        else getattr(part, "flat_values", part)
    )
    found = as_numpy(part)
    return np.asarray(part if found is None else found).reshape(-1)


def _digest(values: Array) -> Any:
    if values.dtype.kind in "OUS":
        texts = [v if isinstance(v, bytes) else _text(v) for v in values.tolist()]
        return f"{zlib.crc32(b'|'.join(texts)):08x}"
    if values.dtype.kind in "biu":
        return f"{zlib.crc32(values.astype('<i8').tobytes()):08x}"
    padded = np.zeros(-(-values.size // _ROW) * _ROW)
    padded[: values.size] = values
    rows = np.nan_to_num(padded, copy=False, posinf=0, neginf=0).reshape(-1, _ROW)
    total = np.resize(_weights()[::-1], len(rows)) @ rows @ _weights()
    return {ABOUT: [float(total), _TOLERANCE * float(np.linalg.norm(rows))]}


def _text(value: Any) -> bytes:
    if isinstance(value, float):
        return f"{value:.5g}".encode()
    is_plain = isinstance(value, str | int)
    return (str(value) if is_plain else "").encode(errors="replace")


@functools.cache
def _weights() -> Array:
    """The factors by which a digest weighs the values.

    None is near zero. NumPy has promised never to change this generator.
    """
    drawn = np.random.RandomState(0).uniform(-1, 1, _ROW)
    weights: Array = drawn + np.sign(drawn) / 2
    return weights
