"""The handlers of Keras's layers, metrics, seed generators and losses, and our containers."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from ckptstructs.adapters.imported import FRAMEWORKS
from ckptstructs.adapters.keras import (
    attributes,
    build_configs,
    calls,
    classes,
    hooks,
    layers,
    vocabularies,
    wiring,
)
from ckptstructs.adapters.keras.variables import short_name
from ckptstructs.adapters.python.objects import SETTINGS, add_own_state
from ckptstructs.adapters.python.structures import Records
from ckptstructs.adapters.torch.modules import forest_of
from ckptstructs.graph.nodes import LayerNode, Node, StackNode, VariableNode, free_name
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import ancestors, reachable
from ckptstructs.live.handlers import (
    WEIGHTS,
    At,
    Content,
    Handler,
    Parts,
    handler_for,
    may_hold_state,
    search,
    tracked_parts,
)
from ckptstructs.live.leaves import ArrayLeaf
from ckptstructs.live.slots import Members
from ckptstructs.live.structures import Structure
from ckptstructs.live.walk import Walk

_LISTINGS = ("weights", "trainable_weights", "non_trainable_weights")


class KerasHandler(Handler):
    is_tracked = True

    def __init__(self, claims: Callable[[Any], bool], role: Role = Role.WEIGHT) -> None:
        self._claims, self._role = claims, role

    def claims(self, value: Any) -> bool:
        return self._claims(value)

    def parts(self, value: Any) -> Parts:
        return attributes.of(value)

    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        node = Node()
        node.role = self._role
        return node


class _Layers(KerasHandler):
    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        return StackNode() if layers.traits(type(value)).is_stack else LayerNode()

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        assert isinstance(node, LayerNode)
        traits = layers.traits(type(value))
        node.is_built, node.is_model = bool(value.built), traits.is_model
        if traits.is_model:
            layers.sync_state(value)
        if traits.wraps_torch:
            _visit_wrapped_module(walk, node, value)
            return
        parts = layers.named_parts(value)
        if isinstance(node, StackNode):
            stack = _stack(walk, node, value, {name: id(part) for name, part in parts})
            walk.attach_all(node, parts)
            node.stack_layers(stack)
        else:
            walk.attach_all(node, parts)
        if not traits.is_stock:
            add_hooks(walk, node, value)
            add_own_state(walk, node, value)

    def complete(self, walk: Walk) -> None:
        """Checks the walk against what each layer lists, and adds what is left over.

        The walk goes by attributes, since those give names. But a layer may list a variable
        or a sublayer that no attribute holds, or only one with a name that Keras also uses.
        """
        done = 0
        while found := walk.of(self)[done:]:  # What is added may be further layers.
            for node in found:
                layer = walk.objects[node]
                _add_variables(walk, node, layers.own_state_variables(layer))
            for node in found:
                _add_the_rest(walk, node)
            done += len(found)
        for node in walk.of(self):
            assert isinstance(node, LayerNode)
            _give_roles(walk, node)
            if not walk.is_loading:
                _note_facts(walk, node)
            if layers.traits(type(walk.objects[node])).wraps_torch:
                own = layers.own_variables(walk.objects[node])
                node.stored_as = _standing_for_parameters(walk, own)


class _Containers(KerasHandler):
    def parts(self, value: Any) -> Parts:
        return list(value._entries.by_key.items())

    def complete(self, walk: Walk) -> None:
        for container in walk.objects_of(self):
            for wrapper in container._sublayers():
                if layers.traits(type(wrapper)).wraps_torch:
                    _standing_for_parameters(walk, layers.own_variables(wrapper))


class _Metrics(KerasHandler):
    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        super().visit(walk, node, value)
        add_hooks(walk, node, value)

    def complete(self, walk: Walk) -> None:
        for node in walk.of(self):
            _add_the_rest(walk, node)


class _Configs(Records):
    """Handles a loss, a schedule or the like, in which only variables are state."""

    tags = ()

    def claims(self, value: Any) -> bool:
        return classes.is_config(value)

    def members(self, value: Any) -> Members:
        return list(vars(value).items())

    def can_be_root(self, value: Any) -> bool:
        return may_hold_state(value)

    def content(self, value: Any, scan: Any) -> Content:
        has_variables = may_hold_state(value)
        return Content(WEIGHTS, is_plain=False) if has_variables else Content(size=0)

    def identity(self, value: Any, slot: Any) -> int:
        return id(value)

    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        return Node() if may_hold_state(value) else SETTINGS.node(walk, value, slot)

    def describe(self, value: Any, encoder: Any, at: At) -> Any:
        describe = (
            Handler.describe if may_hold_state(value) else type(SETTINGS).describe
        )
        return describe(SETTINGS, value, encoder, at)


def add_hooks(walk: Walk, node: Node, owner: Any) -> None:
    for name, state in hooks.states_of(owner).items():
        state.role = Role.OBJECT if state.adds_something() else Role.BOOKKEEPING
        walk.attach(node, free_name(node.children, name), state)


def _note_facts(walk: Walk, node: LayerNode) -> None:
    """How to build each model and each outermost layer, and a lookup's reserved rows."""
    layer = walk.objects[node]
    is_inside = any("build" in above.facts for above in ancestors(node))
    is_wanted = node.is_built and (node.is_model or not is_inside)
    if is_wanted and (config := build_configs.of(layer)):
        node.facts = {**node.facts, "build": config}
    if "vocabulary" in node.children and vocabularies.lookup_in(layer) is layer:
        node.children["vocabulary"].facts = vocabularies.facts_of(layer)


