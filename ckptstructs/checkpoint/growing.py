"""What `grow=` does: it finds where each old value goes, and shows the file as if it had grown."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from ckptstructs.adapters.blocks import blocks_of
from ckptstructs.adapters.torch.optimizers import OptimizerState
from ckptstructs.checkpoint import token_rows
from ckptstructs.checkpoint.options import GrowthRules
from ckptstructs.checkpoint.token_rows import CannotGrowError, Change
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import keras_names, lookup, paths, regions
from ckptstructs.graph.dtypes import Array, Shape, Spec
from ckptstructs.graph.nodes import Node, OptimizerNode, StoredNode, VariableNode
from ckptstructs.graph.regions import Region
from ckptstructs.graph.traversal import ancestors, reachable
from ckptstructs.live.leaves import ArrayLeaf
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching.growth import Axis, Placement
from ckptstructs.matching.plan import Plan, variable_problem


class Growth:
    """Takes the weights that have grown out of a plan's mismatches.

    Attributes:
        placements: For each weight and slot that takes just some of its values from the file.
    """

    def __init__(
        self, rules: GrowthRules, file: WeightsFile, live: Walk, transfer: Transfer
    ) -> None:
        self._rules, self._file = rules, file
        self._live, self._transfer = live, transfer
        self.placements: dict[VariableNode, Placement] = {}
        # The variable that gives each its other values.
        self._starts: dict[VariableNode, VariableNode] = {}

    def find(self, plan: Plan) -> list[VariableNode]:
        """Returns the weights that grow."""
        if not self._rules:
            return []
        live, file, match = self._live, self._file, plan.match
        optimizers = [n for n in plan.active if isinstance(n, OptimizerNode)]
        follows = plan.may_grow = self._named(plan, optimizers)
        changes = {
            path: Change.of(node, live, match, file)
            for path, node in token_rows.named_lookups(self._rules, live).items()
        }
        for node, path in follows.items():
            if all(saved.spec for saved in plan.loads[node]) and node.size:
                self._sort(node, plan, changes.get(path or ""))
        weights = set(reachable(live.root, optimizers, unfolded=match.unfolded))
        unnamed = [n for n in plan.loads if n in weights and n not in follows]
        for path, change in changes.items():
            followers = [
                one for n, one in self.placements.items() if follows[n] == path
            ]
            _refuse_rows_left_behind(unnamed, change, followers, plan)
        by_position = [n for n in self.placements if not follows[n]]
        named = {change.path for change in changes.values()}
        for change in token_rows.of_skipped_lookups(live, match, file):
            if change.path not in named and not change.layer.invert:
                _refuse_rows_left_behind(by_position, change, [], plan)
        self._refuse_other_bins(by_position, plan)
        grown = list(self.placements)
        for optimizer in optimizers:
            for (name, weight), slot in optimizer.slots.items():
                if weight in self.placements and slot in plan.loads:
                    self._sort_slot(name, cast(Any, weight), cast(Any, slot), plan)
        self._start_torch_warm(follows, plan)
        return grown

    def _named(
        self, plan: Plan, optimizers: Collection[Node]
    ) -> dict[VariableNode, str | None]:
        """Each weight that a rule names, with the path of any lookup that it follows."""
        found: dict[Node, str | None] = {}
        # A rule with tokens comes last, and so holds where both kinds name a weight.
        for selector, path in sorted(
            self._rules.items(), key=lambda rule: bool(rule[1])
        ):
            for top in lookup.skipped(self._live.root, [selector], "the root", "grow"):
                under = reachable(top, optimizers, unfolded=plan.match.unfolded)
                found |= dict.fromkeys(under, path)
        return {node: found[node] for node in plan.loads if node in found}

    def _refuse_other_bins(self, weights: Iterable[VariableNode], plan: Plan) -> None:
        bins = token_rows.hashed_sizes(self._live)
        for node in weights:
            rows = self.placements[node].axes[0]
            if (
                node.name == "embeddings"
                and not rows.is_unchanged
                and rows.new_size in bins
            ):
                plan.mismatched[node] = (
                    f"has {rows.old_size} rows in the file, and hashing into {rows.new_size} "
                    "gives each token another"
                )

    def _start_torch_warm(self, named: Iterable[VariableNode], plan: Plan) -> None:
        """An optimizer keeps its rate. Under a scheduler, both start afresh, as in Keras."""
        live = self._live
        by_id = {id(getattr(live.objects[n], "_value", n)): n for n in named}
        for node, state in live.states.items():
            if not isinstance(state, OptimizerState) or by_id.keys().isdisjoint(
                map(id, state.trained)
            ):
                continue
            state.keeps_rates = True
            state.grown = {
                k: self.placements[n] for k, n in by_id.items() if n in self.placements
            }
            for ours in (n for both in live.inseparable if node in both for n in both):
                plan.leave_out([ours, *plan.match.partners.get(ours, ())])

    def _sort(self, node: VariableNode, plan: Plan, change: Change | None) -> None:
        try:
            found = self._placement(node, plan, change)
        except CannotGrowError as error:
            plan.mismatched[node] = str(error)
            return
        if not all(axis.is_unchanged for axis in found.axes):
            self._accept(node, found, node, plan)

    def _placement(
        self, node: VariableNode, plan: Plan, change: Change | None
    ) -> Placement:
        old, new = _shapes(node, plan)
        misfit = f"is {old} in the file, {new} here"
        if len(old) != len(new) or len({one.shape for one in plan.loads[node]}) > 1:
            raise CannotGrowError(misfit)
        leaf = self._live.objects[node]
        if (
            old != new
            and type(leaf) is ArrayLeaf
            and not leaf.handler.has_values(leaf.array)
        ):
            raise CannotGrowError(
                f"{misfit}, and has no values for the new part to start from"
            )
        layer = next((self._live.objects.get(n) for n in ancestors(node)), None)
        of_tokens = dict(filter(None, [change and change.axis_of(layer, old, new)]))
        axes = []
        for number, sizes in enumerate(zip(old, new, strict=True)):
            if number not in of_tokens and sizes[0] > sizes[1]:
                raise CannotGrowError(f"{misfit}, and grow cannot make it smaller")
            axes.append(of_tokens.get(number) or Axis.leading(*sizes))
            blocks = blocks_of(layer, node.name, number, len(new))
            if blocks and not axes[-1].is_unchanged:
                raise CannotGrowError(f"{misfit}, and cannot grow along its {blocks}")
        return Placement(tuple(axes))

    def _sort_slot(
        self, name: str, weight: VariableNode, slot: VariableNode, plan: Plan
    ) -> None:
        if not (found := self.placements[weight].of_slot(*_shapes(slot, plan))):
            plan.leave_out([slot, *plan.loads[slot]])
        elif not all(axis.is_unchanged for axis in found.axes):
            # An average that starts at zero would shrink its weight.
            self._accept(
                slot, found, weight if name == keras_names.AVERAGES else slot, plan
            )

    def _accept(
        self, node: VariableNode, found: Placement, start: VariableNode, plan: Plan
    ) -> None:
        self.placements[node], self._starts[node] = found, start
        plan.mismatched.pop(node, None)
        old = VariableNode(node.dtype, _shapes(node, plan)[0])
        old.attach(node.parent, node.name)
        if problem := variable_problem(old, plan.loads[node][0]):
            plan.mismatched[node] = problem

    def as_grown(self, plan: Plan) -> WeightsFile:
        """The file, with a tensor of the new shape for each placement. The plan gets those."""
        view = _GrownFile(self._file)
        for node in filter(plan.loads.__contains__, self.placements):
            plan.loads[node] = [
                view.add(
                    saved, self.placements[node], node, self._reader(self._starts[node])
                )
                for saved in plan.loads[node]
            ]
        return view if self.placements else self._file

    def _reader(self, node: VariableNode) -> Callable[[Region], Array]:
        variable, transfer = self._live.objects[node], self._transfer

        def read(region: Region) -> Array:
            if backend := transfer.sharded(variable):
                return backend.read_regions(variable, [region])[0]
            return transfer.read([variable])[0]

        # A weight is loaded before its average, whose new rows are then still as they were.
        return read


def _shapes(node: VariableNode, plan: Plan) -> tuple[Shape, Shape]:
    return cast(Shape, plan.loads[node][0].shape), cast(Shape, node.shape)


def _refuse_rows_left_behind(
    weights: Iterable[VariableNode],
    change: Change,
    followers: Iterable[Placement],
    plan: Plan,
) -> None:
    """A layer over the same tokens would fit, with its rows in the old order."""
    sizes = change.sizes_of_rows(followers) if change.has_moved else set()
    for node in weights:
        old, new = _shapes(node, plan)
        if node not in plan.mismatched and sizes.intersection(
            zip(old or (), new or (), strict=False)
        ):
            plan.mismatched[node] = (
                f"is {new}, and so may have a row for each token of {paths.quoted(change.path)}, "
                "which have moved. If so, map it to that layer in grow, or else to None"
            )


class _GrownFile(WeightsFile):
    """Another file, and tensors that are made of its own and of a variable's present values."""

    def __init__(self, file: WeightsFile) -> None:
        self._file, self.name, self.fingerprint = file, file.name, file.fingerprint
        self.tensors: dict[str, Spec] = dict(file.tensors)
        self._made: dict[str, tuple[str, Placement, Callable[[Region], Array]]] = {}

    def add(
        self,
        saved: StoredNode,
        placement: Placement,
        ours: VariableNode,
        start: Callable[[Region], Array],
    ) -> StoredNode:
        key = f"{saved.keys['']}, grown into {ours.path}"
        self._made[key] = saved.keys[""], placement, start
        self.tensors[key] = Spec(self.tensors[saved.keys[""]].dtype, placement.shape)
        node = StoredNode({"": key}, self.tensors[key], saved.full_name)
        node.attach(saved.parent, saved.name)
        node.form, node.facts = saved.form, saved.facts
        return node

    def _stored(self, keys: Iterable[str]) -> Iterator[str]:
        return (self._made[key][0] if key in self._made else key for key in keys)

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        return self._file.make_graph(layer_classes)

    def check_sizes(self, keys: Sequence[str]) -> None:
        self._file.check_sizes(list(self._stored(keys)))

    def check(self, keys: Sequence[str]) -> None:
        self._file.check(list(self._stored(keys)))

    def check_whole(self) -> None:
        self._file.check_whole()

    def check_regions(
        self, wanted: Mapping[str, Sequence[Region] | None], into: Mapping[str, Array]
    ) -> None:
        made = [key for key in (*wanted, *into) if key in self._made]
        self._file.check_regions(
            {k: v for k, v in wanted.items() if k not in self._made}
            | dict.fromkeys(self._stored(made)),
            {k: v for k, v in into.items() if k not in self._made},
        )
        filled = [key for key in made if key in into]
        self.read_into(filled, [into[key] for key in filled])

    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        pairs = list(zip(keys, arrays, strict=True))
        plain = [both for both in pairs if both[0] not in self._made]
        self._file.read_into([key for key, _ in plain], [array for _, array in plain])
        self.read_regions(
            [(k, regions.whole(a.shape), a) for k, a in pairs if k in self._made]
        )

    def read_regions(self, wanted: Sequence[tuple[str, Region, Array]]) -> None:
        self._file.read_regions([one for one in wanted if one[0] not in self._made])
        for key, region, array in (one for one in wanted if one[0] in self._made):
            stored, placement, start = self._made[key]
            old = self._file.read(stored)
            array[...] = start(region)
            placement.put(old, array, region)

    def read_text(self, key: str) -> bytes:
        return self._file.read_text(key)
