"""Finds the layers that were added or removed: those without which two models are alike."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from ckptstructs.graph.nodes import LayerNode
from ckptstructs.matching.pairers.colours import Side, twins_if_alike

Layers = list[LayerNode]
# A layer with all its calls, or one call of an operation, by their positions.
_Unit = list[int]
# The number of calls that all trials together may look at.
_BUDGET = 30_000


class Explanation(NamedTuple):
    """One way in which a model may have been edited into the other.

    Attributes:
        oddness: Lower if the edit is likelier: a layer that has a name of its own, or
            that feeds no other.
        twins: The live and the saved layers in each place, once the edit is undone.
    """

    oddness: tuple[int, int]
    twins: list[tuple[Layers, Layers]]


def likeliest(sides: Sequence[Side]) -> list[Explanation]:
    """The likeliest edits that pair differently. None if there is none, or too many to try."""
    ours, theirs = map(_units, sides)
    choices = [
        (number, units, len(units) - len(other.get(sort, ())))
        for number, (own, other) in enumerate([(ours, theirs), (theirs, ours)])
        for sort, units in own.items()
        if len(units) > len(other.get(sort, ()))
    ]
    trials = math.prod(math.comb(len(units), extra) for _, units, extra in choices)
    if trials > 1 and trials * len(sides[0].calls) > _BUDGET:
        return []
    found = list(_explanations(sides, choices))
    least = min((explanation.oddness for explanation in found), default=None)
    distinct = {
        frozenset((*live, None, *saved) for live, saved in e.twins): e
        for e in found
        if e.oddness == least
    }
    return list(distinct.values())


def _units(side: Side) -> dict[Hashable, list[_Unit]]:
    """What may have been added, by its sort."""
    found: dict[Hashable, list[_Unit]] = {}
    for layer, calls in side.calls_of.items():
        if layer not in side.bound and layer not in side.passed_over:
            for unit in [calls] if layer in side.open else [[call] for call in calls]:
                sort = side.exact(side.calls[unit[0]]), len(unit)
                found.setdefault(sort, []).append(unit)
    return found


def _explanations(
    sides: Sequence[Side], choices: list[tuple[int, list[_Unit], int]]
) -> Iterator[Explanation]:
    # The first way takes the last layers for the extra ones, and so pairs by position.
    ways = (itertools.combinations(units[::-1], extra) for _, units, extra in choices)
    for chosen in itertools.product(*ways):
        extras: list[set[int]] = [set(), set()]
        for (number, _, _), units in zip(choices, chosen, strict=True):
            extras[number].update(*units)
        edited = list(zip(sides, extras, strict=True))
        if twins := twins_if_alike([side.without(extra) for side, extra in edited]):
            (a, b), (c, d) = (_oddness(side, extra) for side, extra in edited)
            yield Explanation((a + c, b + d), twins)


def _oddness(side: Side, extra: Collection[int]) -> tuple[int, int]:
    """How many of these layers have no name, and how many feed one that stays."""
    unnamed = inner = 0
    feeding: set[int] = set()
    for index, call in reversed(list(enumerate(side.calls))):
        layer = call.layer
        has_weights = layer in side.open or (
            layer in side.bound and layer and layer.children
        )
        if index in feeding or (has_weights and index not in extra):
            feeding.update(source for source, _ in call.sources)
        if index in extra and layer and layer in side.open:
            unnamed += not layer.label.chosen
            inner += index in feeding
    return unnamed, inner
