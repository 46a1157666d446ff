"""Gives the nodes of a file of format version 1 or 2 their roles and forms.

Those versions list edges instead: the `optional` ones, which could be on one side only,
and among them the `lenient` ones, which lead to plain state.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ckptstructs.graph import forms, torch_names
from ckptstructs.graph.nodes import DESCRIPTION, LeafNode, Node, StoredNode
from ckptstructs.graph.roles import PLAIN, Role
from ckptstructs.graph.traversal import give_role


def hand_extras_down(module: Node) -> None:
    extras = module.children.get(torch_names.EXTRAS)
    if not (isinstance(extras, StoredNode) and extras.describe and extras.split):
        return
    owned: dict[Node, list[list[Any]]] = {}
    for key, description in extras.split.members.items():
        owner, names = _unwrapped(module), key.split(".")
        while len(names) > 1:
            if child := _submodule(owner, names[0]):
                owner = child
            elif names[0] not in (torch_names.COMPILED, torch_names.CHECKPOINTED):
                break
            del names[0]
        owned.setdefault(owner, []).append([".".join(names), description])
    del module.children[torch_names.EXTRAS]
    for owner, items in owned.items():
        part = owner.children[torch_names.EXTRAS] = StoredNode(extras.keys, None)
        part.describe = partial(dict, type="dict", items=items)
        part.role, part.specs = Role.OBJECT, extras.specs


def _submodule(module: Node, name: str) -> Node | None:
    child = module.children.get(name)
    return None if child is None or isinstance(child, LeafNode) else _unwrapped(child)


def _unwrapped(module: Node) -> Node:
    return (
        _submodule(module, torch_names.COMPILED)
        or _submodule(module, torch_names.CHECKPOINTED)
        or module
    )


_Edges = dict[Node, list[str]]
# The types in which a Python number or text was stored.
_OF_PYTHON = ("bool", "int64", "float64", "string")
# How the description starts of what only an object's own methods gave.
_OF_AN_OBJECT = re.compile(
    rb'\{"type":"(\w*[dD]ict|Counter|tuple|\w*set|deque|record)"'
)


def upgrade(
    notes: dict[str, Any], nodes: Sequence[Node], read_text: Callable[[str], bytes]
) -> None:
    optional, lenient = (
        {nodes[int(number)]: edges for number, edges in notes.get(name, {}).items()}
        for name in ("optional", "lenient")
    )
    plain = {(node, name) for node, names in lenient.items() for name in names}
    others = {
        (node, name) for node, names in optional.items() for name in names
    } - plain
    give_role(nodes[0], Role.BOOKKEEPING, lambda *edge: edge in others)
    if notes["version"] < 2 or "origin" in notes:
        return
    for node, name in plain | others:
        if isinstance(leaf := node.children.get(name), StoredNode):
            text = (
                read_text(leaf.keys[DESCRIPTION]) if DESCRIPTION in leaf.keys else b""
            )
            if (node, name) in plain:
                leaf.role = _role_of(leaf, text)
            elif text in (b"null", b"[]"):
                leaf.role = Role.PLACEHOLDER
    _mark_structures(nodes, optional)
    for node in nodes:
        hand_extras_down(node)


def _role_of(leaf: StoredNode, description: bytes) -> Role:
    if leaf.spec:
        is_number = not leaf.spec.shape and leaf.spec.dtype.name in _OF_PYTHON
        return Role.VALUE if is_number else Role.ARRAY
    if _OF_AN_OBJECT.match(description):
        return Role.OBJECT
    return Role.ARRAY if re.search(rb'"shape":\[\d', description) else Role.VALUE


def _mark_structures(nodes: Sequence[Node], optional: _Edges) -> None:
    """Takes each node that holds nothing but plain state for a structure."""
    for node in reversed(nodes):  # A child comes after its first parent.
        if type(node) is not Node or node.role is not Role.WEIGHT:
            continue
        if all(
            child.form or child.role in PLAIN or child.role is Role.OBJECT
            for child in node.children.values()
        ):
            node.form = forms.UNTYPED
            for name in optional.get(node, ()):
                # It was skipped, or could not be saved.
                if not isinstance(node.children.get(name), StoredNode):
                    absent = node.children.setdefault(name, Node())
                    absent.form = absent.form if absent.children else forms.SKIPPED
