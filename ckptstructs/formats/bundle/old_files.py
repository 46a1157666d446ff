"""Recasts a graph that TensorFlow itself wrote, in the terms of our own files."""

import os
from collections import Counter
from typing import cast

from ckptstructs.formats.bundle.saved import STACK_EDGE, Saved, pop_stack, settle_paths
from ckptstructs.frameworks.keras import layers, optimizers
from ckptstructs.graph import labels
from ckptstructs.graph.nodes import Node, reach, required_tensors

# What differs between the generations of Keras. The optimizers' names are in
# `frameworks.optimizers`, because live legacy optimizers have them too.

# A layer's edge in an old file, and what Keras 3 calls it, where the old is not found.
RENAMED = {
    "depthwise_kernel": "kernel",
    "summary": "bin_boundaries",
}
# Edges that need no counterpart: of any node, and of one that has `keras_api`.
_BOOKKEEPING = {
    "keras_api",
    "save_counter",
    "_random_generator",
    *layers.LOOKUP_SCRATCH,
}
_EXPORT_INDEXES = {"variables", "trainable_variables", "non_trainable_variables"}
_METRIC_EDGES = {
    *("total", "count", "accumulator", "total_cm"),
    *("true_positives", "true_negatives", "false_positives", "false_negatives"),
}
# The optimizers whose state means the same in Keras 3, and those of Keras 2 besides.
RESUMABLE = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
_OTHER_OPTIMIZERS = ("Adadelta", "Adafactor", "Adamax", "Ftrl", "Lamb", "Lion", "Nadam")


def modernise(root: Saved, families: set[str]) -> None:
    """`families` holds the stems of the layer names that Keras makes up."""
    if root.children.get("root") is root:
        del root.children["root"]
    settle_paths(root)  # Refuses a graph that is too deep, before any real work.
    # Twice, since a Sequential's layers are those of the Functional model inside it.
    for node in reach(root) * 2:
        _number_keras_3_layers(node)
    nodes = cast(list[Saved], reach(root))
    for node in nodes:
        _mark_optional(node)
    found = [node for node in nodes if _is_optimizer(node)]
    if found:
        variables = _variables_by_name(root, found)
        for node in found:
            _modernise_optimizer(node, variables)
    stacks = [node for node in nodes if any(map(STACK_EDGE.fullmatch, node.children))]
    for node in stacks:
        _label_layers(node, set(stacks), families)
    for node in stacks:
        node.stack_layers(pop_stack(node))


def _number_keras_3_layers(model: Node) -> None:
    """Keras 3's `tf.train.Checkpoint` reaches a model's layers by its private lists."""
    if operations := model.children.pop("_operations", None):
        model.children |= {f"layer-{n}": op for n, op in operations.children.items()}
    inner = model.children.get("_functional")
    if inner and any(map(STACK_EDGE.fullmatch, inner.children)):
        model.children |= model.children.pop("_functional").children


def _mark_optional(node: Saved) -> None:
    exported = "keras_api" in node.children
    node.optional = frozenset(
        name
        for name, child in node.children.items()
        if (name in _BOOKKEEPING and _is_bookkeeping(name, node))
        or (exported and name in _EXPORT_INDEXES)
        or _is_metric(child)
    )


def _is_bookkeeping(name: str, owner: Saved) -> bool:
    return name not in layers.LOOKUP_SCRATCH or "lookup_table" in owner.children


def _is_metric(node: Saved) -> bool:
    edges = {
        n for n, child in node.children.items() if child.is_tensor or child.children
    }
    # A lone `count` or `total` may well be the user's own.
    return (
        edges <= _METRIC_EDGES and bool(edges) and edges not in ({"count"}, {"total"})
    )


def _is_optimizer(node: Saved) -> bool:
    edges = node.children.keys()
    # A model with a step counter called `iter` has no learning rate beside it.
    return (
        node.slots is not None
        or ("iter" in edges and bool(edges & {"learning_rate", "decay"}))
        or ("_variables" in edges and bool(edges & {"_iterations", "iterations"}))
    )


def _variables_by_name(root: Saved, found: list[Saved]) -> dict[str, list[Saved]]:
    by_name: dict[str, list[Saved]] = {}
    for node in cast(list[Saved], reach(root, found)):
        if node.is_tensor:
            by_name.setdefault(node.full_name, []).append(node)
    return by_name


def _modernise_optimizer(node: Saved, variables: dict[str, list[Saved]]) -> None:
    scopes = {
        scope
        for inner in cast(list[Saved], reach(node))
        for scope in inner.full_name.split("/")[:2]
    }
    known = (*_OTHER_OPTIMIZERS, *RESUMABLE)
    node.algorithm = next((name for name in known if name in scopes), None)
    node.is_built = "iter" in node.children or "_index_dict" in node.children
    slots = {
        (optimizers.legacy_slot_name(name), variable): slot
        for (name, variable), slot in (node.slots or {}).items()
    }
    edges, node.children = node.children, {}
    for edge, child in edges.items():
        if edge in optimizers.BOOKKEEPING:
            continue
        name = optimizers.part_name(edge)
        node.children[name] = child
        for position, slot in list(child.children.items()):
            owner = _owner(slot, variables) if position.isdigit() else None
            if owner and (name, owner) not in slots:
                slots[name, owner] = child.children.pop(position)
    # Keras 3 lists its slots only here, with nothing to tie them to their variables.
    listed = edges.get("_variables")
    if listed and "_trainable_variables" in edges:
        named = set(node.children.values())
        listed.children = {n: v for n, v in listed.children.items() if v not in named}
        node.children["variables"], node.is_built = listed, bool(listed.children)
    node.slots, node.optional = slots, optimizers.HYPERPARAMETERS


def _owner(slot: Saved, variables: dict[str, list[Saved]]) -> Node | None:
    """Keras 2 lists slots in an order of its own, but names each after its variable."""
    parts = slot.full_name.split("/")
    for start in range(1, len(parts)):
        named = variables.get("/".join(parts[start:]), [])
        if fitting := [variable for variable in named if variable.shape == slot.shape]:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _label_layers(model: Saved, stacks: set[Saved], families: set[str]) -> None:
    """A layer's name survives only as a scope in the names of its variables."""
    stacked = {c for name, c in model.children.items() if STACK_EDGE.fullmatch(name)}
    scopes = {layer: scope for layer in stacked if (scope := _scope(layer))}
    if not scopes:
        return
    shared = min(
        len(_common(list(scopes.values()))), min(map(len, scopes.values())) - 1
    )
    names = {
        layer: scope[-1] if _has_own_variables(layer) else scope[shared]
        for layer, scope in scopes.items()
        if layer not in stacks
    }
    uses = Counter(names.values())
    for layer, scope in scopes.items():
        # Keras 3 allows no slash in a name, and its applications put underscores there.
        aliases = {*scope[shared:], *("_".join(scope[n:]) for n in range(len(scope)))}
        label = labels.Label(None)
        if layer in names and uses[names[layer]] == 1:
            label = labels.of_name(names[layer], families)
        is_certain = label.chosen and _has_own_variables(layer)
        layer.label = label._replace(chosen=is_certain, aliases=frozenset(aliases))


def _has_own_variables(layer: Saved) -> bool:
    return any(child.is_tensor for child in layer.children.values())


def _scope(layer: Saved) -> list[str]:
    tensors = cast(list[Saved], required_tensors(layer))
    return _common([tensor.full_name.split("/")[:-1] for tensor in tensors])


def _common(scopes: list[list[str]]) -> list[str]:
    return list(os.path.commonprefix(scopes))  # noqa: RUF071
