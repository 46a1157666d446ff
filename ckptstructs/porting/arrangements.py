"""The ways in which a torch tensor may lie in a Keras weight, the usual ones first.

This is all that a port knows of layers, besides the gates of recurrent ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ckptstructs.graph.dtypes import Array, Shape
from ckptstructs.layouts.steps import MOST_RESERVED_ROWS, Source, to_shape

_MOST_AXES_TO_PERMUTE = 5


def of_shape(source: Source, have: Shape, want: Shape) -> list[Source]:
    """Each way to make a weight of the shape `want` of all of a tensor."""
    if math.prod(have) != math.prod(want):
        return []
    if source.steps and source.steps[-1][0] not in ("slice", "concatenate", "reshape"):
        return [source] if have == want else []  # It is laid out for Keras already.
    found: dict[tuple[object, ...], Source] = {}
    for seen_as, order in _orders(have, want):
        start = source if seen_as == have else source.then(("reshape", seen_as))
        found.setdefault(_effect(seen_as, order), to_shape(start, seen_as, order, want))
    return list(found.values())


def of_a_longer_table(source: Source, have: int, want: int) -> list[Source]:
    """The runs of a table's rows that a shorter one may have: its first, or those after a few."""
    starts = (have - want, 0) if have - want <= MOST_RESERVED_ROWS else (0, 1, 2)
    return [source.then(("slice", 0, start, start + want)) for start in starts]


def _effect(shape: Shape, order: tuple[int, ...]) -> tuple[object, ...]:
    """A key that is equal for two transposes which move the values alike."""
    # The size and the stride of each run of axes that stay together.
    runs: list[list[int]] = []
    for axis in order:
        size, stride = shape[axis], math.prod(shape[axis + 1 :])
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    return tuple(map(tuple, runs))


def _orders(have: Shape, want: Shape) -> Iterator[tuple[Shape, tuple[int, ...]]]:
    """Pairs of a shape to see the tensor in, and the order in which to take those axes."""
    axes, sizes = tuple(range(len(have))), [size for size in want if size > 1]
    if len(have) == 1 or (len(sizes) <= 1 and sum(size > 1 for size in have) <= 1):
        yield have, axes
        return
    if len(have) == 2:
        yield from _of_a_matrix(have, want)
        return
    # A convolution, where Keras may have the channels of a depthwise one apart, or all in a row.
    window = have[2:]
    if want[: len(window)] == window or want == (math.prod(have[1:]), have[0]):
        if len(want) == 2 or want[-2:] == have[1::-1] or have[1] == 1:
            yield have, (*axes[2:], 1, 0)
        if len(want) == 2:
            yield have, (*axes[1:], 0)
    for order in (
        itertools.permutations(axes) if len(have) <= _MOST_AXES_TO_PERMUTE else ()
    ):
        if [have[axis] for axis in order if have[axis] > 1] == sizes:
            yield have, order


def _of_a_matrix(have: Shape, want: Shape) -> Iterator[tuple[Shape, tuple[int, ...]]]:
    """The orders for a matrix, whose rows or columns Keras may have as several axes."""
    axes = range(len(want))
    choices = [rows for n in axes[1:] for rows in itertools.combinations(axes, n)]
    # Keras has the outputs last, and torch has them in the rows.
    for rows in sorted(
        choices, key=lambda rows: (rows[0] + len(rows) != len(want), rows[0] != 0)
    ):
        if math.prod(want[axis] for axis in rows) == have[0]:
            listed = [*rows, *(axis for axis in axes if axis not in rows)]
            if listed == list(axes):
                yield have, (0, 1)
            elif listed == [*axes[rows[0] :], *axes[: rows[0]]]:
                yield have, (1, 0)
            else:
                yield (
                    tuple(want[axis] for axis in listed),
                    tuple(np.argsort(listed).tolist()),
                )


def channels_of(ours: Array, theirs: Array | None) -> int | None:
    """How many channels these flat rows have, if torch's go by channel and ours by pixel."""
    if theirs is None or ours.ndim < 2 or ours.shape[-1] != theirs.shape[-1]:
        return None
    width = ours.shape[-1]
    row, limit = ours.reshape(-1, width)[0], 0.01 * np.abs(theirs[0]).max()
    for count in (n for n in range(1, width) if width % n == 0):
        if np.abs(theirs[0].reshape(count, -1).T.ravel() - row).max() <= limit:
            return count if count > 1 else None
    return None


def by_pixel(source: Source, shape: Shape, axis: int, channels: int) -> Source:
    """Has one axis of a weight, which goes by channel and then by pixel, go the other way."""
    split = (*shape[:axis], channels, shape[axis] // channels, *shape[axis + 1 :])
    order = [*range(len(split))]
    order[axis : axis + 2] = axis + 1, axis
    return source.then(
        ("reshape", split), ("transpose", tuple(order)), ("reshape", shape)
    )
