"""The layers of two Sequential or Functional models: by wiring if known, or else by order."""

from collections import Counter
from collections.abc import Callable

from ckptstructs.graph.nodes import LayerNode, Node, StackNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import holds_weights, leaves_among, reachable
from ckptstructs.matching.pairers import by_order, lineups
from ckptstructs.matching.pairers.by_order import ByOrder
from ckptstructs.matching.pairers.by_wiring import ByWiring
from ckptstructs.matching.pairing import Known, Layers, Pairing, unpaired

# Lists that stay the same for as long as a model's branches keep their places.
Orders = Callable[[StackNode, StackNode], list[list[str]]]


def _classes_in_order(model: StackNode, other: StackNode) -> list[list[str]]:
    labels = (layer.label for layer in model.stack.values())
    return [[n.family for n in labels if n.family and not n.family.startswith("input")]]


def _names_in_order(model: StackNode, other: StackNode) -> list[list[str]]:
    shared = {layer.label.name for layer in other.stack.values()}
    labels = (layer.label for layer in model.stack.values())
    named = [
        str(label.name) for label in labels if label.chosen and label.name in shared
    ]
    return [named, *_classes_in_order(model, other)]


def layers(known: Known, ours: StackNode, theirs: StackNode) -> Pairing:
    """Pairs two models' layers. Only our own object graphs name those with no weights."""
    orders = _classes_in_order if theirs.positions else lambda *_: []
    return pair(known, ours, theirs, orders)


def layers_of_any_writer(known: Known, ours: StackNode, theirs: StackNode) -> Pairing:
    return pair(known, ours, theirs, _names_in_order)


def _split(known: Known, model: StackNode) -> tuple[Layers, Layers]:
    """The layers with weights, and those with no more than a seed or the like."""
    major, minor = [], []
    for layer in _not_renamed(known, model):
        if layer.is_left_out or (layer.children and holds_weights(layer)):
            major.append(layer)
        elif layer.children and leaves_among(reachable(layer)):
            minor.append(layer)
    return major, minor


def pair(
    known: Known,
    ours: StackNode,
    theirs: StackNode,
    orders: Orders,
    split: Callable[[Known, StackNode], tuple[Layers, Layers]] = _split,
    unwired: Callable[[ByOrder, Layers, Layers], Pairing] = ByOrder.pair,
) -> Pairing:
    (mine, my_minor), (others, other_minor) = split(known, ours), split(known, theirs)
    # Layers that an attribute or `rename` has paired need no guessing.
    settled = [
        (layer, partner)
        for layer in dict.fromkeys(ours.stack.values())
        for partner in known.partners.get(layer, ())
        if isinstance(partner, LayerNode) and partner in theirs.edges
    ]
    if ours.wiring and theirs.wiring:
        live, saved = _not_renamed(known, ours), _not_renamed(known, theirs)
        named = by_order.by_chosen_names(*unpaired(live, saved, settled))
        by_wiring = ByWiring(ours, theirs, settled + named)
        major, minor = (
            by_wiring.pair(*unpaired(*both, settled + named), known.skipped)
            for both in ((mine, others), (my_minor, other_minor))
        )
        major.pairs[:0], major.reordered = named, by_wiring.reordered()
    else:
        is_reordered = any(
            one != other and Counter(one) == Counter(other)
            for one, other in zip(
                orders(ours, theirs), orders(theirs, ours), strict=True
            )
        )
        positions = {**ours.positions, **theirs.positions}
        pairer = ByOrder(ours.is_sequential, known.skipped, positions, is_reordered)
        major = unwired(pairer, *unpaired(mine, others, settled))
        minor = pairer.pair(my_minor, other_minor)
    partner = dict(major.pairs)
    doubted = [(layer, partner[layer]) for layer in major.unsure if layer in partner]
    # Which of two seeds a Dropout gets is not worth an error.
    rival = major.rival + [both for both in minor.rival if _has_own_state(both[0])]
    return Pairing(
        major.pairs + minor.pairs,
        rival or lineups.another_way(doubted),
        reordered=major.reordered,
    )


def _not_renamed(known: Known, model: StackNode) -> Layers:
    return [n for n in dict.fromkeys(model.stack.values()) if not known.is_renamed(n)]


def _has_own_state(layer: Node) -> bool:
    return any(
        node.role in (Role.OBJECT, Role.BEYOND_FORMAT) for node in reachable(layer)
    )
