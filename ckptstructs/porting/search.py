"""Pairs each Keras layer as the model runs, and goes back on a tie.

A layer often has several candidates: queries, keys and values all fit the same input. Only a
later layer tells which was right. So a run that gets stuck is made again with other choices,
the most recent first. A choice that got further is made again in the next block that is alike.
"""

import dataclasses
import functools
import heapq
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.adapters.keras.twin import Call, Unit, Weight
from ckptstructs.graph.dtypes import Array
from ckptstructs.layouts.steps import Source
from ckptstructs.porting import arrangements
from ckptstructs.porting.candidates import Candidate, Candidates

# So many runs that get no further end the search.
_PATIENCE, _PATIENCE_FOR_ORDER = 60, 12
_MOST_GUESSES_IN_A_ROW = 6
Outputs = list[tuple[str, Array]]
# Rounding grows from layer to layer, but not by this much in one.
JUMP = 30
# Says how far the outputs are from torch's, and whether they are in torch's order.
Judge = Callable[[Outputs], tuple[float, bool]]


class Choice(NamedTuple):
    unit: Unit
    candidates: list[Candidate]
    rank: int
    likeness: Hashable

    @property
    def taken(self) -> Candidate:
        return self.candidates[self.rank]


@dataclasses.dataclass
class Attempt:
    """One run of the Keras model.

    Attributes:
        stuck_at: The layer for which nothing was found, if the run ended there.
        misses: What came closest, for each layer that gave no recorded output.
        channels: The last axis of that layer's input.
        outputs: Those of the model, if it got to its end.
        gap: How far they are from torch's.
    """

    choices: list[Choice] = dataclasses.field(default_factory=list)
    stuck_at: Unit | None = None
    misses: dict[Unit, Candidate] = dataclasses.field(default_factory=dict)
    channels: int = 0
    outputs: Outputs | None = None
    gap: float = np.inf
    is_right: bool = False
    is_in_order: bool = False

    @property
    def progress(self) -> tuple[bool, bool, int]:
        return (
            self.is_in_order,
            self.is_right,
            sum(c.taken.error < np.inf for c in self.choices),
        )

    def first_jump(self, floor: float) -> float:
        """The first choice whose error is no mere growth of the rounding before it.

        The outputs count as one more choice. It is infinite if there is none.
        """
        noise = 0.0
        for at, error in enumerate([*(c.taken.error for c in self.choices), self.gap]):
            if max(floor, JUMP * noise) < error < np.inf:
                return at
            noise = max(noise, error) if error < np.inf else noise
        return np.inf

    def sources(self) -> dict[Weight, Source]:
        return {
            w: s for choice in self.choices for w, s in choice.taken.sources.items()
        }


class _Stuck(BaseException):
    """Ends a run. Keras would rewrite an `Exception`."""


