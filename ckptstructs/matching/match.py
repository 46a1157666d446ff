"""Walks a live graph and a saved one together, pairing their nodes by structure."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckptstructs.errors import ArgumentError
from ckptstructs.graph import keras_names, lookup, paths
from ckptstructs.graph.nodes import (
    DESCRIPTION,
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
    TensorNode,
    VariableNode,
)
from ckptstructs.graph.traversal import (
    holds_required_state,
    reach,
    required_tensors,
    tensors_among,
)
from ckptstructs.matching import stacks
from ckptstructs.matching.renaming import ByFunction
from ckptstructs.matching.wired import WiredPairer

Pairs = Sequence[tuple[Node, Node]]
Rename = Mapping[str, str] | Callable[[str], str | None]


class Match:
    """Which saved nodes answer to which live ones.

    Attributes:
        pairs: Every pair. A shared node can be in several.
        partners: The other side's nodes, for each node of either side that has any.
        skipped: The nodes that `skip` names, with their partners.
        ambiguous: For each model whose layers can be paired in two ways, the other way.
        unsure: Live layers that are paired by position, and may have changed places.
        reordered: Live layers whose input is joined in another order than in the file.
        set_by_hooks: Live variables that their layers' own code loads.
        has_loose_slots: Whether the file has optimizer state that it ties to no variable.
    """

    has_loose_slots = False

    def __init__(
        self, live: Node, saved: Node, rename: Rename, skip: Sequence[str]
    ) -> None:
        self.live, self.saved = live, saved
        self.pairs: list[tuple[Node, Node]] = []
        self.partners: dict[Node, list[Node]] = {}
        self.ambiguous: dict[Node, Pairs] = {}
        self.unsure: list[Node] = []
        self.reordered: list[Node] = []
        self.set_by_hooks: list[Node] = []
        self._unnamed: dict[Node | None, set[LayerNode]] = {}
        named = [self._find_skipped(path) for path in skip]
        self.skipped = {node for ours, theirs in named if (node := ours or theirs)}
        for ours, theirs in named:
            if isinstance(ours, LayerNode) and isinstance(theirs, LayerNode):
                self._refuse_skip_with_two_meanings(ours, theirs)

        self._renamed: set[Node] = set()
        self._by_function: ByFunction | None = None
        if isinstance(rename, Mapping):
            renamed = [self._find_renamed(old, new) for old, new in rename.items()]
            self._renamed.update(node for both in renamed for node in both)
            for both in renamed:
                self._pair(*both)
        else:
            self._by_function = ByFunction(self._rename)
            self._by_function.start(live, saved, rename)
        self._pair_unless_renamed(live, saved)
        self._waiting_stacks: list[tuple[Any, StackNode]] = []
        self._pair_all_below()
        for ours, theirs in self.pairs.copy():
            if isinstance(ours, OptimizerNode) and isinstance(theirs, OptimizerNode):
                self._pair_slots(ours, theirs)

        for node in list(self.skipped):
            self.skipped.update(self.partners.get(node, ()))
        # A made-up name may mean another layer in the file, which is then no match.
        self.skipped |= {t for _, t in named if t and t not in self.partners}

    def _pair_all_below(self) -> None:
        # The list grows on the way.
        for position, (ours, theirs) in enumerate(self.pairs, 1):
            if ours.children and theirs.children:
                self._pair_children(ours, theirs)
            # Attributes and keys are the surer guide, so they go first.
            while position == len(self.pairs) and self._waiting_stacks:
                self._pair_stacks(*self._waiting_stacks.pop(0))

    def _find_skipped(self, path: str) -> tuple[Node | None, Node | None]:
        ours = lookup.find(self.live, path)
        theirs = lookup.find(self.saved, path, disk_names=True)
        if not (ours or theirs):
            where = "the root or the file"
            raise lookup.no_such_path("skip", path, where, self.live, self.saved)
        return ours, theirs

    def _refuse_skip_with_two_meanings(
        self, ours: LayerNode, theirs: LayerNode
    ) -> None:
        """Raises if a skipped name means different layers in the file and the model.

        Once a layer is removed, the next one gets its made-up name.
        """
        if not ours.label.family:
            return
        (is_mine, mine), (is_theirs, others) = map(self._among_unnamed, (ours, theirs))
        if is_mine and is_theirs and others > mine:
            above = theirs.path.removesuffix(paths.escape(theirs.name))
            in_file = f"{above}{theirs.stack_edge}"
            raise ArgumentError(
                f"skip names {paths.quoted(ours.path)}, a made-up name that may mean one "
                "layer in the file and another here. For the file's, pass "
                f"skip={paths.quoted(in_file)}. For this model's, also skip the file's "
                "layers that the model lacks."
            )

    def _among_unnamed(self, layer: LayerNode) -> tuple[bool, int]:
        """Whether it is an unnamed layer with weights, and how many others stay in play."""
        if layer.parent not in self._unnamed:
            self._unnamed[layer.parent] = {
                other
                for other in _layers_of(layer.parent)
                if other not in self.skipped and _is_unnamed_with_weights(other)
            }
        others = self._unnamed[layer.parent]
        is_one = bool(layer.stack_edge) and _is_unnamed_with_weights(layer)
        return is_one, len(others) - (layer in others)

    def _find_renamed(self, old: str, new: str) -> tuple[Node, Node]:
        ours = lookup.find(self.live, new)
        theirs = lookup.find(self.saved, old, disk_names=True)
        if theirs is None and ours is None and lookup.find(self.saved, new):
            raise ArgumentError(
                f"rename has {old!r} and {new!r} the wrong way round: it maps a path in "
                "the file to a path in the root."
            )
        if theirs is None:
            raise lookup.no_such_path("rename", old, "the file", self.saved)
        if ours is None:
            raise lookup.no_such_path("rename", new, "the root", self.live)
        return ours, theirs

    def path_when_saved(self, ours: Node) -> str | None:
        theirs = self.partners.get(ours, [None])[0]
        return (theirs.full_name or None) if isinstance(theirs, StoredNode) else None

    def _rename(self, ours: Node | None, theirs: Node) -> None:
        """Pairs a saved node with the one that `rename` gives it.

        If its new path names nothing, a saved node is unused.
        """
        self._renamed.add(theirs)
        if ours:
            if ours is not self.live:  # Other parts of the file may belong there too.
                self._renamed.add(ours)
            self._pair(ours, theirs)

    def _pair(self, ours: Node, theirs: Node) -> None:
        if not _are_alike(ours, theirs):
            return
        known = self.partners.setdefault(ours, [])
        if theirs not in known:
            known.append(theirs)
            self.partners.setdefault(theirs, []).append(ours)
            self.pairs.append((ours, theirs))
            if self._by_function and theirs in self._by_function.waiting:
                self._by_function.go_on(ours, theirs)

    def _pair_unless_renamed(self, ours: Node, theirs: Node) -> None:
        if ours not in self._renamed and theirs not in self._renamed:
            self._pair(ours, theirs)

    def _pair_children(self, ours: Node, theirs: Node) -> None:
        mine, others = ours.children, theirs.children
        if isinstance(ours, StackNode) and isinstance(theirs, StackNode):
            self._waiting_stacks.append((ours, theirs))
            # A made-up layer name in both says nothing, so only attributes are left.
            mine = {name: mine[name] for name in ours.attribute_names}
            others = {name: others[name] for name in theirs.attribute_names}
        elif isinstance(ours, StackNode):
            mine = _without_made_up_names(ours)
        elif isinstance(theirs, StackNode):
            others = _without_made_up_names(theirs)
        left_over = False
        for name, child in mine.items():
            other = others.get(name)
            if other is None or not _are_alike(child, other):
                left_over = True
            elif not (
                child in self._renamed
                or other in self._renamed
                or (name in ours.optional and _lacks_slots_for(child, other))
            ):
                self._pair(child, other)
        if left_over and isinstance(ours, LayerNode):
            self._pair_by_other_names(mine, others)

    def _pair_by_other_names(
        self, mine: dict[str, Node], others: dict[str, Node]
    ) -> None:
        """Pairs the children that are left, by other names that they go by.

        Keras 2 also knew a weight by its own name, and some attributes have moved.
        """
        taken = {o for n, o in others.items() if n in mine and _are_alike(mine[n], o)}
        spare: dict[str, Node] = {}
        for name, other in others.items():
            if other not in taken and (isinstance(other, StoredNode) or other.children):
                spare[name.lstrip("_")] = other
                spare.setdefault(keras_names.RENAMED.get(name, name), other)
        for name, child in mine.items():
            if others.get(name) in taken or child in self.partners:
                continue
            names = [name.lstrip("_")]
            if isinstance(child, VariableNode):
                names.append(child.own_name)
            free = (spare[n] for n in names if n in spare and spare[n] not in taken)
            if found := next(free, None):
                taken.add(found)
                self._pair_unless_renamed(child, found)

    def _pair_stacks(self, ours: StackNode, theirs: StackNode) -> None:
        (mine, my_minor), (others, other_minor) = map(self._split_stack, (ours, theirs))
        # Layers that an attribute or `rename` has paired need no guessing.
        settled = [
            (layer, partner)
            for layer in dict.fromkeys(ours.stack.values())
            for partner in self.partners.get(layer, ())
            if isinstance(partner, LayerNode) and partner in theirs.edges
        ]
        if ours.wiring and theirs.wiring:
            live, saved = self._not_renamed(ours), self._not_renamed(theirs)
            named = stacks.by_chosen_names(*stacks.unpaired(live, saved, settled))
            wired = WiredPairer(ours, theirs, settled + named)
            major, minor = (
                wired.pair(*stacks.unpaired(*layers, settled + named), self.skipped)
                for layers in ((mine, others), (my_minor, other_minor))
            )
            major.pairs[:0] = named
            self.reordered += wired.reordered_merges()
        else:
            places = {**ours.places, **theirs.places}
            is_reordered = self._are_in_another_order(ours, theirs)
            pairer = stacks.Pairer(
                ours.is_sequential, self.skipped, places, is_reordered
            )
            major = self._pair_unwired(pairer, *stacks.unpaired(mine, others, settled))
            minor = pairer.pair(my_minor, other_minor)
        # Which of two seeds a Dropout gets is not worth an error.
        doubts = major.alternative + [p for p in minor.alternative if _is_missed(p[0])]
        found = stacks.Pairing(major.pairs + minor.pairs, doubts, major.unsure)
        self._accept_for_stack(ours, found)

    def _pair_unwired(
        self, pairer: stacks.Pairer, live: list[LayerNode], saved: list[LayerNode]
    ) -> stacks.Pairing:
        return pairer.pair(live, saved)

    def _are_in_another_order(self, ours: StackNode, theirs: StackNode) -> bool:
        return _is_reordered(ours, theirs)

    def _accept_for_stack(self, ours: StackNode, found: stacks.Pairing) -> None:
        self._accept(ours, found)

    def _accept(self, holder: Node, found: stacks.Pairing) -> None:
        if found.alternative:
            self.ambiguous[holder] = found.alternative
        self.unsure += found.unsure
        for pair in found.pairs:
            self._pair(*pair)

    def _not_renamed(self, model: StackNode) -> list[LayerNode]:
        layers = list(dict.fromkeys(model.stack.values()))
        return (
            [n for n in layers if not self._is_renamed(n)] if self._renamed else layers
        )

    def _is_renamed(self, layer: LayerNode) -> bool:
        if layer in self._renamed:
            return True
        tensors = required_tensors(layer)
        return bool(tensors) and self._renamed.issuperset(tensors)

    def _split_stack(self, model: StackNode) -> tuple[list[LayerNode], list[LayerNode]]:
        """The layers with weights, and those with no more than a seed or the like."""
        major, minor = [], []
        for layer in self._not_renamed(model):
            if layer.is_left_out or (layer.children and holds_required_state(layer)):
                major.append(layer)
            elif layer.children and tensors_among(reach(layer)):
                minor.append(layer)
        return major, minor

    def _pair_slots(self, ours: OptimizerNode, theirs: OptimizerNode) -> None:
        for (name, variable), slot in ours.slots.items():
            for saved_variable in self.partners.get(variable, ()):
                if other := theirs.slots.get((name, saved_variable)):
                    self._pair_unless_renamed(slot, other)


def _are_alike(ours: Node, theirs: Node) -> bool:
    if isinstance(ours, VariableNode) and isinstance(theirs, StoredNode):
        return DESCRIPTION not in theirs.keys
    return isinstance(ours, TensorNode) == isinstance(theirs, TensorNode)


def _is_missed(layer: Node) -> bool:
    return any(node.lenient for node in reach(layer))


def _is_unnamed_with_weights(layer: LayerNode) -> bool:
    return holds_required_state(layer) and not layer.label.chosen


def _is_reordered(*models: StackNode) -> bool:
    """Whether two models list the same classes in different orders.

    Only our own files name the layers that have no weights.
    """
    ours, theirs = (
        [
            family
            for n in model.stack.values()
            if (family := n.label.family) not in (None, "inputlayer", "input")
        ]
        for model in models
    )
    return (
        bool(models[1].places) and ours != theirs and Counter(ours) == Counter(theirs)
    )


def _layers_of(model: Node | None) -> list[LayerNode]:
    return list(model.stack.values()) if isinstance(model, StackNode) else []


def _without_made_up_names(model: StackNode) -> dict[str, Node]:
    return {
        name: child
        for name, child in model.children.items()
        if name in model.attribute_names
        or (isinstance(child, LayerNode) and child.label.chosen)
    }


def _lacks_slots_for(ours: Node, theirs: Node) -> bool:
    """Whether an optimizer with slots meets a saved one that was not built.

    A model that was compiled but never trained has no state for one that was.
    """
    return (
        isinstance(ours, OptimizerNode)
        and isinstance(theirs, OptimizerNode)
        and bool(ours.slots)
        and not theirs.is_built
    )
