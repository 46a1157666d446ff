"""The tensors of any TensorFlow checkpoint, by path, without the model's code."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

from ckptstructs.formats.bundle import decode
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.bundle.saved import Saved, settle_paths
from ckptstructs.graph import nodes as graph
from ckptstructs.graph import paths
from ckptstructs.graph.nodes import Node


class Tensor(NamedTuple):
    path: str
    key: str
    shape: tuple[int, ...]
    dtype: Any
    size: int
    # Like the path, but the same in two runs whose made-up layer names differ.
    identity: Hashable


def root_of(reader: Reader) -> Saved:
    """The object graph or, for a name-based checkpoint, the tree of its names."""
    if not decode.is_name_based(reader):
        return decode.Decoded(reader).root
    root = Saved()
    for key in sorted(reader.shapes):
        node = root
        for name in key.split("/"):
            node = node.children.setdefault(name, Saved())
        node.is_tensor, node.keys = True, {"": key}
    settle_paths(root)
    return root


def tensors_in(reader: Reader) -> list[Tensor]:
    """In the model's own order, and then any that its object graph does not reach."""
    root = root_of(reader)
    named: dict[str, tuple[str, Hashable]] = {}
    for node, identity in _in_order(root):
        for suffix, key in node.keys.items() if node.is_tensor else ():
            named[key] = (node.path + paths.escape(suffix), (identity, suffix))
    for key in sorted(reader.shapes.keys() - named.keys()):
        if not is_description(key):
            named[key] = (paths.of_key(key), key)
    return [
        Tensor(
            path,
            key,
            tuple(reader.shapes[key]),
            reader.dtypes[key],
            reader.size(key),
            identity,
        )
        for key, (path, identity) in named.items()
    ]


def is_description(key: str) -> bool:
    """Whether the key holds text about the checkpoint, rather than a model's state."""
    return key.startswith(("_CHECKPOINTABLE_", "_CKPTSTRUCTS_")) or key.endswith(
        "/OBJECT_CONFIG_JSON"
    )


def _in_order(root: Saved) -> list[tuple[Saved, Hashable]]:
    identities: dict[Node, tuple[str, ...]] = {}
    pending: list[tuple[Node, tuple[str, ...]]] = [(root, ())]
    while pending:
        node, identities[node] = pending.pop()
        names = _numbers_for_made_up_names(node)
        pending += [
            (child, (*identities[node], names.get(child, name)))
            for name, child in reversed(node.children.items())
            if child.parent is node and child.name == name
        ]
    for node in list(identities):
        slots = sorted((node.slots or {}).items(), key=lambda item: item[0][0])
        for (name, variable), slot in slots:
            identities[slot] = (*identities[node], name, *identities.get(variable, ()))
    return cast(list[tuple[Saved, Hashable]], list(identities.items()))


def _numbers_for_made_up_names(model: Node) -> dict[Node, str]:
    """Counts like with like: which layers keep a seed, or have a name, varies by writer."""
    counts: Counter[tuple[bool, bool]] = Counter()
    names = {}
    for layer in (model.stack or {}).values():
        is_made_up = not layer.label or not layer.label.name or layer.label.family
        if is_made_up and any(node.is_tensor for node in graph.reach(layer)):
            sort = (layer.stack is None, graph.holds_required_state(layer))
            counts[sort] += 1
            names[layer] = f"\0{sort}{counts[sort]}"
    return names
