"""Files that name each variable after its scopes: Keras 2's `.h5`, and TensorFlow 1's.

Scopes do not nest as objects do. So both sides are flattened to the layers that have
variables, and each of those goes by the names above it that both sides know.
"""

import re
from collections.abc import Callable, Hashable, Sequence

from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
    VariableNode,
)
from ckptstructs.graph.roles import OPTIONAL, Role
from ckptstructs.graph.traversal import ancestors
from ckptstructs.matching.pairers import by_name, lineups
from ckptstructs.matching.pairing import Known, Layers, Pairing, Pairs, groups, joined

# Each layer that has variables, with the telling names on the way to it.
_Flat = dict[LayerNode, list[str]]
_NamesOf = Callable[[Node, str, LayerNode], list[str]]
_DIRECTION = re.compile(r"(forward|backward)_.*")
# With the names that Keras 1 gave the weights of all its layers alike.
_UNNAMED = re.compile(r"([vV]ariable|param)(_\d+)?|[WUb]|running_(mean|std)|alphas")


def of_keras_2(known: Known, ours: Node, theirs: Node) -> Pairing:
    if isinstance(ours, OptimizerNode):
        return by_name.children(known, ours, theirs)
    if not (
        isinstance(theirs, StackNode) and isinstance(ours, LayerNode) and ours.is_model
    ):
        return _flattened(known, ours, theirs, _layer_names, _layers_of_keras_2)
    found = Pairing(has_more=True)
    if not isinstance(ours, StackNode):
        live, saved = known.free(ours.sublayers), known.free(theirs.stack.values())
        found = lineups.pair(live, saved, known.skipped, is_exact=True)
    found.pairs += _variable_pairs(known, ours, theirs)
    both = ours.children.get("optimizer"), theirs.children.get("optimizer")
    if both[0] and both[1] and both[1].role is Role.COMPILED:
        found.pairs.append(both)
    return found


def of_tensorflow_1(known: Known, ours: Node, theirs: Node) -> Pairing:
    """Pairs with a TF 1 file, which has no order but that of the numbers in its names."""
    if isinstance(ours, OptimizerNode):
        return by_name.children(known, ours, theirs)
    return _flattened(known, ours, theirs, _scope_names, _layers_of_tensorflow_1)


def _flattened(
    known: Known,
    ours: Node,
    theirs: Node,
    names_of: _NamesOf,
    pair_layers: Callable[[Known, _Flat, Layers, Layers], Pairing],
) -> Pairing:
    live, saved = _flat(known, ours, names_of), _flat(known, theirs, names_of)
    if len(live) > len(saved):  # A flat list has a shared layer just once.
        own = [
            n
            for n in live
            if n is ours or (n not in known.partners and ours in ancestors(n))
        ]
        live = {layer: live[layer] for layer in own} if len(own) == len(saved) else live
    flat = live | saved
    found = pair_layers(known, flat, list(live), list(saved))
    found.pairs = _without_strangers(flat, list(live), list(saved), found.pairs)
    spare = live.keys() - dict(found.pairs).keys()
    for layer, other in found.pairs.copy():
        # A wrapper may make the weights of its layer under its own scope.
        wrapped = [n for n in layer.sublayers if n in spare]
        pairs = _variable_pairs(known, layer, other, wrapped)
        found.pairs += _for_its_class(layer, pairs, found)
    found.is_complete = True
    return found


def _flat(known: Known, top: Node, names_of: _NamesOf) -> _Flat:
    found: _Flat = {}
    pending, seen = [(top, list[str]())], {top}
    while pending:
        node, names = pending.pop()
        if isinstance(node, LayerNode) and _variables(known, node):
            found[node] = names
        for edge, child in reversed(node.children.items()):
            is_free = child not in seen and child not in known.renamed
            if isinstance(child, LayerNode) and is_free and child.role not in OPTIONAL:
                seen.add(child)
                pending.append((child, names + names_of(node, edge, child)))
    return found


def _variables(known: Known, layer: LayerNode) -> list[Node]:
    stored = [
        child
        for child in layer.children.values()
        if isinstance(child, StoredNode) and child.role not in OPTIONAL
    ]
    return [n for n in stored or layer.stored_as.values() if n not in known.renamed]


def _variable_pairs(
    known: Known, ours: LayerNode, theirs: LayerNode, wrapped: Sequence[LayerNode] = ()
) -> Pairs:
    held = dict.fromkeys(n for o in (ours, *wrapped) for n in _variables(known, o))
    mine = [n for n in held if isinstance(n, VariableNode)]
    others = {node.name: node for node in _variables(known, theirs)}
    other_names = keras_names.RENAMED | keras_names.TF1_WEIGHTS
    pairs: Pairs = []
    for is_exact in (True, False):
        for name in list(others):
            wanted = name if is_exact else other_names.get(name)
            found = [n for n in mine if n.name.lstrip("_") == wanted] or [
                n for n in mine if n.own_name == wanted
            ]
            if len(found) == 1:
                mine.remove(found[0])
                pairs.append((found[0], others.pop(name)))
    return pairs + _by_position(mine, list(others.values()))


