"""The walk's step over a Keras layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckptstructs.adapters import accounting, anatomy
from ckptstructs.adapters.keras import calls, hooks, labelling, layers
from ckptstructs.adapters.kinds import Kind, kind_of
from ckptstructs.graph.nodes import LayerNode, Node, StackNode, VariableNode
from ckptstructs.graph.traversal import reach

if TYPE_CHECKING:
    from ckptstructs.adapters.walk import Walk

_STATES = {"states", "_states"}


def node_for(layer: Any) -> LayerNode:
    return StackNode() if layers.traits(type(layer)).is_stack else LayerNode()


def visit_layer(walk: Walk, node: LayerNode, layer: Any) -> None:
    traits = layers.traits(type(layer))
    node.is_built, node.is_model = bool(layer.built), traits.is_model
    if traits.is_model:
        layers.sync_state(layer)
    if traits.wraps_torch:
        _visit_wrapped_module(walk, node, layer)
        return
    parts = layers.named_parts(layer)
    if isinstance(node, StackNode):
        stack = _stack(walk, node, layer, {name: id(part) for name, part in parts})
        walk.attach_all(node, parts)
        node.stack_layers(stack)
    else:
        walk.attach_all(node, parts)
    if not traits.is_stock:
        add_hooks(walk, node, layer)
    if traits.is_model:
        node.excuse("optimizer", "loss")
    elif traits.is_built_in:
        # Which layers keep these differs from one Keras to the next.
        for name, part in parts:
            if name in _STATES or kind_of(part) is Kind.SEED_GENERATOR:
                node.excuse(name)


def add_hooks(walk: Walk, node: Node, owner: Any) -> None:
    for name, state in hooks.states_of(owner).items():
        name = accounting.free_name(node.children, name)
        walk.attach(node, name, state)
        node.excuse(name, with_warning=state.adds_something())


def tie_up_layers(walk: Walk) -> None:
    """What can be told only once every variable has its node."""
    for node in walk.of_kind(Kind.LAYER):
        for name in node.optional & _STATES:
            for inner in reach(node.children[name]):
                if isinstance(inner, VariableNode):
                    inner.is_per_batch = True
    for node, numbered in walk.by_position.items():
        for variable in layers.own_variables(walk.objects[node]):
            walk.prefer(variable)
            if found := walk.node_of(variable):
                numbered[
                    accounting.free_name(numbered, accounting.name_stem(variable))
                ] = found
        # Released programs had to skip `own_variables` to save a module with buffers.
        node.aliases = {**numbered, hooks.OWN_VARIABLES: Node()}
    for container in walk.objects_of(Kind.CONTAINER):
        for wrapper in container._sublayers():
            if layers.traits(type(wrapper)).wraps_torch:
                for variable in layers.own_variables(wrapper):
                    walk.prefer(variable)


def _stack(
    walk: Walk, node: StackNode, model: Any, attributes: dict[str, int]
) -> dict[str, LayerNode]:
    stack: dict[str, LayerNode] = {}
    with_weights = 0
    for index, layer in enumerate(model.layers):
        edge = f"layer-{index}"
        if layers.has_weights(layer):
            edge = f"layer_with_weights-{with_weights}"
            with_weights += 1
        is_free = attributes.get(layer.name, id(layer)) == id(layer)
        inner = walk.reach(layer, node, layer.name if is_free else edge)
        if type(inner) is Node:
            inner.__class__ = LayerNode  # Keras 2 stacks metrics too.
        if isinstance(inner, LayerNode):
            stack[edge], inner.label = inner, labelling.of_layer(layer)
    node.is_sequential = layers.is_sequential(model)
    node.wiring = calls.of(model, {id(walk.objects[n]): n for n in stack.values()})
    return stack


def _visit_wrapped_module(walk: Walk, node: LayerNode, wrapper: Any) -> None:
    """Gives a wrapper's node the parts of its torch module.

    Keras wraps a module when it is assigned. Paths leave the wrapper out, as the user did.
    """
    walk.by_position[node] = {}
    parts = dict(anatomy.parts(wrapper.module))
    others = [part for part in anatomy.parts(wrapper) if part[0] != "module"]
    walk.attach_all(
        node, [*parts.items(), *(part for part in others if part[0] not in parts)]
    )
    walk.add_extra_state(node, wrapper.module)
    add_hooks(walk, node, wrapper)
