"""What all matches with other writers' files have in common."""

from collections.abc import Sequence

from ckptstructs.graph.nodes import LayerNode, Node, OptimizerNode, StackNode
from ckptstructs.graph.traversal import holds_required_state, reach, tensors_among
from ckptstructs.matching import stacks
from ckptstructs.matching.foreign import lineups
from ckptstructs.matching.match import Match, Rename


class ForeignMatch(Match):
    """Layers that show a sign of having changed places raise. Our own files only warn.

    Attributes:
        has_order: Whether the file lists a model's layers in their order.
    """

    has_order = True

    def __init__(
        self, live: Node, saved: Node, rename: Rename, skip: Sequence[str]
    ) -> None:
        super().__init__(live, saved, rename, skip)
        # A skipped part may have no counterpart of its own, though its tensors do.
        if self.skipped:
            left = {*reach(live, self.skipped), *reach(saved, self.skipped)}
            for tensor in tensors_among(self.partners):
                if left.isdisjoint(self.partners[tensor]):
                    self.skipped.add(tensor)
        for model in reach(live):
            if isinstance(model, StackNode) and self._goes_by_order(model):
                guessed = filter(self._is_guessed, dict.fromkeys(model.stack.values()))
                self.unsure += lineups.out_of_line(model, list(guessed), self.has_order)

    def _goes_by_order(self, model: StackNode) -> bool:
        """Whether the file does not say how this model's layers are wired."""
        return not any(getattr(n, "wiring", ()) for n in self.partners.get(model, ()))

    def _is_guessed(self, layer: LayerNode) -> bool:
        """Whether a layer with weights is paired, with no chosen name to go by."""
        return (
            layer in self.partners
            and holds_required_state(layer)
            and not (layer.label.chosen or self._is_renamed(layer))
            and layer not in self.unsure
        )

    def _pair(self, ours: Node, theirs: Node) -> None:
        if isinstance(ours, OptimizerNode) and not isinstance(theirs, OptimizerNode):
            self.has_loose_slots |= len(tensors_among(reach(theirs))) > 2
            if theirs.parent:
                theirs.parent.excuse(theirs.name)
        else:
            super()._pair(ours, theirs)

    def _accept_for_stack(self, ours: StackNode, found: stacks.Pairing) -> None:
        partner = dict(found.pairs)
        doubted = [
            (layer, partner[layer]) for layer in found.unsure if layer in partner
        ]
        other_way = found.alternative or lineups.another_way(doubted)
        self._accept(ours, stacks.Pairing(found.pairs, other_way, []))

    def _are_in_another_order(self, ours: StackNode, theirs: StackNode) -> bool:
        """Whether two models list the same layers in different orders.

        Layers with no weights count too, since the file names them.
        """
        return any(
            mine != others and sorted(mine) == sorted(others)
            for mine, others in zip(
                self._orders(ours, theirs), self._orders(theirs, ours), strict=True
            )
        )

    def _orders(self, model: StackNode, other: StackNode) -> list[list[str]]:
        """Lists that stay the same for as long as a model's branches keep their places."""
        shared = {layer.label.name for layer in other.stack.values()}
        labels = [layer.label for layer in model.stack.values()]
        return [
            [str(n.name) for n in labels if n.chosen and n.name in shared],
            [n.family for n in labels if n.family and not n.family.startswith("input")],
        ]

    def _free(self, layers: Sequence[LayerNode]) -> list[LayerNode]:
        """Those with weights that nothing has paired yet."""
        return [
            layer
            for layer in dict.fromkeys(layers)
            if layer not in self.partners
            and not self._is_renamed(layer)
            and self._has_state(layer)
        ]

    def _has_state(self, layer: LayerNode) -> bool:
        return holds_required_state(layer)
