"""Walks a live graph and a saved one together, pairing their nodes by structure."""

from collections.abc import Mapping, Sequence

from ckptstructs.errors import ArgumentError
from ckptstructs.graph import keras_names, lookup, paths
from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
    TensorNode,
    VariableNode,
)
from ckptstructs.graph.traversal import holds_required_state, reach, tensors_among
from ckptstructs.matching import stacks

Pairs = Sequence[tuple[Node, Node]]


class Match:
    """Which saved nodes answer to which live ones.

    Attributes:
        pairs: Every pair. A shared node can be in several.
        partners: The other side's nodes, for each node of either side that has any.
        skipped: The nodes that `skip` names, with their partners.
        ambiguous: For each model whose layers can be paired in two ways, the other way.
    """

    def __init__(
        self, live: Node, saved: Node, rename: Mapping[str, str], skip: Sequence[str]
    ) -> None:
        self.live, self.saved = live, saved
        self.pairs: list[tuple[Node, Node]] = []
        self.partners: dict[Node, list[Node]] = {}
        self.ambiguous: dict[Node, Pairs] = {}
        named = [self._find_skipped(path) for path in skip]
        self.skipped = {node for ours, theirs in named if (node := ours or theirs)}
        for ours, theirs in named:
            if isinstance(ours, LayerNode) and isinstance(theirs, LayerNode):
                self._refuse_skip_with_two_meanings(ours, theirs)

        renamed = [self._find_renamed(old, new) for old, new in rename.items()]
        self._renamed = {node for both in renamed for node in both}
        for both in renamed:
            self._pair(*both)
        self._pair_unless_renamed(live, saved)
        self._waiting_stacks: list[tuple[StackNode, StackNode]] = []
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
        mine, others = (
            [
                layer
                for layer in _layers_of(node.parent)
                if holds_required_state(layer)
                and not layer.label.chosen
                and (layer is node or layer not in self.skipped)
            ]
            for node in (ours, theirs)
        )
        if ours in mine and theirs in others and len(others) > len(mine):
            above = theirs.path.removesuffix(paths.escape(theirs.name))
            in_file = f"{above}{theirs.stack_edge}"
            raise ArgumentError(
                f"skip names {paths.quoted(ours.path)}, a made-up name that may mean one "
                "layer in the file and another here. For the file's, pass "
                f"skip={paths.quoted(in_file)}. For this model's, also skip the file's "
                "layers that the model lacks."
            )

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

    def _pair(self, ours: Node, theirs: Node) -> None:
        if not _are_alike(ours, theirs):
            return
        known = self.partners.setdefault(ours, [])
        if theirs not in known:
            known.append(theirs)
            self.partners.setdefault(theirs, []).append(ours)
            self.pairs.append((ours, theirs))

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
            elif not (name in ours.optional and _lacks_slots_for(child, other)):
                self._pair_unless_renamed(child, other)
        if left_over and isinstance(ours, LayerNode):
            self._pair_by_other_names(mine, others)

    def _pair_by_other_names(
        self, mine: dict[str, Node], others: dict[str, Node]
    ) -> None:
        """Keras 2 also knew a weight by its own name, and some attributes have moved."""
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
        places = {**ours.places, **theirs.places}
        pairer = stacks.Pairer(ours.is_sequential, self.skipped, places)
        # Layers that an attribute has paired need no guessing.
        held = set(others)
        settled = [(n, p) for n in mine for p in self.partners.get(n, ()) if p in held]
        pairs, alternative = pairer.pair(*stacks.unpaired(mine, others, settled))
        if alternative:
            self.ambiguous[ours] = alternative
        for pair in pairs + pairer.pair(my_minor, other_minor).pairs:
            self._pair(*pair)

    def _split_stack(self, model: StackNode) -> tuple[list[LayerNode], list[LayerNode]]:
        """The layers with weights, and those with no more than a seed or the like."""
        major, minor = [], []
        for layer in dict.fromkeys(model.stack.values()):
            if layer.children and layer not in self._renamed:
                if holds_required_state(layer):
                    major.append(layer)
                elif tensors_among(reach(layer)):
                    minor.append(layer)
        return major, minor

    def _pair_slots(self, ours: OptimizerNode, theirs: OptimizerNode) -> None:
        for (name, variable), slot in ours.slots.items():
            for saved_variable in self.partners.get(variable, ()):
                if other := theirs.slots.get((name, saved_variable)):
                    self._pair_unless_renamed(slot, other)


def _are_alike(ours: Node, theirs: Node) -> bool:
    return isinstance(ours, TensorNode) == isinstance(theirs, TensorNode)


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
    """A model that was compiled but never trained has no state for one that was."""
    return (
        isinstance(ours, OptimizerNode)
        and isinstance(theirs, OptimizerNode)
        and bool(ours.slots)
        and not theirs.is_built
    )
