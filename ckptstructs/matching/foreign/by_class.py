"""Keras 3's files: by attribute, and inside a list, a dict or a model by class."""

from collections.abc import Sequence
from typing import TypeGuard

from ckptstructs.graph import keras_names, labels
from ckptstructs.graph.nodes import LayerNode, Node, StackNode, StoredNode
from ckptstructs.graph.schemes import ASSETS, HOOKS
from ckptstructs.graph.traversal import reach
from ckptstructs.matching import stacks
from ckptstructs.matching.foreign import lineups
from ckptstructs.matching.foreign.base import ForeignMatch
from ckptstructs.matching.foreign.lineups import Layers
from ckptstructs.matching.match import Rename

_BUILT_IN = set(map(labels.family_of, keras_names.LAYERS_WITH_STATE - {"Layer"}))


class Keras3Match(ForeignMatch):
    def __init__(
        self, live: Node, saved: Node, rename: Rename, skip: Sequence[str]
    ) -> None:
        self._put_off: set[Node] = set()
        self._hooked = {n.family for n in reach(live) if _loads_itself(n)}
        super().__init__(live, saved, rename, skip)

    def _pair_children(self, ours: Node, theirs: Node) -> None:
        if not (isinstance(ours, LayerNode) and isinstance(theirs, LayerNode)):
            return
        if theirs.is_keyed and "" in theirs.children and "" not in ours.children:
            self._pair(ours, theirs.children[""])  # Our wrapper, around a metric.
        for name, variable in ours.stored_as.items():
            if name in theirs.stored_as:
                self._pair_unless_renamed(variable, theirs.stored_as[name])
        if HOOKS in ours.children:
            self._hand_to_hooks(ours, theirs)
        mine, others = _attributes(ours), _attributes(theirs)
        for name, other in others.items():
            # A property may stand for a private attribute, on either side.
            names = (name, f"_{name}", name.lstrip("_"))[: 1 if theirs.is_keyed else 3]
            if child := next(filter(None, map(mine.get, names)), None):
                self._pair_unless_renamed(child, other)
        if isinstance(theirs, StackNode):
            self._waiting_stacks.append((ours, theirs))

    def _hand_to_hooks(self, ours: LayerNode, theirs: LayerNode) -> None:
        """Pairs a layer's hooks with one node for its stored values and assets.

        A layer that loads itself gets all that the file has for it, as in Keras.
        """
        if HOOKS not in theirs.children:
            keys = {
                f"/vars/{name}": node.keys[""]
                for name, node in theirs.stored_as.items()
                if isinstance(node, StoredNode)
            }
            if isinstance(assets := theirs.children.pop(ASSETS, None), StoredNode):
                keys |= {f"/{ASSETS}{name}": key for name, key in assets.keys.items()}
            if not keys:
                return
            theirs.children[HOOKS] = StoredNode(keys, None)
            theirs.children[HOOKS].place(theirs, HOOKS)
            for name in theirs.stored_as.keys() - ours.stored_as.keys():
                del theirs.children[theirs.stored_as[name].name]
        self._pair_unless_renamed(ours.children[HOOKS], theirs.children[HOOKS])
        self.set_by_hooks += ours.set_by_hooks

    def _pair_stacks(self, ours: LayerNode, theirs: StackNode) -> None:
        live, saved = self._free(ours.sublayers), self._free([*theirs.stack.values()])
        # Keras stores a shared layer once, so it may be found in another place yet.
        if len(live) > len(saved) and theirs not in self._put_off:
            self._put_off.add(theirs)
            self._waiting_stacks.append((ours, theirs))
        elif isinstance(ours, StackNode):
            super()._pair_stacks(ours, theirs)
        else:
            named, groups = _by_class(live, saved)
            found = (lineups.pair(*g, self.skipped, is_exact=True) for g in groups)
            self._accept(ours, lineups.joined([named, *found]))

    def _has_state(self, layer: LayerNode) -> bool:
        """Whether a layer has anything to load.

        A layer that loads itself may have state that no variable shows.
        """
        return (
            super()._has_state(layer)
            or layer.family in self._hooked
            or any(map(_loads_itself, reach(layer) if self._hooked else ()))
        )

    def _split_stack(self, model: StackNode) -> tuple[Layers, Layers]:
        return self._free(list(model.stack.values())), []

    def _pair_unwired(
        self, pairer: stacks.Pairer, live: Layers, saved: Layers
    ) -> stacks.Pairing:
        _, groups = _by_class(live, saved, by_names=False)
        found = lineups.joined(pairer.pair(*group) for group in groups)
        named = stacks.by_chosen_names(*stacks.unpaired(live, saved, found.pairs))
        return found._replace(pairs=found.pairs + named)

    def _orders(self, model: StackNode, other: StackNode) -> list[list[str]]:
        """The file keeps the order only within each class."""
        shared = {n.label.name for n in other.stack.values() if n.label.chosen}
        layers = sorted(model.stack.values(), key=lambda layer: layer.family)
        return [[str(n.label.name) for n in layers if n.label.name in shared]]


def _loads_itself(node: Node) -> TypeGuard[LayerNode]:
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


def _by_class(
    live: Layers, saved: Layers, *, by_names: bool = True
) -> tuple[stacks.Pairing, list[tuple[Layers, Layers]]]:
    """Pairs layers by chosen names, and groups the rest by class.

    A class of the user's own that only one side has may have been renamed.
    """
    named = stacks.by_chosen_names(live, saved) if by_names else []
    live, saved = stacks.unpaired(live, saved, named)
    known = _BUILT_IN - {"model"} | {n.family for n in live} & {n.family for n in saved}
    groups = lineups.groups(live, saved, lambda n: n.family in known and n.family)
    return stacks.Pairing(named, [], []), groups
