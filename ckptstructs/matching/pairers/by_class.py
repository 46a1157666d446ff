"""Keras 3's files: by attribute, and inside a list, a dict or a model by class."""

import dataclasses
from collections.abc import Iterable, Sequence

from ckptstructs.graph import keras_names, labels
from ckptstructs.graph.nodes import LayerNode, Node, StackNode, StoredNode
from ckptstructs.graph.schemes import ASSETS, HOOKS
from ckptstructs.graph.traversal import holds_weights, reachable
from ckptstructs.matching.pairers import by_order, lineups, of_models
from ckptstructs.matching.pairers.by_order import ByOrder
from ckptstructs.matching.pairing import (
    Known,
    Layers,
    Pairing,
    groups,
    joined,
    unpaired,
)

_BUILT_IN = set(map(labels.family_of, keras_names.LAYERS_WITH_STATE - {"Layer"}))


def children(known: Known, ours: Node, theirs: Node) -> Pairing:
    found = Pairing(has_more=isinstance(theirs, StackNode))
    if not (isinstance(ours, LayerNode) and isinstance(theirs, LayerNode)):
        return Pairing()
    if theirs.is_keyed and "" in theirs.children and "" not in ours.children:
        found.pairs.append((ours, theirs.children[""]))  # Our wrapper, around a metric.
    for name, variable in ours.stored_as.items():
        if theirs.facts.get("has_names") and ours.family == theirs.family:
            other = theirs.children.get(variable.name)
        else:
            other = theirs.stored_as.get(name)
        found.pairs += [(variable, other)] if other else []
    if HOOKS in ours.children:
        _hand_to_hooks(ours, theirs, found)
    mine, others = _attributes(ours), _attributes(theirs)
    for name, other in others.items():
        # A property may stand for a private attribute, on either side.
        names = (name, f"_{name}", name.lstrip("_"))[: 1 if theirs.is_keyed else 3]
        if child := next(filter(None, map(mine.get, names)), None):
            found.pairs.append((child, other))
    return found


def _hand_to_hooks(ours: LayerNode, theirs: LayerNode, found: Pairing) -> None:
    """Gives a layer that loads itself all that the file has for it, as Keras does."""
    stored = [(f"/vars/{name}", node) for name, node in theirs.stored_as.items()]
    rest = [
        node for name, node in theirs.stored_as.items() if name not in ours.stored_as
    ]
    if isinstance(assets := theirs.children.get(ASSETS), StoredNode):
        stored.append((f"/{ASSETS}", assets))
        rest.append(assets)
    keys = {
        stem + suffix: key
        for stem, node in stored
        if isinstance(node, StoredNode)
        for suffix, key in node.keys.items()
    }
    if keys:
        together = StoredNode(keys, None)
        together.attach(theirs, HOOKS)
        found.pairs.append((ours.children[HOOKS], together))
        found.stand_ins, found.by_hooks = (
            {together: theirs},
            [*ours.set_by_hooks, *rest],
        )


def layers(known: Known, ours: LayerNode, theirs: StackNode) -> Pairing:
    hooked = {
        n.family
        for n in reachable(ours)
        if _loads_itself(n) and isinstance(n, LayerNode)
    }

    def has_state(layer: Node) -> bool:
        """A layer that loads itself may have state that no variable shows."""
        return (
            holds_weights(layer)
            or getattr(layer, "family", None) in hooked
            or any(map(_loads_itself, reachable(layer) if hooked else ()))
        )

    inside_earlier = _inside_earlier_ones(ours.sublayers)

    def free(listed: Iterable[LayerNode]) -> Layers:
        return known.free([n for n in listed if n not in inside_earlier], has_state)

    live, saved = free(ours.sublayers), free(theirs.stack.values())
    # Keras stores a shared layer once, so it may be found in another place yet.
    if len(live) > len(saved) and theirs not in known.postponed:
        return Pairing(has_more=True)
    if isinstance(ours, StackNode):
        return of_models.pair(
            known,
            ours,
            theirs,
            _orders,
            lambda _, m: (free(m.stack.values()), []),
            _unwired,
        )
    named = by_order.by_chosen_names(live, saved)
    alike = _by_class(*unpaired(live, saved, named))
    found = (lineups.pair(*group, known.skipped, is_exact=True) for group in alike)
    return joined([Pairing(named), *found])


def _inside_earlier_ones(layers: Sequence[LayerNode]) -> set[Node]:
    """The layers that an earlier one holds too. Keras stores each where it first meets it."""
    seen: set[Node] = set()
    found: set[Node] = set()
    for layer in layers:
        if layer in seen:
            found.add(layer)
        elif layer.sublayers:
            seen.update(reachable(layer))
    return found


def _unwired(pairer: ByOrder, live: Layers, saved: Layers) -> Pairing:
    pairer = dataclasses.replace(pairer, is_exact=True)
    found = joined(pairer.pair(*group) for group in _by_class(live, saved))
    found.pairs += by_order.by_chosen_names(*unpaired(live, saved, found.pairs))
    return found


def _orders(model: StackNode, other: StackNode) -> list[list[str]]:
    """The file keeps the order only within each class."""
    shared = {n.label.name for n in other.stack.values() if n.label.chosen}
    listed = sorted(model.stack.values(), key=lambda layer: layer.family)
    return [[str(n.label.name) for n in listed if n.label.name in shared]]


def _loads_itself(node: Node) -> bool:
    return isinstance(node, LayerNode) and HOOKS in node.children


def _attributes(node: LayerNode) -> dict[str, Node]:
    names = node.attribute_names if isinstance(node, StackNode) else node.children
    return {
        name: child
        for name in names
        if (child := node.children.get(name))
        and (child.children or node.is_keyed or not node.stored_as)
        and name != HOOKS
        and child not in node.stored_as.values()
    }


def _by_class(live: Layers, saved: Layers) -> list[tuple[Layers, Layers]]:
    """A class of the user's own that only one side has may have been renamed."""
    known = _BUILT_IN - {"model"} | {n.family for n in live} & {n.family for n in saved}
    return groups(live, saved, lambda n: n.family in known and n.family)