def _by_position(mine: list[VariableNode], others: list[Node]) -> Pairs:
    """Pairs a layer's variables whose names say nothing, or differ just in their numbers."""
    if len(mine) == len(others) and all(map(_may_be_one, mine, others)):
        return list(zip(mine, others, strict=True))
    unnamed = [node for node in others if _UNNAMED.fullmatch(node.name)]
    alike = (
        [n for n in (*mine, *unnamed) if getattr(n, "shape", 0) == v.shape]
        for v in mine
    )
    return [
        (both[0], both[1]) for both in alike if len(both) == 2 and both[1] in unnamed
    ]


def _may_be_one(ours: VariableNode, theirs: Node) -> bool:
    if (
        isinstance(theirs, StoredNode)
        and ours.shape != theirs.shape
        and not theirs.by_class
    ):
        return False
    is_renumbered = lineups.stem(ours.own_name) == lineups.stem(theirs.name)
    return is_renumbered or bool(_UNNAMED.fullmatch(theirs.name))


def _for_its_class(layer: LayerNode, pairs: Pairs, found: Pairing) -> Pairs:
    """Has each kernel of Keras 1 stand in the layout that its layer needs."""
    kind = f"{layer.family} {layer.facts.get('data_format')}"
    for _, stored in pairs:
        if other := getattr(stored, "by_class", {}).get(kind):
            other.attach(stored.parent, stored.name)
            found.stand_ins[other] = stored
            found.by_hooks = [*found.by_hooks, stored]
    return [
        (v, getattr(stored, "by_class", {}).get(kind, stored)) for v, stored in pairs
    ]


def _by_shared_names(
    flat: _Flat, live: Layers, saved: Layers
) -> Callable[[LayerNode], tuple[str, ...]]:
    ours, theirs = ({name for n in side for name in flat[n]} for side in (live, saved))
    shared = ours & theirs
    return lambda layer: tuple(dict.fromkeys(n for n in flat[layer] if n in shared))


def _without_strangers(flat: _Flat, live: Layers, saved: Layers, pairs: Pairs) -> Pairs:
    """Drops pairs such as `online/fc` and `target/fc`. An outer scope counts for nothing."""
    shared, own = _by_shared_names(flat, live, saved), {}
    for side in filter(None, (live, saved)):
        outer = set.intersection(*(set(flat[layer][:-1]) for layer in side))
        for layer in side:
            known = {*outer, *shared(layer)}
            own[layer] = any(n not in known and not n.isdecimal() for n in flat[layer])
    return [(a, b) for a, b in pairs if not (own[a] and own[b])]


def _layer_names(holder: Node, edge: str, layer: LayerNode) -> list[str]:
    name = (layer.label.name or "").replace("/", "_")
    if direction := _DIRECTION.fullmatch(name):
        return [direction[1]]
    return [name] if layer.label.chosen else []


def _layers_of_keras_2(
    known: Known, flat: _Flat, live: Layers, saved: Layers
) -> Pairing:
    """Pairs with the layers of a Keras 2 file.

    Not exact: a flat list has the frozen layers last, and other layers may be frozen now.
    """

    def position(layer: LayerNode) -> int:
        return min(int(v.facts.get("position", 0)) for v in _variables(known, layer))

    found = []
    for ours, theirs in groups(live, saved, _by_shared_names(flat, live, saved)):
        as_listed = sorted(ours, key=position), sorted(theirs, key=position)
        ways = [
            lineups.pair(*way, known.skipped, is_exact=False)
            for way in (as_listed, (ours, theirs))
        ]
        is_sure = not ways[0].rival or known.by_position
        found.append(ways[0] if is_sure or ways[1].rival else ways[1])
    return joined(found)


def _scope_names(holder: Node, edge: str, layer: LayerNode) -> list[str]:
    names = [layer.label.name or ""] if layer.label.chosen else []
    is_attribute = edge != layer.label.name or (
        layer.is_live and not isinstance(holder, StackNode)
    )
    return [edge.lstrip("_"), *names] if is_attribute else names


def _layers_of_tensorflow_1(
    known: Known, flat: _Flat, live: Layers, saved: Layers
) -> Pairing:
    saved.sort(key=lambda layer: keras_names.in_natural_order(layer.path))
    shared = _by_shared_names(flat, live, saved)

    def key(layer: LayerNode) -> Hashable:
        family = layer.family or layer.label.family or ""
        return shared(layer), keras_names.TF1_FAMILIES.get(family, family)

    found = []
    for ours, theirs in groups(live, saved, shared):
        if len(ours) == 1 and (shared(ours[0]) or len(live) == 1 or not ours[0].family):
            pairs = [(ours[0], other) for other in theirs[:2]]
            found.append(Pairing(pairs[:1], pairs[1:]))
        else:
            found += (_in_order(known, flat, *g) for g in groups(ours, theirs, key))
    return joined(found)


def _in_order(known: Known, flat: _Flat, live: Layers, saved: Layers) -> Pairing:
    found = lineups.pair(live, saved, known.skipped, is_exact=False)
    scopes = {tuple(map(lineups.stem, flat[layer])) for layer in saved}
    if len(scopes) > 1 and not found.rival:
        # `actor/dense` and `critic/dense` are in no order at all.
        other_way = lineups.another_way(found.pairs)
        if other_way != found.pairs or len(saved) > len(live):
            found.rival += other_way
    return found
