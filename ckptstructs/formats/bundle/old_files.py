"""Recasts a graph that TensorFlow itself wrote, in the terms of our own files."""

import os
from collections import Counter
from collections.abc import Collection, Iterable

from ckptstructs.formats.bundle.stack_edges import pop_stack, stacked
from ckptstructs.graph import keras_names, labels
from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
)
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import firm_leaves, give_role, reachable, settle_paths

# Edges that need no counterpart: of any node, and of one that has `keras_api`.
_BOOKKEEPING = {
    "keras_api",
    "save_counter",
    "_random_generator",
    *keras_names.LOOKUP_SCRATCH,
}
_EXPORT_INDEXES = {"variables", "trainable_variables", "non_trainable_variables"}
_METRIC_EDGES = {
    *("total", "count", "accumulator", "total_cm"),
    *("true_positives", "true_negatives", "false_positives", "false_negatives"),
}
# The optimizers of Keras 2, besides the ones that can be resumed.
_OTHER_OPTIMIZERS = ("Adadelta", "Adafactor", "Adamax", "Ftrl", "Lamb", "Lion", "Nadam")

_ByName = dict[str, list[StoredNode]]


def modernise(root: Node, layer_classes: Collection[str]) -> Node:
    """Returns the new root. Layers named after `layer_classes` were not named by hand."""
    if root.children.get("root") is root:
        del root.children["root"]
    settle_paths(root)  # Refuses a graph that is too deep, before any real work.
    # Twice, since a Sequential's layers are those of the Functional model inside it.
    for node in reachable(root) * 2:
        _number_keras_3_layers(node)
    for node in reachable(root):
        node.children |= {n: _past_loss_scaling(c) for n, c in node.children.items()}
    nodes = _with_their_types(reachable(root))
    give_role(nodes[0], Role.BOOKKEEPING, _is_bookkeeping)
    if optimizers := [node for node in nodes if isinstance(node, OptimizerNode)]:
        variables: _ByName = {}
        for variable in _stored_among(reachable(nodes[0], optimizers)):
            variables.setdefault(variable.full_name, []).append(variable)
        for optimizer in optimizers:
            _modernise_optimizer(optimizer, variables)
    classes = (*keras_names.LAYERS_WITH_STATE, *layer_classes)
    families = set(map(labels.family_of, classes))
    stacks = [node for node in nodes if isinstance(node, StackNode)]
    for model in stacks:
        _label_layers(model, families)
    for model in stacks:
        model.stack_layers(pop_stack(model))
    return nodes[0]


def _past_loss_scaling(node: Node) -> Node:
    """Until TensorFlow 2.2, that wrapper was an object of its own around the optimizer."""
    if not {"base_optimizer", "loss_scale"} <= node.children.keys():
        return node
    inner = node.children["base_optimizer"]
    inner.children["loss_scale"] = node.children["loss_scale"]
    return inner


def _stored_among(nodes: Iterable[Node]) -> list[StoredNode]:
    return [node for node in nodes if isinstance(node, StoredNode)]


def _number_keras_3_layers(model: Node) -> None:
    """Gives a Keras 3 model's layers the edges that Keras 2 gave them.

    Keras 3's `tf.train.Checkpoint` reaches a model's layers by its private lists.
    """
    if operations := model.children.pop("_operations", None):
        model.children |= {f"layer-{n}": op for n, op in operations.children.items()}
    inner = model.children.get("_functional")
    if inner and stacked(inner):
        model.children |= model.children.pop("_functional").children


def _with_their_types(nodes: list[Node]) -> list[Node]:
    """Replaces each plain node whose edges show what it is, and the edges to it."""
    plain = [node for node in nodes if type(node) is Node]
    stacks = {node: layers for node in plain if (layers := stacked(node))}
    types: dict[Node, type[Node]] = {
        **{layer: LayerNode for edges in stacks.values() for layer in edges.values()},
        **dict.fromkeys(stacks, StackNode),
        **dict.fromkeys(filter(_is_optimizer, plain), OptimizerNode),
    }
    typed = {node: cls(node.children) for node, cls in types.items()}
    nodes = [typed.get(node, node) for node in nodes]
    for node in nodes:
        node.children = {name: typed.get(c, c) for name, c in node.children.items()}
    return nodes


