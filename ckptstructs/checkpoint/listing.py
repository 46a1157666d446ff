"""`named_layers` and `named_weights`: a model by the paths that its checkpoints use."""

from typing import Any

from ckptstructs.adapters.kinds import Kind
from ckptstructs.adapters.walk import Walk
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.graph.traversal import reach

_NOT_WEIGHTS = (Kind.OPTIMIZER, Kind.METRIC, Kind.SEED_GENERATOR)


def named_layers(root: Any) -> dict[str, Any]:
    """Returns every layer and torch module under `root`, at any depth, by its path.

    Unlike `model.layers`, it looks inside containers and nested models. It lists neither
    the containers themselves nor `root`. A shared layer is listed once.

    Args:
        root: What `save_weights` takes.
    """
    live = Walk(root)
    return {
        node.path: live.objects[node]
        for node in _in_order(live)[1:]
        if live.kind(node) in (Kind.LAYER, Kind.TORCH_MODULE)
    }


def named_weights(root: Any) -> dict[str, Any]:
    """Returns every variable and array under `root`, at any depth, by its path.

    Frozen weights and batch statistics are among them. The state of optimizers, metrics
    and seed generators is not. A shared weight is listed once.

    Args:
        root: What `save_weights` takes.
    """
    live = Walk(root)
    found = {n: live.objects[n] for n in _in_order(live) if isinstance(n, VariableNode)}
    return {
        node.path: held.array if live.kind(node) is Kind.ARRAY else held
        for node, held in found.items()
    }


def _in_order(live: Walk) -> list[Node]:
    """Each node comes right before those under it, as in the model's own code."""
    blocked = [node for kind in _NOT_WEIGHTS for node in live.of_kind(kind)]
    below: dict[Node | None, list[Node]] = {}
    reached = reach(live.root, blocked)
    known = set(reached)
    for node in reached[1:]:
        above = node.parent if node.parent in known else live.root
        below.setdefault(above, []).append(node)
    found, pending = [], reached[:1]
    while pending:
        found.append(pending.pop())
        pending += reversed(below.get(found[-1], []))
    return found
