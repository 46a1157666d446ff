"""The steps that make a Keras weight of torch's tensors, and their undoing.

A step is a name and its arguments. Only the first can join several tensors, and only
reshapes can come before a slice. So every list of steps can be undone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.graph.dtypes import Array, Shape

Step = tuple[Any, ...]
# The rows at the start of a table that RoBERTa and BART never use as positions.
MOST_RESERVED_ROWS = 2
_JOINS: Mapping[str, Callable[..., Array]] = {
    "sum": lambda arrays: sum(arrays[1:], arrays[0]),
    "stack": np.stack,
    "concatenate": np.concatenate,
}


def _reordered(array: Array, axis: int, order: Sequence[int]) -> Array:
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"{order} is no order")
    blocks = np.split(array, len(order), axis)
    return np.concatenate([blocks[number] for number in order], axis)


def _sliced(array: Array, axis: int, start: int, stop: int) -> Array:
    if not 0 <= start <= stop <= array.shape[axis]:
        raise ValueError(f"{start}:{stop} is not within {array.shape}")
    return array[(slice(None),) * (axis % array.ndim) + (slice(start, stop),)]


_STEPS: Mapping[str, Callable[..., Array]] = {
    "transpose": np.transpose,
    "reshape": np.reshape,
    "slice": _sliced,
    "reorder": _reordered,
}


class Source(NamedTuple):
    """Where the values of one Keras weight come from."""

    keys: tuple[str, ...]
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> "Source":
        return Source(self.keys, self.steps + steps)

    def made_of(self, arrays: Sequence[Array]) -> Array:
        """The weight, given the tensors of its keys. It may be a view of one."""
        join, steps = self._split()
        array = _JOINS[join[0]](list(arrays), *join[1:]) if join else arrays[0]
        for name, *arguments in steps:
            array = _STEPS[name](array, *arguments)
        return array

    def _split(self) -> tuple[Step, tuple[Step, ...]]:
        is_joined = bool(self.steps) and self.steps[0][0] in _JOINS
        if not self.keys or is_joined != (len(self.keys) > 1):
            raise ValueError(
                "just the first step must join its keys, if there are several"
            )
        return (self.steps[0], self.steps[1:]) if is_joined else ((), self.steps)

    def shapes(self, of_keys: Sequence[Shape]) -> list[Shape]:
        """The shape before each step that is no join, and at the end. No memory is spent."""
        join, steps = self._split()
        shape = of_keys[0]
        if join and join[0] == "concatenate":
            flat = [
                np.empty((*s[: join[1]], 0, *s[join[1] :][1:]), "V0") for s in of_keys
            ]
            length = sum(s[join[1]] for s in of_keys)
            shape = tuple(n or length for n in np.concatenate(flat, join[1]).shape)
        elif len(set(of_keys)) > 1:
            raise ValueError("its keys differ in shape")
        elif join and join[0] == "stack":
            shape = (len(of_keys), *shape)
        found, may_slice = [shape], not join
        for name, *arguments in steps:
            if name == "slice" and not may_slice:
                raise ValueError("only reshapes can come before its one slice")
            may_slice &= name == "reshape"
            found.append(_STEPS[name](np.empty(found[-1], "V0"), *arguments).shape)
        return found

    def part(self) -> tuple[Step, ...]:
        """The steps that choose a part of its one tensor. None do if it takes all."""
        names = [step[0] for step in self.steps]
        return self.steps[: names.index("slice") + 1] if "slice" in names else ()

    def undone(self, weight: Array, of_keys: Sequence[Shape]) -> list[Array]:
        """For each key, the values of its `part`. A sum is given to the first key alone."""
        join, steps = self._split()
        shapes = self.shapes(of_keys)
        for number in reversed(range(len(self.part()), len(steps))):
            name, *arguments = steps[number]
            if name == "reshape":
                weight = weight.reshape(shapes[number])
            else:
                weight = _STEPS[name](
                    weight, *arguments[:-1], np.argsort(arguments[-1]).tolist()
                )
        if not join:
            return [weight]
        if join[0] == "sum":
            return [weight, *[np.zeros_like(weight)] * (len(of_keys) - 1)]
        if join[0] == "stack":
            return list(weight)
        ends = np.cumsum([shape[join[1]] for shape in of_keys[:-1]])
        return np.split(weight, ends, join[1])


def share_of(source: Source, of_keys: Sequence[Shape]) -> float:
    """How much of each of its tensors it takes. Reserved rows do not count."""
    rows = of_keys[0][0] if len(of_keys[0]) == 2 else None
    if any(
        source.steps == (("slice", 0, n + 1, rows),) for n in range(MOST_RESERVED_ROWS)
    ):
        return 1.0
    taken = source.shapes(of_keys)[len(source.part())]
    return math.prod(taken) / math.prod(of_keys[0]) if source.part() else 1.0


def to_shape(source: Source, have: Shape, order: Sequence[int], want: Shape) -> Source:
    """Adds a transpose and then a reshape, each unless it would do nothing."""
    steps: list[Step] = []
    if list(order) != sorted(order):
        steps.append(("transpose", tuple(order)))
    if tuple(have[axis] for axis in order) != tuple(want):
        steps.append(("reshape", tuple(want)))
    return source.then(*steps)


def described(source: Source) -> str:
    steps = [" ".join(map(str, step)) for step in source.steps]
    return ", ".join([" and ".join(source.keys), *steps])
