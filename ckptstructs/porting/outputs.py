"""Compares the outputs of the two models, up to the order of their axes."""

import itertools
from typing import NamedTuple

import numpy as np

from ckptstructs.graph.dtypes import Array

Outputs = list[tuple[str, Array]]


class Gap(NamedTuple):
    """How far one Keras output is from the nearest of the module's.

    Attributes:
        relative: The largest difference over the largest value, if that is above 1.
    """

    relative: float
    absolute: float
    key: str
    shape: tuple[int, ...]


def _gap(key: str, ours: Array, theirs: Array) -> Gap:
    best = Gap(np.inf, np.inf, key, ours.shape)
    ours, theirs = ours.squeeze(), theirs.squeeze()
    if sorted(ours.shape) != sorted(theirs.shape) or ours.dtype.kind not in "biuf":
        return best
    scale = max(float(np.abs(theirs.astype("f4")).max(initial=0)), 1)
    for order in itertools.permutations(range(theirs.ndim)):
        if (turned := theirs.transpose(order)).shape == ours.shape:
            apart = np.abs(
                np.subtract(ours, turned, dtype=np.result_type(ours, turned, "f4"))
            )
            largest = float(apart.max(initial=0))
            best = (
                best._replace(relative=largest / scale, absolute=largest)
                if largest < best.absolute
                else best
            )
    return best


def widest_gap(ours: Outputs, theirs: Outputs) -> Gap:
    def nearest(key: str, values: Array) -> Gap:
        none = Gap(np.inf, np.inf, key, values.shape)
        return min((_gap(key, values, other) for _, other in theirs), default=none)

    return max(itertools.starmap(nearest, ours), default=Gap(np.inf, np.inf, "", ()))


def are_in_order(ours: Outputs, theirs: Outputs, limit: float) -> bool:
    """Two heads of one shape could change places. Their keys or positions then decide."""
    by_key = dict(theirs)
    if by_key.keys() >= dict(ours).keys():
        theirs = [(key, by_key[key]) for key, _ in ours]
    pairs = zip(ours, theirs, strict=False) if len(ours) == len(theirs) else ()
    gaps = [_gap(key, values, other).relative for (key, values), (_, other) in pairs]
    return np.inf in gaps or all(gap < limit for gap in gaps)
