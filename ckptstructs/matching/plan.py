"""Sorts every leaf of a match into loaded, missing, unused, mismatched or ignored."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ckptstructs.errors import LoadReport
from ckptstructs.graph import forms, lookup
from ckptstructs.graph.dtypes import DType, Sort
from ckptstructs.graph.nodes import (
    DataNode,
    LayerNode,
    LeafNode,
    LeftOutNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
    VariableNode,
    form_of,
)
from ckptstructs.graph.roles import FIRM, PLAIN, RULES, Absence, Role
from ckptstructs.graph.traversal import holds_weights, reachable
from ckptstructs.matching import optimizers
from ckptstructs.matching.match import Match

Bases = Mapping[VariableNode, LeftOutNode]


class Resize(NamedTuple):
    """A structure that is loaded member by member, and the members that come and go."""

    theirs: Node
    added: list[str]
    removed: list[str]


class Plan:
    """What a load would do, as far as the file's index can tell.

    Attributes:
        active: The live nodes that are not skipped.
        loads: The saved tensors for each live variable; several, if it is shared.
        states: The same for all else that is loaded in one piece.
        structures: The plain structures that are loaded member by member.
        mismatched: What is wrong with each node that cannot be loaded.
        unbuilt: The layers that must be built before their weights can be loaded.
        expected: Saved tensors that are ignored, and the number that each should equal.
        grown: The weights that take just some of their values from the file.
        may_grow: All that `grow` names. They make a warm start, even if none has grown.
        bases: Live variables that the file left out as frozen, and what they should be.
        other_bases: Those among them that are something else.
        beyond_format: Live leaves that keep their values, as the format cannot hold them.
        missing_within: The paths inside `states` that the file lacks, once it is read.
    """

    def __init__(
        self,
        match: Match,
        *,
        is_old_file: bool = False,
        may_start_warm: bool = False,
        find_other_bases: Callable[[Bases], Sequence[VariableNode]] = lambda _: (),
        find_grown: Callable[["Plan"], Sequence[VariableNode]] = lambda _: (),
    ) -> None:
        """An old file is one that ckptstructs did not write."""
        self.match = match
        self.mismatched: dict[Node, str] = {}
        self.expected: dict[StoredNode, float] = {}
        self.loads: dict[VariableNode, list[StoredNode]] = {}
        self.states: dict[Node, list[Node]] = {}
        self.structures: dict[DataNode, Resize] = {}
        self.bases: dict[VariableNode, LeftOutNode] = {}
        self.missing_within: list[str] = []
        self._idle: set[Node] = set(match.loose)  # Not loaded, by a rule.
        self._live_nodes, self._saved_nodes = map(
            self._under, (match.live, match.saved)
        )
        self.active, saved = self._live_nodes, self._saved_nodes
        if match.skipped:
            self.active, saved = (
                self._under(n, match.skipped) for n in (match.live, match.saved)
            )
        self._in_play = {*self.active, *saved}
        self._sort_pairs(is_old_file)
        self.may_grow: Collection[Node] = ()
        self.grown = find_grown(self)
        self.other_bases = find_other_bases(self.bases)
        self._by_hooks = [node for node in match.by_hooks if node in self._in_play]
        is_at_its_start = self._is_at_its_start() if may_start_warm else None
        self.leave_out(optimizers.not_loaded(self.active, match, is_at_its_start))
        self._used = self._all_used()
        self.beyond_format: list[Node] = []
        self.missing = [*self._unmatched(self.active, is_live=True), *self.other_bases]
        self.unused = self._unmatched(saved, is_live=False)
        self.unbuilt = self._unbuilt() if self.unused else []
        self.ambiguous = {
            model: pairs
            for model, pairs in match.ambiguous.items()
            if any(ours in self._in_play for ours, _ in pairs)
            and model in match.partners
        }
        self.reordered = [
            layer
            for layer in dict.fromkeys(match.reordered)
            if layer in self._in_play
            and layer in match.partners
            and not match.is_renamed(layer)
        ]
        self.mismatched |= dict.fromkeys(
            self.reordered, "gets its inputs in another order than in the file"
        )

    def _under(
        self,
        node: Node,
        blocked: Collection[Node] = (),
        enters: Callable[[Node], bool] | None = None,
    ) -> list[Node]:
        return reachable(node, blocked, enters, self.match.unfolded)

    def _leaves(self, nodes: Iterable[Node]) -> list[Node]:
        unfolded = self.match.unfolded
        return [n for n in nodes if isinstance(n, LeafNode) and n not in unfolded]

    def only_under(self, path: str) -> set[Node]:
        """The live nodes that no way leads to but through `path`."""
        node = lookup.find(self.match.live, path)
        others = self._under(self.match.live, [node] if node else ())
        return set(self._live_nodes).difference(others)

    def leaves_under(self, node: Node) -> list[Node]:
        """The leaves that are loaded with a node which is loaded in one piece."""
        match = self.match
        if not (node.children or node in match.unfolded):
            return self._leaves([node])
        return self._leaves(self._under(node, (match.skipped | match.renamed) - {node}))

    def _sort_pairs(self, is_old_file: bool) -> None:
        match, in_play = self.match, self._in_play
        for ours, theirs in match.pairs:
            if ours not in in_play or not (
                theirs in in_play or match.stand_ins.get(theirs) in in_play
            ):
                continue
            problem = None
            if isinstance(ours, VariableNode):
                problem = self._sort_variable(ours, theirs)
            elif (ours, theirs) in match.whole or self._leaves([ours]):
                self.states.setdefault(ours, []).append(theirs)
                if isinstance(theirs, LeftOutNode):
                    problem = "is a frozen weight in the file, and other state here"
            elif isinstance(ours, DataNode):
                self.structures.setdefault(ours, self._resize(ours, theirs))
            elif isinstance(ours, OptimizerNode):
                problem, idle, expected = optimizers.judge(
                    ours, theirs, match, is_old_file
                )
                self._idle.update(idle)
                self.expected |= expected
            else:
                problem = _layer_problem(ours, theirs)
            if problem:
                self.mismatched[ours] = problem

    def _sort_variable(self, ours: VariableNode, theirs: StoredNode) -> str | None:
        """Returns why the one cannot take the other, if it cannot."""
        if isinstance(theirs, LeftOutNode):
            self.bases[ours] = theirs
        elif ours.is_per_batch and _is_of_another_batch(ours, theirs):
            self._idle.update((ours, theirs))
        else:
            self.loads.setdefault(ours, []).append(theirs)
            return variable_problem(ours, theirs)
        return None

    def _resize(self, ours: DataNode, theirs: Node) -> Resize:
        """A structure with no arrays takes the file's keys, and any takes its attributes."""
        form, own, match = form_of(theirs), ours.form or {}, self.match
        if form is None:
            return Resize(theirs, [], [])

        def is_free(node: Node) -> bool:
            is_named = node in match.skipped or node in match.renamed
            return not (is_named or node in match.partners)

        def can_add(name: str, node: Node) -> bool:
            inside = self._under(node, match.skipped | match.renamed)
            if node.form in (forms.SETTING, forms.SKIPPED) or not all(
                n.role in PLAIN or (n.form and n.role is not Role.OBJECT)
                for n in inside
            ):
                return False
            if name not in form.get("attributes", ()):
                return ours.resizes
            has_arrays = any(n.role is Role.ARRAY for n in inside)
            return "class" in own and not (has_arrays and ours.has_arrays)

        added = [
            name
            for name, node in theirs.members.items()
            if name not in ours.members and is_free(node) and can_add(name, node)
        ]
        removed = [
            name
            for name, node in (ours.members.items() if ours.resizes else ())
            if name not in theirs.members and name not in own.get("attributes", ())
            if isinstance(node, DataNode) and node.is_plain
            if is_free(node) and node not in match.around_named
        ]
        return Resize(theirs, added, removed)

    def _is_at_its_start(self) -> Callable[[Node], bool]:
        """Makes a test of whether a weight keeps any of its first values."""
        others = {*self.bases, *self._by_hooks}.difference(self.other_bases)
        whole = self.loads.keys() - set(self.may_grow)
        return lambda weight: weight not in whole and weight not in others

    def leave_out(self, nodes: Iterable[Node]) -> None:
        """Has a rule keep these nodes, of either side, out of the load."""
        for node in nodes:
            self._idle.add(node)
            for found in (self.loads, self.states, self.mismatched, self.expected):
                found.pop(node, None)  # type: ignore[call-overload]

    def hand_over(self, nodes: Collection[Node]) -> None:
        """Leaves these leaves, of either side, to the code of the object that holds them."""
        for node in nodes:
            for found in (self.loads, self.states, self.mismatched):
                found.pop(node, None)  # type: ignore[call-overload]
        self._by_hooks += nodes
        self._used.update(nodes)
        for listed in (self.missing, self.unused, self.beyond_format):
            listed[:] = [node for node in listed if node not in nodes]

    def take_back(self, missing: Collection[Node], unused: Collection[Node]) -> None:
        """Notes what that code has found no counterpart for."""
        self._used.difference_update(missing, unused)
        self._by_hooks = [node for node in self._by_hooks if node in self._used]
        self.missing += missing
        self.unused += unused

    def _all_used(self) -> set[Node]:
        used: set[Node] = {
            *self.loads,
            *self.bases,
            *self.bases.values(),
            *self._by_hooks,
        }
        used.update(*self.loads.values())
        for ours, saved in self.states.items():
            used.update([ours], *map(self.leaves_under, (ours, *saved)))
        for ours, (theirs, added, removed) in self.structures.items():
            moved = [theirs.members[n] for n in added] + [
                ours.members[n] for n in removed
            ]
            used.update(*map(self.leaves_under, moved))
        return used

    def _unmatched(self, nodes: Sequence[Node], *, is_live: bool) -> list[Node]:
        """The leaves that have no counterpart, and need one, by the table of roles.

        A part that could be absent, but is on both sides, must match in full.
        """
        if self._used.issuperset(self._leaves(nodes)):
            return []
        blocked, partners = self.match.skipped | self._idle, self.match.partners

        def left_over(*absences: Absence) -> list[Node]:
            def enters(node: Node) -> bool:
                return node in partners or RULES[node.role][not is_live] in absences

            found = self._leaves(self._under(nodes[0], blocked, enters))
            return [node for node in found if node not in self._used]

        needed = left_over(Absence.RAISES)
        if is_live:
            known = set(needed)
            missed = left_over(Absence.RAISES, Absence.WARNS)
            self.beyond_format = [node for node in missed if node not in known]
        return needed

    def fits(self, *, allow_missing: bool, allow_unused: bool) -> bool:
        return self.loads_something and not (
            self.mismatched
            or self.ambiguous
            or self.unbuilt
            or ((self.missing or self.missing_within) and not allow_missing)
            or (self.unused and not allow_unused)
        )

    @property
    def loads_something(self) -> bool:
        """Whether the load would set any of what matters most in the root.

        A step count alone is no match for a root that has weights, and a placeholder
        decides nothing.
        """
        plain = {Role.VALUE, Role.OBJECT, Role.OPTIMIZER}
        for roles in (FIRM - {Role.ARRAY}, FIRM, FIRM | plain):
            nodes = self._under(
                self.match.live, self.match.skipped, partial(_is_of, roles)
            )
            if leaves := self._leaves(nodes):
                return not self._used.isdisjoint(leaves)
        return bool(self._used)

    def _unbuilt(self) -> list[LayerNode]:
        owners = {self._paired_above(node) for node in self.unused}
        return self._unbuilt_in_stacks(owners) + [
            ours
            for ours, theirs in self.match.pairs
            if theirs in owners and isinstance(ours, LayerNode) and not ours.is_built
            # A model that is only ever called through its parts never counts as built.
            if not (ours.is_model and holds_weights(ours))
        ]

    def _unbuilt_in_stacks(self, owners: set[Node]) -> list[LayerNode]:
        """The unbuilt layers inside stacked ones, for which the file has weights.

        A stacked layer with no weights yet is not paired, and nor are its parts.
        """
        partners, found = self.match.partners, []
        for ours, theirs in self.match.pairs:
            if not (isinstance(ours, StackNode) and isinstance(theirs, StackNode)):
                continue
            spare = [layer for layer in theirs.stack.values() if layer not in partners]
            for layer in ours.stack.values() if theirs in owners else ():
                inside = (
                    [] if layer in partners else reachable(layer, self.match.skipped)
                )
                for inner in inside[1:]:
                    if isinstance(inner, LayerNode) and not inner.is_built:
                        path = inner.path.removeprefix(f"{layer.path}/")
                        twins = filter(None, (lookup.find(n, path) for n in spare))
                        if any(map(holds_weights, twins)):
                            found.append(inner)
        return found

    def _paired_above(self, node: Node) -> Node:
        while node not in self.match.partners and (above := node.parent):
            node = above
        return node

    def file_path(self, node: Node) -> str:
        """A path for a saved node that does not name another node in the root."""
        above, taken = node.parent, lookup.find(self.match.live, node.path)
        if not (above and taken) or taken in self.match.partners.get(node, ()):
            return node.path
        tail = node.stack_edge or node.path.removeprefix(
            f"{above.path}/" * bool(above.depth)
        )
        return f"{self.file_path(above)}/{tail}" if above.depth else tail

    def _loaded_paths(self) -> list[str]:
        found = [node.path for node in self.loads]
        taken = [(ours.path, saved[0]) for ours, saved in self.states.items()]
        for ours, (theirs, added, _) in self.structures.items():
            for member in map(theirs.members.__getitem__, added):
                tail = member.path.removeprefix(theirs.path).removeprefix("/")
                taken.append((f"{ours.path}/{tail}" if ours.depth else tail, member))
        for path, theirs in taken:
            tails = [
                n.path.removeprefix(theirs.path) for n in self.leaves_under(theirs)
            ]
            found += [path + tail for tail in tails or [""]]
        live = set(self.active) if self._by_hooks else ()
        return found + [node.path for node in self._by_hooks if node in live]

    def report(self, *, failed: bool, removed: Sequence[str] = ()) -> LoadReport:
        counted = {*self._used, *self.missing, *self.unused}
        counted -= self.bases.keys() - set(self.missing)
        ignored = [n.path for n in self._leaves(self._live_nodes) if n not in counted]
        ignored += [
            self.file_path(node)
            for node in self._leaves(self._saved_nodes)
            if node not in counted and node not in self.match.partners
        ]
        gone = [
            n.members[name].path
            for n, (_, _, names) in self.structures.items()
            for name in names
        ]
        undecided = [ours for pairs in self.ambiguous.values() for ours, _ in pairs]
        return LoadReport(
            loaded=[] if failed else self._loaded_paths(),
            missing=[node.path for node in self.missing] + self.missing_within,
            unused=[self.file_path(node) for node in self.unused],
            mismatched=[node.path for node in (*self.mismatched, *undecided)],
            ignored=list(dict.fromkeys(ignored)),
            removed=[] if failed else [*gone, *removed],
            grown=[] if failed else [node.path for node in self.grown],
        )


