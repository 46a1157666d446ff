"""What a `rename` function means: it is asked for the new path of each tensor in the file.

A made-up name that it leaves as it is, like `dense_3`, says nothing of which layer is meant.
So such a layer is paired as any other, and the rest of the path is followed from there.
"""

from collections.abc import Callable

from ckptstructs.graph import lookup, paths
from ckptstructs.graph.nodes import (
    DataNode,
    LayerNode,
    LeafNode,
    Node,
    OptimizerNode,
    StackNode,
)
from ckptstructs.graph.traversal import ancestors, leaves_among


class ByFunction:
    """Calls `bind` with each saved node that has moved, and its live one or None.

    Attributes:
        waiting: For each saved layer that is still to be paired, its tensors and the
            names that lead to their places from its partner.
    """

    def __init__(self, bind: Callable[[Node | None, Node], None]) -> None:
        self._bind = bind
        self.waiting: dict[Node, list[tuple[Node, list[str]]]] = {}
        self._moved: dict[Node, Node] = {}  # Where each saved model has gone.

    def start(
        self, live: Node, saved: Node, rename: Callable[[str], str | None]
    ) -> None:
        nodes = lookup.with_members_of_dicts(saved)
        # A slot follows its variable.
        slots = {
            s for n in nodes if isinstance(n, OptimizerNode) for s in n.variable_of
        }
        staying = []
        for tensor in leaves_among(
            node
            for node in nodes
            if node not in slots and not lookup.is_folded_dict(node)
        ):
            path = rename(tensor.path)
            if path is None or path == tensor.path:
                staying.append(tensor)
            else:
                lookup.check_paths([path], "The result of rename")
                self._follow(live, saved, tensor, paths.split(path))
        for tensor in staying if self._moved else ():
            if not self._moved.keys().isdisjoint(_way(saved, tensor)):
                self._bind(lookup.find(live, tensor.path), tensor)

    def go_on(self, ours: Node, theirs: Node) -> None:
        for tensor, names in self.waiting.pop(theirs):
            if names != [node.name for node in _way(theirs, tensor)]:
                self._follow(ours, theirs, tensor, names)

    def _follow(self, ours: Node, theirs: Node, tensor: Node, names: list[str]) -> None:
        """Pairs the nodes on the way to a renamed tensor.

        `names` lead from `ours` to the place of a tensor that lies under `theirs`.
        """
        for layer in _way(theirs, tensor):
            if _has_made_up_name(layer) and layer.name in names and layer.parent:
                at, old = names.index(layer.name), layer.parent
                new = _find(ours, names[:at])
                is_unmoved = names[:at] == [node.name for node in _way(theirs, old)]
                if isinstance(new, StackNode) and (
                    is_unmoved or self._moved.setdefault(old, new) is new
                ):
                    if not is_unmoved:
                        self._bind(new, old)
                    self.waiting.setdefault(layer, []).append((tensor, names[at + 1 :]))
                    return
        found = _find(ours, names)
        for count, above in enumerate(ancestors(tensor) if found is None else (), 1):
            # A structure that lacks it may be one that takes the file's keys.
            if (
                names[-count:] != [n.name for n in _way(above, tensor)]
                or not above.depth
            ):
                break
            if isinstance(taker := _find(ours, names[:-count]), DataNode):
                if taker.resizes or isinstance(taker, LeafNode):
                    return self._bind(taker, above)
                break
        self._bind(found, tensor)
        if found and isinstance(found.parent, OptimizerNode) and tensor.parent:
            self._bind(found.parent, tensor.parent)


def _has_made_up_name(node: Node) -> bool:
    return isinstance(node, LayerNode) and bool(node.stack_edge and node.label.family)


def _find(node: Node, names: list[str]) -> Node | None:
    return lookup.find(node, "/".join(map(paths.escape, names)))


def _way(top: Node, node: Node) -> list[Node]:
    """The nodes below `top`, down to `node`."""
    way = []
    while node is not top and node.parent:
        way.append(node)
        node = node.parent
    return way[::-1]
