"""Safetensors, and dicts of arrays: by path."""

from ckptstructs.graph import lookup, paths
from ckptstructs.graph.nodes import LayerNode, Node, StackNode
from ckptstructs.matching.foreign import lineups
from ckptstructs.matching.foreign.base import ForeignMatch


class _ByName(ForeignMatch):
    has_order = False

    def _pair_children(self, ours: Node, theirs: Node) -> None:
        self._pair_by_name(ours, theirs.children)

    def _pair_by_name(self, ours: Node, others: dict[str, Node]) -> None:
        for name, other in others.items():
            child = ours.children.get(name) or lookup.find(ours, paths.escape(name))
            if child and child is not ours:
                self._pair_unless_renamed(child, other)


class OwnPathsMatch(_ByName):
    def _goes_by_order(self, model: StackNode) -> bool:
        return False


class PathsMatch(_ByName):
    def _pair_children(self, ours: Node, theirs: Node) -> None:
        others = dict(theirs.children)
        if isinstance(ours, StackNode):
            self._pair_renumbered(ours, others)
        self._pair_by_name(ours, others)
        for name, child in ours.children.items():
            # The file's dots were taken to part its paths, but a key may have one.
            other = "." in name and lookup.find(
                theirs, paths.escape(name).replace(".", "/")
            )
            if other and name not in others:
                self._pair_unless_renamed(child, other)

    def _pair_renumbered(self, ours: StackNode, others: dict[str, Node]) -> None:
        """Takes out of `others` the made-up names, unless the model has just the same."""
        sides = (ours.stack.values(), others.values())
        live, saved = (
            [n for n in side if isinstance(n, LayerNode) and n.label.family]
            for side in sides
        )
        saved.sort(key=lambda layer: layer.label.number)
        found = []
        for mine, theirs in lineups.groups(live, saved, lambda n: n.label.family):
            if {n.label.name for n in mine} != {n.label.name for n in theirs}:
                for layer in theirs:
                    others.pop(layer.label.name or "", None)
                free = self._free(mine), self._free(theirs)
                found.append(lineups.pair(*free, self.skipped, is_exact=False))
        self._accept(ours, lineups.joined(found))
