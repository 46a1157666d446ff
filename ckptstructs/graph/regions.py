"""Boxes inside a tensor: what one process holds of it, or one slice in a file."""

import math
from collections.abc import Sequence
from typing import Any

from ckptstructs.graph.dtypes import Shape

# A start and an end for each axis.
Region = tuple[tuple[int, int], ...]


def whole(shape: Shape) -> Region:
    return tuple((0, size) for size in shape)


def shape_of(region: Region) -> Shape:
    return tuple(end - start for start, end in region)


def count(region: Region) -> int:
    return math.prod(shape_of(region))


def overlap(one: Region, other: Region) -> Region | None:
    found = []
    for (a, b), (c, d) in zip(one, other, strict=True):
        if (start := a if a > c else c) >= (end := b if b < d else d):
            return None
        found.append((start, end))
    return tuple(found)


def around(regions: Sequence[Region]) -> Region:
    """The smallest that holds them all."""
    return tuple(
        (min(start for start, _ in axis), max(end for _, end in axis))
        for axis in zip(*regions, strict=True)
    )


def index(region: Region, within: Region) -> tuple[Any, ...]:
    """What gives a view of `region`, in an array that holds `within`."""
    pairs = zip(region, within, strict=True)
    return (*(slice(a - origin, b - origin) for (a, b), (origin, _) in pairs), ...)
