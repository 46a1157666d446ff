"""The NaN guard: whether a step is finite, and so may replace older ones.

A trainable weight must be finite. So must a float array in the root's own structures, but
it may hold infinity on purpose, as a mask does, or be a log. So such an array is exempt for
good if it or its list has grown, or if it is not finite when it is first saved. But the first
step counts as faulty if it has NaN in an array that was finite when the run began.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ckptstructs.checkpoint.watching import Floats, float_arrays
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.run_records import Record
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.dtypes import Array
from ckptstructs.live.leaves import ArrayLeaf
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk

_VALUES_AT_ONCE = 1 << 18
# Of a tensor that is not finite: its key, its path, its shape, and whether it has NaN now
# though it began finite.
Suspect = tuple[str, str, Any, bool]


def is_finite(array: Array) -> bool:
    flat, starts = array.reshape(-1), range(0, array.size, _VALUES_AT_ONCE)
    return all(np.isfinite(flat[n : n + _VALUES_AT_ONCE]).all() for n in starts)


def finite_arrays(live: Walk) -> dict[str, Any]:
    """The shape of each float array in the root's own structures that is finite now, by path."""
    nodes = [
        node
        for node in float_arrays(live)
        if type(leaf := live.objects[node]) is ArrayLeaf
        and leaf.handler.has_values(leaf.array)
    ]
    transfer, found = Transfer(), {}
    for node in nodes:
        # JAX may have been given the array for good. Then nothing is known of it.
        with contextlib.suppress(RuntimeError):
            if all(map(is_finite, transfer.local_shards(live.objects[node]))):
                found[node.path] = node.shape
    return found


def suspects_among(
    tensors: Iterable[Tensor], floats: Floats, at_start: Mapping[str, Any]
) -> Iterator[Suspect]:
    """`at_start` is what `finite_arrays` gave. A weight has no shape here: it always counts."""
    for key, dtype, array, part in tensors:
        path = floats.weights.get(key, floats.arrays.get(key))
        if path is not None and dtype.is_number and not is_finite(array):
            shape = part[1] if part else array.shape
            is_spoiled = at_start.get(path) == shape and bool(np.isnan(array).any())
            yield key, path, None if key in floats.weights else shape, is_spoiled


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
    for key, path, shape, is_spoiled in itertools.chain(*everyones):
        if shape is None or (is_spoiled and not open_earlier):
            faulty.append(path)
        elif not exempt.isdisjoint(_prefixes(path)):
            continue
        elif open_earlier and _was_finite(open_earlier, key, tuple(shape)):
            faulty.append(path)
        else:
            exempt.add(path)
    guard = {"exempt": sorted(exempt), "lengths": floats.lengths}
    noted = {"guard": guard} if exempt or floats.lengths else {}
    return list(dict.fromkeys(faulty)), noted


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
