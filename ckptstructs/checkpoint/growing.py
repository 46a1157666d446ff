"""What `grow=` does: it finds where each old value goes, and shows the file as if it had grown."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from ckptstructs.adapters.blocks import blocks_of
from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.keras import layers, vocabularies
from ckptstructs.adapters.keras.vocabularies import Tokens
from ckptstructs.adapters.torch.optimizers import OptimizerState
from ckptstructs.checkpoint.options import GrowthRules
from ckptstructs.errors import ArgumentError
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import keras_names, lookup, paths, regions
from ckptstructs.graph.dtypes import Array, Shape, Spec
from ckptstructs.graph.nodes import Node, OptimizerNode, StoredNode, VariableNode
from ckptstructs.graph.regions import Region
from ckptstructs.graph.traversal import ancestors, reachable
from ckptstructs.live.states import Stored
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching import growth
from ckptstructs.matching.growth import Axis, Placement
from ckptstructs.matching.plan import Plan, variable_problem


def lookups(rules: GrowthRules, live: Walk) -> dict[str, Node]:
    """The lookup layers that the rules name. They keep their own vocabularies."""
    found = {}
    for path in filter(None, rules.values()):
        [found[path]] = lookup.skipped(live.root, [path], "the root", "grow")
        if vocabularies.lookup_in(live.objects[found[path]]) is None:
            raise ArgumentError(
                f"grow has rows follow {paths.quoted(path)}, which is no StringLookup, "
                "IntegerLookup or TextVectorization."
            )
    return found


class _MisfitError(Exception):
    """Says why a weight cannot grow."""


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
        live, follows = self._live, dict[VariableNode, str | None]()
        optimizers = [n for n in plan.active if isinstance(n, OptimizerNode)]
        # A rule with tokens comes last, and so holds where both kinds name a weight.
        for selector, path in sorted(
            self._rules.items(), key=lambda rule: bool(rule[1])
        ):
            for top in lookup.skipped(live.root, [selector], "the root", "grow"):
                under = reachable(top, optimizers, unfolded=plan.match.unfolded)
                follows |= dict.fromkeys(plan.loads.keys() & set(under), path)
        tokens = {
            p: self._tokens(n, plan) for p, n in lookups(self._rules, live).items()
        }
        for node in [node for node in plan.loads if node in follows]:
            if all(saved.spec for saved in plan.loads[node]) and node.size:
                self._sort(node, plan, tokens.get(follows[node] or ""))
        weights = reachable(live.root, optimizers, unfolded=plan.match.unfolded)
        unnamed = [n for n in weights if n in plan.loads and n not in follows]
        for path, (old, new, _) in tokens.items():
            followers = [n for n in self.placements if follows[n] == path]
            for rows in _row_counts(old, new, map(self.placements.get, followers)):
                _refuse_look_alikes(cast(Any, unnamed), rows, path, plan)
        grown = list(self.placements)
        for optimizer in optimizers:
            for (name, weight), slot in optimizer.slots.items():
                if weight in self.placements and slot in plan.loads:
                    self._sort_slot(name, cast(Any, weight), cast(Any, slot), plan)
        by_id = {
            id(getattr(live.objects[n], "_value", n)): self.placements[n] for n in grown
        }
        for state in live.states.values():
            if isinstance(state, OptimizerState):
                state.grown = by_id
        return grown

    def _tokens(self, node: Node, plan: Plan) -> tuple[Tokens, Tokens, Any]:
        """A lookup's tokens in the file, its tokens in the root, and the layer that holds those."""
        layer = vocabularies.lookup_in(self._live.objects[node])
        new, partners = vocabularies.of_lookup(layer), plan.match.partners
        saved = [
            theirs
            for state in filter(self._live.states.__contains__, reachable(node))
            for theirs in partners.get(state, ())
        ]
        found = (
            (vocabularies.in_file(Stored(self._file, one), layer), one) for one in saved
        )
        old, theirs = next((both for both in found if both[0]), (None, node))
        if not (new.listed and old and old.listed):
            where = self._file.name if new.listed else "the root"
            raise ArgumentError(
                f"grow has rows follow {paths.quoted(node.path)}, but {where} has no "
                "vocabulary for that layer."
            )
        old = old._replace(reserved=theirs.facts.get("reserved", old.reserved))
        if old.reserved not in (None, new.reserved):
            raise ArgumentError(
                f"{paths.quoted(node.path)} has {new.reserved} mask and out-of-vocabulary "
                f"rows, and {old.reserved} in the file. grow cannot tell which is which."
            )
        return old, new, layer

    def _sort(
        self, node: VariableNode, plan: Plan, tokens: tuple[Tokens, Tokens, Any] | None
    ) -> None:
        try:
            found = self._placement(node, plan, tokens)
        except _MisfitError as error:
            plan.mismatched[node] = str(error)
            return
        if not all(axis.is_unchanged for axis in found.axes):
            self._accept(node, found, node, plan)

    def _placement(
        self, node: VariableNode, plan: Plan, tokens: tuple[Tokens, Tokens, Any] | None
    ) -> Placement:
        old, new = _shapes(node, plan)
        misfit = f"is {old} in the file, {new} here"
        if len(old) != len(new) or len({one.shape for one in plan.loads[node]}) > 1:
            raise _MisfitError(misfit)
        layer = next((self._live.objects.get(n) for n in ancestors(node)), None)
        at = _token_axis(layer, old, new, *tokens) if tokens else None
        axes = []
        for number, sizes in enumerate(zip(old, new, strict=True)):
            if tokens and number == at:
                listed = tokens[0].listed, tokens[1].listed
                axes.append(growth.by_token(*listed, tokens[1].reserved or 0, sizes))
            elif sizes[0] > sizes[1]:
                raise _MisfitError(f"{misfit}, and grow cannot make it smaller")
            else:
                axes.append(Axis.leading(*sizes))
            blocks = blocks_of(layer, node.name, number, len(new))
            if blocks and not axes[-1].is_unchanged:
                raise _MisfitError(f"{misfit}, and cannot grow along its {blocks}")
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


