"""Sorts every tensor of a match into loaded, missing, unused, mismatched or ignored."""

from collections.abc import Callable, Sequence

from ckptstructs.errors import LoadReport
from ckptstructs.graph import keras_names, lookup
from ckptstructs.graph.dtypes import DType, Sort
from ckptstructs.graph.nodes import (
    LayerNode,
    LeftOutNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
    TensorNode,
    VariableNode,
)
from ckptstructs.graph.traversal import holds_required_state, reach, tensors_among
from ckptstructs.matching.match import Match

_SAME_STATE = {"AdamW": "Adam"}


class Plan:
    """What a load would do, as far as the file's index can tell.

    Attributes:
        active: The live nodes that are not skipped.
        saved_nodes: All those of the file.
        loads: The saved nodes to load into each live one; several, if it is shared.
        mismatched: What is wrong with each node that cannot be loaded.
        unbuilt: The layers that must be built before their weights can be loaded.
        expected: Saved tensors that are ignored, and the number that each should equal.
        bases: Live variables that the file left out as frozen, and what they should be.
        one_sided: Tensors that are ignored for want of a counterpart, with a warning.
    """

    def __init__(self, match: Match, *, is_old_file: bool) -> None:
        """An old file is one that ckptstructs did not write."""
        self.match, self._is_old_file = match, is_old_file
        self.mismatched: dict[Node, str] = {}
        self.expected: dict[StoredNode, float] = {}
        self.loads: dict[TensorNode, list[StoredNode]] = {}
        self.bases: dict[VariableNode, LeftOutNode] = {}
        self.other_bases: list[TensorNode] = []
        self._idle: set[Node] = set()  # On one side only, by a rule.
        skipped = match.skipped
        self._live_nodes, self.saved_nodes = reach(match.live), reach(match.saved)
        self.active = reach(match.live, skipped) if skipped else self._live_nodes
        saved = reach(match.saved, skipped) if skipped else self.saved_nodes
        in_play = {*self.active, *saved}

        for ours, theirs in match.pairs:
            if ours not in in_play or theirs not in in_play:
                continue
            if isinstance(ours, TensorNode) and isinstance(theirs, StoredNode):
                problem = self._sort_tensor(ours, theirs)
            elif isinstance(ours, OptimizerNode):
                problem = self._optimizer_problem(ours, theirs)
            else:
                problem = _layer_problem(ours, theirs)
            if problem:
                self.mismatched[ours] = problem

        self._used: set[Node] = {*self.loads}
        self._used.update(*self.loads.values())
        self._by_hooks = [node for node in match.set_by_hooks if node in in_play]
        self._used.update(self.bases, self.bases.values(), self._by_hooks)
        self.one_sided: list[TensorNode] = []
        self.missing = self._unmatched(self.active, skipped | self._idle)
        excused = skipped | self._spare_optimizers() | self._idle
        self.unused = self._unmatched(saved, excused)
        self.unbuilt = self._unbuilt() if self.unused else []
        self.ambiguous = {
            model: pairs
            for model, pairs in match.ambiguous.items()
            if any(ours in in_play for ours, _ in pairs) and model in match.partners
        }

    def _sort_tensor(self, ours: TensorNode, theirs: StoredNode) -> str | None:
        """Returns why the one cannot take the other, if it cannot."""
        if isinstance(ours, VariableNode):
            if isinstance(theirs, LeftOutNode):
                self.bases[ours] = theirs
                return None
            if ours.is_per_batch and _is_of_another_batch(ours, theirs):
                self._idle.update((ours, theirs))
                return None
        self.loads.setdefault(ours, []).append(theirs)
        return _tensor_problem(ours, theirs)

    def fits(self, *, allow_missing: bool, allow_unused: bool) -> bool:
        return self.loads_a_weight and not (
            self.mismatched
            or self.ambiguous
            or self.unbuilt
            or (self.missing and not allow_missing)
            or (self.unused and not allow_unused)
        )

    @property
    def loads_a_weight(self) -> bool:
        """Whether the load would set anything of substance.

        A shared step count or a plain value alone is no match, if there are weights.
        """
        compiled = [
            child
            for node in self.active
            if "optimizer" in node.optional
            and isinstance(child := node.children.get("optimizer"), OptimizerNode)
        ]
        if not (compiled or any(node.lenient for node in self.active)):
            return bool(self._used)
        firm = reach(self.match.live, [*compiled, *self.match.skipped], _is_not_lenient)
        weights = tensors_among(firm) or tensors_among(reach(self.match.live, compiled))
        return not self._used.isdisjoint(weights)

    def note_other_bases(self, nodes: Sequence[VariableNode]) -> None:
        """Counts as missing what the file left out, and the root has other values of."""
        self.other_bases += nodes
        self.missing += nodes

    def _unmatched(self, nodes: Sequence[Node], blocked: set[Node]) -> list[TensorNode]:
        """The tensors that have no counterpart, and need one.

        An optional part that is on both sides must match in full.
        """
        if self._used.issuperset(tensors_among(nodes)):
            return []
        root, partners = nodes[0], self.match.partners

        def unused_among(follow: Callable[[Node, str], bool]) -> list[TensorNode]:
            reached = tensors_among(reach(root, blocked, follow))
            return [node for node in reached if node not in self._used]

        required = unused_among(lambda node, name: node.children[name] in partners)
        if any(node.lenient for node in nodes):
            missed = unused_among(
                lambda n, name: name in n.lenient or n.children[name] in partners
            )
            known = set(required)
            self.one_sided += [node for node in missed if node not in known]
        return required

    def _spare_optimizers(self) -> set[Node]:
        """The file's optimizers that the root does not ask for."""
        spare: set[Node] = {
            node
            for node in self.saved_nodes
            if isinstance(node, OptimizerNode) and node not in self.match.partners
        }
        if spare and any(
            isinstance(child, OptimizerNode) and name not in node.optional
            for node in self.active
            for name, child in node.children.items()
        ):
            spare &= {
                theirs.children.get("optimizer")
                for ours, theirs in self.match.pairs
                if isinstance(ours, LayerNode) and ours.is_model
            }
        return spare

    def _unbuilt(self) -> list[LayerNode]:
        owners = {self._paired_above(node) for node in self.unused}
        return self._unbuilt_in_stacks(owners) + [
            ours
            for ours, theirs in self.match.pairs
            if theirs in owners and isinstance(ours, LayerNode) and not ours.is_built
            # A model that is only ever called through its parts never counts as built.
            if not (ours.is_model and holds_required_state(ours))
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
                inside = [] if layer in partners else reach(layer, self.match.skipped)
                for inner in inside[1:]:
                    if isinstance(inner, LayerNode) and not inner.is_built:
                        path = inner.path.removeprefix(f"{layer.path}/")
                        twins = filter(None, (lookup.find(n, path) for n in spare))
                        if any(map(holds_required_state, twins)):
                            found.append(inner)
        return found

    def _paired_above(self, node: Node) -> Node:
        while node not in self.match.partners and node.parent:
            node = node.parent
        return node

    def _optimizer_problem(self, ours: OptimizerNode, theirs: Node) -> str | None:
        if not isinstance(theirs, OptimizerNode):
            theirs = OptimizerNode(theirs.children)  # An old file may not show it.
        here = ours.algorithm or ""
        there = theirs.algorithm or here
        for name in (there, here) if self._is_old_file and theirs.is_built else ():
            if name not in keras_names.RESUMABLE:
                return (
                    f"cannot resume {name} from an old checkpoint, only "
                    f"{', '.join(keras_names.RESUMABLE)}"
                )
        if _SAME_STATE.get(here, here) != _SAME_STATE.get(there, there):
            return f"is {there} in the file, {here} here"
        for (_, variable), slot in theirs.slots.items():
            owners = self.match.partners.get(variable, [])
            if slot not in self.match.partners and any(map(_is_frozen, owners)):
                self._idle.add(slot)
        if not theirs.is_built or not theirs.children:
            # A legacy optimizer makes even its step count only at its first step.
            self._idle.update(
                child
                for child in (*ours.children.values(), *theirs.children.values())
                if isinstance(child, TensorNode) and child not in self.match.partners
            )
        for name, value in ours.hyperparameters.items():
            stored = theirs.children.get(name) if name in theirs.optional else None
            if isinstance(stored, StoredNode) and name not in ours.children:
                self.expected[stored] = value
        has_idle_momentum = here == "SGD" and ours.hyperparameters.get("momentum") == 0
        if has_idle_momentum and self._is_old_file:
            # Keras 2 saved these slots with or without momentum.
            slots = theirs.slots.items()
            self._idle.update(slot for (name, _), slot in slots if name == "momentums")
            self._idle.update(
                theirs.children.get("momentums", Node()).children.values()
            )
        return None

    def file_path(self, node: Node) -> str:
        """A path for a saved node that does not name another node in the root."""
        taken = lookup.find(self.match.live, node.path)
        if (
            taken is None
            or node.parent is None
            or taken in self.match.partners.get(node, ())
        ):
            return node.path
        above = node.parent
        tail = node.stack_edge or node.path.removeprefix(
            f"{above.path}/" if above.parent else ""
        )
        return f"{self.file_path(above)}/{tail}" if above.parent else tail

    def report(self, *, failed: bool) -> LoadReport:
        counted = {*self._used, *self.missing, *self.unused}
        counted -= self.bases.keys() - set(self.missing)
        ignored = [n.path for n in tensors_among(self._live_nodes) if n not in counted]
        ignored += [
            self.file_path(node)
            for node in tensors_among(self.saved_nodes)
            if node not in counted and node not in self.match.partners
        ]
        undecided = [ours for pairs in self.ambiguous.values() for ours, _ in pairs]
        return LoadReport(
            loaded=[] if failed else [n.path for n in (*self.loads, *self._by_hooks)],
            missing=[node.path for node in self.missing],
            unused=[self.file_path(node) for node in self.unused],
            mismatched=[node.path for node in (*self.mismatched, *undecided)],
            ignored=list(dict.fromkeys(ignored)),
        )


def _is_not_lenient(node: Node, name: str) -> bool:
    return name not in node.lenient


def _is_frozen(node: Node) -> bool:
    return isinstance(node, VariableNode) and node.is_frozen


def _is_of_another_batch(ours: VariableNode, theirs: StoredNode) -> bool:
    here, there = ours.shape or (), theirs.shape or ()
    return here != there and here[1:] == there[1:]


def _are_codes(node: Node, dtype: DType) -> bool:
    """Whether these are a quantized layer's integers, which mean nothing without a scale."""
    beside = node.parent.children if node.parent else ()
    is_narrow = dtype.sort is Sort.INTEGER and dtype.width == 1
    return is_narrow and any("scale" in name for name in beside)


def _tensor_problem(ours: TensorNode, theirs: StoredNode) -> str | None:
    if isinstance(theirs, LeftOutNode):
        return "is a frozen weight in the file, and other state here"
    if not isinstance(ours, VariableNode):
        return None  # Only the values can tell.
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
