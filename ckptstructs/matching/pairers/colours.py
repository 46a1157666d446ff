"""Numbers that are equal, in two models, where the wiring around two calls is alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from ckptstructs.graph.nodes import Call, LayerNode, StackNode
from ckptstructs.matching.pairing import (
    shapes_in,
)

Colours = list[int]  # One for each call.
# Sets of colours are the bits of an integer, since there is one for every call.
Masks = list[int]
_MOST_SWEEPS = 8


class Palette:
    """Gives equal descriptions one colour. Both models share it."""

    def __init__(self) -> None:
        self._colours: dict[Hashable, int] = {}

    def __call__(self, *description: Hashable) -> int:
        return self._colours.setdefault(description, len(self._colours))


class Side:
    """One model's wiring, and what is known of its layers so far.

    Attributes:
        bound: For each layer that is paired, a colour that only its partner shares.
        open: The layers that are still to be paired, in the model's order.
        passed_over: Layers that count as if they were not there.
        telling: The settings that count as part of what a call is.
    """

    def __init__(
        self, calls: Sequence[Call], keys: Collection[str], palette: Palette
    ) -> None:
        """`keys` are those dict keys of inputs and outputs that both models have."""
        self.calls, self._colour, self._shared_keys = calls, palette, keys
        self.bound: dict[LayerNode | None, int] = {}
        self.open: dict[LayerNode, None] = {}
        self.passed_over: set[LayerNode | None] = set()
        self.telling: Collection[str] = ()
        self.calls_of: dict[LayerNode | None, list[int]] = {}
        self._consumers: list[list[tuple[int, int]]] = [[] for _ in self.calls]
        for index, call in enumerate(self.calls):
            self.calls_of.setdefault(call.layer, []).append(index)
            for place, (source, _) in enumerate(call.sources):
                self._consumers[source].append(
                    (index, 0 if call.is_symmetric else place)
                )
        self._keys = [call.key if call.key in keys else "" for call in self.calls]
        self._ends = [
            sorted(end if end in keys else "" for end in call.ends)
            for call in self.calls
        ]
        self._contents: dict[LayerNode, int] = {}

    def without(self, extra: Collection[int]) -> Side:
        """The wiring in which these calls, and the layers passed over, hand their input on.

        Which calls give outputs then says little, unless they do so under a key.
        """
        calls: list[Call] = []
        # A new position and an output, which is -1 for a call that stays.
        moved: dict[int, tuple[int, int]] = {}
        for index, call in enumerate(self.calls):
            fed = tuple(
                (moved[source][0], output if moved[source][1] < 0 else moved[source][1])
                for source, output in call.sources
                if source in moved
            )
            ends = tuple(filter(None, self._ends[index]))
            if index not in extra and call.layer not in self.passed_over:
                moved[index] = len(calls), -1
                calls.append(call._replace(sources=fed, ends=ends))
            elif fed:
                source = moved[index] = fed[0]
                calls[source[0]] = calls[source[0]]._replace(
                    ends=calls[source[0]].ends + ends
                )
        side = Side(calls, self._shared_keys, self._colour)
        side.bound, side._contents = self.bound, self._contents
        side.open = {layer: None for layer in self.open if layer in side.calls_of}
        return side

    def content(self, layer: LayerNode) -> int:
        """A colour that is equal for layers of one kind with weights of the same shapes."""
        if layer not in self._contents:
            self._contents[layer] = self._colour(self.kind(layer), *shapes_in(layer))
        return self._contents[layer]

    def kind(self, layer: LayerNode) -> str:
        return self.calls[self.calls_of[layer][0]].kind

    def detail(self, layer: LayerNode) -> str:
        return self.calls[self.calls_of[layer][0]].detail

    def of_layer(self, colours: Colours, layer: LayerNode) -> Hashable:
        return tuple(sorted(colours[index] for index in self.calls_of[layer]))

    def _is_anchor(self, call: Call) -> bool:
        """Whether a comparison of the wiring can stop at this call.

        A paired layer speaks for all beyond it, unless its calls must be told apart.
        """
        return call.layer in self.bound and len(self.calls_of[call.layer]) == 1

    def exact(self, call: Call) -> Hashable:
        """What a call is, whatever its place."""
        layer = call.layer
        if layer in self.bound:
            return self.bound[layer]
        detail = call.detail + (call.settings if call.settings in self.telling else "")
        if layer not in self.open or layer is None:
            return detail
        inner = layer.wiring if isinstance(layer, StackNode) else ()
        return detail, self.content(layer), *sorted(c.detail for c in inner)

    def _rough(self, call: Call) -> Hashable:
        """A call's rough colour, or None if it has no weights to pair, and so says little."""
        if call.layer in self.bound:
            return self.bound[call.layer]
        return call.kind if call.layer in self.open else None

    def exact_feeds(self, own: Colours | None = None) -> Colours:
        """What feeds each call: every class, shape and argument."""
        colours: Colours = []
        for index, call in enumerate(self.calls):
            fed = [(colours[source], output) for source, output in call.sources]
            if self._is_anchor(call):
                colours.append(self.bound[call.layer])
            elif call.layer in self.passed_over and fed:
                colours.append(fed[0][0])
            else:
                itself = own[index] if own else (self.exact(call), self._keys[index])
                arguments = sorted(fed) if call.is_symmetric else fed
                colours.append(self._colour("feeds", itself, *arguments))
        return colours

    def all_around(self, earlier: Colours | None) -> Colours:
        """What feeds each call and what it feeds. Each repeat sees further."""
        colours = self.exact_feeds(earlier)
        for index in reversed(range(len(colours))):
            if not self._is_anchor(self.calls[index]):
                fed = sorted((colours[c], place) for c, place in self._consumers[index])
                colours[index] = self._colour(colours[index], *fed, *self._ends[index])
        for layer, indices in self.calls_of.items():
            if layer and len(indices) > 1:
                together = self.of_layer(colours, layer)
                for index in indices:
                    colours[index] = self._colour("shared", colours[index], together)
        return colours

    def rough_feeds(self) -> Colours:
        """The kinds of layers with weights that feed each call."""
        return self._rough_sweep(
            range(len(self.calls)),
            lambda index: (source for source, _ in self.calls[index].sources),
            lambda index: [] if self.calls[index].sources else [self._keys[index]],
        )

    def rough_followers(self) -> Colours:
        """The kinds of layers with weights that each call feeds."""
        return self._rough_sweep(
            reversed(range(len(self.calls))),
            lambda index: (consumer for consumer, _ in self._consumers[index]),
            self._ends.__getitem__,
        )

    def _rough_sweep(
        self,
        order: Iterable[int],
        neighbours: Callable[[int], Iterable[int]],
        marks: Callable[[int], list[str]],
    ) -> Colours:
        colours = [0] * len(self.calls)
        for index in order:
            call = self.calls[index]
            near = {colours[neighbour] for neighbour in neighbours(index)}
            near.update(self._colour("mark", mark) for mark in marks(index))
            if self._is_anchor(call):
                colours[index] = self.bound[call.layer]
            elif (itself := self._rough(call)) is None and len(near) == 1:
                [colours[index]] = near
            else:
                colours[index] = self._colour("rough", itself, frozenset(near))
        return colours

    def all_that_follows(self, feeds: Colours, bit: Callable[..., int]) -> Masks:
        """For each call, the `feeds` of every later layer that counts, and the keys."""
        masks = [0] * len(self.calls)
        for index in reversed(range(len(masks))):
            for key in filter(None, self._ends[index]):
                masks[index] |= bit(key)
            for consumer, _ in self._consumers[index]:
                masks[index] |= masks[consumer]
                if self._rough(self.calls[consumer]) is not None:
                    masks[index] |= bit(feeds[consumer])
        return masks

    def nearest_paired(self, bit: Callable[..., int]) -> Masks:
        """For each call, the paired layers, or else the inputs, that are last before it."""
        masks: Masks = []
        for call in self.calls:
            mask = 0 if call.sources else bit("input")
            for source, _ in call.sources:
                layer = self.calls[source].layer
                mask |= bit(self.bound[layer]) if layer in self.bound else masks[source]
            masks.append(mask)
        return masks

    def skeleton(self, bit: Callable[..., int]) -> list[tuple[int, int]]:
        """Each call of a paired layer, or input, with the paired layers that it feeds."""
        masks = [0] * len(self.calls)
        for index in reversed(range(len(masks))):
            for consumer, _ in self._consumers[index]:
                layer = self.calls[consumer].layer
                is_paired = layer in self.bound
                masks[index] |= bit(self.bound[layer]) if is_paired else masks[consumer]
        return sorted(
            (self.bound.get(call.layer, -1), mask)
            for call, mask in zip(self.calls, masks, strict=True)
            if mask and (call.layer in self.bound or not call.sources)
        )

    def first_paired(self, start: LayerNode, *, forward: bool) -> list[LayerNode]:
        """The nearest paired layers before `start` or, past no open one, after it."""
        pending, found = list(self.calls_of[start]), []
        seen = set(pending)
        for index in pending:
            near = self._consumers[index] if forward else self.calls[index].sources
            for neighbour in (n for n, _ in near if n not in seen):
                seen.add(neighbour)
                layer = self.calls[neighbour].layer
                if layer and layer in self.bound and layer.children:
                    found.append(layer)
                elif not (forward and layer in self.open):
                    pending.append(neighbour)
        return found


def grouped(
    sides: Sequence[Side], key: Callable[[Side, LayerNode], Hashable]
) -> list[tuple[list[LayerNode], list[LayerNode]]]:
    """The open layers of each side that have one key, for each key that both have."""
    groups: dict[Hashable, tuple[list[LayerNode], list[LayerNode]]] = {}
    for number, side in enumerate(sides):
        for layer in side.open:
            groups.setdefault(key(side, layer), ([], []))[number].append(layer)
    return list(filter(all, groups.values()))


def twins_if_alike(
    sides: Sequence[Side],
) -> list[tuple[list[LayerNode], list[LayerNode]]]:
    """The layers of each side in each place, or nothing if the two are wired otherwise."""
    colours: dict[Side, Colours] = {}
    count = 0
    for _ in range(_MOST_SWEEPS):
        colours = {side: side.all_around(colours.get(side)) for side in sides}
        ours, theirs = map(Counter, colours.values())
        if ours != theirs:
            return []
        if len(ours) in (count, len(sides[0].calls)):
            break
        count = len(ours)
    return grouped(sides, lambda side, layer: side.of_layer(colours[side], layer))