class Search:
    """Finds the sources of all weights. `floor` is an error that rounding alone may cause."""

    def __init__(self, candidates: Candidates, judge: Judge, floor: float) -> None:
        self._candidates, self._judge, self._floor = candidates, judge, floor
        self._habits: dict[Hashable, int] = {}

    def best(self) -> Attempt:
        """The attempt that is right, or else the one that got furthest."""
        best = self._run([])
        while better := self._closer(best) or self._further(best):
            best = better
            self._habits |= {choice.likeness: choice.rank for choice in best.choices}
        self._candidates.assign(best.sources())
        return best

    def _further(self, best: Attempt) -> Attempt | None:
        patience = _PATIENCE_FOR_ORDER if best.is_right else _PATIENCE
        others = itertools.islice(
            self._others(best), 0 if best.is_in_order else patience
        )
        return next((one for one in others if one.progress > best.progress), None)

    def _closer(self, best: Attempt) -> Attempt | None:
        """A wrong choice may change little, as keys for queries do where attention is even."""
        if (at := best.first_jump(self._floor)) == np.inf:
            return None
        others = self._others(Attempt(best.choices[: int(at)]), exact_until=at)
        for one in itertools.islice(others, 2 * _PATIENCE_FOR_ORDER):
            if one.first_jump(self._floor) > at and one.progress >= best.progress:
                return one
        return None

    def rivals(self, best: Attempt) -> Iterator[tuple[Choice, Candidate]]:
        """Each tie of which another candidate does as well. One block speaks for its like."""
        seen = set[Hashable]()
        for at, choice in enumerate(best.choices):
            if choice.taken.error == np.inf or choice.likeness in seen:
                continue
            seen.add(choice.likeness)
            others = (
                choice._replace(rank=rank)
                for rank, one in enumerate(choice.candidates)
                if one.sources != choice.taken.sources
            )
            for other in others:
                attempt = self._run([*best.choices[:at], other])
                is_as_exact = attempt.first_jump(self._floor) >= best.first_jump(
                    self._floor
                )
                if attempt.progress >= best.progress and is_as_exact:
                    self._candidates.assign(best.sources())
                    yield choice, other.taken
                    break
        self._candidates.assign(best.sources())

    def _others(self, stuck: Attempt, exact_until: float = -1) -> Iterator[Attempt]:
        """Attempts with other choices: few changes first, and those near the end."""
        queue: list[tuple[float, int, list[Choice]]] = []
        order = itertools.count()

        def add_changes_of(attempt: Attempt, cost: float, floor: int) -> None:
            choices = attempt.choices
            ties = [
                n
                for n, choice in enumerate(choices)
                if choice.candidates[1:] and n >= floor
            ]
            for back, at in enumerate(reversed(ties)):
                choice = choices[at]
                for step in range(1, len(choice.candidates)):
                    other = choice._replace(
                        rank=(choice.rank + step) % len(choice.candidates)
                    )
                    distance = step + (back / 2 if attempt is stuck else 0)
                    heapq.heappush(
                        queue, (cost + distance, next(order), [*choices[:at], other])
                    )

        add_changes_of(stuck, 0, 0)
        if unflattened := _unflattened(stuck):
            heapq.heappush(queue, (1.5, next(order), unflattened))
        while queue:
            cost, _, start = heapq.heappop(queue)
            yield (attempt := self._run(start, exact_until))
            add_changes_of(attempt, cost, len(start))

    def _run(self, start: list[Choice], exact_until: float = -1) -> Attempt:
        attempt, visited = Attempt(), set[Unit]()
        claimed: set[Any] = set()
        taken: set[str] = set()

        def choose(
            unit: Unit, weights: list[Weight], find: Callable[[], list[Candidate]]
        ) -> Candidate | None:
            position = len(attempt.choices)
            if position < len(start):
                choice = start[position]
            else:
                found = find() or (
                    [] if unit.is_leaf and weights is unit.weights else [Candidate({})]
                )
                if not found:
                    return None
                likeness = _likeness(unit, weights, len(found))
                choice = Choice(
                    unit, found, self._habits.get(likeness, 0) % len(found), likeness
                )
            attempt.choices.append(choice)
            self._candidates.assign(choice.taken.sources)
            claimed.update(choice.taken.use.claims if choice.taken.use else ())
            taken.update(
                key for source in choice.taken.sources.values() for key in source.keys
            )
            return choice.taken

        def pair(call: Call) -> None:
            if not (unit := call.unit).weights or unit in visited:
                return
            visited.add(unit)
            bare, candidates = unit.weights, self._candidates
            if unit.is_leaf:
                position = len(attempt.choices)
                found = choose(
                    unit,
                    unit.weights,
                    lambda: candidates.for_leaf(call, claimed, taken),
                )
                if position >= len(start):
                    attempt.misses[unit] = candidates.nearest_miss
                leaves = [
                    c
                    for c in attempt.choices[-_MOST_GUESSES_IN_A_ROW:]
                    if c.unit.is_leaf
                ]
                if (
                    not found
                    or sum(c.taken.error == np.inf for c in leaves)
                    >= _MOST_GUESSES_IN_A_ROW
                ):
                    attempt.stuck_at = unit
                    shape = call.first_input().shape
                    attempt.channels = shape[-1] if len(shape) > 2 else 0
                    raise _Stuck
                is_due = len(attempt.choices) == exact_until + 1
                if is_due and attempt.first_jump(self._floor) <= exact_until:
                    raise _Stuck
                # Another call of the layer may use these.
                bare = [
                    w
                    for w in unit.weights
                    if w not in found.sources and len(w.shape) > 1
                ]
            for weight in bare:
                choose(
                    unit,
                    [weight],
                    functools.partial(candidates.guesses, [weight], taken),
                )

        try:
            attempt.outputs = self._candidates.model.run(pair)
        except _Stuck:
            return attempt
        attempt.gap, is_in_order = self._judge(attempt.outputs)
        attempt.is_right = attempt.gap < self._candidates.limit
        attempt.is_in_order = attempt.is_right and is_in_order
        return attempt


def _likeness(unit: Unit, weights: list[Weight], count: int) -> Hashable:
    """A key that a choice shares with the like of it in another block."""
    names = [
        (re.sub(r"\d+", "", "/".join(w.path.split("/")[-2:])), w.shape) for w in weights
    ]
    return type(unit.layer), *names, min(count, 5)


def _unflattened(stuck: Attempt) -> list[Choice] | None:
    """The last Dense may have been reshaped to an image, which torch has by channel."""
    last = stuck.choices[-1] if stuck.choices else None
    widths = {weight.shape[-1] for weight in last.taken.sources} if last else ()
    if not last or "Dense" not in last.unit.kinds or stuck.channels < 2:
        return None
    if (width := min(widths)) % stuck.channels or width == stuck.channels:
        return None
    sources = {
        weight: arrangements.by_pixel(
            source, weight.shape, len(weight.shape) - 1, stuck.channels
        )
        for weight, source in last.taken.sources.items()
    }
    other = last._replace(
        candidates=[last.taken._replace(sources=sources)], rank=0, likeness=None
    )
    return [*stuck.choices[:-1], other]
