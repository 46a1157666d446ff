"""Adds to a walk's nodes what Keras's own files go by: classes, names and positions."""

from collections.abc import Iterator
from typing import Any

from ckptstructs.adapters.keras import hooks, layers, wiring
from ckptstructs.adapters.keras.layer_nodes import CONTAINERS, LAYERS, METRICS, SEEDS
from ckptstructs.adapters.keras.stored_hooks import StoredByHooks
from ckptstructs.adapters.python.structures import DICTS, SEQUENCES
from ckptstructs.graph import labels, lookup
from ckptstructs.graph.keras_names import common_settings
from ckptstructs.graph.nodes import (
    Call,
    DataNode,
    LayerNode,
    Node,
    StackNode,
    StateNode,
    VariableNode,
)
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import HOOKS, Scheme
from ckptstructs.live.walk import Walk

_NAMED = (LAYERS, CONTAINERS, METRICS)
_STRUCTURES = (SEQUENCES, DICTS)


class _ListedDataNode(DataNode, LayerNode):
    """A plain structure, which such a file takes for a layer."""


def describe(live: Walk, scheme: Scheme) -> None:
    for node in live.nodes:
        if type(node) is Node and live.handler(node) is not SEEDS:
            node.__class__ = LayerNode
        elif type(node) is DataNode:
            node.__class__ = _ListedDataNode
    listed = [node for node in live.nodes if isinstance(node, LayerNode)]
    for node in listed:
        _describe_one(live, node, scheme)
    owned = {variable for node in listed for variable in node.stored_as.values()}
    for node in listed if scheme is not Scheme.KERAS_3 else ():
        loose = {
            name: child
            for name, child in node.children.items()
            if isinstance(child, VariableNode) and child not in owned
        }
        node.stored_as = {**node.stored_as, **{f".{n}": v for n, v in loose.items()}}
    if scheme is Scheme.KERAS_2:
        _note_flat_order(live)


def _note_flat_order(live: Walk) -> None:
    """Notes each weight's position in a Keras 2 file, which lists the frozen ones last."""
    tops = [n for n in live.of(LAYERS) if isinstance(n, LayerNode) and n.is_model][:1]
    for layer in (layer for top in tops for layer in top.sublayers):
        value = live.objects[layer]
        if live.handler(layer) in (LAYERS, CONTAINERS) and layers.has_weights(value):
            weights = [*value.trainable_weights, *value.non_trainable_weights]
            for position, node in enumerate(filter(None, map(live.node_of, weights))):
                node.facts = {"position": position, **node.facts}


def _describe_one(live: Walk, node: LayerNode, scheme: Scheme) -> None:
    value, handler = live.objects[node], live.handler(node)
    node.is_live = True
    if handler in _NAMED:
        node.label = wiring.of_layer(value)
        node.family = labels.family_of(type(value).__name__)
    elif handler in _STRUCTURES and scheme is Scheme.KERAS_3:
        node.family = "container"
    is_ours = handler is CONTAINERS
    node.is_keyed = handler is DICTS or (is_ours and hasattr(value, "keys"))
    node.is_ordered = (
        handler is SEQUENCES
        or isinstance(node, StackNode)
        or (is_ours and not node.is_keyed)
        or (handler is LAYERS and layers.is_stock(value))
    )
    node.sublayers = _sublayers(live, node)
    if handler is LAYERS:
        layout = getattr(value, "data_format", None)
        node.facts = {**node.facts, "trainable": value.trainable, "data_format": layout}
    if handler in (LAYERS, METRICS) and scheme is Scheme.KERAS_3:
        _note_what_is_stored(live, node, value)
    elif handler is LAYERS:
        own = filter(None, map(live.node_of, layers.own_variables(value)))
        node.stored_as = {str(position): found for position, found in enumerate(own)}
    if isinstance(node, StackNode):
        node.wiring = [_as_in_a_config(live, call) for call in node.wiring]


