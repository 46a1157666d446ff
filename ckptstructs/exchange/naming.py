"""The names that tensors get in safetensors: torch's for what came from it, else our paths."""

import re
from collections.abc import Collection, Iterator

from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import paths, torch_names
from ckptstructs.graph.nodes import MAX_DEPTH, Node, StoredNode
from ckptstructs.graph.schemes import Scheme


def foreign_names(graph: FileGraph, nodes: Collection[Node]) -> dict[str, list[str]]:
    """By key, the names that another library knows a tensor by. Tied weights have several."""
    found: dict[str, list[str]] = {}
    if graph.scheme is Scheme.PATHS:
        for node in nodes:
            if isinstance(node, StoredNode) and "" in node.keys and node.full_name:
                # Under `subtree`, just its last few parts count.
                parts = re.split(r"([/.])", node.full_name)
                count = len(re.split(r"[/.]", "/".join(paths.split(node.path))))
                found[node.keys[""]] = ["".join(parts[1 - 2 * count :])]
    elif any(map(_is_a_module, nodes)):
        for name, key in _in_modules(graph.root, set(nodes), (), ()):
            found.setdefault(key, []).append(name)
    return found


def _is_a_module(node: Node) -> bool:
    return "metadata" in node.facts


def _in_modules(
    node: Node, kept: set[Node], names: tuple[str, ...], above: tuple[Node, ...]
) -> Iterator[tuple[str, str]]:
    """Each way to a tensor of a torch module that leads through nothing of Keras."""
    if node not in kept or node in above or len(above) > MAX_DEPTH:
        return
    is_in_a_module = any(map(_is_a_module, above))
    if isinstance(node, StoredNode):
        if is_in_a_module and "" in node.keys:
            yield ".".join(names), node.keys[""]
        elif is_in_a_module and names[-1] == torch_names.EXTRAS:
            for name, member in node.members.items():
                if isinstance(member, StoredNode) and member.spec:
                    yield ".".join([*names[:-1], name]), member.keys[""]
    elif _is_a_module(node) or node.form or is_in_a_module:
        for name, child in node.children.items():
            # A plain list in a module may be a second way to what it has registered.
            is_registered = _is_a_module(child) or isinstance(child, StoredNode)
            if (is_registered and _is_a_module(node)) or child.parent is node:
                yield from _in_modules(child, kept, (*names, name), (*above, node))
