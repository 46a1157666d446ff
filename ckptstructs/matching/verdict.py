"""Sorts every tensor of a match into loaded, missing, unused, mismatched or ignored."""

from collections.abc import Sequence
from typing import Any, cast

import tensorflow as tf

from ckptstructs.errors import LoadReport
from ckptstructs.formats.bundle import old_files
from ckptstructs.formats.bundle.saved import Saved
from ckptstructs.frameworks import variables
from ckptstructs.frameworks.keras import layers, optimizers
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.walk import Live
from ckptstructs.graph import nodes as graph
from ckptstructs.graph.nodes import Node
from ckptstructs.matching.match import Match

_SAME_STATE = {"AdamW": "Adam"}


class Verdict:
    """What a load would do, as far as the file's index can tell.

    Attributes:
        loads: The saved nodes to load into each live one; several, if it is shared.
        mismatched: What is wrong with each node that cannot be loaded.
        unbuilt: The layers that must be built before their weights can be loaded.
        casts: The dtype of each variable whose saved value has another.
        expected: Saved tensors that are ignored, and the number that each should equal.
    """

    def __init__(self, match: Match, dtypes: dict[str, Any]) -> None:
        self.match = match
        self.mismatched: dict[Live, str] = {}
        self.expected: dict[Saved, float] = {}
        self.casts: dict[Live, Any] = {}
        self._idle: set[Node] = set()
        self.loads: dict[Live, list[Saved]] = {}
        partners, skipped = match.partners, match.skipped
        self.active = cast(list[Live], graph.reach(match.live.root, skipped))
        self._saved_nodes = graph.reach(match.saved)
        saved = graph.reach(match.saved, skipped) if skipped else self._saved_nodes
        in_play = {*self.active, *saved}

        for ours, theirs in match.pairs:
            if ours not in in_play or theirs not in in_play:
                continue
            if ours.is_tensor:
                self.loads.setdefault(ours, []).append(theirs)
                problem = self._tensor_problem(ours, theirs, dtypes)
            elif ours.kind is Kind.OPTIMIZER:
                problem = self._optimizer_problem(ours, theirs)
            else:
                problem = _layer_problem(ours, theirs)
            if problem:
                self.mismatched[ours] = problem

        self._used = {*self.loads, *(n for nodes in self.loads.values() for n in nodes)}
        self.missing = cast(list[Live], self._unmatched(self.active, skipped))
        excused = skipped | self._spare_optimizers() | self._idle
        self.unused = self._unmatched(saved, excused)
        self.unbuilt = self._unbuilt() if self.unused else []
        self.ambiguous = {
            model: pairs
            for model, pairs in match.ambiguous.items()
            if any(ours in in_play for ours, _ in pairs) and model in partners
        }

    @property
    def loads_a_weight(self) -> bool:
        """Any two compiled models share a step count, which alone is no match."""
        compiled = [
            child
            for node in self.active
            if "optimizer" in node.optional
            and (child := node.children.get("optimizer"))
        ]
        reached = (
            graph.reach(self.match.live.root, compiled) if compiled else self.loads
        )
        return any(node in self.loads for node in reached)

    def _unmatched(self, nodes: Sequence[Node], blocked: set[Node]) -> list[Node]:
        """An optional part that is on both sides must match in full."""
        if all(node in self._used for node in nodes if node.is_tensor):
            return []
        root, partners = nodes[0], self.match.partners
        reached = graph.reach(
            root, blocked, lambda n, name: n.children[name] in partners
        )
        return [node for node in reached if node.is_tensor and node not in self._used]

    def _spare_optimizers(self) -> set[Node]:
        """The file's optimizers that the root does not ask for."""
        partners = self.match.partners
        spare = {
            node
            for node in self._saved_nodes
            if node.slots is not None and node not in partners
        }
        if spare and any(
            child.kind is Kind.OPTIMIZER and name not in node.optional
            for node in self.active
            for name, child in node.children.items()
        ):
            models = [t for ours, t in self.match.pairs if layers.is_model(ours.value)]
            spare &= {model.children.get("optimizer") for model in models}
        return spare

    def _unbuilt(self) -> list[Live]:
        owners = {self._paired_above(node) for node in self.unused}
        return self._unbuilt_in_stacks(owners) + [
            ours
            for ours, theirs in self.match.pairs
            if theirs in owners and ours.kind is Kind.LAYER and not ours.value.built
            # A model that is only ever called through its parts never counts as built.
            if not (layers.is_model(ours.value) and graph.holds_required_state(ours))
        ]

    def _unbuilt_in_stacks(self, owners: set[Node]) -> list[Live]:
        """A stacked layer with no weights yet is not paired, and nor are its parts."""
        partners, found = self.match.partners, []
        for ours, theirs in self.match.pairs:
            if theirs not in owners or not (ours.stack and theirs.stack):
                continue
            spare = [layer for layer in theirs.stack.values() if layer not in partners]
            for layer in ours.stack.values():
                inside = (
                    [] if layer in partners else graph.reach(layer, self.match.skipped)
                )
                for inner in cast(list[Live], inside[1:]):
                    if inner.kind is Kind.LAYER and not inner.value.built:
                        path = inner.path.removeprefix(f"{layer.path}/")
                        twins = filter(None, (graph.find(n, path) for n in spare))
                        found += [inner] * any(map(graph.holds_required_state, twins))
        return found

    def _paired_above(self, node: Node) -> Node:
        while node not in self.match.partners and node.parent:
            node = node.parent
        return node

    def _tensor_problem(
        self, ours: Live, theirs: Saved, dtypes: dict[str, Any]
    ) -> str | None:
        if ours.state:
            return None  # Only the values can tell.
        if len(theirs.keys) != 1 or "" not in theirs.keys:
            return "is a variable here, and other state in the file"
        shape, saved = variables.shape_of(ours.value), theirs.shape
        if shape != saved and not tf.TensorShape(shape).is_compatible_with(saved):
            return f"is {saved} in the file, {shape} here"
        here, there = variables.dtype_of(ours.value), dtypes[theirs.keys[""]]
        if here is not there:
            if not (_is_number(here) and _is_number(there)):
                return f"is {there.name} in the file, {here.name} here"
            self.casts[ours] = here
        return None

    def _optimizer_problem(self, ours: Live, theirs: Saved) -> str | None:
        here, there = ours.algorithm or "", theirs.algorithm or ours.algorithm or ""
        if self.match.generation is None:
            for name in (there, here):
                if name not in old_files.RESUMABLE and theirs.is_built:
                    return (
                        f"cannot resume {name} from an old checkpoint, only "
                        f"{', '.join(old_files.RESUMABLE)}"
                    )
        if _SAME_STATE.get(here, here) != _SAME_STATE.get(there, there):
            return f"is {there} in the file, {here} here"
        for name in theirs.optional & theirs.children.keys() - ours.children.keys():
            if (value := optimizers.hyperparameter(ours.value, name)) is not None:
                self.expected[theirs.children[name]] = value
        if optimizers.has_idle_momentum(ours.value) and self.match.generation is None:
            # Keras 2 saved these slots with or without momentum.
            slots = (theirs.slots or {}).items()
            idle = [slot for (name, _), slot in slots if name == "momentums"]
            if "momentums" in theirs.children:
                idle += theirs.children["momentums"].children.values()
            self._idle.update(idle)
        return None

    def file_path(self, node: Node) -> str:
        """A path for a saved node that does not name another node in the root."""
        taken = graph.find(self.match.live.root, node.path)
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
        ignored = [
            n.path for n in self.match.live.nodes if n.is_tensor and n not in counted
        ]
        ignored += [
            self.file_path(node)
            for node in self._saved_nodes
            if node.is_tensor
            and node not in counted
            and node not in self.match.partners
        ]
        undecided = [ours for pairs in self.ambiguous.values() for ours, _ in pairs]
        return LoadReport(
            loaded=[] if failed else [node.path for node in self.loads],
            missing=[node.path for node in self.missing],
            unused=[self.file_path(node) for node in self.unused],
            mismatched=[node.path for node in (*self.mismatched, *undecided)],
            ignored=list(dict.fromkeys(ignored)),
        )


def _is_number(dtype: Any) -> bool:
    return bool(
        dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
    )


def _layer_problem(ours: Live, theirs: Saved) -> str | None:
    kernel = theirs.children.get("recurrent_kernel")
    if (
        kernel
        and kernel.shape
        and "cell" in ours.children
        and "cell" not in theirs.children
    ):
        name = "CuDNNLSTM" if kernel.shape[-1] == 4 * kernel.shape[0] else "CuDNNGRU"
        return f"is a {name} in the file, whose weights have another layout"
    return None