def _sublayers(live: Walk, node: LayerNode) -> list[LayerNode]:
    if live.handler(node) is not LAYERS:
        return [
            child for child in node.children.values() if isinstance(child, LayerNode)
        ]
    found = list(dict.fromkeys(_nearest_layers(live, node, {node})))
    if node.is_model:
        order = {id(layer): n for n, layer in enumerate(live.objects[node].layers)}
        found.sort(key=lambda layer: order.get(id(live.objects[layer]), len(order)))
    return found


def _nearest_layers(live: Walk, node: Node, seen: set[Node]) -> Iterator[LayerNode]:
    for child in node.children.values():
        if isinstance(child, LayerNode) and child not in seen:
            seen.add(child)
            if live.handler(child) in _STRUCTURES:
                yield from _nearest_layers(live, child, seen)
            elif live.handler(child) is not METRICS:
                yield child


def _note_what_is_stored(live: Walk, node: LayerNode, owner: Any) -> None:
    """Asks the layer, since its class decides which variable gets which number."""
    if layers.traits(type(owner)).wraps_torch:
        names = owner.module.state_dict()
        found = {name: lookup.find(node, name.replace(".", "/")) for name in names}
        node.stored_as = {name: inner for name, inner in found.items() if inner}
        return
    store: dict[str, Any] = {}
    is_hooked = hooks.loads_itself(owner)
    if node.is_built and hasattr(owner, "save_own_variables"):
        hooks.store_if_possible(owner, store)
    found = {str(name): live.node_of(value) for name, value in store.items()}
    has_weights = live.handler(node) is LAYERS
    own = layers.own_variables(owner) if has_weights else owner.variables
    rest = [n for n in map(live.node_of, own) if n and n not in found.values()]
    for name in () if is_hooked else [name for name in found if not found[name]]:
        # Keras 3 has merged LoRA into this one, and Keras 2 stores only copies.
        shape = tuple(store[name].shape)
        found[name] = next((n for n in rest if getattr(n, "shape", 0) == shape), None)
        rest = [n for n in rest if n is not found[name]]
    node.stored_as = {n: v for n, v in found.items() if isinstance(v, VariableNode)}
    if is_hooked:
        _replace_states(live, node, owner)
        node.set_by_hooks = rest


def _replace_states(live: Walk, node: LayerNode, owner: Any) -> None:
    """Gives a layer that loads itself the state that calls its hooks.

    One state takes the place of those that our own files keep apart.
    """
    names = [
        name
        for name in (hooks.OWN_VARIABLES, hooks.ASSETS, "vocabulary")
        if isinstance(node.children.get(name), StateNode)
    ]
    states = [live.states[node.children[name]] for name in names]
    # A vocabulary that the constructor was not given is among the assets.
    has_assets = hooks.ASSETS in names or (
        "vocabulary" in names and owner.input_vocabulary is None
    )
    is_missed = has_assets or any(state.role is Role.OBJECT for state in states)
    for name in names:
        del node.children[name]
    state = StoredByHooks(owner, states, has_assets)
    state.role = Role.BEYOND_FORMAT if is_missed else Role.BOOKKEEPING
    live.attach(node, HOOKS, state)


def _as_in_a_config(live: Walk, call: Call) -> Call:
    """Describes a live call as a config would.

    A config tells a layer's very class, and not what that extends.
    """
    cls = call.detail.partition("(")[0]
    settings = vars(live.objects[call.layer]) if call.layer else {}
    has_detail = cls == "InputLayer" or hasattr(settings.get("activation"), "__name__")
    detail = call.detail if has_detail else cls
    return call._replace(kind=cls, detail=detail, settings=common_settings(settings))


def note_positions(live: Walk) -> None:
    """Says where the layers of each Functional model stand, for a file with no wiring."""
    for node in live.of(LAYERS):
        if isinstance(node, StackNode) and not node.is_sequential:
            ids = {layer: id(live.objects[layer]) for layer in node.stack.values()}
            named = {ids[layer]: layer.label for layer in ids}
            found = wiring.positions(live.objects[node], named)
            node.positions = {n: found.get(ids[n], labels.GraphPosition()) for n in ids}
