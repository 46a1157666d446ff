"""Pairs the layers of two Sequential or Functional models whose wiring is known.

1. What the user named binds first: a layer's name, an attribute, a key.
2. If the two models are wired alike, each layer pairs with the one in the same place.
3. If they would be without some layers, those were added or removed. See `edits`.
4. Failing that, a layer pairs with the one that is fed alike, or else with the one that
   feeds alike, or else with the only other of its kind and shapes.
5. Twins that none of this tells apart pair by order. If the order in which the model
   lists them and that in which they were created disagree, that is ambiguous.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ckptstructs.graph.nodes import LayerNode, StackNode
from ckptstructs.graph.traversal import holds_weights
from ckptstructs.matching.pairers import edits
from ckptstructs.matching.pairers.colours import (
    Colours,
    Palette,
    Side,
    grouped,
    twins_if_alike,
)
from ckptstructs.matching.pairing import (
    Layers,
    Pairing,
    Pairs,
)

_Key = Callable[[Side, LayerNode], Hashable]
# What layers are grouped by and, if that is what feeds them, the feeds of each side.
_Measure = tuple[_Key, dict[Side, Colours] | None]
# Each round takes linear time, and gets past at least one edit in every branch.
_MOST_ROUNDS = 40


class _Group(NamedTuple):
    """Layers that look alike by some measure. Both lists have at least one."""

    live: Layers
    saved: Layers
    # The feeds of each side, if the group is of layers that are fed alike.
    feeds: dict[Side, Colours] | None = None
    # Whether nothing before them is known to be the same.
    is_adrift: bool = False


class ByWiring:
    """Pairs the layers of one live model and one saved model."""

    def __init__(self, live: StackNode, saved: StackNode, known: Pairs) -> None:
        """`known` is what names, attributes and `rename` have paired."""
        ours, theirs = (
            {key for call in model.wiring for key in (call.key, *call.ends)}
            for model in (live, saved)
        )
        self._palette, bits = Palette(), Palette()
        self._bit: Callable[..., int] = lambda *described: 1 << bits(*described)
        self._sides = [
            Side(model.wiring, ours & theirs, self._palette) for model in (live, saved)
        ]
        self._is_chain = live.is_sequential
        self._found = Pairing()
        self._bind(known)

    def pair(self, live: Layers, saved: Layers, skipped: Collection[object]) -> Pairing:
        """Pairs these layers. What an earlier call has paired guides a later one."""
        self._found = Pairing()
        for side, layers, others in zip(
            self._sides, (live, saved), (saved, live), strict=True
        ):
            # A skipped layer holds its place, unless it is what was added or removed.
            extra = [n for n in layers if n in skipped or n.is_left_out]
            side.passed_over.update(extra if len(layers) > len(others) else ())
            side.open = dict.fromkeys(
                n for n in layers if n in side.calls_of and n not in side.passed_over
            )
        if all(side.open for side in self._sides) and not self._pair_if_wired_alike():
            self._pair_edited()
        named_apart = [
            both for both in self._found.pairs if all(n.label.chosen for n in both)
        ]
        self._found.pairs[:] = dict.fromkeys(self._found.pairs).keys() - named_apart
        order = {layer: position for position, layer in enumerate(live)}
        self._found.pairs.sort(key=lambda both: order[both[0]])
        return self._found

    def _bind(self, pairs: Pairs) -> None:
        for both in pairs:
            colour = self._palette("paired", both[0])
            for side, layer in zip(self._sides, both, strict=True):
                side.bound[layer] = colour
                side.open.pop(layer, None)
        self._found.pairs.extend(pairs)

    def _pair_if_wired_alike(self) -> bool:
        twins = twins_if_alike(self._sides)
        if any(len(live) > 1 for live, _ in twins):
            twins = self._told_apart_by_settings() or twins
        self._pair_by_order([_Group(*group) for group in twins])
        return bool(twins)

    def _told_apart_by_settings(self) -> list[tuple[Layers, Layers]]:
        """Pairs by the settings that both models have equally often, such as a stride."""
        ours, theirs = (Counter(c.settings for c in s.calls) for s in self._sides)
        for side in self._sides:
            side.telling = {settings for settings, _ in ours.items() & theirs.items()}
        twins = twins_if_alike(self._sides)
        for side in self._sides:
            side.telling = ()
        return twins

    def _pair_edited(self) -> None:
        if explanations := edits.likeliest(self._sides):
            first, *others = explanations
            self._pair_by_order([_Group(*group) for group in first.twins])
            taken = set(self._found.pairs)
            for live, saved in others[0].twins if others else ():
                pairs = zip(live, saved, strict=False)
                self._found.rival.extend(p for p in pairs if p not in taken)
        known = len(self._found.pairs)
        look_alikes = {
            layer
            for live, saved in grouped(self._sides, Side.content)
            for layer in live
            if len(live + saved) > 2
        }
        for _ in range(_MOST_ROUNDS):
            if not (all(side.open for side in self._sides) and self._pair_some()):
                break
        if not self._found.rival:
            self._doubt_look_alikes(self._found.pairs[known:])
        if not (explanations or self._found.rival):
            self._doubt_insertions()
        guessed = [ours for ours, _ in self._found.pairs[known:] if ours in look_alikes]
        if guessed and not self._are_pairs_wired_alike():
            self._found.unsure.extend(guessed)

    def _are_pairs_wired_alike(self) -> bool:
        """Whether they feed each other in the same way, whatever lies in between."""
        ours, theirs = (side.skeleton(self._bit) for side in self._sides)
        return ours == theirs

    def _measures(self) -> list[list[_Group]]:
        """The groups by each measure, the surest first."""
        exact = {side: side.exact_feeds() for side in self._sides}
        rough = {side: side.rough_feeds() for side in self._sides}
        after = {side: side.rough_followers() for side in self._sides}

        def by(colours: dict[Side, Colours], side: Side, layer: LayerNode) -> Hashable:
            return side.of_layer(colours[side], layer)

        def with_shapes(colours: dict[Side, Colours]) -> _Key:
            return lambda side, layer: (by(colours, side, layer), side.content(layer))

        def with_detail(key: _Key) -> _Key:
            return lambda side, layer: (key(side, layer), side.detail(layer))

        loose: list[_Measure] = [
            (with_shapes(rough), rough),
            (with_shapes(after), None),
            (Side.content, None),
        ]
        # With as many layers on each side, another activation is likelier than a move.
        is_resized = len({len(side.open) for side in self._sides}) > 1
        measures: list[_Measure] = [
            (partial(by, exact), exact),
            *((with_detail(key), feeds) for key, feeds in loose if is_resized),
            *loose,
            (partial(by, rough), rough),  # Such a pair has other shapes, and says so.
        ]
        return [
            [
                _Group(*group, feeds, feeds is None)
                for group in grouped(self._sides, key)
            ]
            for key, feeds in measures
        ]

    def _pair_some(self) -> bool:
        """Takes the surest step that is left. Returns whether there was one."""
        measures = self._measures()
        is_near = self._nearness()
        claimed: set[LayerNode] = set()
        for groups in measures:
            sure = [
                pair
                for pairs in self._sure_pairs(groups, is_near)
                for pair in pairs
                if claimed.isdisjoint(pair)
            ]
            if sure:
                self._bind(sure)
                return True
            # A layer that has look-alikes by a surer measure is one of those.
            claimed.update(
                n for g in groups if not g.is_adrift for n in g.live + g.saved
            )
        for groups in measures:
            twins = [
                group
                for group in map(_without_odd_names, groups)
                if len(group.live) == len(group.saved) > 0
                and (
                    not group.is_adrift
                    or (
                        claimed.isdisjoint(group.live + group.saved)
                        and all(map(is_near, group.live, group.saved))
                    )
                )
            ]
            if twins:
                self._pair_by_order(twins)
                return True
        # What is left is twins side by side, of which some have no counterpart.
        for live, saved, _, _ in map(_without_odd_names, measures[0] or measures[1]):
            self._found.rival.extend(zip(live[::-1], saved[::-1], strict=False))
            self._bind(list(zip(live, saved, strict=False)))
        return False

    def _nearness(self) -> Callable[[LayerNode, LayerNode], bool]:
        """Makes a test of whether two layers hang from the same paired ones.

        Layers that hang from different paired layers are not the same one.
        """
        masks = [side.nearest_paired(self._bit) for side in self._sides]

        def is_near(*both: LayerNode) -> bool:
            ours, theirs = (
                found[side.calls_of[layer][0]]
                for side, found, layer in zip(self._sides, masks, both, strict=True)
            )
            return self._is_chain or bool(ours & theirs)

        return is_near

    def _sure_pairs(
        self, groups: list[_Group], is_near: Callable[[LayerNode, LayerNode], bool]
    ) -> Iterator[Pairs]:
        masks: list[list[int]] = []
        for live, saved, feeds, is_adrift in groups:
            if len(live) == len(saved) == 1:
                if not is_adrift or is_near(live[0], saved[0]):
                    yield [(live[0], saved[0])]
            elif feeds:
                masks = masks or [
                    s.all_that_follows(feeds[s], self._bit) for s in self._sides
                ]
                yield self._by_what_follows((live, saved), masks)

    def _by_what_follows(self, both: Sequence[Layers], masks: list[list[int]]) -> Pairs:
        """Pairs a layer of the smaller model with the only one that it can have grown into."""
        by_mask: list[dict[int, Layers]] = [{}, {}]
        for side, layers, found, alike in zip(
            self._sides, both, masks, by_mask, strict=True
        ):
            for layer in layers:
                alike.setdefault(found[side.calls_of[layer][0]], []).append(layer)
        ours, theirs = (
            (len(n), len(s.open)) for n, s in zip(both, self._sides, strict=True)
        )
        small, large = by_mask if ours <= theirs else by_mask[::-1]
        claims: dict[LayerNode, Layers] = {}
        for mask, layers in small.items():
            if ours == theirs:
                grown = large.get(mask, [])
            else:
                grown = [
                    n for other in large if mask & other == mask for n in large[other]
                ]
            if len(grown) == 1:
                claims.setdefault(grown[0], []).extend(layers)
        pairs = [
            (layers[0], grown) for grown, layers in claims.items() if len(layers) == 1
        ]
        return pairs if ours <= theirs else [(a, b) for b, a in pairs]

    def _pair_by_order(self, groups: list[_Group]) -> None:
        ordered: Pairs = []
        for group in groups:
            live, saved, _, _ = _without_odd_names(group)
            listed = list(zip(live, saved, strict=False))
            self._bind(listed)
            if len(listed) < 2:
                continue
            ordered += [] if group.is_adrift else listed
            if (created := self._by_creation(live, saved)) is None:
                self._found.unsure.extend(live)
            else:
                in_both = set(listed)
                self._found.rival.extend(p for p in created if p not in in_both)
        if ordered and not self._found.rival:
            self._doubt_crossed_branches(ordered)

    def _by_creation(self, *both: Layers) -> Pairs | None:
        """Sorts layers in the order in which they were made.

        Keras numbers the names that it makes up. A named layer goes by its first call.
        """
        is_numbered = all(
            len({n.label.family for n in layers}) == 1 for layers in both
        ) and all(layers[0].label.family for layers in both)
        ordered = []
        for side, layers in zip(self._sides, both, strict=True):
            numbers = {
                n: n.label.number
                if is_numbered
                else side.calls[side.calls_of[n][0]].serial
                for n in layers
            }
            known = {layer: n for layer, n in numbers.items() if n is not None}
            if len(known) < len(layers):
                return None
            ordered.append(sorted(layers, key=known.__getitem__))
        return list(zip(*ordered, strict=False))

    def _doubt_crossed_branches(self, pairs: Pairs) -> None:
        """Twins that were paired by order must be fed by layers that are paired too."""
        masks = [side.nearest_paired(self._bit) for side in self._sides]
        for pair in pairs:
            ours, theirs = (
                sorted(found[index] for index in side.calls_of[layer])
                for side, found, layer in zip(self._sides, masks, pair, strict=True)
            )
            if ours != theirs:
                self._found.rival.append(pair)

    def _doubt_look_alikes(self, guessed: Pairs) -> None:
        """Offers to pair the layers that are left over, if any pair was a guess.

        Layers left over on both sides, with one kind and shapes, may be one that moved.
        """
        for live, saved in grouped(self._sides, Side.content) if guessed else ():
            pairs = zip(live, saved, strict=False)
            self._found.rival.extend(
                both for both in pairs if not any(n.label.chosen for n in both)
            )

    def _doubt_insertions(self) -> None:
        """Offers the other pairing where a layer was put in beside its like.

        A layer put in after its like may as well have been put in before it.
        """
        for number, side in enumerate(self._sides):
            partner = {both[number]: both[1 - number] for both in self._found.pairs}
            for extra in side.open:
                if extra.label.chosen or not side.first_paired(extra, forward=True):
                    continue
                for before in side.first_paired(extra, forward=False):
                    if before in partner and side.content(before) == side.content(
                        extra
                    ):
                        other = partner[before]
                        self._found.rival.append(
                            (other, extra) if number else (extra, other)
                        )
                        return

    def reordered(self) -> Layers:
        """The first live layers with weights whose inputs have changed places."""
        tainted = self._in_another_order(Side.rough_feeds) | self._in_another_order(
            Side.exact_feeds
        )
        live, found = self._sides[0], []
        for index, call in enumerate(live.calls) if tainted else ():
            if index in tainted or any(source in tainted for source, _ in call.sources):
                if (
                    call.layer
                    and call.layer in live.bound
                    and holds_weights(call.layer)
                ):
                    found.append(call.layer)
                    tainted.discard(index)
                else:
                    tainted.add(index)
        return found

    def _in_another_order(self, feeds_of: Callable[[Side], Colours]) -> set[int]:
        """The live calls that a saved one has the arguments of, but none in that order."""
        orders: list[dict[int, tuple[str, tuple[tuple[int, int], ...]]]] = []
        for side in self._sides:
            calls = {
                index: call
                for index, call in enumerate(side.calls)
                if len(call.sources) > 1 and not call.is_symmetric
            }
            feeds = feeds_of(side) if calls else []
            orders.append(
                {
                    index: (
                        call.kind,
                        tuple((feeds[n], output) for n, output in call.sources),
                    )
                    for index, call in calls.items()
                }
            )
        saved = set(orders[1].values())
        # One that is still there in its own order is not the one that has changed.
        gone = {(kind, *sorted(fed)) for kind, fed in saved - set(orders[0].values())}
        return {
            index
            for index, (kind, fed) in orders[0].items()
            if (kind, fed) not in saved and (kind, *sorted(fed)) in gone
        }


def _without_odd_names(group: _Group) -> _Group:
    """Leaves out layers whose chosen name the other side lacks, if that evens it out."""
    live, saved = ([n for n in layers if not n.label.chosen] for layers in group[:2])
    is_named_on_both = len(live) < len(group.live) and len(saved) < len(group.saved)
    if len(group.live) == len(group.saved) and (
        not is_named_on_both or not live + saved
    ):
        return group
    if is_named_on_both or len(live) == len(saved):
        return group._replace(live=live, saved=saved)
    return group
