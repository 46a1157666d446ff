"""Walks a live graph and a saved one together, and has the file's pairers pair their nodes."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from ckptstructs.errors import ArgumentError
from ckptstructs.graph import lookup, paths, torch_names
from ckptstructs.graph.nodes import (
    LayerNode,
    LeafNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
)
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import (
    ancestors,
    holds_weights,
    leaves_among,
    reachable,
)
from ckptstructs.matching.pairers import PAIRERS, lineups, of_optimizers
from ckptstructs.matching.pairers.of_data import Way, way_to_load
from ckptstructs.matching.pairing import Known, Pairing, Pairs, groups
from ckptstructs.matching.renaming import ByFunction

Rename = Mapping[str, str] | Callable[[str], str | None]


class Match(Known):
    """Which saved nodes answer to which live ones.

    Attributes:
        pairs: Every pair. A shared node can be in several.
        whole: Those pairs whose live node is no leaf, and yet is loaded in one piece.
        unfolded: The leaves of either side whose members count in their place.
        around_named: The nodes on the paths that `skip` and `rename` give.
        ambiguous: For each model whose layers can be paired in two ways, the other way.
        unrecorded: Those models whose file shows no sign that anything has changed.
        unsure: Live layers that only their order pairs, as the file holds nothing else.
        reordered: Live layers whose inputs have changed places.
        by_hooks: Nodes of either side that a layer's own code loads.
        stand_ins: The nodes that a pairer has made, each for tensors of a saved layer.
        loose: The file's optimizers whose state names no variable, each with the live one.
    """

    def __init__(
        self,
        live: Node,
        saved: Node,
        rename: Rename,
        skip: Sequence[str],
        scheme: Scheme = Scheme.OBJECTS,
        *,
        by_position: bool = False,
    ) -> None:
        super().__init__(live, by_position)
        self.saved, self.scheme, self._pairers = saved, scheme, PAIRERS[scheme]
        self.pairs: Pairs = []
        self.whole: set[tuple[Node, Node]] = set()
        self.unfolded: set[Node] = set()
        self.around_named: set[Node] = set()
        self.ambiguous: dict[Node, Pairs] = {}
        self.unrecorded: set[Node] = set()
        self.unsure: list[Node] = []
        self.reordered: list[Node] = []
        self.by_hooks: list[Node] = []
        self.stand_ins: dict[Node, Node] = {}
        self.loose: dict[Node, OptimizerNode] = {}
        self._pending: deque[tuple[Node, Node]] = deque()
        self._by_function: ByFunction | None = None

        named = [self._find_skipped(path) for path in skip]
        self.skipped = {node for ours, theirs in named if (node := ours or theirs)}
        self._note_named(*(node for both in named for node in both))
        self._refuse_skips_with_two_meanings(named)
        self._apply(rename)
        if scheme in (Scheme.KERAS_2, Scheme.KERAS_3):
            self._pair_layers_in_blocks()
        if not {live, saved} & self.renamed:
            self._pair(live, saved)
        self._pair_all_below()
        self._pair_slots()
        self._pair_loose_optimizers()
        for node in list(self.skipped):
            self.skipped.update(self.partners.get(node, ()))
        # A made-up name may mean another layer in the file, which is then no match.
        self.skipped |= {t for _, t in named if t and t not in self.partners}
        self._skip_partners_of_skipped_leaves()
        if by_position and scheme in (Scheme.KERAS_2, Scheme.KERAS_3):
            self.ambiguous, self.unsure = {}, []
        elif self._pairers.lists_layers is not None:
            self._doubt_twins_by_order(self._pairers.lists_layers)

    def path_when_saved(self, ours: Node) -> str | None:
        theirs = self.partners.get(ours, [None])[0]
        return (theirs.full_name or None) if isinstance(theirs, StoredNode) else None

    def _pair_all_below(self) -> None:
        waiting: deque[tuple[Node, Node]] = deque()
        while self._pending or waiting:
            # Attributes and keys are the surer guide, so they go first.
            is_first = bool(self._pending)
            ours, theirs = (self._pending or waiting).popleft()
            pairer = self._pairers.children if is_first else self._pairers.layers
            found = pairer(self, ours, theirs)
            self._accept(found, ours, theirs)
            if found.has_more:
                waiting.append((ours, theirs))
                self.postponed.update(() if is_first else [theirs])

    def _accept(self, found: Pairing, ours: Node, theirs: Node) -> None:
        if found.rival:
            self.ambiguous[ours] = found.rival
            self.unrecorded.update([ours] * found.is_unrecorded)
        self.unsure += found.unsure
        self.reordered += found.reordered
        self.by_hooks += found.by_hooks
        self.stand_ins |= found.stand_ins
        renamed = self.renamed
        for child, other in found.pairs:
            if not renamed or not (
                (child in renamed and child is not ours)
                or (other in renamed and other is not theirs)
            ):
                self._pair(child, other, is_complete=found.is_complete)

    def _pair(self, ours: Node, theirs: Node, *, is_complete: bool = False) -> None:
        is_foreign = self.scheme is not Scheme.OBJECTS
        if (
            is_foreign
            and type(ours) is OptimizerNode
            and type(theirs) is not OptimizerNode
        ):
            self.loose[theirs] = ours
            return
        if ours.is_torch_module or (ours.form and not theirs.form):
            theirs = _past_wrappers(ours, theirs)
        around = self.around_named
        way = way_to_load(ours, theirs, ours in around or theirs in around)
        if way is None or theirs in self.partners.get(ours, ()):
            return
        self.partners.setdefault(ours, []).append(theirs)
        self.partners.setdefault(theirs, []).append(ours)
        self.pairs.append((ours, theirs))
        if isinstance(above := theirs.parent, StoredNode):
            self.unfolded.add(above)
        if way is Way.BY_MEMBERS:
            if isinstance(ours, LeafNode) or isinstance(theirs, LeafNode):
                self.unfolded.update(leaves_among([ours, theirs]))
            if ours.members and theirs.members and not is_complete:
                self._pending.append((ours, theirs))
        elif not isinstance(ours, LeafNode):
            self.whole.add((ours, theirs))
        if self._by_function and theirs in self._by_function.waiting:
            self._by_function.go_on(ours, theirs)

    def _pair_slots(self) -> None:
        for ours, theirs in self.pairs.copy():
            if isinstance(ours, OptimizerNode) and isinstance(theirs, OptimizerNode):
                found = [
                    (slot, other)
                    for (name, variable), slot in ours.slots.items()
                    for saved_variable in self.partners.get(variable, ())
                    if (other := theirs.slots.get((name, saved_variable)))
                ]
                self._accept(Pairing(found), ours, theirs)

    # What the arguments name.

    def _note_named(self, *nodes: Node | None) -> None:
        around = {above for node in nodes if node for above in ancestors(node)}
        self.around_named |= around
        self.unfolded.update(n for n in leaves_among(around) if not n.children)

    def _find_skipped(self, path: str) -> tuple[Node | None, Node | None]:
        ours = lookup.find(self.live, path)
        theirs = lookup.find(self.saved, path, disk_names=True)
        if not (ours or theirs):
            where = "the root or the file"
            raise lookup.no_such_path("skip", path, where, self.live, self.saved)
        return ours, theirs

    def _refuse_skips_with_two_meanings(
        self, named: Sequence[tuple[Node | None, Node | None]]
    ) -> None:
        """Raises if a skipped name means different layers in the file and the model.

        Once a layer is removed, the next one gets its made-up name.
        """
        unnamed: dict[Node | None, set[LayerNode]] = {}

        def others_in_play(layer: LayerNode) -> int:
            if (model := layer.parent) not in unnamed:
                listed = model.stack.values() if isinstance(model, StackNode) else ()
                unnamed[model] = set(filter(_is_unnamed, listed)) - self.skipped
            return len(unnamed[model]) - (layer in unnamed[model])

        for ours, theirs in named:
            if (
                isinstance(ours, LayerNode)
                and isinstance(theirs, LayerNode)
                and ours.label.family
                and all(
                    layer.stack_edge and _is_unnamed(layer) for layer in (ours, theirs)
                )
                and others_in_play(theirs) > others_in_play(ours)
            ):
                above = theirs.path.removesuffix(paths.escape(theirs.name))
                in_file = f"{above}{theirs.stack_edge}"
                raise ArgumentError(
                    f"skip names {paths.quoted(ours.path)}, a made-up name that may mean one "
                    "layer in the file and another here. For the file's, pass "
                    f"skip={paths.quoted(in_file)}. For this model's, also skip the file's "
                    "layers that the model lacks."
                )

    def _apply(self, rename: Rename) -> None:
        if not isinstance(rename, Mapping):
            self._by_function = ByFunction(self._rename)
            self._by_function.start(self.live, self.saved, rename)
            return
        found = [self._find_renamed(old, new) for old, new in rename.items()]
        self.renamed.update(node for both in found for node in both)
        self._note_named(*self.renamed)
        for both in found:
            self._pair(*both)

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

    def _rename(self, ours: Node | None, theirs: Node) -> None:
        """Pairs a saved node with the one that a function gives it, if that is any."""
        self.renamed.add(theirs)
        self._note_named(ours, theirs)
        if ours:
            if ours is not self.live:  # Other parts of the file may belong there too.
                self.renamed.add(ours)
            self._pair(ours, theirs)

    def _skip_partners_of_skipped_leaves(self) -> None:
        """A skipped part may have no counterpart of its own, though its tensors do."""
        if self.skipped:
            left = {
                node
                for root in (self.live, self.saved)
                for node in reachable(root, self.skipped, unfolded=self.unfolded)
            }
            for leaf in leaves_among(self.partners):
                if left.isdisjoint(
                    self.stand_ins.get(n, n) for n in self.partners[leaf]
                ):
                    self.skipped.add(leaf)

    # What only the files of other writers need.

    def _pair_layers_in_blocks(self) -> None:
        """Pairs each layer of a flat file with the one of its name, if that lies deeper."""
        if not (isinstance(self.saved, StackNode) and isinstance(self.live, LayerNode)):
            return
        sides = [
            [n for n in reachable(root) if isinstance(n, LayerNode) and n.label.chosen]
            for root in (self.live, self.saved)
        ]
        is_flat = not any(
            n.parent is not self.saved
            and holds_weights(n)
            and isinstance(n.parent, StackNode)
            for n in sides[1]
        )
        for live, saved in (
            groups(sides[0], sides[1], lambda n: n.label.name) if is_flat else ()
        ):
            if len(live) == len(saved) == 1 and holds_weights(saved[0]):
                ours, theirs = live[0], saved[0]
                is_deeper = ours is not self.live and ours not in self.live.sublayers
                if (
                    is_deeper
                    and theirs in self.saved.edges
                    and not {ours, theirs} & self.renamed
                ):
                    self.renamed.update((ours, theirs))
                    self._pair(ours, theirs)

    def _pair_loose_optimizers(self) -> None:
        for theirs, ours in self.loose.items():
            if not (
                isinstance(theirs, LayerNode)
                and of_optimizers.is_of_the_same_model(self, ours, theirs)
            ):
                continue
            # One that is not built has no parts yet. Having a partner gets it built.
            found = (
                of_optimizers.variables(ours, theirs) if ours.algorithm else Pairing()
            )
            if found:
                self.partners |= {ours: [theirs], theirs: [ours]}
                self._accept(found, ours, theirs)

    def _doubt_twins_by_order(self, has_order: bool) -> None:
        for model in reachable(self.live):
            partners = self.partners.get(model, ())
            if isinstance(model, StackNode) and not any(
                getattr(theirs, "wiring", ()) for theirs in partners
            ):
                self._doubt_twins_in(model, has_order)

    def _doubt_twins_in(self, model: StackNode, has_order: bool) -> None:
        guessed = [
            layer
            for layer in dict.fromkeys(model.stack.values())
            if layer in self.partners
            and holds_weights(layer)
            and not (self.is_renamed(layer) or layer in self.unsure)
        ]
        unnamed = [layer for layer in guessed if not layer.label.chosen]
        self.unsure += lineups.out_of_line(model, unnamed, has_order)
        # Whoever names layers relies on the names, and older versions of Keras store none.
        nameless = [
            layer
            for layer in guessed
            if layer.label.chosen and self.partners[layer][0].facts.get("is_nameless")
        ]
        twins = lineups.out_of_line(model, nameless, has_order)
        if twins and model not in self.ambiguous:
            self.ambiguous[model] = lineups.another_way(
                [(n, self.partners[n][0]) for n in twins]
            )
            self.unrecorded.add(model)


def _past_wrappers(ours: Node, theirs: Node) -> Node:
    """The saved module itself, if the file has it inside DDP or the like."""
    for edge in torch_names.WRAPPERS:
        inner = theirs.children.get(edge)
        if inner and not isinstance(inner, LeafNode) and edge not in ours.members:
            inside = set(reachable(inner))
            if inside.issuperset(leaves_among(reachable(theirs))):
                return _past_wrappers(ours, inner)
    return theirs


def _is_unnamed(layer: LayerNode) -> bool:
    """Whether it has weights, and no name that the user chose."""
    return holds_weights(layer) and not layer.label.chosen
