"""The NaN guard: whether a step is finite, and so may replace older ones.

A trainable weight must be finite. So must a float array in the root's own structures, but
it may hold infinity on purpose, as a mask does, or be a log. So such an array is exempt for
good if it is not finite when it is first saved, or if it or its list has grown.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ckptstructs.checkpoint.watching import Floats
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.run_records import Record
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.dtypes import Array

_VALUES_AT_ONCE = 1 << 18
# The key, the path and the shape of a tensor that is not finite.
Suspect = tuple[str, str, Any]


def is_finite(array: Array) -> bool:
    flat, starts = array.reshape(-1), range(0, array.size, _VALUES_AT_ONCE)
    return all(np.isfinite(flat[n : n + _VALUES_AT_ONCE]).all() for n in starts)


def suspects_among(tensors: Iterable[Tensor], floats: Floats) -> list[Suspect]:
    """A weight has no shape here, since it always counts."""
    return [
        (key, path, None if key in floats.weights else part[1] if part else array.shape)
        for key, dtype, array, part in tensors
        if (path := floats.weights.get(key, floats.arrays.get(key))) is not None
        and dtype.is_number
        and not is_finite(array)
    ]


def judge(
    everyones: list[list[Suspect]],
    floats: Floats,
    earlier: Record,
    open_earlier: Callable[[], AbstractContextManager[WeightsFile]] | None,
) -> tuple[list[str], Record]:
    """Returns the paths that make a step faulty, and what its record notes for the next.

    `earlier` is the record of the newest finite step, which `open_earlier` opens.
    """
    noted = earlier.get("guard", {})
    exempt = set(noted.get("exempt", ()))
    lengths = noted.get("lengths", {})
    exempt |= {path for path, n in floats.lengths.items() if lengths.get(path, n) != n}
    faulty = []
    for key, path, shape in itertools.chain(*everyones):
        if shape is None:
            faulty.append(path)
        elif not exempt.isdisjoint(_prefixes(path)):
            continue
        elif open_earlier and _was_finite(open_earlier, key, tuple(shape)):
            faulty.append(path)
        else:
            exempt.add(path)
    guard = {"exempt": sorted(exempt), "lengths": floats.lengths}
    return list(dict.fromkeys(faulty)), {
        "guard": guard
    } if exempt or floats.lengths else {}


def _prefixes(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(len(names) + 1)]


def _was_finite(
    open_earlier: Callable[[], AbstractContextManager[WeightsFile]],
    key: str,
    shape: Any,
) -> bool:
    # In doubt the step counts as faulty, which deletes nothing.
    with contextlib.suppress(OSError, CheckpointError), open_earlier() as file:
        spec = file.tensors.get(key)
        return spec is not None and spec.shape == shape and is_finite(file.read(key))
    return True
