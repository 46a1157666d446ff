"""The edges by which a file reaches the layers of a Sequential or Functional model."""

import re

from ckptstructs.graph.nodes import LayerNode, LeafNode, Node, OptimizerNode

_EDGE = re.compile(r"layer(_with_weights)?-([0-9]{1,9})")


def stacked(node: Node) -> dict[str, Node]:
    """The children that are such layers, by edge. A layer may have two edges."""
    return {
        name: child
        for name, child in node.children.items()
        if _EDGE.fullmatch(name) and not isinstance(child, LeafNode | OptimizerNode)
    }


def pop_stack(node: Node) -> dict[str, LayerNode]:
    """Takes the layers out of the node's children, in order."""
    names: dict[LayerNode, str] = {}
    # `layer-N` comes first and fixes the order, then gives way as the name.
    for edge in sorted(stacked(node), key=lambda e: ("_" in e, int(e.split("-")[1]))):
        if isinstance(layer := node.children[edge], LayerNode):
            names[layer] = edge
            del node.children[edge]
    return {edge: layer for layer, edge in names.items()}
