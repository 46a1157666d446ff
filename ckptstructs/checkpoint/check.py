"""The first pass of a load: every checksum, and what only the values can tell."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ckptstructs import errors
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.frameworks.backend import Arrays
from ckptstructs.frameworks.walk import Walk
from ckptstructs.graph.dtypes import Array, DType, Sort
from ckptstructs.graph.nodes import Node, StoredNode, VariableNode
from ckptstructs.matching.plan import Plan


def checksums(file: WeightsFile, plan: Plan) -> None:
    nodes = [*(n for saved in plan.loads.values() for n in saved), *plan.expected]
    file.check(list({key: None for node in nodes for key in node.keys.values()}))


class StoredArrays(Mapping[str, Array]):
    """A stored node's arrays. Each is read when it is asked for, and is the caller's."""

    def __init__(self, file: WeightsFile, node: StoredNode) -> None:
        self._file, self._keys = file, node.keys

    def __getitem__(self, suffix: str) -> Array:
        return self._file.read(self._keys[suffix])

    def __contains__(self, suffix: object) -> bool:
        return suffix in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def objections(
    file: WeightsFile, plan: Plan, live: Walk, session: Any
) -> dict[Node, str]:
    found: dict[Node, str] = {}
    for ours, saved in plan.loads.items():
        if len(saved) == 1 and ours not in live.states:
            continue
        arrays = StoredArrays(file, saved[0])
        for other in saved[1:]:
            if not _same(arrays, StoredArrays(file, other)):
                found[ours] = (
                    f"is shared here, but {saved[0].path} and {other.path} differ in "
                    "the file"
                )
        if ours in live.states and (
            why := live.states[ours].objection(arrays, session)
        ):
            found[ours] = why
    return found


def _same(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(_equal(one[s], other[s]) for s in one)


def _equal(one: Array, other: Array) -> bool:
    """A NaN equals a NaN."""
    return one.shape == other.shape and bool(
        np.all((one == other) | ((one != one) & (other != other)))
    )


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # We say it ourselves, with the path.
        return array.astype(dtype)


def warn_of_differences(
    file: WeightsFile, plan: Plan, live: Walk, session: Any
) -> None:
    """Comes before any assignment, since a warning may be turned into an error."""
    live.warn_of_unsavable(plan.active, "load")
    cautions = [
        f"{node.path} {caution}"
        for node, state in live.states.items()
        if node in plan.loads
        and (caution := state.caution(StoredArrays(file, plan.loads[node][0]), session))
    ]
    if cautions:
        errors.warn(
            f"Loading {errors.shortened(cautions, 3, '; ')}. To keep it, skip that path."
        )

    lossy = [
        f"{ours.path} ({spec.dtype.name} to {ours.dtype.name})"
        for ours, (theirs, *_) in plan.loads.items()
        if isinstance(ours, VariableNode)
        and (spec := theirs.spec)
        and spec.dtype is not ours.dtype
        and _loses_precision(file.read(theirs.keys[""]), ours.dtype)
    ]
    if lossy:
        errors.warn(f"Loading loses precision in {errors.shortened(lossy)}.")

    differing = []
    for node, expected in plan.expected.items():
        array = file.read(node.keys[""])
        if not np.allclose(array, expected, rtol=1e-6, atol=0):
            differing.append(f"{node.path} is {array:g} in the file, {expected:g} here")
    if differing:
        errors.warn(
            f"Hyperparameters are not loaded, and {errors.shortened(differing, 3, '; ')}. "
            "To resume exactly, create the optimizer with the file's values."
        )


def _loses_precision(array: Array, dtype: DType) -> bool:
    narrowed = cast(array, dtype.numpy)
    # An integer that wraps around also wraps back.
    is_whole = array.dtype.kind in "iu" and dtype.sort is Sort.INTEGER
    return not _equal(narrowed if is_whole else cast(narrowed, array.dtype), array)
