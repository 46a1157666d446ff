"""Pairs the layers of a Sequential or Functional model with those in a file.

A name that the user chose decides. The rest go by position or, where that disagrees with
the order in which Keras numbered them, by whichever of the two fits the shapes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ckptstructs.checkpoint.graph import Node, holds_required_state
from ckptstructs.checkpoint.labels import Label

Pairs = list[tuple[Node, Node]]
_UNKNOWN = Label(None)


class Pairing(NamedTuple):
    pairs: Pairs
    # If not empty, another pairing that fits just as well, where it differs.
    rival: Pairs


def pair(
    live: list[Node],
    saved: list[Node],
    *,
    is_sequential: bool,
    skipped: set[Node],
    fits: Callable[[Node, Node], bool],
) -> Pairing:
    named: Pairs = []
    for label_of in (_own_label, _first_inner_label):
        named += _by_chosen_name(live, saved, label_of)
        live, saved = _unpaired(live, saved, named)
    # A skipped layer holds its place, unless it is the one that was added or removed.
    if len(live) != len(saved):
        longer = max(live, saved, key=len)
        longer[:] = [layer for layer in longer if layer not in skipped]
    rival: Pairs = []
    if len(live) != len(saved):
        rest = _by_family(live, saved, by_number=False)
    else:
        rest = _by_position(live, saved)
        by_number = rest if is_sequential else _by_family(live, saved, by_number=True)
        if set(by_number) != set(rest):
            is_whole = len(by_number) == len(rest)
            if not all(fits(*pair) for pair in rest):
                rest = by_number if is_whole else rest
            elif is_whole and all(fits(*pair) for pair in by_number):
                rival = [pair for pair in by_number if pair not in set(rest)]
    return Pairing(named + rest, rival)


def _own_label(layer: Node) -> Label:
    return layer.label or _UNKNOWN


def _first_inner_label(layer: Node) -> Label:
    """Old files do not record a nested model's name, but do those of its layers."""
    for _ in range(8):
        inner = next(filter(holds_required_state, (layer.stack or {}).values()), None)
        layer = inner or layer
        if inner is None:
            break
    return _own_label(layer)


def _grouped(layers: Iterable[Node], keys: Callable[[Node], Any]) -> Any:
    groups = defaultdict(list)
    for layer in layers:
        for key in keys(layer):
            groups[key].append(layer)
    return groups


def _by_chosen_name(
    live: list[Node], saved: list[Node], label_of: Callable[[Node], Label]
) -> Pairs:
    chosen = [layer for layer in live if label_of(layer).chosen]
    if not chosen:
        return []
    ours = _grouped(chosen, lambda layer: [label_of(layer).name])
    exact = _grouped(saved, lambda layer: [label_of(layer).name])
    hinted = _grouped(saved, lambda layer: label_of(layer).aliases)
    claims = defaultdict(list)
    for name, layers in ours.items():
        theirs = exact[name] or hinted[name]
        if len(layers) == len(theirs) == 1:
            claims[theirs[0]].append(layers[0])
    return [
        (layers[0], theirs)
        for theirs, layers in claims.items()
        if len(layers) == 1
        and (label_of is _own_label or not _were_named_apart(layers[0], theirs))
    ]


def _unpaired(
    live: list[Node], saved: list[Node], pairs: Pairs
) -> tuple[list[Node], list[Node]]:
    taken = {layer for both in pairs for layer in both}
    return [n for n in live if n not in taken], [n for n in saved if n not in taken]


def _were_named_apart(live: Node, saved: Node) -> bool:
    return _own_label(live).chosen and _own_label(saved).chosen


def _by_position(live: list[Node], saved: list[Node]) -> Pairs:
    pairs = zip(live, saved, strict=False)
    return [both for both in pairs if not _were_named_apart(*both)]


def _by_family(live: list[Node], saved: list[Node], *, by_number: bool) -> Pairs:
    """Pairs Dense with Dense, and so on. What is left over goes by position."""

    def families(layers: list[Node]) -> Any:
        made_up = [layer for layer in layers if _first_inner_label(layer).family]
        if by_number:
            made_up.sort(key=lambda layer: _first_inner_label(layer).number)
        return _grouped(
            made_up, lambda n: [(bool(n.stack), _first_inner_label(n).family)]
        )

    theirs = families(saved)
    pairs: Pairs = []
    for family, ours in families(live).items():
        if not by_number or len(ours) == len(theirs[family]):
            pairs += _by_position(ours, theirs[family])
    live, saved = _unpaired(live, saved, pairs)
    if len(live) != len(saved):
        # With layers added or removed, position tells only of those that have no name.
        saved = [layer for layer in saved if not _own_label(layer).name]
    return pairs + _by_position(live, saved)
