"""Pairs the layers of a Sequential or Functional model with a file that has no wiring.

A name that the user chose decides, and then the chosen names around a layer. The rest go
by position or, where that disagrees with the order in which Keras numbered them, by
whichever of the two fits the shapes. Where layers were added or removed, each goes by how
many of its class come before it.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from ckptstructs.graph.labels import GraphPosition, Label
from ckptstructs.graph.nodes import LayerNode, Node, StackNode
from ckptstructs.graph.traversal import holds_weights
from ckptstructs.matching.pairing import Pairing, Pairs, shapes_in, unpaired

_Keys = Callable[[LayerNode], Iterable[Hashable]]
_Groups = dict[Hashable, list[LayerNode]]


@dataclasses.dataclass
class ByOrder:
    """Pairs the layers of one live model and one saved model."""

    is_sequential: bool
    skipped: set[Node]
    # `StackNode.positions` of both models. Old files have none.
    positions: dict[LayerNode, GraphPosition]
    # Whether the two models list the same classes of layers in another order.
    is_reordered: bool
    # Whether the file lists the layers just as a model of Keras 3 does.
    is_exact: bool = False

    def pair(self, live: list[LayerNode], saved: list[LayerNode]) -> Pairing:
        named = by_chosen_names(live, saved)
        found = Pairing(list(named))
        self._by_names_around(*unpaired(live, saved, named), found)
        self._by_order(*unpaired(live, saved, found.pairs), found)
        is_wiring_known = self.is_sequential or all(
            layer in self.positions for layer in saved
        )
        if not (is_wiring_known or found.rival):
            found.rival.extend(
                self._twins_in_doubt(live, saved, named, dict(found.pairs))
            )
        if not (self.is_sequential or found.rival):
            found.unsure.extend(self._twins_by_position(found.pairs[len(named) :]))
        return found

    def _twins_by_position(self, pairs: Pairs) -> Iterator[LayerNode]:
        """Alike layers with some sign of a change: a name on one side only, or a new order."""
        saved = dict(pairs)

        def likeness(layer: LayerNode) -> list[Hashable]:
            position = self.positions.get(layer, GraphPosition())
            # Names around the layer tell twins apart only if the file has them too.
            is_known = self.positions.get(saved[layer]) == position
            return [(position if is_known else position.rank, *shapes_in(layer))]

        for twins in _grouped(saved, likeness).values():
            is_renamed = any(
                saved[n].label.name
                and not saved[n].facts.get("is_nameless")
                and bool(n.label.family) != bool(saved[n].label.family)
                for n in twins
            )
            if len(twins) > 1 and (is_renamed or self.is_reordered):
                yield from twins

    def fits(self, live: LayerNode, saved: LayerNode) -> bool:
        return shapes_in(live) == shapes_in(saved)

    def _by_names_around(
        self, live: list[LayerNode], saved: list[LayerNode], found: Pairing
    ) -> None:
        def names_around(layer: LayerNode) -> list[tuple[str, str]]:
            position = self.positions.get(layer)
            # One that may have been added or removed must not make up the numbers.
            if position is None or (
                len(live) != len(saved)
                and (layer in self.skipped or layer.label.chosen or not position.after)
            ):
                return []
            return [(position.before, position.after)]

        self._by_groups(live, saved, names_around, found)

    def _by_order(
        self, live: list[LayerNode], saved: list[LayerNode], found: Pairing
    ) -> None:
        # A skipped layer holds its place, unless it is the one that was added or removed.
        dropped = []
        if len(live) != len(saved):
            longer = max(live, saved, key=len)
            dropped = [layer for layer in longer if layer in self.skipped]
            longer[:] = [layer for layer in longer if layer not in self.skipped]
        if len(live) != len(saved):
            self._in_unequal_numbers(live, saved, dropped, found)
            return
        pairs = _by_position(live, saved)
        has_no_numbers = any(layer.facts.get("is_nameless") for layer in saved)
        by_number = (
            pairs
            if self.is_sequential or has_no_numbers
            else _by_family(live, saved, by_number=True)
        )
        differing = set(by_number) - set(pairs)
        if differing and len(by_number) == len(pairs):
            if not all(self.fits(*pair) for pair in pairs):
                pairs = by_number
            elif all(self.fits(*pair) for pair in by_number):
                found.rival.extend(pair for pair in by_number if pair in differing)
        found.pairs.extend(pairs)

    def _in_unequal_numbers(
        self,
        live: list[LayerNode],
        saved: list[LayerNode],
        dropped: list[LayerNode],
        found: Pairing,
    ) -> None:
        # Ranks count the made-up names that were dropped too, and so are no guide then.
        if all(layer in self.positions for layer in (*live, *saved)) and not any(
            layer.label.family for layer in dropped
        ):
            self._by_rank(live, saved, self.positions, found)
            return
        if not self.is_sequential:
            self._by_rank(live, saved, {}, found)
        live, saved = unpaired(live, saved, found.pairs)
        found.pairs.extend(_by_family(live, saved, by_number=False))

    def _by_rank(
        self,
        live: list[LayerNode],
        saved: list[LayerNode],
        positions: dict[LayerNode, GraphPosition],
        found: Pairing,
    ) -> None:
        """Pairs layers by how many of their class come before them.

        Adding or cutting off a branch changes positions, but not what comes before.
        """

        def rank(layer: LayerNode) -> list[Hashable]:
            family = layer.label.family
            return (
                [(family, positions.get(layer, GraphPosition()).rank)] if family else []
            )

        def branch(layer: LayerNode) -> list[Hashable]:
            return [
                (key, positions.get(layer, GraphPosition()).before)
                for key in rank(layer)
            ]

        def likeness(layer: LayerNode) -> list[Hashable]:
            return [(key, *shapes_in(layer)) for key in branch(layer)]

        # The rank alone serves where a name before the layer has changed.
        for keys in (branch, rank, likeness):
            self._by_groups(live, saved, keys, found)
            live, saved = unpaired(live, saved, found.pairs)
        # What is left is twins side by side, of which some have no counterpart.
        theirs = _grouped(saved, likeness)
        for alike, ours in _grouped(live, likeness).items():
            found.pairs.extend(_by_position(ours, theirs[alike]))
            found.rival.extend(_by_position(ours[::-1], theirs[alike][::-1]))

    def _by_groups(
        self,
        live: list[LayerNode],
        saved: list[LayerNode],
        keys: _Keys,
        found: Pairing,
    ) -> None:
        """Pairs within each group that is as large on both sides."""
        theirs = _grouped(saved, keys)
        for key, ours in _grouped(live, keys).items():
            if len(ours) == len(theirs[key]):
                self._by_order(ours, theirs[key], found)

    def _twins_in_doubt(
        self,
        live: list[LayerNode],
        saved: list[LayerNode],
        named: Pairs,
        partner: dict[LayerNode, LayerNode],
    ) -> Pairs:
        """Twins that only their position pairs, where that may have changed."""
        by_name, position = dict(named), {layer: n for n, layer in enumerate(saved)}
        moves = [
            (position[by_name[n]], at) for at, n in enumerate(live) if n in by_name
        ]
        # If named layers changed places, so may the unnamed twins on their branches.
        have_moved = moves != sorted(moves) or (
            len(live) == len(saved) and any(old != new for old, new in moves)
        )
        unnamed = dict.fromkeys(n for n in live if n in partner and n not in by_name)
        # With no name at all in the file, there is no order of creation to check against.
        side_by_side = _grouped(
            (n for n in unnamed if not _first_inner_label(partner[n]).name),
            lambda layer: [self.positions.get(layer, GraphPosition()).rank],
        )
        for group in (
            [live] if have_moved else () if self.is_exact else side_by_side.values()
        ):
            for one, other in itertools.pairwise(group):
                if one in unnamed and other in unnamed:
                    swapped = [(one, partner[other]), (other, partner[one])]
                    if all(self.fits(*pair) for pair in swapped):
                        return swapped
        return []


def _own_label(layer: LayerNode) -> Label:
    return layer.label


def _first_inner_label(layer: LayerNode) -> Label:
    """A layer's label or, for a nested model, that of its first layer with weights.

    Old files do not record a nested model's name, but do those of its layers.
    """
    for _ in range(8):
        if isinstance(layer, StackNode):
            layer = next(filter(holds_weights, layer.stack.values()), layer)
    return layer.label


def _grouped(layers: Iterable[LayerNode], keys: _Keys) -> _Groups:
    groups = defaultdict(list)
    for layer in layers:
        for key in keys(layer):
            groups[key].append(layer)
    return groups


def by_chosen_names(live: list[LayerNode], saved: list[LayerNode]) -> Pairs:
    """Pairs the layers that the user named alike.

    A nested model with no name of its own goes by that of its first layer.
    """
    named: Pairs = []
    for label_of in (_own_label, _first_inner_label):
        named += _by_chosen_name(*unpaired(live, saved, named), label_of)
    return named


def _by_chosen_name(
    live: list[LayerNode],
    saved: list[LayerNode],
    label_of: Callable[[LayerNode], Label],
) -> Pairs:
    chosen = [layer for layer in live if label_of(layer).chosen]
    if not chosen:
        return []
    ours = _grouped(chosen, lambda layer: [label_of(layer).name])
    exact = _grouped(saved, lambda layer: [label_of(layer).name])
    hinted = _grouped(saved, lambda layer: label_of(layer).aliases)
    claims = defaultdict(list)
    for name, layers in ours.items():
        theirs = exact[name] or hinted[name]
        if len(layers) == len(theirs) == 1:
            claims[theirs[0]].append(layers[0])
    return [
        (layers[0], theirs)
        for theirs, layers in claims.items()
        if len(layers) == 1
        and (label_of is _own_label or not _were_named_apart(layers[0], theirs))
    ]


def _were_named_apart(live: LayerNode, saved: LayerNode) -> bool:
    return live.label.chosen and saved.label.chosen


def _by_position(live: list[LayerNode], saved: list[LayerNode]) -> Pairs:
    pairs = zip(live, saved, strict=False)
    return [both for both in pairs if not _were_named_apart(*both)]


def _by_family(
    live: list[LayerNode], saved: list[LayerNode], *, by_number: bool
) -> Pairs:
    """Pairs Dense with Dense, and so on. What is left over goes by position."""

    def families(layers: list[LayerNode]) -> _Groups:
        made_up = [layer for layer in layers if _first_inner_label(layer).family]
        if by_number:
            made_up.sort(key=lambda layer: _first_inner_label(layer).number)
        return _grouped(
            made_up,
            lambda n: [(isinstance(n, StackNode), _first_inner_label(n).family)],
        )

    theirs = families(saved)
    pairs: Pairs = []
    for family, ours in families(live).items():
        if not by_number or len(ours) == len(theirs[family]):
            pairs += _by_position(ours, theirs[family])
    live, saved = unpaired(live, saved, pairs)
    if len(live) != len(saved):
        # With layers added or removed, position tells only of those that have no name.
        saved = [layer for layer in saved if not layer.label.name]
    return pairs + _by_position(live, saved)
