"""Passes over a whole graph."""

from collections.abc import Callable, Collection, Iterable, Iterator
from types import MappingProxyType

from ckptstructs.graph.nodes import LeafNode, Node, OptimizerNode
from ckptstructs.graph.roles import FIRM, OPTIONAL, Role

_NO_CHILDREN = MappingProxyType(dict[str, Node]())


def reachable(
    root: Node,
    blocked: Collection[Node] = (),
    enters: Callable[[Node], bool] | None = None,
    unfolded: Collection[Node] = (),
) -> list[Node]:
    """Each node that can be reached without entering a blocked one, nearest first.

    A node with a role of its own is entered only if `enters` is None or says so. The
    members of the `unfolded` leaves count as children. A slot is reached if both its
    optimizer and its variable are.
    """
    found = [] if root in blocked else [root]
    seen, usual = {root, *blocked}, Role.WEIGHT
    for node in found:
        if children := node.members if unfolded and node in unfolded else node.children:
            for child in children.values():
                if child not in seen and (
                    enters is None or child.role is usual or enters(child)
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


def leaves_among(nodes: Iterable[Node]) -> list[LeafNode]:
    return [node for node in nodes if isinstance(node, LeafNode)]


def is_firm(node: Node) -> bool:
    return node.role in FIRM


def firm_leaves(root: Node) -> list[LeafNode]:
    """The leaves under `root` that both sides of a load must have."""
    return leaves_among(reachable(root, (), is_firm))


def holds_weights(node: Node) -> bool:
    for child in node.children.values():
        if isinstance(child, LeafNode) and child.role in FIRM:
            return True  # Nearly every layer, and far quicker than a search.
    return bool(firm_leaves(node))


def ancestors(node: Node) -> Iterator[Node]:
    """The nodes on the path to `node`, nearest first."""
    above = node.parent
    while above:
        yield above
        above = above.parent


def folded_around(nodes: Iterable[Node]) -> set[Node]:
    """The leaves that these nodes are members of, at any depth."""
    return {*leaves_among(above for node in nodes for above in ancestors(node))}


def settle_paths(root: Node) -> list[Node]:
    """Gives each node its shortest path from `root`, past no optional node if it can."""
    root.attach(None, "")
    found, seen = [root], {root}
    for optional_too in (False, True):
        is_complete = True
        for node in found:
            for name, child in node.children.items() if node.children else ():
                if child in seen:
                    continue
                if optional_too or child.role not in OPTIONAL:
                    child.attach(node, name)
                    seen.add(child)
                    found.append(child)
                else:
                    is_complete = False
        if is_complete:
            break
    for node in found:
        if isinstance(node, OptimizerNode):
            node.attach_slots()
    return found


def give_role(root: Node, role: Role, is_such: Callable[[Node, str], bool]) -> None:
    """Gives `role` to the end of each such edge, unless other edges lead there too."""
    found, seen, ends = [root], {root}, []
    for is_past_one in (False, True):
        for node in found:
            for name, child in node.children.items():
                if is_past_one and child not in seen:
                    seen.add(child)
                    found.append(child)
                if is_such(node, name):
                    ends.append(child)
                elif child not in seen:
                    seen.add(child)
                    found.append(child)
        if not is_past_one:
            needed = set(found)
        if not ends:
            return
    for node in ends:
        if node not in needed:
            node.role = role


def freeze(nodes: Iterable[Node]) -> None:
    """Ends the making of a graph: from now on, changing an edge raises."""
    for node in nodes:
        edges = node.children
        node.children = MappingProxyType(edges) if edges else _NO_CHILDREN  # type: ignore[assignment]
