"""Nodes that stand for what a file holds."""

import re

from ckptstructs.graph.nodes import Node

STACK_EDGE = re.compile(r"layer(_with_weights)?-(\d+)")


class Saved(Node):
    children: dict[str, "Saved"]  # type: ignore[assignment]
    # The tensors' keys, by suffix. A variable has the one suffix "".
    keys: dict[str, str]
    shape: tuple[int, ...] | None = None
    # The variable's own name when it was saved, which includes its layers' names.
    full_name = ""


def pop_stack(node: Saved) -> dict[str, Node]:
    """Takes a Sequential or Functional model's layers out of its children, in order."""
    edges = [match for name in node.children if (match := STACK_EDGE.fullmatch(name))]
    edges.sort(key=lambda match: (bool(match[1]), int(match[2])))
    names: dict[Node, str] = {}
    for match in edges:
        # `layer-N` comes first and fixes the order, then gives way as the name.
        names[node.children.pop(match[0])] = match[0]
    return {name: layer for layer, name in names.items()}


def settle_paths(root: Node) -> None:
    """Gives each node its shortest path from `root`, by required edges if it can."""
    root.place(None, "")
    found, seen = [root], {root}
    for optional_too in (False, True):
        if optional_too and not any(node.optional for node in found):
            break
        for node in found:
            for name, child in node.children.items():
                if child not in seen and (optional_too or name not in node.optional):
                    child.place(node, name)
                    seen.add(child)
                    found.append(child)
    for node in found:
        if node.slots:
            node.place_slots()
