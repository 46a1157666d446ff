"""Paths that are the same in every process, whatever names Keras has made up."""

from collections import Counter

from ckptstructs.adapters.keras.layer_nodes import METRICS, SEEDS
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.graph import paths
from ckptstructs.graph.nodes import Node, StackNode, VariableNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import reachable
from ckptstructs.live.walk import Walk


def of_nodes(live: Walk) -> dict[Node | None, str]:
    """A layer that the user has not named goes by its class and count, as `Dense 2`."""
    found: dict[Node | None, str] = {None: "", live.root: ""}
    names: dict[Node, str] = {}
    for node in live.nodes:
        if node is not live.root:
            above, own = (
                found.get(node.parent, ""),
                names.get(node) or paths.escape(node.name),
            )
            found[node] = f"{above}/{own}" if above else own
        if isinstance(node, StackNode):
            names |= _for_made_up_names(node, live)
    return found


def _for_made_up_names(model: StackNode, live: Walk) -> dict[Node, str]:
    counts, found = Counter[str](), dict[Node, str]()
    for node in dict.fromkeys(model.stack.values()):
        is_attribute = node.name in model.attribute_names
        if node.parent is model and not (node.label.chosen or is_attribute):
            counts[kind := type(live.objects[node]).__name__] += 1
            found[node] = f"{kind} {counts[kind]}"
    return found


def of_weights(live: Walk) -> dict[str, VariableNode]:
    """A model's weights and statistics, without the state of its training or its last call."""
    blocked = live.of(METRICS) + live.of(SEEDS) + live.of(OPTIMIZERS)
    steady = of_nodes(live)
    reached = reachable(live.root, blocked, lambda node: node.role is Role.WEIGHT)
    return {steady[node]: node for node in reached if isinstance(node, VariableNode)}
