"""What one run of a torch module shows, and whether two tensors hold the same values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.graph.dtypes import Array
from ckptstructs.layouts.steps import Source

# A few numbers that no transpose, reshape or padding with zeros changes.
Fingerprint = Array


def fingerprint(values: Array) -> Fingerprint:
    flat = np.nan_to_num(np.asarray(values, "float32").ravel(), posinf=0, neginf=0)
    sizes = np.abs(flat)
    found = [
        sizes.sum(dtype="f8"),
        flat.sum(dtype="f8"),
        np.square(flat).sum(dtype="f8"),
    ]
    return np.array([*found, sizes.max(initial=0)], "f8")


def distances(one: Fingerprint, others: Array) -> Array:
    """How far a fingerprint is from each row of `others`, relative to its size."""
    scale = np.maximum(one[[0, 0, 2, 3]], 1e-30)
    found: Array = (np.abs(others.reshape(-1, 4) - one) / scale).max(axis=1, initial=0)
    return found


def difference(ours: Array, theirs: Array) -> float:
    """The largest between the sorted values, relative to the largest value.

    Ours may have each value several times, as a table of positions has for each example.
    """
    repeats, rest = divmod(ours.size, theirs.size or 1)
    if rest or not repeats or not theirs.size:
        return np.inf
    one, other = (np.sort(np.asarray(a, "float32"), axis=None) for a in (ours, theirs))
    scale = max(abs(other[0]), abs(other[-1]))
    largest = np.abs(one.reshape(-1, repeats) - other[:, None]).max()
    # All zeros would be equal whatever the weights.
    return float(largest / scale) if scale and np.isfinite(largest) else np.inf


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """One call of a module with weights, one operation on bare ones, or a part of either.

    Attributes:
        name: The module's path, or the weight's.
        kind: The module's class, or the operation.
        tensors: Its weights, by their role in it.
        given: The fingerprint of its first input.
        rows: The first few rows of that input, along its last axis.
        outputs: What a Keras twin may give. For a recurrent layer, all steps or the last.
        position: How many operations came before it.
        claims: What it is, so that no two Keras layers are paired with one and the same.
        settings: The module's plain attributes.
        origin: The positions of the module's inputs from which its first input is computed.
    """

    name: str
    kind: str
    tensors: Mapping[str, Source]
    given: Fingerprint
    rows: Array | None
    outputs: tuple[Array, ...]
    position: int
    claims: frozenset[Any]
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    origin: frozenset[int] = frozenset()


class Operation(NamedTuple):
    """Any operation on the data, by the module that it is in or else its own name."""

    label: str
    result: Fingerprint


@dataclasses.dataclass
class Trace:
    """The record of one run of a torch module.

    Attributes:
        used: The keys of the tensors that it read, in that order.
        outputs: What the module returned, by key or position.
    """

    uses: list[Use] = dataclasses.field(default_factory=list)
    operations: list[Operation] = dataclasses.field(default_factory=list)
    used: dict[str, None] = dataclasses.field(default_factory=dict)
    outputs: list[tuple[str, Array]] = dataclasses.field(default_factory=list)
