"""Pairs layers that a file only lists, with no attribute or key to tell them by.

Chosen names decide, and then shapes and order. Order tells twins apart only where it has a
meaning in the model too: in a list or a Sequential, and not among a dict's keys or an
object's attributes, which anyone may write the other way round.
"""

import functools
import itertools
import operator
import re
from collections.abc import Hashable, Iterator

from ckptstructs.graph.nodes import LayerNode, Node, StackNode
from ckptstructs.graph.traversal import holds_weights
from ckptstructs.matching.pairers import by_order
from ckptstructs.matching.pairing import (
    Layers,
    Pairing,
    Pairs,
    groups,
    shapes_in,
    unpaired,
)


def pair(live: Layers, saved: Layers, skipped: set[Node], *, is_exact: bool) -> Pairing:
    """Pairs two lists of layers, and notes the twins that are in doubt.

    `is_exact` is for a file that lists the layers just as their holder did.

    Otherwise the order in which Keras numbered them must bear it out.
    """
    named = by_order.by_chosen_names(live, saved)
    live, saved = unpaired(live, saved, named)
    by_position = by_order.ByOrder(True, skipped, {}, False)
    found = Pairing()
    if not (is_exact and all(_is_ordered(layer.parent) for layer in live)):
        for ours, theirs in groups(live, saved, _likeness):
            found.pairs.extend(by_position.pair(ours, theirs).pairs)
    found.pairs.extend(by_position.pair(*unpaired(live, saved, found.pairs)).pairs)
    for twins, others in _twins(live, saved, found.pairs):
        trust = _trust_in_order(twins)
        if trust is False or not (is_exact or _are_numbered_alike(twins, others)):
            found.rival.extend(_swapped(twins, others, found.pairs))
            found.is_unrecorded |= trust is False
        elif trust is None:
            found.unsure.extend(twins)
    found.pairs[:0] = named
    return found


def out_of_line(model: StackNode, layers: Layers, has_order: bool) -> Layers:
    """The twins that could change places, and leave no trace in a file with no wiring.

    They are safe if each feeds the next. A file with no order also needs their numbers to rise.
    """
    upstream: list[int] = []  # For each call, a bit for each call that feeds it.
    first: dict[Node | None, int] = {}
    for index, call in enumerate(model.wiring):
        masks = (upstream[source] | 1 << source for source, _ in call.sources)
        upstream.append(functools.reduce(operator.or_, masks, 0))
        first.setdefault(call.layer, index)
    called = sorted(filter(first.__contains__, layers), key=first.__getitem__)
    found = [
        layer
        for twins, _ in groups(called, [], lambda n: (n.family, _likeness(n)))
        for one, other in itertools.pairwise(twins)
        if not upstream[first[other]] >> first[one] & 1
        or not (has_order or _is_sorted([one, other]))
        for layer in (one, other)
    ]
    return list(dict.fromkeys(found))


def another_way(pairs: Pairs) -> Pairs:
    """Has the twins among these change places."""
    partner = dict(pairs)
    other_ways = (
        _swapped(twins, [partner[layer] for layer in twins], pairs)
        for twins, _ in groups(list(partner), [], _likeness)
    )
    return [both for way in other_ways for both in way] or pairs


def _swapped(live: Layers, saved: Layers, pairs: Pairs) -> Pairs:
    taken = set(pairs)
    ways = ((live, saved[::-1]), (live[::-1], saved))
    others = ([p for p in zip(*way, strict=False) if p not in taken] for way in ways)
    return next(filter(None, others), [])


def _likeness(layer: LayerNode) -> Hashable:
    keys = layer.children if layer.family == "mapping" else {}
    filled = sorted(key for key in keys if holds_weights(keys[key]))
    return *shapes_in(layer), *filled


def _twins(
    live: Layers, saved: Layers, pairs: Pairs
) -> Iterator[tuple[Layers, Layers]]:
    """Each set of alike layers of which some are paired, with what they might pair with."""
    partner = dict(pairs)
    alike = {
        layer: twins for _, twins in groups([], saved, _likeness) for layer in twins
    }
    for twins, _ in groups(live, [], _likeness):
        paired = [partner[layer] for layer in twins if layer in partner]
        others = list(dict.fromkeys(n for layer in paired for n in alike[layer]))
        if others and len(twins) + len(others) > 2:
            yield twins, others


def _is_ordered(holder: Node | None) -> bool:
    return isinstance(holder, LayerNode) and holder.is_ordered


def _trust_in_order(twins: Layers) -> bool | None:
    """Whether the order of some layers says which is which.

    None for attributes such as `fc1` and `fc2`, whose order is likely and no more.
    """
    if len(twins) == 1:
        return _is_ordered(twins[0].parent)
    trust: bool | None = True
    for both in itertools.pairwise(twins):
        holder, first, second = _fork(*both)
        if _is_ordered(holder):
            continue
        if getattr(holder, "is_keyed", False) or not _count_up(first, second):
            return False
        trust = None
    return trust


def _fork(one: Node, other: Node) -> tuple[Node | None, str, str]:
    """Where the paths to two nodes part, and the edge that each takes from there."""
    while one.parent and other.parent and one.parent is not other.parent:
        one, other = (
            (one.parent, other) if one.depth > other.depth else (one, other.parent)
        )
    return one.parent, one.name, other.name


def _count_up(first: str, second: str) -> bool:
    numbers = [list(map(int, re.findall(r"\d{1,9}", name))) for name in (first, second)]
    return stem(first) == stem(second) and numbers[0] < numbers[1]


def stem(name: str) -> str:
    return re.sub(r"_?\d+", "", name)


def _are_numbered_alike(*sides: Layers) -> bool:
    """Whether both sides made their layers in the same order, as far as their names tell."""
    if len({all(layer.label.chosen for layer in layers) for layers in sides}) > 1:
        return all(_is_chain(layer.parent) for layer in sides[0]) and _is_sorted(
            sides[1]
        )
    ours, theirs = (
        sorted(range(len(layers)), key=lambda n: layers[n].label.number)
        for layers in sides
    )
    return ours == theirs or all(map(_is_sorted, sides))


def _is_sorted(layers: Layers) -> bool:
    numbers = [layer.label.number for layer in layers]
    return numbers == sorted(numbers)


def _is_chain(holder: Node | None) -> bool:
    """Whether the order of a holder's layers is that in which they run.

    A Functional model lists its branches in an order that is easily changed.
    """
    return getattr(holder, "is_sequential", True)
