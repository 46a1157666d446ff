"""Passes over a whole graph."""

from collections.abc import Callable, Collection, Iterable

from ckptstructs.graph.nodes import Node, OptimizerNode, TensorNode


def reach(
    root: Node,
    blocked: Collection[Node] = (),
    follow: Callable[[Node, str], bool] | None = None,
) -> list[Node]:
    """Each node that can be reached without entering a blocked one, nearest first.

    An optional edge is taken only if `follow` is None or says so. A slot is reached
    if both its optimizer and its variable are.
    """
    found = [] if root in blocked else [root]
    seen = {root, *blocked}
    for node in found:
        if node.children:
            for name, child in node.children.items():
                if child not in seen and (
                    follow is None or name not in node.optional or follow(node, name)
                ):
                    seen.add(child)
                    found.append(child)
    for optimizer in [node for node in found if type(node) is OptimizerNode]:
        found += [
            slot
            for (_, variable), slot in optimizer.slots.items()
            if variable in seen and variable not in blocked and slot not in blocked
        ]
    return found


def tensors_among(nodes: Iterable[Node]) -> list[TensorNode]:
    return [node for node in nodes if isinstance(node, TensorNode)]


def required_tensors(root: Node) -> list[TensorNode]:
    return tensors_among(reach(root, (), lambda *_: False))


def holds_required_state(node: Node) -> bool:
    for name, child in node.children.items():
        if isinstance(child, TensorNode) and name not in node.optional:
            return True  # Nearly every layer, and far quicker than a search.
    return bool(required_tensors(node))


def settle_paths(root: Node) -> None:
    """Gives each node its shortest path from `root`, by required edges if it can."""
    root.place(None, "")
    found, seen = [root], {root}
    for optional_too in (False, True):
        if optional_too and not any(node.optional for node in found):
            break
        for node in found:
            for name, child in node.children.items() if node.children else ():
                if child not in seen and (optional_too or name not in node.optional):
                    child.place(node, name)
                    seen.add(child)
                    found.append(child)
    for node in found:
        if isinstance(node, OptimizerNode):
            node.place_slots()


def dismantle(nodes: Iterable[Node]) -> None:
    """Breaks the cycles, which is quicker than having the collector find them."""
    for node in nodes:
        node.parent = None
