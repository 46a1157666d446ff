"""For `grow=`: which axis of a weight has a row for each token, and where each row goes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.keras import layers, vocabularies
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.keras.vocabularies import Tokens
from ckptstructs.checkpoint.options import GrowthRules
from ckptstructs.errors import ArgumentError
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import lookup, paths
from ckptstructs.graph.dtypes import Shape
from ckptstructs.graph.nodes import Node
from ckptstructs.graph.traversal import reachable
from ckptstructs.live.states import Stored
from ckptstructs.live.walk import Walk
from ckptstructs.matching import growth
from ckptstructs.matching.growth import Axis, Placement
from ckptstructs.matching.match import Match


class CannotGrowError(Exception):
    """Says why a weight cannot grow. It reads on from the weight's path."""


def named_lookups(rules: GrowthRules, live: Walk) -> dict[str, Node]:
    found = {}
    for path in filter(None, rules.values()):
        [found[path]] = lookup.skipped(live.root, [path], "the root", "grow")
        if vocabularies.lookup_in(live.objects[found[path]]) is None:
            raise ArgumentError(
                f"grow has rows follow {paths.quoted(path)}, which is no StringLookup, "
                "IntegerLookup or TextVectorization."
            )
    return found


def kept_lookups(rules: GrowthRules, live: Walk) -> list[str]:
    """The paths of the lookups that keep their vocabularies: the named, and their inverses."""
    named = named_lookups(rules, live)
    kept = [_tokens_of(live.objects[node]) for node in named.values()]
    inverses = (n for n in live.of(LAYERS) if named and _is_inverse(live.objects[n]))
    return [*named, *(n.path for n in inverses if _tokens_of(live.objects[n]) in kept)]


def _tokens_of(layer: Any) -> Tokens:
    return vocabularies.of_lookup(vocabularies.lookup_in(layer))


def _is_inverse(layer: Any) -> bool:
    return vocabularies.lookup_in(layer) is layer and bool(layer.invert)


class Change(NamedTuple):
    """A lookup's tokens in the file and in the root, and the `layer` that holds the latter."""

    path: str
    old: Tokens
    new: Tokens
    layer: Any

    @classmethod
    def of(cls, node: Node, live: Walk, match: Match, file: WeightsFile) -> "Change":
        layer = vocabularies.lookup_in(live.objects[node])
        new, path = vocabularies.of_lookup(layer), paths.quoted(node.path)
        saved = [
            theirs
            for state in filter(live.states.__contains__, reachable(node))
            for theirs in match.partners.get(state, ())
        ]
        found = ((vocabularies.in_file(Stored(file, one), layer), one) for one in saved)
        old, theirs = next((both for both in found if both[0]), (None, node))
        if not (new.listed and old and old.listed):
            where = file.name if new.listed else "the root"
            raise ArgumentError(
                f"grow has rows follow {path}, but {where} has no vocabulary for that layer."
            )
        old = old._replace(reserved=theirs.facts.get("reserved", old.reserved))
        if old.reserved not in (None, new.reserved):
            raise ArgumentError(
                f"{path} has {new.reserved} mask and out-of-vocabulary rows, and "
                f"{old.reserved} in the file. grow cannot tell which is which."
            )
        if (unknown := theirs.facts.get("unknown")) not in (
            None,
            layer.num_oov_indices,
        ):
            raise ArgumentError(
                f"{path} has {layer.num_oov_indices} out-of-vocabulary rows, and {unknown} in "
                "the file. grow cannot tell which is which."
            )
        return cls(node.path, old, new, layer)

    @property
    def has_moved(self) -> bool:
        """Whether any row now stands for another token."""
        return any(
            was != now
            for was, now in zip(self.old.listed, self.new.listed, strict=False)
        )

    def counts(self, *, with_reserved: bool = True) -> tuple[int, int]:
        """How many rows the vocabulary has in the file, and how many here."""
        reserved = (self.new.reserved or 0) * with_reserved
        return reserved + len(self.old.listed), reserved + len(self.new.listed)

    def sizes_of_rows(
        self, followers: Iterable[Placement] = ()
    ) -> set[tuple[int, int]]:
        """The sizes, in the file and here, that an axis of these tokens is likely to have."""
        moved = (
            axis for one in followers for axis in one.axes if not axis.is_unchanged
        )
        return {
            *((axis.old_size, axis.new_size) for axis in moved),
            self.counts(),
            self.counts(with_reserved=False),
            (self.layer.max_tokens, self.layer.max_tokens),
        }

    def axis_of(self, layer: Any, old: Shape, new: Shape) -> tuple[int, Axis] | None:
        """The axis that has a row for each token, with its number. None for a bias with none."""
        sizes, counts = list(zip(old, new, strict=True)), self.counts()
        found, reserved = self._likeliest_axes(layer, sizes), self.new.reserved or 0
        if not found:  # An output layer may score just the real tokens.
            bare, reserved = self.counts(with_reserved=False), 0
            found = [axis for axis, both in enumerate(sizes) if both == bare]
        told = f"the vocabulary has {counts[0]} rows in the file, {counts[1]} here"
        if found[1:]:
            raise CannotGrowError(
                f"is {new}, and {told}: either axis could be that of the tokens"
            )
        if not found and len(new) > 1:
            raise CannotGrowError(f"is {old} in the file, {new} here, but {told}")
        if not found:
            return None
        was, now = sizes[found[0]]
        # A file may not say how many rows were reserved.
        if self.old.reserved is None and was > counts[0] and now == counts[1]:
            raise CannotGrowError(f"is {old} in the file, but {told}")
        return found[0], growth.by_token(
            self.old.listed, self.new.listed, reserved, (was, now)
        )

    def _likeliest_axes(self, layer: Any, sizes: list[tuple[int, int]]) -> list[int]:
        counts, classes = self.counts(), layers.keras_classes(type(layer))
        fitting = [
            n
            for n, (was, now) in enumerate(sizes)
            if was >= counts[0] and now >= counts[1]
        ]
        is_a_table = "Embedding" in classes or is_instance(
            layer, "torch", "nn.Embedding"
        )
        if is_a_table and len(sizes) == 2 and counts[1] <= max(now for _, now in sizes):
            return [axis for axis in fitting if axis == 0]
        # Further inputs of a Dense come from a concatenation, and may stand before the tokens.
        inputs = 0 if "Dense" in classes and len(sizes) == 2 else None
        tiers = (
            [axis for axis in fitting if sizes[axis] == counts],
            [axis for axis in fitting if sizes[axis][1] == self.layer.max_tokens],
            [axis for axis in fitting if len(set(sizes[axis])) > 1 and axis != inputs],
        )
        return next(filter(None, tiers), [])


def of_skipped_lookups(live: Walk, match: Match, file: WeightsFile) -> Iterator[Change]:
    """The changes in those lookups that keep their vocabularies because `skip` names them."""
    for node in filter(match.skipped.__contains__, live.of(LAYERS)):
        if vocabularies.lookup_in(live.objects[node]) is not None:
            try:
                yield Change.of(node, live, match, file)
            except ArgumentError:  # Then nothing is known of its old rows.
                continue


def hashed_sizes(live: Walk) -> set[int]:
    """The number of bins of each layer that hashes. With another, every token moves."""
    return {
        layer.num_bins
        for layer in live.objects_of(LAYERS)
        if {"Hashing", "HashedCrossing"}.intersection(layers.keras_classes(type(layer)))
    }
