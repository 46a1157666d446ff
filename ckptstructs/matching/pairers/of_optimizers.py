"""The optimizer of a `.keras` file, whose variables have only their positions.

A position says which weight a slot is for only if the model lists its weights as the saved
one did. So they are paired only where the file's config shows that it does.
"""

from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    VariableNode,
)
from ckptstructs.graph.traversal import firm_leaves
from ckptstructs.matching.pairing import Known, Pairing, Pairs

_RATE = "learning_rate"


def is_of_the_same_model(known: Known, ours: OptimizerNode, theirs: Node) -> bool:
    is_trained = (
        len(getattr(theirs, "stored_as", ())) > 2
        or theirs.facts.get("algorithm") == "sgd"
    )
    return (
        is_trained
        and "algorithm" in theirs.facts
        and _are_same(known, ours.parent, theirs.parent)
    )


def _are_same(known: Known, ours: Node | None, theirs: Node | None) -> bool:
    """Whether two models list the same layers with weights in one order, frozen alike."""
    if not (isinstance(ours, StackNode) and isinstance(theirs, StackNode)):
        return False
    live, saved = (
        [n for n in dict.fromkeys(m.stack.values()) if _has_variables(n)]
        for m in (ours, theirs)
    )
    partners = [known.partners.get(layer, [None])[0] for layer in live]
    # A shared layer may be stored in another model.
    pairs = [
        (n, other)
        for n, other in zip(live, partners, strict=True)
        if other in theirs.edges
    ]
    return (
        bool(theirs.facts.get("has_config"))
        and None not in partners
        and [other for _, other in pairs] == saved
        and all(_is_alike(known, layer, other) for layer, other in pairs)
    )


def _has_variables(layer: Node) -> bool:
    """A vocabulary is state too, but has no slots."""
    return any(getattr(n, "shape", None) is not None for n in firm_leaves(layer))


def _is_alike(known: Known, ours: LayerNode, theirs: Node | None) -> bool:
    if theirs is None or ours.facts.get("trainable", True) != theirs.facts.get(
        "trainable", True
    ):
        return False
    return not isinstance(ours, StackNode) or _are_same(known, ours, theirs)


def variables(ours: OptimizerNode, theirs: LayerNode) -> Pairing | None:
    """Pairs two optimizers' variables by position, or gives None if they are not built alike."""
    facts = theirs.facts
    if (ours.algorithm or "").lower() != facts["algorithm"] or [*ours.options] != facts[
        "options"
    ]:
        return None
    rate, saved = ours.children.get(_RATE), list(theirs.stored_as.values())
    scaling: Pairs = []
    if inner := getattr(theirs.children.get("inner_optimizer"), "stored_as", None):
        # The wrapper lists its own variables first, and these two are the last of them.
        own, saved = saved[: -len(inner)], list(inner.values())
        parts = ours.children.get("loss_scale", Node()).children
        names = [name for name in ("good_steps", "current_loss_scale") if name in parts]
        scaling = [*zip(map(parts.__getitem__, names), own[-2:], strict=False)]
    live = [node for node in ours.listed if node is not rate]
    saved_rate = theirs.children.get(_RATE)
    if facts["has_rate"] and facts["rate"] != "schedule":
        at = ours.listed.index(rate) if rate in ours.listed else 1
        saved_rate = saved.pop(at) if at < len(saved) else None
    if not ours.slots:  # Some versions of SGD keep slots that they have no use for.
        saved = saved[: len(live)]
    pairs: Pairs = [*zip(live, saved, strict=False), *scaling]
    # An optimizer that was given by name has the usual rate.
    kept = [rate] if rate and facts["rate"] is None and not saved_rate else []
    if isinstance(rate, VariableNode) and not kept:
        pairs.append((rate, saved_rate))
    fits = all(getattr(a, "shape", 0) == getattr(b, "shape", 1) for a, b in pairs)
    return Pairing(pairs, by_hooks=kept) if fits and len(live) == len(saved) else None
