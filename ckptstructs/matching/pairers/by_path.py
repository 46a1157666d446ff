"""Safetensors, and dicts of arrays: by path."""

from collections.abc import Mapping

from ckptstructs.graph import lookup, paths
from ckptstructs.graph.nodes import LayerNode, Node, StackNode
from ckptstructs.matching.pairers import lineups
from ckptstructs.matching.pairing import Known, Pairing, Pairs, groups, joined


def of_this_model(known: Known, ours: Node, theirs: Node) -> Pairing:
    return Pairing(_by_name(ours, theirs.children) + _dotted(ours, theirs))


def of_another_model(known: Known, ours: Node, theirs: Node) -> Pairing:
    others = dict(theirs.children)
    is_stack = isinstance(ours, StackNode)
    found = _renumbered(known, ours, others) if is_stack else Pairing()
    found.pairs += _by_name(ours, others)
    found.pairs += _dotted(ours, theirs)
    return found


def _dotted(ours: Node, theirs: Node) -> Pairs:
    """The file's dots were taken to part its paths, but a key may have one."""
    found = (
        (child, lookup.find(theirs, paths.escape(name).replace(".", "/")))
        for name, child in ours.members.items()
        if "." in name and name not in theirs.children
    )
    return [(child, other) for child, other in found if other]


def _by_name(ours: Node, others: Mapping[str, Node]) -> Pairs:
    found = (
        (
            ours.members.get(name)
            or lookup.find(ours, paths.escape(name))
            or lookup.find_dotted(ours, name),
            other,
        )
        for name, other in others.items()
    )
    return [(child, other) for child, other in found if child and child is not ours]


def _renumbered(known: Known, ours: Node, others: dict[str, Node]) -> Pairing:
    """Takes out of `others` the made-up names, unless the model has just the same."""
    assert isinstance(ours, StackNode)
    live, saved = (
        [n for n in side if isinstance(n, LayerNode) and n.label.family]
        for side in (ours.stack.values(), others.values())
    )
    saved.sort(key=lambda layer: layer.label.number)
    found = []
    for mine, theirs in groups(live, saved, lambda layer: layer.label.family):
        if {n.label.name for n in mine} != {n.label.name for n in theirs}:
            for layer in theirs:
                others.pop(layer.label.name or "", None)
            free = known.free(mine), known.free(theirs)
            found.append(lineups.pair(*free, known.skipped, is_exact=False))
    return joined(found)
