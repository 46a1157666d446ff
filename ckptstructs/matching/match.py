"""Walks a live graph and a saved one together, pairing their nodes by structure."""

from collections.abc import Mapping
from typing import Any, cast

from ckptstructs.errors import ArgumentError
from ckptstructs.formats.bundle import old_files
from ckptstructs.formats.bundle.saved import Saved
from ckptstructs.frameworks import variables
from ckptstructs.frameworks.keras import layers
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.tensorflow import states
from ckptstructs.frameworks.walk import Live, Walk
from ckptstructs.graph import nodes as graph
from ckptstructs.graph import paths
from ckptstructs.graph.nodes import Node
from ckptstructs.matching import stacks


class Match:
    """Which saved nodes answer to which live ones.

    Attributes:
        pairs: Every pair. A shared node can be in several.
        partners: The other side's nodes, for each node of either side that has any.
        skipped: The nodes that `skip` names, with their partners.
        ambiguous: For each model whose layers can be paired in two ways, the other way.
    """

    def __init__(
        self,
        live: Walk,
        saved: Saved,
        generation: int | None,
        rename: Mapping[str, str],
        skip: list[str],
    ) -> None:
        self.live, self.saved, self.generation = live, saved, generation
        self.pairs: list[tuple[Live, Saved]] = []
        self.partners: dict[Node, list[Any]] = {}
        self.ambiguous: dict[Live, stacks.Pairs] = {}
        self._excuse_what_the_file_cannot_have()
        named = [self._find_skipped(path) for path in skip]
        self.skipped = {ours or theirs for ours, theirs in named}
        for ours, theirs in named:
            self._refuse_skip_with_two_meanings(ours, theirs)

        renamed = [self._find_renamed(old, new) for old, new in rename.items()]
        self._renamed = {node for both in renamed for node in both}
        for ours, theirs in renamed:
            self._pair(ours, theirs)
        self._pair_unless_renamed(live.root, saved)
        self._waiting_stacks: list[tuple[Live, Saved]] = []
        self._pair_all_below()
        for ours, theirs in [pair for pair in self.pairs if pair[0].slots]:
            self._pair_slots(ours, theirs)

        for node in list(self.skipped):
            self.skipped.update(self.partners.get(node, ()))
        # A made-up name may mean another layer in the file, which is then no match.
        self.skipped |= {t for _, t in named if t and t not in self.partners}

    def _pair_all_below(self) -> None:
        for position, (ours, theirs) in enumerate(
            self.pairs, 1
        ):  # It grows on the way.
            if ours.children and theirs.children:
                self._pair_children(ours, theirs)
            # Attributes and keys are the surer guide, so they go first.
            while position == len(self.pairs) and self._waiting_stacks:
                self._pair_stacks(*self._waiting_stacks.pop(0))

    def _excuse_what_the_file_cannot_have(self) -> None:
        if self.generation == 3:
            return
        is_old = self.generation is None
        for node in self.live.nodes:
            for name, child in node.children.items():
                state = child.value
                has_tokens = isinstance(state, states.Vocabulary) and state.is_set()
                if child.kind is Kind.SEED_GENERATOR or (
                    is_old and (child.kind is Kind.METRIC or has_tokens)
                ):
                    node.optional |= {name}

    def _find_skipped(self, path: str) -> tuple[Any, Any]:
        ours = graph.find(self.live.root, path)
        theirs = graph.find(self.saved, path, disk_names=True)
        if not (ours or theirs):
            where = "the root or the file"
            raise graph.no_such_path("skip", path, where, self.live.root, self.saved)
        return ours, theirs

    def _refuse_skip_with_two_meanings(self, ours: Any, theirs: Any) -> None:
        """Once a layer is removed, the next one gets its made-up name."""
        if not (ours and theirs and ours.label and ours.label.family):
            return
        mine, others = (
            [
                layer
                for layer in (node.parent.stack or {}).values()
                if graph.holds_required_state(layer)
                and not (layer.label and layer.label.chosen)
                and (layer is node or layer not in self.skipped)
            ]
            for node in (ours, theirs)
        )
        if ours in mine and theirs in others and len(others) > len(mine):
            above = theirs.path.removesuffix(paths.escape(theirs.name))
            in_file = above + theirs.stack_edge
            raise ArgumentError(
                f"skip names {paths.quoted(ours.path)}, a made-up name that may mean one "
                "layer in the file and another here. For the file's, pass "
                f"skip={paths.quoted(in_file)}. For this model's, also skip the file's "
                "layers that the model lacks."
            )

    def _find_renamed(self, old: str, new: str) -> tuple[Any, Any]:
        ours = graph.find(self.live.root, new)
        theirs = graph.find(self.saved, old, disk_names=True)
        if theirs is None and ours is None and graph.find(self.saved, new):
            raise ArgumentError(
                f"rename has {old!r} and {new!r} the wrong way round: it maps a path in "
                "the file to a path in the root."
            )
        if theirs is None:
            raise graph.no_such_path("rename", old, "the file", self.saved)
        if ours is None:
            raise graph.no_such_path("rename", new, "the root", self.live.root)
        return ours, theirs

    def _pair(self, ours: Any, theirs: Any) -> None:
        if ours.is_tensor != theirs.is_tensor:
            return
        known = self.partners.setdefault(ours, [])
        if theirs not in known:
            known.append(theirs)
            self.partners.setdefault(theirs, []).append(ours)
            self.pairs.append((ours, theirs))

    def _pair_unless_renamed(self, ours: Node, theirs: Node) -> None:
        if ours not in self._renamed and theirs not in self._renamed:
            self._pair(ours, theirs)

    def _pair_children(self, ours: Live, theirs: Saved) -> None:
        mine, others = ours.children, theirs.children
        if ours.stack is not None and theirs.stack is not None:
            self._waiting_stacks.append((ours, theirs))
            # A made-up layer name in both says nothing, so only attributes are left.
            mine = {name: mine[name] for name in ours.attribute_names}
            others = {name: others[name] for name in theirs.attribute_names}
        elif ours.stack or theirs.stack:
            mine, others = _without_made_up_names(ours), _without_made_up_names(theirs)
        left_over = False
        for name, child in mine.items():
            other = others.get(name)
            if other is None or other.is_tensor != child.is_tensor:
                left_over = True
            elif not _is_fresh_optimizer(ours, name, child, other):
                self._pair_unless_renamed(child, other)
        if left_over and ours.kind is Kind.LAYER:
            self._pair_by_other_names(mine, others)

    def _pair_by_other_names(
        self, mine: dict[str, Live], others: dict[str, Saved]
    ) -> None:
        """Keras 2 also knew a weight by its own name, and some attributes have moved."""
        taken = {
            o
            for n, o in others.items()
            if n in mine and mine[n].is_tensor == o.is_tensor
        }
        spare: dict[str, Saved] = {}
        for name, other in others.items():
            if other not in taken and (other.is_tensor or other.children):
                spare[name.lstrip("_")] = other
                spare.setdefault(old_files.RENAMED.get(name, name), other)
        for name, child in mine.items():
            if others.get(name) in taken or child in self.partners:
                continue
            names = [name.lstrip("_")]
            if child.kind is Kind.VARIABLE:
                names.append(variables.short_name(child.value))
            for found in [
                spare[n] for n in names if n in spare and spare[n] not in taken
            ][:1]:
                taken.add(found)
                self._pair_unless_renamed(child, found)

    def _pair_stacks(self, ours: Live, theirs: Saved) -> None:
        (mine, my_minor), (others, other_minor) = map(self._split_stack, (ours, theirs))
        pairer = stacks.Pairer(
            layers.is_sequential(ours.value),
            self.skipped,
            shapes_in,
            (ours.places or {}) | (theirs.places or {}),
        )
        # Layers that an attribute has paired need no guessing.
        held = set(others)
        settled = [(n, p) for n in mine for p in self.partners.get(n, ()) if p in held]
        pairs, alternative = pairer.pair(*stacks.unpaired(mine, others, settled))
        if alternative:
            self.ambiguous[ours] = alternative
        for pair in pairs + pairer.pair(my_minor, other_minor).pairs:
            self._pair(*pair)

    def _split_stack(self, model: Node) -> tuple[list[Node], list[Node]]:
        """The layers with weights, and those with no more than a seed or the like."""
        major: list[Node] = []
        minor: list[Node] = []
        for layer in dict.fromkeys((model.stack or {}).values()):
            if layer.children and layer not in self._renamed:
                if graph.holds_required_state(layer):
                    major.append(layer)
                elif any(node.is_tensor for node in graph.reach(layer)):
                    minor.append(layer)
        return major, minor

    def _pair_slots(self, ours: Live, theirs: Saved) -> None:
        saved_slots = theirs.slots or {}
        for (name, variable), slot in (ours.slots or {}).items():
            for saved_variable in self.partners.get(variable, ()):
                if other := saved_slots.get((name, saved_variable)):
                    self._pair_unless_renamed(slot, other)


def _without_made_up_names(node: Any) -> dict[str, Any]:
    return {
        name: child
        for name, child in node.children.items()
        if not node.stack
        or name in node.attribute_names
        or (child.label and child.label.chosen)
    }


def _is_fresh_optimizer(owner: Live, name: str, ours: Live, theirs: Saved) -> bool:
    """A model that was compiled but never trained has no state for one that was."""
    return name in owner.optional and bool(ours.slots) and not theirs.is_built


def shapes_in(root: Node) -> list[str]:
    """What two parts must have in common for one to load into the other."""
    return sorted(
        str(
            variables.shape_of(node.value)
            if isinstance(node, Live)
            else cast(Saved, node).shape
        )
        for node in graph.required_tensors(root)
        if not getattr(node, "state", None)
    )
