"""Object graphs: children pair by their attributes and keys."""

from collections.abc import Mapping

from ckptstructs.graph import keras_names, lookup
from ckptstructs.graph.nodes import (
    LayerNode,
    LeafNode,
    Node,
    StackNode,
    StoredNode,
    VariableNode,
)
from ckptstructs.matching.pairing import Known, Pairing, Pairs


def children(known: Known, ours: Node, theirs: Node) -> Pairing:
    mine, others = ours.members, theirs.members
    are_stacks = isinstance(ours, StackNode) and isinstance(theirs, StackNode)
    # A made-up name says nothing, and between two stacks a chosen one waits its turn.
    if isinstance(ours, StackNode):
        mine = _named(ours, with_layers=not are_stacks)
    if isinstance(theirs, StackNode):
        others = _named(theirs, with_layers=not are_stacks)
    pairs = [(child, others[name]) for name, child in mine.items() if name in others]
    if len(pairs) < len(mine) and bool(ours.form) != bool(theirs.form):
        pairs += _across_a_state_dict(ours, theirs)
    if isinstance(ours, LayerNode):
        pairs = [
            (child, other)
            for child, other in pairs
            if isinstance(child, LeafNode) == isinstance(other, LeafNode)
        ]
        if len(pairs) < len(mine):
            pairs += _by_other_names(known, ours, mine, others, pairs)
    return Pairing(pairs, has_more=are_stacks)


def _across_a_state_dict(ours: Node, theirs: Node) -> Pairs:
    """Pairs the dotted keys of a dict on one side with a module's tensors on the other."""
    flat, module = (ours, theirs) if ours.form else (theirs, ours)
    found = (
        (member, lookup.find_dotted(module, key))
        for key, member in flat.members.items()
        if "." in key and key not in module.members
    )
    return [(a, b) if flat is ours else (b, a) for a, b in found if b]


def _named(model: StackNode, *, with_layers: bool) -> dict[str, Node]:
    if not with_layers:
        return {name: model.children[name] for name in model.attribute_names}
    return {
        name: child
        for name, child in model.children.items()
        if name in model.attribute_names
        or (isinstance(child, LayerNode) and child.label.chosen)
    }


def _by_other_names(
    known: Known,
    ours: LayerNode,
    mine: Mapping[str, Node],
    others: Mapping[str, Node],
    pairs: Pairs,
) -> Pairs:
    """Pairs the children that are left, by other names that they go by.

    A file may know a weight by its own name, and some attributes have moved.
    """
    taken = {node for both in pairs for node in both}
    spare: dict[str, Node] = {}
    for name, other in others.items():
        if other not in taken and (isinstance(other, StoredNode) or other.children):
            spare[name.lstrip("_")] = other
            spare.setdefault(keras_names.RENAMED.get(name, name), other)
    found: Pairs = []
    for name, child in (*mine.items(), *ours.stored_as.items()):
        if child in taken or child in known.partners:
            continue
        names = [name.lstrip("_")]
        if isinstance(child, VariableNode) and not ours.stored_as:
            names.append(child.own_name)
        free = (spare[n] for n in names if n in spare and spare[n] not in taken)
        if match := next(free, None):
            taken.update((child, match))
            found.append((child, match))
    return found
