"""Object graphs: children pair by their attributes and keys."""

from collections.abc import Mapping

from ckptstructs.graph import keras_names, lookup, torch_names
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
    if ours.form and not theirs.form:
        pairs = list((dict(pairs) | _in_a_saved_module(ours, theirs)).items())
    elif theirs.form and not ours.form:
        pairs += _in_a_saved_state_dict(ours, theirs)
    if isinstance(ours, LayerNode):
        pairs = [
            (child, other)
            for child, other in pairs
            if isinstance(child, LeafNode) == isinstance(other, LeafNode)
        ]
        if len(pairs) < len(mine):
            pairs += _by_other_names(known, ours, mine, others, pairs)
    return Pairing(pairs, has_more=are_stacks)


def _in_a_saved_module(ours: Node, theirs: Node) -> dict[Node, Node]:
    """What a module has for each key of its `state_dict`. Its extras come first."""
    found = {}
    for key, member in ours.members.items():
        names = [
            name for name in key.split(".") if name not in torch_names.WRAPPERS[1:]
        ]
        keys = (".".join([*names[:n], torch_names.EXTRAS]) for n in range(len(names)))
        extras = (lookup.find_dotted(theirs, one) for one in keys)
        among = (e.members.get(".".join(names[n:])) for n, e in enumerate(extras) if e)
        if other := next(filter(None, among), None) or (
            "." in key and key not in theirs.members and lookup.find_dotted(theirs, key)
        ):
            found[member] = other
    return found


def _in_a_saved_state_dict(ours: Node, theirs: Node) -> Pairs:
    found = (
        (lookup.find_dotted(ours, key), member)
        for key, member in theirs.members.items()
        if "." in key and key not in ours.members
    )
    return [(child, member) for child, member in found if child]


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
