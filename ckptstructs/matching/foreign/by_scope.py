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
from ckptstructs.matching import stacks
from ckptstructs.matching.foreign import lineups
from ckptstructs.matching.foreign.base import ForeignMatch
from ckptstructs.matching.foreign.lineups import Layers
from ckptstructs.matching.match import Rename

# Each layer that has variables, with the telling names on the way to it.
_Flat = dict[LayerNode, list[str]]
_DIRECTION = re.compile(r"(forward|backward)_.*")
_UNNAMED = re.compile(r"([vV]ariable|param)(_\d+)?")


class _ByScope(ForeignMatch):
    def __init__(
        self, live: Node, saved: Node, rename: Rename, skip: Sequence[str]
    ) -> None:
        self._flattened: set[tuple[Node, Node]] = set()
        super().__init__(live, saved, rename, skip)

    def _names_of(self, holder: Node, edge: str, layer: LayerNode) -> list[str]:
        raise NotImplementedError

    def _pair_layers(self, flat: _Flat, live: Layers, saved: Layers) -> stacks.Pairing:
        raise NotImplementedError

    def _pair_children(self, ours: Node, theirs: Node) -> None:
        if isinstance(ours, OptimizerNode):
            super()._pair_children(ours, theirs)
        elif (ours, theirs) not in self._flattened:
            self._pair_flattened(ours, theirs)

    def _pair_flattened(self, ours: Node, theirs: Node) -> None:
        live, saved = self._flat(ours), self._flat(theirs)
        found = self._pair_layers(live | saved, list(live), list(saved))
        self._flattened.update(found.pairs)
        self._accept(ours, found)
        spare = set(stacks.unpaired(list(live), [], found.pairs)[0])
        for layer, other in found.pairs:
            # A wrapper may make the weights of its layer under its own scope.
            wrapped = [n for n in layer.sublayers if n in spare]
            self._pair_variables(layer, other, wrapped)

    def _flat(self, top: Node) -> _Flat:
        found: _Flat = {}
        pending, seen = [(top, list[str]())], {top}
        while pending:
            node, names = pending.pop()
            if isinstance(node, LayerNode) and self._variables(node):
                found[node] = names
            for edge, child in reversed(node.children.items()):
                is_free = child not in seen and child not in self._renamed
                if (
                    isinstance(child, LayerNode)
                    and is_free
                    and edge not in node.optional
                ):
                    seen.add(child)
                    pending.append((child, names + self._names_of(node, edge, child)))
        return found

    def _variables(self, layer: LayerNode) -> list[Node]:
        stored = [
            child
            for edge, child in layer.children.items()
            if isinstance(child, StoredNode) and edge not in layer.optional
        ]
        return [n for n in stored or layer.stored_as.values() if n not in self._renamed]

    def _pair_variables(
        self, ours: LayerNode, theirs: LayerNode, wrapped: Sequence[LayerNode] = ()
    ) -> None:
        held = dict.fromkeys(n for o in (ours, *wrapped) for n in self._variables(o))
        mine = [n for n in held if isinstance(n, VariableNode)]
        others = {node.name: node for node in self._variables(theirs)}
        other_names = keras_names.RENAMED | keras_names.TF1_WEIGHTS
        for is_exact in (True, False):
            for name in list(others):
                wanted = name if is_exact else other_names.get(name)
                found = [n for n in mine if n.name.lstrip("_") == wanted] or [
                    n for n in mine if n.own_name == wanted
                ]
                if len(found) == 1:
                    mine.remove(found[0])
                    self._pair(found[0], others.pop(name))
        unnamed = [n for n in others.values() if _UNNAMED.fullmatch(n.name)]
        for node in mine:
            alike = [
                n for n in (*mine, *unnamed) if getattr(n, "shape", 0) == node.shape
            ]
            if len(alike) == 2 and alike[1] in unnamed:
                self._pair(*alike)


def _by_shared_names(
    flat: _Flat, live: Layers, saved: Layers
) -> Callable[[LayerNode], tuple[str, ...]]:
    ours, theirs = ({name for n in side for name in flat[n]} for side in (live, saved))
    shared = ours & theirs
    return lambda layer: tuple(dict.fromkeys(n for n in flat[layer] if n in shared))