def _give_roles(walk: Walk, node: LayerNode) -> None:
    """Marks what `compile` has added to a model, and the states of an RNN."""
    layer = walk.objects[node]
    if node.is_model and layers.is_compiled(layer):
        for name in ("optimizer", "loss"):
            if (part := node.children.get(name)) and all(
                edge == name and isinstance(above, LayerNode) and above.is_model
                for above, edge in [
                    (part.parent, part.name),
                    *walk.edges_to.get(part, ()),
                ]
            ):
                part.role = Role.COMPILED
    elif layers.traits(type(layer)).is_recurrent:
        for states in filter(None, map(node.children.get, ("states", "_states"))):
            states.role = Role.RNN_STATE
            for inner in reachable(states):
                if isinstance(inner, VariableNode):
                    inner.is_per_batch = True


def _standing_for_parameters(walk: Walk, wrapping: list[Any]) -> dict[str, Node]:
    """Has the nodes of torch's parameters stand for the Keras variables that wrap them.

    Returns them by the names of those variables.
    """
    found: dict[str, Node] = {}
    for variable in wrapping:
        if node := walk.node_of(variable):
            found[free_name(found, _name_stem(variable))] = node
            if type(walk.objects[node]) is ArrayLeaf:
                walk.replace_object(node, variable)
    return found


def _stack(
    walk: Walk, node: StackNode, model: Any, held: dict[str, int]
) -> dict[str, LayerNode]:
    stack: dict[str, LayerNode] = {}
    with_weights = 0
    for index, layer in enumerate(model.layers):
        edge = f"layer-{index}"
        if layers.has_weights(layer):
            edge = f"layer_with_weights-{with_weights}"
            with_weights += 1
        is_free = held.get(layer.name, id(layer)) == id(layer)
        inner = walk.node_for(layer, node, layer.name if is_free else edge)
        if type(inner) is Node:
            inner.__class__ = LayerNode  # Keras 2 stacks metrics too.
        if isinstance(inner, LayerNode):
            stack[edge], inner.label = inner, wiring.of_layer(layer)
    node.is_sequential = layers.is_sequential(model)
    node.wiring = calls.of(model, {id(walk.objects[n]): n for n in stack.values()})
    return stack


