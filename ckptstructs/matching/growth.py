"""Where a saved tensor's values go in a weight that has grown."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.graph.dtypes import Array, Shape
from ckptstructs.graph.regions import Region


class Axis(NamedTuple):
    """The old value at each of `sources` goes to the same entry of `targets`."""

    old_size: int
    new_size: int
    sources: Array
    targets: Array

    @classmethod
    def leading(cls, old_size: int, new_size: int) -> "Axis":
        return cls(old_size, new_size, np.arange(old_size), np.arange(old_size))

    @property
    def is_unchanged(self) -> bool:
        is_whole = self.old_size == self.new_size == len(self.sources)
        return is_whole and np.array_equal(self.sources, self.targets)


class Placement(NamedTuple):
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(axis.new_size for axis in self.axes)

    def put(self, old: Array, into: Array, region: Region) -> None:
        """Puts the old values in their places, where `into` is that region of the new."""
        sources, targets = [], []
        for axis, (start, stop) in zip(self.axes, region, strict=True):
            inside = (start <= axis.targets) & (axis.targets < stop)
            sources.append(axis.sources[inside])
            targets.append(axis.targets[inside] - start)
        into[_index(targets)] = old[_index(sources)]

    def of_slot(self, old: Shape, new: Shape | None = None) -> "Placement | None":
        """The placement for a slot of these shapes, which may lack axes or have a size of one.

        None if it does not show which axes it has.
        """
        found = {}
        for kept in itertools.combinations(range(len(self.axes)), len(old)):
            is_factored = len(old) == len(self.axes)
            axes = [
                Axis.leading(1, 1)
                if is_factored and size == 1 != axis.old_size
                else axis
                for size, axis in zip(
                    old, map(self.axes.__getitem__, kept), strict=True
                )
            ]
            slot = Placement(tuple(axes))
            if tuple(axis.old_size for axis in axes) == old and new in (
                None,
                slot.shape,
            ):
                found[tuple(0 if axis.is_unchanged else id(axis) for axis in axes)] = (
                    slot
                )
        return next(iter(found.values())) if len(found) == 1 else None


def _index(positions: Sequence[Array]) -> tuple[Any, ...]:
    """An index of these positions, with a slice for each run. At most one axis is no run."""
    return tuple(
        slice(some[0], some[-1] + 1)
        if some.size and (np.diff(some) == 1).all()
        else some
        for some in positions
    )


def leading(old: Shape, new: Shape) -> Placement | None:
    """The placement in which old values lead, or None if the new shape is smaller anywhere."""
    if len(old) != len(new) or any(o > n for o, n in zip(old, new, strict=True)):
        return None
    return Placement(tuple(map(Axis.leading, old, new)))


def by_token(
    old: Sequence[Any], new: Sequence[Any], reserved: int, sizes: tuple[int, int]
) -> Axis:
    """Rows follow their tokens. The reserved ones stay, and so do any after the last token."""
    rows = {token: row for row, token in enumerate(old, reserved)}
    pairs = [(row, row) for row in range(reserved)]
    pairs += [(rows[t], row) for row, t in enumerate(new, reserved) if t in rows]
    spare = sizes[0] - reserved - len(old)
    if spare == sizes[1] - reserved - len(new):
        pairs += [(sizes[0] - n, sizes[1] - n) for n in range(spare, 0, -1)]
    sources, targets = np.array(pairs, "int64").reshape(-1, 2).T
    return Axis(*sizes, sources, targets)