def _without_strangers(
    flat: _Flat, live: Layers, saved: Layers, found: stacks.Pairing
) -> stacks.Pairing:
    """Drops pairs such as `online/fc` and `target/fc`. An outer scope counts for nothing."""
    shared, own = _by_shared_names(flat, live, saved), {}
    for side in filter(None, (live, saved)):
        outer = set.intersection(*(set(flat[layer][:-1]) for layer in side))
        for layer in side:
            known = {*outer, *shared(layer)}
            own[layer] = any(n not in known and not n.isdecimal() for n in flat[layer])
    return found._replace(
        pairs=[(a, b) for a, b in found.pairs if not (own[a] and own[b])]
    )


class Keras2Match(_ByScope):
    def _pair_children(self, ours: Node, theirs: Node) -> None:
        if not (
            isinstance(theirs, StackNode)
            and isinstance(ours, LayerNode)
            and ours.is_model
        ):
            super()._pair_children(ours, theirs)
            return
        self._pair_variables(ours, theirs)
        if "optimizer" in ours.children and "optimizer" in theirs.optional:
            self._pair_unless_renamed(
                ours.children["optimizer"], theirs.children["optimizer"]
            )
        if isinstance(ours, StackNode):
            self._waiting_stacks.append((ours, theirs))
        else:
            live = self._free(ours.sublayers)
            saved = self._free(list(theirs.stack.values()))
            self._accept(ours, lineups.pair(live, saved, self.skipped, is_exact=True))

    def _names_of(self, holder: Node, edge: str, layer: LayerNode) -> list[str]:
        name = (layer.label.name or "").replace("/", "_")
        if direction := _DIRECTION.fullmatch(name):
            return [direction[1]]
        return [name] if layer.label.chosen else []

    def _pair_layers(self, flat: _Flat, live: Layers, saved: Layers) -> stacks.Pairing:
        # Not exact, since a flat list has the weights of frozen layers last.
        groups = lineups.groups(live, saved, _by_shared_names(flat, live, saved))
        found = lineups.joined(
            lineups.pair(*g, self.skipped, is_exact=False) for g in groups
        )
        return _without_strangers(flat, live, saved, found)


class ScopesMatch(_ByScope):
    """Such a file has no order but that of the numbers in its names."""

    has_order = False

    def _names_of(self, holder: Node, edge: str, layer: LayerNode) -> list[str]:
        names = [layer.label.name or ""] if layer.label.chosen else []
        is_attribute = edge != layer.label.name or (
            layer.is_live and not isinstance(holder, StackNode)
        )
        return [edge.lstrip("_"), *names] if is_attribute else names

    def _pair_layers(self, flat: _Flat, live: Layers, saved: Layers) -> stacks.Pairing:
        saved.sort(key=lambda layer: keras_names.in_natural_order(layer.path))
        shared = _by_shared_names(flat, live, saved)

        def key(layer: LayerNode) -> Hashable:
            family = layer.family or layer.label.family or ""
            return shared(layer), keras_names.TF1_FAMILIES.get(family, family)

        found = stacks.Pairing([], [], [])
        for ours, theirs in lineups.groups(live, saved, shared):
            is_named = ours and (
                shared(ours[0]) or len(live) == 1 or not ours[0].family
            )
            if is_named and len(ours) == len(theirs) == 1:
                found.pairs.append((ours[0], theirs[0]))
            elif is_named and len(ours) == 1:
                found.pairs.extend((ours[0], other) for other in theirs[:1])
                found.alternative.extend((ours[0], other) for other in theirs[1:2])
            else:
                groups = lineups.groups(ours, theirs, key)
                found = lineups.joined(
                    [found, *(self._in_order(flat, *g) for g in groups)]
                )
        return _without_strangers(flat, live, saved, found)

    def _in_order(self, flat: _Flat, live: Layers, saved: Layers) -> stacks.Pairing:
        found = lineups.pair(live, saved, self.skipped, is_exact=False)
        scopes = {tuple(map(lineups.stem, flat[layer])) for layer in saved}
        if len(scopes) > 1 and not found.alternative:
            # `actor/dense` and `critic/dense` are in no order at all.
            other_way = lineups.another_way(found.pairs)
            if other_way != found.pairs or len(saved) > len(live):
                found.alternative.extend(other_way)
        return found
