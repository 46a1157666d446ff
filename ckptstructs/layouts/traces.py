"""What one run of a torch module shows: where it uses each weight, and what comes of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptstructs.graph.dtypes import Array
from ckptstructs.layouts.likeness import Fingerprint
from ckptstructs.layouts.steps import Source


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
    """One run.

    Attributes:
        used: The keys of the tensors that it read, in that order.
        outputs: What the module returned, by key or position.
    """

    uses: list[Use] = dataclasses.field(default_factory=list)
    operations: list[Operation] = dataclasses.field(default_factory=list)
    used: dict[str, None] = dataclasses.field(default_factory=dict)
    outputs: list[tuple[str, Array]] = dataclasses.field(default_factory=list)
