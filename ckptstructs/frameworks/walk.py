"""The one walk over live objects, which saving, loading and auditing share."""

import re
import types
from collections.abc import Iterable
from typing import Any

from ckptstructs.errors import CheckpointError, shortened
from ckptstructs.frameworks import anatomy, variables
from ckptstructs.frameworks.backend import State
from ckptstructs.frameworks.keras import labelling, layers, optimizers
from ckptstructs.frameworks.kinds import Kind, kind_of
from ckptstructs.graph import keras_names
from ckptstructs.graph.labels import Place
from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    StateNode,
    VariableNode,
    check_count,
)


class Walk:
    """The graph of all state that is reachable from a root.

    Attributes:
        nodes: Every node, nearest first.
        objects: The live object that each node stands for.
        states: The `State` of each `StateNode`.
        refusals: Why a node cannot be saved, for each one that cannot.
    """

    def __init__(self, root: Any, substitutes: dict[int, Any] | None = None) -> None:
        """`substitutes` gives, by id, optimizers to look at in place of the real ones."""
        if not (isinstance(root, dict | list | tuple) or anatomy.may_hold_state(root)):
            raise TypeError(
                "The root must be a model, layer, container, tf.Module or other "
                f"trackable, or a dict of them, not a {type(root).__name__}."
            )
        self.nodes: list[Node] = []
        self.objects: dict[Node, Any] = {}
        self.states: dict[Node, State] = {}
        self.refusals: dict[Node, str] = {}
        self._by_id: dict[int, Node] = {}
        self._by_kind: dict[Kind, list[Node]] = {kind: [] for kind in Kind}
        self._visited = 0
        self.root = self._node(root, None, "")
        self._visit_new_nodes()
        for node in self.of_kind(Kind.LAYER):
            self._add_unattached_variables(node)
        self._visit_new_nodes()
        self._visit_optimizers(substitutes or {})
        if type(root) is dict:
            self._refuse_plain_values(root)

    def kind(self, node: Node) -> Kind:
        return kind_of(self.objects[node])

    def of_kind(self, kind: Kind) -> list[Node]:
        return self._by_kind[kind].copy()

    def objects_of(self, kind: Kind) -> list[Any]:
        return [self.objects[node] for node in self._by_kind[kind]]

    def models(self) -> list[Any]:
        return [
            self.objects[node]
            for node in self._by_kind[Kind.LAYER]
            if isinstance(node, LayerNode) and node.is_model
        ]

    def first_variable(self, nodes: Iterable[Node]) -> Any:
        return next((self.objects[n] for n in nodes if type(n) is VariableNode), None)

    def refuse_unsavable(self, nodes: Iterable[Node], verb: str) -> None:
        if self.refusals and (refused := [n for n in nodes if n in self.refusals]):
            reasons = [f"{node.shown}: {self.refusals[node]}" for node in refused]
            raise CheckpointError(
                f"Cannot {verb} {shortened(reasons, separator='; ')}. To leave that out "
                f"on purpose, pass skip={[node.path for node in refused]}."
            )

    def excuse_what_a_file_cannot_have(self, generation: int | None) -> None:
        """Makes that optional, given the Keras that ckptstructs wrote the file on."""
        for node in () if generation == 3 else self.nodes:
            for name, child in node.children.items():
                kind, state = self.kind(child), self.states.get(child)
                if kind is Kind.SEED_GENERATOR or (
                    generation is None
                    and (
                        kind is Kind.METRIC
                        or (state and state.is_config_in_old_files())
                    )
                ):
                    node.optional |= {name}

    def _node(self, value: Any, parent: Node | None, name: str) -> Node:
        node = self._by_id.get(id(value))
        if node is None:
            kind = kind_of(value)
            node = self._by_id[id(value)] = self._typed_node(value, kind)
            node.place(parent, name)
            self.objects[node] = value
            self.nodes.append(node)
            self._by_kind[kind].append(node)
        return node

    def _typed_node(self, value: Any, kind: Kind) -> Node:
        if kind is Kind.VARIABLE:
            return VariableNode(*variables.describe(value))
        if kind is Kind.LAYER:
            return StackNode() if layers.is_stack(value) else LayerNode()
        if kind is Kind.OPTIMIZER:
            return OptimizerNode()
        if state := _state_of(value, kind):
            node = StateNode(state.attribute)
            self.states[node] = state
            return node
        return Node()

    def _add(self, parent: Node, parts: anatomy.Parts) -> None:
        check_count(len(self.nodes) + len(parts))
        for name, value in parts:
            if name in parent.children:
                self.refusals[parent] = f"two of its keys are both written {name!r}"
            parent.children[name] = self._node(value, parent, name)

    def _visit_new_nodes(self) -> None:
        while self._visited < len(self.nodes):
            node = self.nodes[self._visited]
            self._visited += 1
            if type(node) in (VariableNode, StateNode, OptimizerNode):
                continue
            if isinstance(node, LayerNode) and self.kind(node) is Kind.LAYER:
                self._visit_layer(node, self.objects[node])
            else:
                self._visit_other(node, self.objects[node])

    def _visit_layer(self, node: LayerNode, layer: Any) -> None:
        node.is_built, node.is_model = bool(layer.built), layers.is_model(layer)
        parts = layers.named_parts(layer)
        if isinstance(node, StackNode):
            stack = self._stack(node, layer, {name: id(part) for name, part in parts})
            self._add(node, parts)
            node.stack_layers(stack)
        else:
            self._add(node, parts)
        for name in layers.private_stores(layer):
            reason = "only the layer's own code, in a .keras file, can save this"
            self._refuse(node, name, reason)
        if node.is_model:
            node.optional = frozenset({"optimizer"})
        elif layers.is_built_in(layer):
            # Which layers keep these differs from one Keras to the next.
            for name, part in parts:
                if kind_of(part) is Kind.SEED_GENERATOR or name in (
                    "states",
                    "_states",
                ):
                    node.optional |= {name}

    def _stack(
        self, node: StackNode, model: Any, attributes: dict[str, int]
    ) -> dict[str, LayerNode]:
        stack: dict[str, LayerNode] = {}
        with_weights = 0
        for index, layer in enumerate(model.layers):
            edge = f"layer-{index}"
            if layers.has_weights(layer):
                edge = f"layer_with_weights-{with_weights}"
                with_weights += 1
            is_free = attributes.get(layer.name, id(layer)) == id(layer)
            inner = self._node(layer, node, layer.name if is_free else edge)
            if type(inner) is Node:
                inner.__class__ = LayerNode  # Keras 2 stacks metrics too.
            if isinstance(inner, LayerNode):
                stack[edge], inner.label = inner, labelling.of_layer(layer)
        node.is_sequential = layers.is_sequential(model)
        if not node.is_sequential:
            ids = {inner: id(self.objects[inner]) for inner in stack.values()}
            found = labelling.places(model, {ids[inner]: inner.label for inner in ids})
            node.places = {inner: found.get(ids[inner], Place()) for inner in ids}
        return stack

    def _visit_other(self, node: Node, value: Any) -> None:
        kind = kind_of(value)
        if kind is Kind.SET:
            reason = "a set has no order and no keys to save its members under"
            self.refusals[node] = reason
        elif kind is Kind.TRACKABLE and anatomy.has_own_tensors(value):
            self.refusals[node] = (
                f"the state of this {type(value).__name__} cannot be checked before "
                "it is restored"
            )
        else:
            self._add(node, anatomy.parts(value))
            if kind is Kind.DICT and any(
                " at 0x" in name and name not in value for name in node.children
            ):
                self.refusals[node] = "its keys would not be the same in another run"

    def _refuse_plain_values(self, root: dict[Any, Any]) -> None:
        """Whoever names `"epoch": 3` in a root expects to get it back."""
        for key, value in root.items():
            if value is not None and kind_of(value) is Kind.STATELESS:
                name = type(value).__name__
                reason = f"a plain {name} cannot be restored in place, so keep it in a variable"
                self._refuse(self.root, anatomy.key_name(key), reason)

    def _refuse(self, parent: Node, name: str, reason: str) -> None:
        """Adds a node for state that has no object, so that `skip` can name it."""
        if name not in parent.children:
            self._add(parent, [(name, types.SimpleNamespace())])
        self.refusals[parent.children[name]] = reason

    def _add_unattached_variables(self, node: Node) -> None:
        """Names the weights that `add_weight` made and no attribute holds."""
        if "bin_boundaries" in node.children:
            return  # Keras 2's `summary` is scratch state.
        for variable in layers.own_variables(self.objects[node]):
            if id(variable) in self._by_id or kind_of(variable) is not Kind.VARIABLE:
                continue
            # The number in a made-up name differs from run to run.
            stem = re.sub(
                r"^[Vv]ariable(_\d+)?$", "variable", variables.short_name(variable)
            )
            name, count = stem, 0
            while name in node.children:
                count += 1
                name = f"{stem}_{count}"
            self._add(node, [(name, variable)])

    def _visit_optimizers(self, substitutes: dict[int, Any]) -> None:
        """Comes last, so that each slot can be tied to its variable's node."""
        if not self._by_kind[Kind.OPTIMIZER]:
            return
        listed = {}
        by_identity = {
            variables.identity(self.objects[n]): n for n in self._by_kind[Kind.VARIABLE]
        }
        known = {identity: self.objects[n] for identity, n in by_identity.items()}
        for node in self.nodes:  # It grows on the way: an optimizer may hold others.
            if not isinstance(node, OptimizerNode):
                continue
            optimizer = substitutes.get(id(self.objects[node]), self.objects[node])
            contents = optimizers.Contents(optimizer, known)
            self._add(node, contents.parts)
            self._visit_new_nodes()
            node.algorithm = optimizers.algorithm(optimizer)
            node.is_built = optimizers.is_built(optimizer)
            node.hyperparameters = optimizers.hyperparameters(optimizer)
            node.optional = keras_names.HYPERPARAMETERS
            node.slots = {
                (name, by_identity[owner]): self._node(slot, node, name)
                for name, owner, slot in contents.slots
                if owner in by_identity
            }
            node.place_slots()
            self._visit_new_nodes()
            listed[node] = contents.variables
        for node, own in listed.items():
            if untied := [v for v in own if id(v) not in self._by_id]:
                self.refusals[node] = (
                    f"it has slots, like {variables.short_name(untied[0])}, for "
                    "variables that the root does not hold. Put their model in the "
                    'root too, as in {"model": model, "optimizer": optimizer}'
                )


def _state_of(value: Any, kind: Kind) -> State | None:
    if kind is Kind.TRACKABLE:
        from ckptstructs.frameworks.tensorflow import states, trackables

        return states.Table(value) if trackables.is_mutable_table(value) else None
    return value if isinstance(value, State) else None