def _is_of(roles: Collection[Role], node: Node) -> bool:
    return node.role in roles


def _is_of_another_batch(ours: VariableNode, theirs: StoredNode) -> bool:
    here, there = ours.shape or (), theirs.shape or ()
    return here != there and here[1:] == there[1:]


def _are_codes(node: Node, dtype: DType) -> bool:
    """Whether these are a quantized layer's integers, which mean nothing without a scale."""
    beside = above.children if (above := node.parent) else ()
    is_narrow = dtype.sort is Sort.INTEGER and dtype.width == 1
    return is_narrow and any("scale" in name for name in beside)


def variable_problem(ours: VariableNode, theirs: StoredNode) -> str | None:
    """Why a variable cannot take a saved tensor, if it cannot."""
    if theirs.spec is None or len(theirs.keys) != 1:
        return "is a variable here, and other state in the file"
    there, shape = theirs.spec.dtype, theirs.spec.shape
    if ours.shape != shape and not _can_take(ours.shape, shape):
        return f"is {shape} in the file, {ours.shape} here"
    here = ours.dtype
    if here is there:
        return None
    if _are_codes(ours, here) or _are_codes(theirs, there):
        return f"is {there.name} in the file, {here.name} here: quantize both alike"
    if not (here.is_number and there.is_number):
        return f"is {there.name} in the file, {here.name} here"
    return None


def _can_take(declared: tuple[int | None, ...] | None, shape: tuple[int, ...]) -> bool:
    return declared is None or (
        len(declared) == len(shape)
        and all(own in (None, size) for own, size in zip(declared, shape, strict=True))
    )


def _layer_problem(ours: Node, theirs: Node) -> str | None:
    kernel = theirs.children.get("recurrent_kernel")
    if (
        isinstance(kernel, StoredNode)
        and kernel.shape
        and "cell" in ours.children
        and "cell" not in theirs.children
        # Other writers' names may have no cell. There, the shape of the bias tells.
        and not (isinstance(ours, LayerNode) and ours.is_live)
    ):
        name = "CuDNNLSTM" if kernel.shape[-1] == 4 * kernel.shape[0] else "CuDNNGRU"
        return f"is a {name} in the file, whose weights have another layout"
    return None