def _visit_wrapped_module(walk: Walk, node: LayerNode, wrapper: Any) -> None:
    """Gives a wrapper's node the parts of its torch module.

    Keras wraps a module when it is assigned. Paths leave the wrapper out, as the user did.
    """
    module = forest_of(walk).enter(node, wrapper.module)
    parts = dict(tracked_parts(module))
    others = [
        p for p in tracked_parts(wrapper) if p[0] != "module" and p[0] not in parts
    ]
    walk.attach_all(node, [*parts.items(), *others])
    add_own_state(walk, node, module)
    add_hooks(walk, node, wrapper)


def _add_the_rest(walk: Walk, node: Node) -> None:
    owner = walk.objects[node]
    is_of_keras_3 = classes.generation_of(owner) == 3
    if is_of_keras_3:
        for part in attributes.tracked_parts(owner):
            if not walk.node_of(part):
                _add_tracked(walk, node, part)
        if classes.is_metric(owner):
            _add_variables(walk, node, owner._variables)
    for name in _own_descriptors(type(owner)):
        if name in _LISTINGS:
            _add_variables(walk, node, getattr(owner, name))
        elif name not in node.children and is_of_keras_3:
            _add_property(walk, node, name)


def _add_variables(walk: Walk, node: Node, listed: list[Any]) -> None:
    for variable in listed:
        if not walk.node_of(variable) and classes.is_variable(variable):
            walk.attach(node, free_name(node.children, _name_stem(variable)), variable)


def _name_stem(variable: Any) -> str:
    """The number in a made-up name differs from run to run."""
    return re.sub(r"^[Vv]ariable(_\d+)?$", "variable", short_name(variable))


def _add_tracked(walk: Walk, node: Node, part: Any) -> None:
    for name, value in attributes.passed_over(walk.objects[node]):
        if name not in node.children and any(
            held is part for held in _layers_in(value)
        ):
            walk.attach(node, name, value)
            break
    else:
        label = wiring.of_layer(part) if classes.is_layer(part) else None
        stem = (label.family or label.name) if label else None
        walk.attach(node, free_name(node.children, stem or "seed_generator"), part)
    walk.visit_new_nodes()


def _add_property(walk: Walk, node: Node, name: str) -> None:
    """Adds a property whose weights the walk has not reached.

    Keras's savers look at properties and class attributes too.
    """
    try:
        value = getattr(walk.objects[node], name)
    except Exception:  # As they do.
        return
    weights = (w for layer in _layers_in(value) for w in getattr(layer, "weights", ()))
    if not all(map(walk.node_of, weights)):
        walk.attach(node, name, value)
        walk.visit_new_nodes()


def _layers_in(value: Any) -> Iterator[Any]:
    found = search(value, lambda part: not isinstance(handler_for(part), Structure))
    for _, part in found:
        if classes.is_layer(part) or classes.is_seed_generator(part):
            yield part


def _find_own_descriptors(cls: type) -> list[str]:
    """The properties, slots and class attributes that the user's classes add."""
    own = [c for c in cls.__mro__ if not c.__module__.startswith(FRAMEWORKS)]
    stock = [c for c in cls.__mro__ if c not in own]
    return sorted(
        {
            name
            for base in own
            for name, value in vars(base).items()
            if not name.startswith("__")
            and (hasattr(value, "__set__") or may_hold_state(value))
            and (name in _LISTINGS or not any(name in vars(c) for c in stock))
        }
    )


_own_descriptors: Callable[[type], list[str]] = functools.cache(_find_own_descriptors)


def models_in(walk: Walk) -> list[Any]:
    return [layer for layer in walk.objects_of(LAYERS) if layers.is_model(layer)]


LAYERS = _Layers(classes.is_layer)
CONTAINERS = _Containers(classes.is_container)
METRICS = _Metrics(classes.is_metric, Role.METRIC)
SEEDS = KerasHandler(classes.is_seed_generator, Role.SEED)
HANDLERS = (_Configs(), SEEDS, LAYERS, CONTAINERS, METRICS)
