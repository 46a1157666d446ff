"""Makes nodes from names."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.weights_file import Described
from ckptstructs.graph import keras_names, labels
from ckptstructs.graph.dtypes import Spec
from ckptstructs.graph.labels import Label
from ckptstructs.graph.nodes import LayerNode, Node, StackNode, StoredNode, check_depth


def families_of(layer_classes: Collection[str]) -> set[str]:
    """The classes of layers that a made-up name may come from."""
    known = (*layer_classes, *keras_names.LAYERS_WITH_STATE, "input", "InputLayer")
    return set(map(labels.family_of, known))


def label(name: str, families: Collection[str]) -> Label:
    found = labels.of_name(name, families)
    # Keras 3 forbids slashes in names, and its own applications put underscores there.
    return found._replace(aliases=frozenset({name.replace("/", "_")} - {name}))


def stored(key: str, tensors: Mapping[str, Spec]) -> StoredNode:
    return StoredNode({"": key}, tensors[key])


def insert(
    root: Node, names: Sequence[str], leaf: Node, families: Collection[str]
) -> None:
    """Puts `leaf` under `root`. What lies between them is taken for layers."""
    check_depth(len(names), names[0])
    for name in names[:-1]:
        if name not in root.children:
            inner = root.children[name] = LayerNode()
            inner.label = label(name, families)
        root = root.children[name]
    if earlier := root.children.get(names[-1]):
        leaf.children = earlier.children
    root.children[names[-1]] = leaf


def of_keys(
    file: Described,
    keys: Iterable[str],
    layer_classes: Collection[str],
    split: Callable[[str], list[str]] = re.compile(r"[/.]").split,
) -> LayerNode:
    """The graph of a file whose keys are paths. Each tensor keeps its key as its full name."""
    root, families = LayerNode(), families_of(layer_classes)
    seen: dict[tuple[str, ...], str] = {}
    for key in keys:
        if (other := seen.setdefault(tuple(names := split(key)), key)) != key:
            raise CheckpointError(
                f"{file.name} has both {other!r} and {key!r}, which are one path."
            )
        insert(root, names, StoredNode({"": key}, file.tensors[key], key), families)
    return root


def stack(model: StackNode, layers: Iterable[LayerNode]) -> None:
    model.stack_layers({f"layer-{index}": layer for index, layer in enumerate(layers)})
