"""The uses that one torch layer is to several Keras layers, or several to one."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ckptstructs.adapters.keras.twin import Unit
from ckptstructs.graph.dtypes import Array, Shape
from ckptstructs.layouts.steps import Source, Step
from ckptstructs.layouts.traces import Use

ShapeOf = Callable[[Source], Shape]
_MOST_FUSED = 4


def slices(use: Use, unit: Unit, shape_of: ShapeOf) -> Iterator[Use]:
    """The parts of a fused layer that are of this unit's size, such as its queries."""
    kernel = max(unit.weights, key=lambda weight: math.prod(weight.shape))
    matrices = [s for s in use.tensors.values() if len(shape_of(s)) >= 2]
    is_plain = not any(source.steps for source in use.tensors.values())
    if not (len(matrices) == 1 and is_plain and use.outputs):
        return
    shape, output = shape_of(matrices[0]), use.outputs[0]
    along = 1 if len(shape) > 2 else -1  # A convolution's channels come first.
    total = output.shape[along] if output.ndim > 1 else 0
    size, rest = divmod(math.prod(kernel.shape) * total, math.prod(shape))
    if rest or not 0 < size < total or total not in shape[:2]:
        return
    part = functools.partial(_part, use, shape_of, shape.index(total))
    is_even = total % size == 0 and total <= _MOST_FUSED * size
    # With grouped queries, the keys and the values are the last two parts, and smaller.
    starts = range(0, total, size) if is_even else (0, total - 2 * size, total - size)
    # Each run of outputs overlaps each part by head, so their claims cross.
    for start in (start for start in dict.fromkeys(starts) if start >= 0):
        values = output.take(range(start, start + size), along)
        steps = functools.partial(_of_a_run, start, size)
        yield part(steps, values, [(start, number) for number in range(3)])
    heads = kernel.shape[1] if len(kernel.shape) == 3 and len(shape) == 2 else 1
    for number in range(
        3 if heads > 1 and total == 3 * size and not size % heads else 0
    ):
        values = output.reshape(-1, heads, 3, size // heads)[:, :, number]
        steps = functools.partial(_of_each_head, heads, number)
        yield part(steps, values, [(start, number) for start in starts])


def _of_a_run(start: int, size: int, _: Shape, axis: int) -> tuple[Step, ...]:
    return (("slice", axis, start, start + size),)


def _of_each_head(heads: int, number: int, shape: Shape, axis: int) -> tuple[Step, ...]:
    """The steps to one part of a layer that has each head's query, key and value together."""
    before, size, after = shape[:axis], shape[axis] // 3, shape[axis + 1 :]
    return (
        ("reshape", (*before, heads, 3, size // heads, *after)),
        ("slice", axis + 1, number, number + 1),
        ("reshape", (*before, size, *after)),
    )


def _part(
    use: Use,
    shape_of: ShapeOf,
    axis: int,
    steps: Callable[..., tuple[Step, ...]],
    values: Array,
    pieces: Sequence[tuple[int, int]],
) -> Use:
    tensors = {
        role: source.then(
            *steps(shape_of(source), min(axis, len(shape_of(source)) - 1))
        )
        for role, source in use.tensors.items()
    }
    claims = frozenset(itertools.product(use.claims, pieces))
    return dataclasses.replace(use, tensors=tensors, outputs=(values,), claims=claims)


def fusions(uses: Sequence[Use], unit: Unit, shape_of: ShapeOf) -> Iterator[Use]:
    """Two or three layers on one input, as the one layer that Keras may have for them."""
    size = max(math.prod(weight.shape) for weight in unit.weights)
    linear = [
        use
        for use in uses
        if "weight" in use.tensors
        and len(shape_of(use.tensors["weight"])) == 2
        and math.prod(shape_of(use.tensors["weight"])) < size
    ][: _MOST_FUSED + 1]
    for group in (g for count in (2, 3) for g in itertools.permutations(linear, count)):
        shapes = [shape_of(use.tensors["weight"]) for use in group]
        is_alike = (
            len(
                {
                    (s[1], *u.tensors, u.outputs[0].shape[:-1])
                    for s, u in zip(shapes, group, strict=True)
                }
            )
            == 1
        )
        if (
            is_alike
            and sum(map(math.prod, shapes)) == size
            and (tensors := _joined(group))
        ):
            yield dataclasses.replace(
                group[0],
                name=" and ".join(use.name for use in group),
                tensors=tensors,
                outputs=(np.concatenate([use.outputs[0] for use in group], -1),),
                claims=frozenset().union(*(use.claims for use in group)),
            )


def _joined(group: Sequence[Use]) -> dict[str, Source] | None:
    found = {}
    for role in group[0].tensors:
        sources = [use.tensors[role] for use in group]
        keys = tuple(dict.fromkeys(key for source in sources for key in source.keys))
        if not any(source.steps for source in sources) and len(keys) == len(group):
            found[role] = Source(keys, (("concatenate", 0),))
        elif len(keys) == 1 and len(group) == 3 and sources == sorted(sources):
            found[role] = Source(keys)  # The thirds of one tensor, in their order.
        else:
            return None
    return found


def stacks(uses: Sequence[Use], first: Use, unit: Unit) -> Iterator[Use]:
    """Several layers of one recurrent module, as the cells of one Keras layer."""
    depth = sum(weight.name == "recurrent_kernel" for weight in unit.weights)
    start = uses.index(first)
    group = [
        use for use in uses[start : start + depth] if "recurrent_kernel" in use.tensors
    ]
    if 1 < depth == len(group):
        tensors = {
            f"{n}.{role}": s
            for n, use in enumerate(group)
            for role, s in use.tensors.items()
        }
        claims = frozenset().union(*(use.claims for use in group))
        yield dataclasses.replace(
            first, tensors=tensors, outputs=group[-1].outputs, claims=claims
        )