def _row_counts(old: Tokens, new: Tokens, followers: Iterable[Any]) -> set[int]:
    """The sizes that an axis of tokens can have on both sides, if any token has moved."""
    if all(was == now for was, now in zip(old.listed, new.listed, strict=False)):
        return set()
    moved = [axis for one in followers for axis in one.axes if not axis.is_unchanged]
    counts = {axis.new_size for axis in moved if axis.old_size == axis.new_size}
    if len(old.listed) == len(new.listed):
        counts.add((new.reserved or 0) + len(new.listed))
    return counts


def _refuse_look_alikes(
    weights: Iterable[VariableNode], rows: int, path: str, plan: Plan
) -> None:
    """A layer over the same tokens that nobody named would fit, with its rows in the old order."""
    for node in weights:
        if rows in (node.shape or ()):
            plan.mismatched.setdefault(
                node,
                f"has an axis of {rows}, as the tokens do, which have moved. In grow, map it "
                f"to {paths.quoted(path)} if that axis is theirs, or else to None",
            )


def _token_axis(
    layer: Any, old: Shape, new: Shape, was: Tokens, now: Tokens, lookup_layer: Any
) -> int | None:
    """The axis that has a row for each token. None for a bias that has none."""
    reserved = now.reserved or 0
    counts = reserved + len(was.listed), reserved + len(now.listed)
    spare = {
        axis: (old[axis] - counts[0], new[axis] - counts[1]) for axis in range(len(new))
    }
    fitting = [axis for axis in spare if min(spare[axis]) >= 0]
    is_a_table = "Embedding" in layers.keras_classes(type(layer)) or is_instance(
        layer, "torch", "nn.Embedding"
    )
    if is_a_table and len(new) == 2 and counts[1] <= max(new):
        tiers = [[axis for axis in fitting if axis == 0]]
    else:
        tiers = [
            [axis for axis in fitting if spare[axis] == (0, 0)],
            [axis for axis in fitting if new[axis] == lookup_layer.max_tokens],
            [axis for axis in fitting if old[axis] != new[axis]],
        ]
    found = next(filter(None, tiers), [])
    sizes = f"the vocabulary has {counts[0]} rows in the file, {counts[1]} here"
    if found[1:]:
        raise _MisfitError(
            f"is {new}, and {sizes}: either axis could be that of the tokens"
        )
    if not found and len(new) > 1:
        raise _MisfitError(f"is {old} in the file, {new} here, but {sizes}")
    # A file may not say how many rows were reserved.
    if found and was.reserved is None and spare[found[0]][0] > 0 == spare[found[0]][1]:
        raise _MisfitError(f"is {old} in the file, but {sizes}")
    return found[0] if found else None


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
