"""Gives each torch module in a file of format version 2 its own extra state.

That version has all of it at the outermost module, under the dotted keys of its `state_dict`.
"""

from functools import partial
from typing import Any

from ckptstructs.graph import torch_names
from ckptstructs.graph.nodes import LeafNode, Node, StoredNode
from ckptstructs.graph.roles import Role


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
