"""The second step of a load: every checksum, and all that only the values can tell."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckptstructs import errors
from ckptstructs.adapters.torch import ties
from ckptstructs.adapters.torch.loading import ModuleLoad
from ckptstructs.checkpoint.receiving import read_regions
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import casts
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import Node, StoredNode, VariableNode
from ckptstructs.graph.regions import Region
from ckptstructs.graph.roles import Role
from ckptstructs.live.handlers import DoesNotFitError, handler_for
from ckptstructs.live.leaves import ArrayHandler, ArrayLeaf
from ckptstructs.live.plain import CANNOT_CHANGE, PlainLoad
from ckptstructs.live.states import Stored
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching.plan import Plan


class Verification:
    """Adds to a plan's mismatches what the file's values show. It changes no live object.

    Attributes:
        plain: The edits for the root's plain data, but for what is `held_back` back.
        stored: What the file has for each state that is loaded.
    """

    def __init__(
        self,
        file: WeightsFile,
        plan: Plan,
        live: Walk,
        transfer: Transfer,
        held_back: Collection[Node],
        modules: Sequence[ModuleLoad],
    ) -> None:
        self._file, self._plan, self._live, self._transfer = file, plan, live, transfer
        self._rounded: list[str] = []
        self._left_out = plan.match.skipped | plan.match.renamed
        kept: dict[Node, Node] = {
            node: resize.theirs for node, resize in plan.structures.items()
        }
        self.plain, self._only_checked = PlainLoad(live, kept), PlainLoad(live, kept)
        self._held_back, self._modules = held_back, modules
        self._of_the_first: str | None = None
        self.stored = {
            node: self._stored(plan.states[node][0])
            for node in live.states
            if node in plan.states
        }

    def _stored(self, node: Node) -> Stored:
        stored = Stored(self._file, node, self._left_out, self._plan.match.unfolded)
        stored.decoder.in_root = self._live.objects.values()
        return stored

    def _plain_for(self, node: Node) -> PlainLoad:
        return self._only_checked if node in self._held_back else self.plain

    def _share_of(self, node: Node) -> list[Region] | None:
        variable = self._live.objects[node]
        backend = self._transfer.sharded(variable)
        return list(backend.share(variable)) if backend else None

    def choose_arrays_to_fill(self) -> None:
        """Decides for each of the root's own arrays whether it is filled, or replaced."""
        live, loads = self._live, self._plan.loads
        leaves = {}
        for node, saved in loads.items():
            if type(leaf := live.objects[node]) is ArrayLeaf:
                leaf.stored = saved[0]
                if leaf.slot:
                    leaves[node] = leaf
        sharers: dict[Hashable, dict[Node, Any]] = defaultdict(dict)
        for sharer in live.nodes if leaves else ():
            is_variable = type(sharer) is VariableNode
            array = (
                getattr(live.objects[sharer], "_value", None) if is_variable else None
            )
            if isinstance(handler := handler_for(array), ArrayHandler):
                sharers[handler.memory(array)][sharer] = array

        def can_fill(leaf: ArrayLeaf) -> bool:
            holder = leaf.slot and leaf.slot.holder
            return leaf.handler.can_fill(leaf.array, holder and holder.value)

        def can_share(node: VariableNode, other: Any, array: Any) -> bool:
            if other is node or not leaves[node].handler.overlap(
                leaves[node].array, array
            ):
                return True
            # A view of it gets a new array afterwards, if it has not come out right.
            return other in leaves and (
                not can_fill(leaves[other])
                or self._are_same(loads[node][0], loads[other][0])
            )

        for node, leaf in leaves.items():
            leaf.is_filled = can_fill(leaf) and all(
                can_share(node, *other)
                for other in sharers[leaf.handler.memory(leaf.array)].items()
            )
            if not (leaf.is_filled or (leaf.slot and leaf.slot.can_change)):
                self._plan.mismatched[node] = CANNOT_CHANGE

    def check_bytes(self, into: Mapping[str, Array], but: Collection[Node]) -> None:
        """Checks all that will be loaded `but` these, and keeps what `into` has arrays for.

        Of a sharded variable, it checks only what this process holds.
        """
        plan, wanted = self._plan, dict[str, list[Region] | None]()
        for ours, saved in plan.loads.items():
            for node in () if ours in but else saved:
                if (key := node.keys[""]) in wanted or len(saved) > 1:
                    wanted[key] = None
                elif key not in into:
                    wanted[key] = self._share_of(ours)
        # Plain data and an object's state are read, and so checked, by `check_values`.
        others = [*plan.expected, *(stored.node for stored in self.stored.values())]
        for other in others:
            if isinstance(other, StoredNode) and not other.describe:
                wanted |= dict.fromkeys(other.keys.values())
        self._file.check_regions(wanted, into)

    def check_values(self) -> None:
        plan = self._plan
        for node, problem in (
            *self._of_variables(),
            *self._of_ties(),
            *self._of_states(),
            *self._live.separated(plan.states),
            *(found for m in self._modules for found in m.objections(self._stored)),
        ):
            plan.mismatched.setdefault(node, problem)
        plan.missing_within += self.plain.missing + self._only_checked.missing

    def _are_same(self, one: Node, other: Node) -> bool:
        ours, theirs = self._stored(one), self._stored(other)
        return one is other or (
            ours.keys() == theirs.keys()
            and all(casts.are_equal(ours[suffix], theirs[suffix]) for suffix in ours)
        )

    def _of_sharing(self, saved: list[Any]) -> str | None:
        for other in saved[1:]:
            if not self._are_same(saved[0], other):
                return f"is shared here, but {saved[0].path} and {other.path} differ in the file"
        return None

    def _of_variables(self) -> Iterator[tuple[Node, str]]:
        for ours, saved in self._plan.loads.items():
            if len(saved) > 1 and (problem := self._of_sharing(saved)):
                yield ours, problem
            dtype = self._transfer.actual_dtype(self._live.objects[ours]) or ours.dtype
            if (spec := saved[0].spec) and spec.dtype is not dtype:
                parts = read_regions(
                    self._file, saved[0].keys[""], self._share_of(ours)
                )
                for array in parts:
                    if problem := casts.objection(array, dtype):
                        yield ours, problem
                if any(casts.rounds(array, dtype) for array in parts):
                    self._rounded.append(
                        f"{ours.path} ({spec.dtype.name} to {dtype.name})"
                    )

    def _of_ties(self) -> Iterator[tuple[Node, str]]:
        loads = self._plan.loads

        def read(node: Any) -> Array:
            return casts.cast(
                self._file.read(loads[node][0].keys[""]), node.dtype.numpy
            )

        for first, second in ties.contested(
            {n: self._live.objects[n] for n in loads}, read
        ):
            yield (
                second,
                f"shares its memory with {first.path}, but they differ in the file",
            )

    def _of_states(self) -> Iterator[tuple[Node, str]]:
        plan, session = self._plan, self._transfer.session
        for ours, saved in plan.states.items():
            problem = self._of_sharing(saved)
            try:
                if ours in self.stored:
                    problem = problem or self._live.states[ours].objection(
                        self.stored[ours], session
                    )
                else:
                    self._plain_for(ours).take(ours, self._stored(saved[0]))
            except DoesNotFitError as error:
                problem = str(error)
            if problem:
                yield ours, problem
        for ours, (theirs, added, removed) in plan.structures.items():
            try:
                if added or (ours.resizes and theirs.members) or removed:
                    self._plain_for(ours).resize(
                        ours, self._stored(theirs), added, removed
                    )
            except DoesNotFitError as error:
                yield ours, str(error)

    def warn(self) -> None:
        """Gives the load's warnings. That comes before any assignment, since one may raise."""
        cautions = [
            f"{node.path} {caution}"
            for node, stored in self.stored.items()
            if (
                caution := self._live.states[node].caution(
                    stored, self._transfer.session
                )
            )
        ]
        if cautions:
            listed = errors.shortened(cautions, 3, "; ")
            errors.warn(f"Loading {listed}. To keep it, skip that path.")
        if self._of_the_first:
            errors.warn(self._of_the_first)
        if self._rounded:
            errors.warn(
                f"Loading loses precision in {errors.shortened(self._rounded)}."
            )
        differing = []
        for node, expected in self._plan.expected.items():
            array = self._file.read(node.keys[""])
            if not np.allclose(array, expected, rtol=1e-6, atol=0):
                differing.append(
                    f"{node.path} is {array:g} in the file, {expected:g} here"
                )
        if differing:
            errors.warn(
                f"Hyperparameters are not loaded, and {errors.shortened(differing, 3, '; ')}. "
                "To resume exactly, create the optimizer with the file's values."
            )

    def check_other_processes(
        self, differing: Collection[str], there: int, here: int
    ) -> None:
        """Judges the state that differed by process, if their number has changed."""
        plan = self._plan
        if not differing or here == there:
            return
        counts = f"was saved by {there} processes, and is loaded by {here}"
        loaded: list[tuple[Node, Any]] = [*plan.loads.items(), *plan.states.items()]
        shared = []
        for ours, saved in loaded:
            leaves = (
                n for n in plan.leaves_under(saved[0]) if isinstance(n, StoredNode)
            )
            if not any(
                key in differing for leaf in leaves for key in leaf.keys.values()
            ):
                continue
            if here > 1 and self._draws(ours):
                plan.mismatched[ours] = f"differed by process: it {counts}"
            elif here == 1 or ours.role is not Role.FIT:
                shared.append(ours.path)
        if shared:
            self._of_the_first = (
                f"{self._file.name} {counts}. Each had its own {errors.shortened(shared)}, "
                "and now gets that of the first."
            )

    def _draws(self, node: Node) -> bool:
        """Whether it may be a generator or an iterator, of which no two may get one state."""
        value = self._live.objects[node]
        dtype = getattr(getattr(value, "array", value), "dtype", "")
        # JAX's keys are of such a type, or pairs of uint32.
        return node.role is Role.OBJECT or str(dtype).startswith(("key<", "uint32"))
