"""What a pairer is given, and what it gives back."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import LayerNode, Node, StoredNode, VariableNode
from ckptstructs.graph.traversal import (
    firm_leaves,
    holds_weights,
    is_firm,
    leaves_among,
    reachable,
)

Layers = list[LayerNode]
# Each is a live node and a saved one.
Pairs = list[tuple[Any, Any]]


@dataclasses.dataclass
class Pairing:
    """The pairs among two lists of siblings.

    Attributes:
        rival: If not empty, another pairing that fits just as well, where it differs.
        unsure: Live layers that only their order pairs with one of their look-alikes.
        reordered: Live layers whose inputs have changed places.
        by_hooks: Nodes of either side that a layer's own code loads.
        stand_ins: Nodes that were made for a saved node, which is loaded through them.
        is_unrecorded: Whether the rival comes only from what the file does not record.
        is_complete: Whether all that is under these pairs is among them.
        has_more: Whether the siblings include layers, to pair once all else is.
    """

    pairs: Pairs = dataclasses.field(default_factory=list)
    rival: Pairs = dataclasses.field(default_factory=list)
    unsure: Layers = dataclasses.field(default_factory=list)
    reordered: Sequence[LayerNode] = ()
    by_hooks: Sequence[Node] = ()
    stand_ins: dict[Node, Node] = dataclasses.field(default_factory=dict)
    is_unrecorded: bool = False
    is_complete: bool = False
    has_more: bool = False


class Known:
    """What a match has settled so far.

    Attributes:
        partners: The other side's nodes, for each node of either side that has any.
        skipped: The nodes that `skip` names.
        renamed: The nodes that `rename` names.
        by_position: Whether alike layers go by their order, whatever else may be so.
        postponed: The saved nodes whose layers a pairer has put off once.
    """

    def __init__(self, live: Node, by_position: bool = False) -> None:
        self.live, self.by_position = live, by_position
        self.partners: dict[Node, list[Node]] = {}
        self.skipped: set[Node] = set()
        self.renamed: set[Node] = set()
        self.postponed: set[Node] = set()

    def is_renamed(self, layer: Node) -> bool:
        if not self.renamed or layer in self.renamed:
            return bool(self.renamed)
        return holds_weights(layer) and not leaves_among(
            reachable(layer, self.renamed, is_firm)
        )

    def free(
        self,
        layers: Iterable[LayerNode],
        has_state: Callable[[Node], bool] = holds_weights,
    ) -> Layers:
        """The layers with weights that nothing has paired yet."""
        return [
            layer
            for layer in dict.fromkeys(layers)
            if layer not in self.partners
            and not self.is_renamed(layer)
            and has_state(layer)
        ]


# Pairs what is under a live node with what is under a saved one. It changes nothing.
Pairer = Callable[[Known, Any, Any], Pairing]


def joined(pairings: Iterable[Pairing]) -> Pairing:
    found = Pairing()
    for pairing in pairings:
        found.pairs += pairing.pairs
        found.rival += pairing.rival
        found.unsure += pairing.unsure
        found.is_unrecorded |= pairing.is_unrecorded
    return found


def unpaired(live: Layers, saved: Layers, pairs: Pairs) -> tuple[Layers, Layers]:
    taken = {layer for both in pairs for layer in both}
    return [n for n in live if n not in taken], [n for n in saved if n not in taken]


def groups(
    live: Layers, saved: Layers, key: Callable[[LayerNode], Hashable]
) -> list[tuple[Layers, Layers]]:
    found: dict[Hashable, tuple[Layers, Layers]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((live, saved)):
        for layer in layers:
            found[key(layer)][side].append(layer)
    return list(found.values())


def shapes_in(root: Node) -> list[str]:
    """What two parts must have in common for one to load into the other."""
    return sorted(
        str(node.shape)
        for node in firm_leaves(root)
        if isinstance(node, VariableNode | StoredNode)
        and node.shape is not None
        and node.name not in keras_names.LEARNED
    )
