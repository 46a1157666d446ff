"""The first pass of a load: every checksum, and what only the values can tell."""

import errno
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckptstructs import errors
from ckptstructs.adapters.backend import Arrays
from ckptstructs.adapters.torch import ties
from ckptstructs.adapters.transfer import Transfer
from ckptstructs.adapters.walk import Walk
from ckptstructs.errors import ReplacedError
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import regions
from ckptstructs.graph.dtypes import Array, DType, Sort, Spec
from ckptstructs.graph.nodes import Node, StoredNode, VariableNode
from ckptstructs.graph.regions import Region
from ckptstructs.matching.plan import Plan


def one_version(file: WeightsFile, fingerprints: list[int]) -> None:
    if len(set(fingerprints)) > 1:
        message = "The processes do not all see the same checkpoint"
        raise ReplacedError(errno.ENOENT, message, file.name)


def checksums(
    file: WeightsFile,
    plan: Plan,
    live: Walk,
    transfer: Transfer,
    into: Mapping[str, Array],
) -> None:
    """Checks all that will be loaded, and keeps the tensors that `into` has arrays for.

    Of a sharded variable, it checks only what this process holds.
    """
    wanted: dict[str, list[Region] | None] = {}
    for ours, saved in plan.loads.items():
        for node in saved:
            for key in node.keys.values():
                if key in wanted or len(saved) > 1:
                    wanted[key] = None
                elif key not in into:
                    wanted[key] = _share_of(ours, live, transfer)
    wanted.update((key, None) for node in plan.expected for key in node.keys.values())
    file.check_regions(wanted, into)


def _share_of(node: Node, live: Walk, transfer: Transfer) -> list[Region] | None:
    spread = type(node) is VariableNode and transfer.spread(live.objects[node])
    return list(spread.share(live.objects[node])) if spread else None


def read_regions(
    file: WeightsFile, key: str, held: Sequence[Region] | None
) -> list[Array]:
    """Reads regions of a tensor. In the stored type. None stands for the whole tensor."""
    if held is None:
        return [file.read(key)]
    dtype = file.tensors[key].dtype
    wanted = [(key, r, Spec(dtype, regions.shape_of(r)).empty()) for r in held]
    file.read_regions(wanted)
    return [array for _, _, array in wanted]


def warn_of_other_processes(
    file: WeightsFile, plan: Plan, differing: Collection[str], there: int, here: int
) -> None:
    own = [
        ours.path
        for ours, saved in (plan.loads.items() if differing and here != there else ())
        if any(key in differing for key in saved[0].keys.values())
    ]
    if own:
        errors.warn(
            f"{file.name} was saved by {there} processes, and is loaded by {here}. Each had "
            f"its own {errors.shortened(own)}, and now gets that of the first."
        )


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
    return found | _of_tied_tensors(file, plan, live)


def _of_tied_tensors(file: WeightsFile, plan: Plan, live: Walk) -> dict[Node, str]:
    if not sys.modules.get("torch"):
        return {}
    saved: dict[Node, tuple[StoredNode, DType]] = {
        ours: (theirs[0], ours.dtype)
        for ours, theirs in plan.loads.items()
        if isinstance(ours, VariableNode)
    }

    def read(node: Node) -> Array:
        theirs, dtype = saved[node]
        return cast(file.read(theirs.keys[""]), dtype.numpy)

    objects = {node: live.objects[node] for node in saved}
    return {
        second: f"shares its memory with {first.path}, but they differ in the file"
        for first, second in ties.contested(objects, read)
    }


def _same(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(_equal(one[s], other[s]) for s in one)


def _equal(one: Array, other: Array) -> bool:
    """Whether two arrays have the same values. A NaN equals a NaN."""
    return one.shape == other.shape and bool(
        np.all((one == other) | ((one != one) & (other != other)))
    )


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # We say it ourselves, with the path.
        return array.astype(dtype)


def warn_of_differences(
    file: WeightsFile, plan: Plan, live: Walk, transfer: Transfer
) -> None:
    """Comes before any assignment, since a warning may be turned into an error."""
    session = transfer.session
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
        for ours, saved in plan.loads.items()
        if isinstance(ours, VariableNode)
        and (spec := saved[0].spec)
        and spec.dtype is not ours.dtype
        and any(
            _loses_precision(array, ours.dtype)
            for array in read_regions(
                file, saved[0].keys[""], _share_of(ours, live, transfer)
            )
        )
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
