"""From a path that a user gives to its node."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence

from ckptstructs.errors import ArgumentError
from ckptstructs.graph import forms, paths, torch_names
from ckptstructs.graph.nodes import LeafNode, Node, OptimizerNode, StackNode, StoredNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import reachable

# A path, or a pattern that matches whole paths.
Selector = str | re.Pattern[str]


def find(root: Node, path: str, *, disk_names: bool = False) -> Node | None:
    """The node at `path`. `disk_names` also accepts `layer_with_weights-N`."""
    node = root
    for name in paths.split(path):
        child = node.members.get(name)
        if child is None and disk_names and isinstance(node, StackNode):
            child = node.stack.get(name)
        if child is None and name:  # A stray slash is no key, unless it is one.
            # `backbone` is often a property, and `_backbone` what holds the layer.
            child = node.children.get(f"_{name}")
            if not child:
                slots = node.slots_by_path if isinstance(node, OptimizerNode) else {}
                return slots.get(path)
        node = child or node
    return node


def find_dotted(root: Node, key: str) -> Node | None:
    """The node that a key of a torch `state_dict` means, with or without wrappers."""
    node = root
    for name in key.split("."):
        child = node.members.get(name)
        if child is None and name not in torch_names.WRAPPERS:
            return None
        node = child or node
    return node if isinstance(node, LeafNode) else None


def as_selectors(
    skip: Selector | Iterable[Selector] | None, argument: str = "skip"
) -> list[Selector]:
    listed = [skip] if isinstance(skip, str | re.Pattern) else list(skip or ())
    check_paths(
        [s.pattern if isinstance(s, re.Pattern) else s for s in listed], argument
    )
    return listed


def check_paths(given: Iterable[object], argument: str) -> None:
    for path in given:
        if not isinstance(path, str):
            raise TypeError(f"{argument} takes paths like 'heads/depth', not {path!r}.")


def expand(
    skip: Sequence[Selector],
    *roots: Node,
    must_match: bool = True,
    argument: str = "skip",
) -> list[str]:
    """Puts the paths that a pattern matches under any of `roots` in its place."""
    found = [selector for selector in skip if isinstance(selector, str)]
    if patterns := [selector for selector in skip if isinstance(selector, re.Pattern)]:
        known = dict.fromkeys(path for root in roots for path in _all_paths(root))
        for pattern in patterns:
            matching = list(filter(pattern.fullmatch, known))
            if must_match and not matching:
                example = paths.quoted(max(known, key=len, default=""))
                raise ArgumentError(
                    f"{argument} has {pattern!r}, which matches no path. It must match the "
                    f"whole of one, such as {example}."
                )
            found += matching
    return found


def skipped(
    root: Node, skip: Sequence[Selector], where: str, argument: str = "skip"
) -> set[Node]:
    """The nodes that `skip` names. `where` is what to call the root in an error."""
    found = set()
    for path in expand(skip, root, argument=argument):
        if (node := find(root, path)) is None:
            raise no_such_path(argument, path, where, root)
        found.add(node)
    return found


def _all_paths(root: Node) -> Iterator[str]:
    """Lists the paths under a root.

    A shared node has one for each edge that leads to it.
    """
    for node in with_members_of_dicts(root):
        above = "" if node is root else f"{node.path}/"
        members = node.members if is_folded_dict(node) else node.children
        yield from (above + paths.escape(name) for name in members)
        if isinstance(node, OptimizerNode):
            yield from node.slots_by_path


def with_members_of_dicts(root: Node) -> list[Node]:
    """All nodes, and those in folded dicts. A folded list may have millions of members."""
    nodes = reachable(root)
    for node in nodes:
        nodes += node.members.values() if is_folded_dict(node) else ()
    return nodes


def is_folded_dict(node: Node) -> bool:
    if node.role is not Role.VALUE:
        return False
    form = (
        node.describe() if isinstance(node, StoredNode) and node.describe else node.form
    )
    return (
        isinstance(form, dict)
        and str(form.get("type")) in forms.DICTS
        and bool(node.members)
    )


def no_such_path(argument: str, path: str, where: str, *roots: Node) -> ArgumentError:
    known = {node.path for root in roots for node in reachable(root)[1:5000]}
    close = difflib.get_close_matches(path, known, n=3)
    tops = sorted({paths.escape(name) for root in roots for name in root.children})
    advice = f"Did you mean {' or '.join(map(paths.quoted, close))}?"
    return ArgumentError(
        f"{argument} names {paths.quoted(path)}, which is not in {where}. "
        + (advice if close else f"Paths there start with: {', '.join(tops[:12])}.")
    )