def _is_bookkeeping(owner: Node, name: str) -> bool:
    is_users = (
        name in keras_names.LOOKUP_SCRATCH and "lookup_table" not in owner.children
    )
    return (
        (name in _BOOKKEEPING and not is_users)
        or (name in _EXPORT_INDEXES and "keras_api" in owner.children)
        or is_metric(owner.children[name])
    )


def is_metric(node: Node) -> bool:
    edges = {
        name
        for name, child in node.children.items()
        if isinstance(child, StoredNode) or child.children
    }
    # A lone `count` or `total` may well be the user's own.
    return (
        edges <= _METRIC_EDGES and bool(edges) and edges not in ({"count"}, {"total"})
    )


def _is_optimizer(node: Node) -> bool:
    """Whether a node looks like an optimizer.

    It is asked only of one without slots. A model that counts steps in `iter` has no learning rate.
    """
    edges = node.children.keys()
    return ("iter" in edges and bool(edges & {"learning_rate", "decay"})) or (
        "_variables" in edges and bool(edges & {"_iterations", "iterations"})
    )


def _modernise_optimizer(node: OptimizerNode, variables: _ByName) -> None:
    scopes = {
        scope
        for inner in _stored_among(reachable(node))
        for scope in inner.full_name.split("/")[:2]
    }
    known = (*_OTHER_OPTIMIZERS, *keras_names.RESUMABLE)
    node.algorithm = next((name for name in known if name in scopes), None)
    node.is_built = "iter" in node.children or "_index_dict" in node.children
    slots = {
        (keras_names.legacy_slot(name), variable): slot
        for (name, variable), slot in node.slots.items()
    }
    edges, node.children = node.children, {}
    for edge, child in edges.items():
        if edge in keras_names.OPTIMIZER_BOOKKEEPING:
            continue
        name = keras_names.optimizer_part(edge)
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
    node.slots = slots
    for name in keras_names.HYPERPARAMETERS & node.children.keys():
        node.children[name].role = Role.BOOKKEEPING


def _owner(slot: Node, variables: _ByName) -> Node | None:
    """Finds the variable that a slot is for.

    Keras 2 lists slots in an order of its own, but names each after its variable.
    """
    if not isinstance(slot, StoredNode):
        return None
    parts = slot.full_name.split("/")
    for start in range(1, len(parts)):
        named = variables.get("/".join(parts[start:]), [])
        if fitting := [variable for variable in named if variable.shape == slot.shape]:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _label_layers(model: StackNode, families: set[str]) -> None:
    """Gives stacked layers their names.

    A layer's name survives only as a scope in the names of its variables.
    """
    scopes = {
        layer: scope
        for layer in stacked(model).values()
        if isinstance(layer, LayerNode) and (scope := _scope(layer))
    }
    if not scopes:
        return
    shared = min(
        len(_common(list(scopes.values()))), min(map(len, scopes.values())) - 1
    )
    names = {
        layer: scope[-1] if _has_own_variables(layer) else scope[shared]
        for layer, scope in scopes.items()
        if not isinstance(layer, StackNode)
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


def _has_own_variables(layer: Node) -> bool:
    return bool(_stored_among(layer.children.values()))


def _scope(layer: Node) -> list[str]:
    tensors = _stored_among(firm_leaves(layer))
    return _common([tensor.full_name.split("/")[:-1] for tensor in tensors])


def _common(scopes: list[list[str]]) -> list[str]:
    return list(os.path.commonprefix(scopes))  # noqa: RUF071
