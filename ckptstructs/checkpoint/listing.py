"""`named_layers` and `named_weights`: a model by the paths that its checkpoints use."""

from typing import Any

from ckptstructs.adapters.keras.layer_nodes import LAYERS, METRICS, SEEDS
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.graph.traversal import reachable
from ckptstructs.live.leaves import ArrayLeaf
from ckptstructs.live.walk import Walk


def named_layers(root: Any) -> dict[str, Any]:
    """Returns every layer and torch module under `root`, at any depth, by its path.

    Unlike `model.layers`, it looks inside containers and nested models. It lists neither
    the containers themselves nor `root`. A shared layer is listed once.

    Args:
        root: What `save_weights` takes.
    """
    live = Walk(root).finish()
    return {
        node.path: live.objects[node]
        for node in _in_order(live)[1:]
        if live.handler(node) in (LAYERS, MODULES)
    }


def named_weights(root: Any) -> dict[str, Any]:
    """Returns every variable and array under `root`, at any depth, by its path.

    Frozen weights and batch statistics are among them. The state of optimizers, metrics
    and seed generators is not. A shared weight is listed once.

    Args:
        root: What `save_weights` takes.
    """
    live = Walk(root).finish()
    found = {n: live.objects[n] for n in _in_order(live) if isinstance(n, VariableNode)}
    return {
        node.path: held.array if type(held) is ArrayLeaf else held
        for node, held in found.items()
    }


def _in_order(live: Walk) -> list[Node]:
    """A walk's nodes, each right before those under it, as in the model's own code."""
    blocked = live.of(METRICS) + live.of(SEEDS) + live.of(OPTIMIZERS)
    below: dict[Node | None, list[Node]] = {}
    reached = reachable(live.root, blocked)
    known = set(reached)
    for node in reached[1:]:
        above = node.parent if node.parent in known else live.root
        below.setdefault(above, []).append(node)
    found, pending = [], reached[:1]
    while pending:
        found.append(pending.pop())
        pending += reversed(below.get(found[-1], []))
    return found
