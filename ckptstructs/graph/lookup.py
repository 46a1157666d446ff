"""From a path that a user gives to its node."""

import difflib
from collections.abc import Iterable

from ckptstructs.errors import ArgumentError
from ckptstructs.graph import paths
from ckptstructs.graph.nodes import Node, OptimizerNode, StackNode
from ckptstructs.graph.traversal import reach


def find(root: Node, path: str, *, disk_names: bool = False) -> Node | None:
    """The node at `path`. `disk_names` also accepts `layer_with_weights-N`."""
    node = root
    for name in paths.split(path):
        child = node.children.get(name)
        if child is None and disk_names and isinstance(node, StackNode):
            child = node.stack.get(name)
        if child is None and name:  # A stray slash is no key, unless it is one.
            slots = node.slots.values() if isinstance(node, OptimizerNode) else ()
            return next((slot for slot in slots if slot.path == path), None)
        node = child or node
    return node


def as_paths(argument: str | Iterable[str] | None, name: str) -> list[str]:
    listed = [argument] if isinstance(argument, str) else list(argument or ())
    for path in listed:
        if not isinstance(path, str):
            raise TypeError(f"{name} takes paths like 'heads/depth', not {path!r}.")
    return listed


def no_such_path(argument: str, path: str, where: str, *roots: Node) -> ArgumentError:
    known = {node.path for root in roots for node in reach(root)[1:5000]}
    close = difflib.get_close_matches(path, known, n=3)
    tops = sorted({paths.escape(name) for root in roots for name in root.children})
    advice = f"Did you mean {' or '.join(map(paths.quoted, close))}?"
    return ArgumentError(
        f"{argument} names {paths.quoted(path)}, which is not in {where}. "
        + (advice if close else f"Paths there start with: {', '.join(tops[:12])}.")
    )
