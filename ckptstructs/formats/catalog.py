"""The tensors of any file of weights, by path, without the model's code."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import paths
from ckptstructs.graph.dtypes import DType, Shape
from ckptstructs.graph.nodes import (
    DESCRIPTION,
    LeftOutNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
)
from ckptstructs.graph.traversal import holds_weights, leaves_among, reachable


class Tensor(NamedTuple):
    path: str
    key: str
    dtype: DType
    shape: Shape
    size: int
    # Like the path, but the same in two runs whose made-up layer names differ.
    identity: Hashable


def tensors_in(file: WeightsFile, part: Node | None = None) -> list[Tensor]:
    """Lists a file's tensors.

    In the model's own order, and then any that its object graph does not reach.

    With a `part` of the file's graph, only those under it.
    """
    named: dict[str, tuple[str, Hashable]] = {}
    for node, identity in identities(part or file.graph().root).items():
        for suffix, key in node.keys.items() if isinstance(node, StoredNode) else ():
            named[key] = (node.path + _shown(suffix), (identity, suffix))
    specs = file.tensors
    for key in () if part else sorted(specs.keys() - named.keys()):
        if not (is_description(key) or key in file.descriptions):
            named[key] = (paths.of_key(key), key)
    return [
        Tensor(
            path, key, specs[key].dtype, specs[key].shape, file.size_of(key), identity
        )
        for key, (path, identity) in named.items()
    ]


def frozen_in(file: WeightsFile) -> dict[Hashable, LeftOutNode]:
    """The weights that the file has only the checksums of, by identity."""
    found = identities(file.graph().root).items()
    return {key: node for node, key in found if isinstance(node, LeftOutNode)}


def _shown(suffix: str) -> str:
    """The path to show for a tensor. An array in nested state has a path for its key."""
    if suffix.startswith("/"):
        return paths.printable(suffix)
    return "" if suffix == DESCRIPTION else paths.escape(suffix)


def is_description(key: str) -> bool:
    """Whether the key holds text about the checkpoint, rather than a model's state."""
    return key.startswith(("_CHECKPOINTABLE_", "_CKPTSTRUCTS_")) or key.endswith(
        "/OBJECT_CONFIG_JSON"
    )


def identities(root: Node) -> dict[Node, tuple[str, ...]]:
    """For each node, what is the same in two runs whose made-up layer names differ."""
    found: dict[Node, tuple[str, ...]] = {}
    pending: list[tuple[Node, tuple[str, ...]]] = [(root, ())]
    while pending:
        node, found[node] = pending.pop()
        names = _numbers_for_made_up_names(node) if isinstance(node, StackNode) else {}
        pending += [
            (child, (*found[node], names.get(child, name)))
            for name, child in reversed(node.children.items())
            if child.parent is node and child.name == name and child not in found
        ]
    for node in [node for node in found if isinstance(node, OptimizerNode)]:
        for (name, variable), slot in sorted(node.slots.items(), key=lambda s: s[0][0]):
            found[slot] = (*found[node], name, *found.get(variable, ()))
    return found


def _numbers_for_made_up_names(model: StackNode) -> dict[Node, str]:
    """Counts like with like: which layers keep a seed, or have a name, varies by writer."""
    counts: Counter[tuple[bool, bool]] = Counter()
    names: dict[Node, str] = {}
    for layer in model.stack.values():
        is_made_up = not layer.label.name or layer.label.family
        if is_made_up and leaves_among(reachable(layer)):
            sort = (isinstance(layer, StackNode), holds_weights(layer))
            counts[sort] += 1
            names[layer] = f"\0{sort}{counts[sort]}"
    return names
