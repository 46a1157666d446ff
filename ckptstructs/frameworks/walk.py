"""The one walk over live objects, which saving, loading and auditing share."""

import re
import types
from typing import Any

from ckptstructs.frameworks import anatomy, variables
from ckptstructs.frameworks.keras import layers, optimizers
from ckptstructs.frameworks.kinds import Kind, kind_of
from ckptstructs.frameworks.tensorflow import states, trackables
from ckptstructs.graph import labels
from ckptstructs.graph.nodes import Node, check_count


class Live(Node):
    """A node that stands for a live object."""

    children: dict[str, "Live"]  # type: ignore[assignment]
    # Set for a tensor that is not a variable.
    state: states.State | None = None
    # Why this object cannot be saved, if it cannot.
    refusal: str | None = None

    def __init__(self, value: Any) -> None:
        self.children = {}
        self.value = value
        self.kind = kind_of(value)


class Walk:
    """The graph of all state that is reachable from a root."""

    def __init__(self, root: Any, substitutes: dict[int, Any] | None = None) -> None:
        """`substitutes` gives, by id, optimizers to look at in place of the real ones."""
        if not isinstance(root, dict | list | tuple) and not anatomy.may_hold_state(
            root
        ):
            raise TypeError(
                "The root must be a model, layer, container, tf.Module or other "
                f"trackable, or a dict of them, not a {type(root).__name__}."
            )
        self.root = Live(root)
        self.nodes = [self.root]
        self._by_id = {id(root): self.root}
        self._by_kind: dict[Kind, list[Live]] = {kind: [] for kind in Kind}
        self._by_kind[self.root.kind].append(self.root)
        self._substitutes = substitutes or {}
        self._visited = 0
        self._visit_new_nodes()
        for node in self.of_kind(Kind.LAYER):
            self._add_unattached_variables(node)
        self._visit_new_nodes()
        self._visit_optimizers()
        if type(root) is dict:
            self._refuse_plain_values(root)

    def of_kind(self, kind: Kind) -> list[Live]:
        return self._by_kind[kind].copy()

    def models(self) -> list[Any]:
        return [n.value for n in self.of_kind(Kind.LAYER) if layers.is_model(n.value)]

    def release(self) -> None:
        """Lets go of the objects now, since the nodes themselves are in cycles."""
        for node in self.nodes:
            node.value = None
        self._substitutes.clear()

    def _node(self, value: Any, parent: Live, name: str) -> Live:
        node = self._by_id.get(id(value))
        if node is None:
            node = self._by_id[id(value)] = Live(value)
            node.place(parent, name)
            self.nodes.append(node)
            self._by_kind[node.kind].append(node)
        return node

    def _add(self, parent: Live, parts: anatomy.Parts) -> None:
        check_count(len(self.nodes) + len(parts))
        for name, value in parts:
            if name in parent.children:
                parent.refusal = f"two of its keys are both written {name!r}"
            parent.children[name] = self._node(value, parent, name)

    def _visit_new_nodes(self) -> None:
        while self._visited < len(self.nodes):
            node = self.nodes[self._visited]
            self._visited += 1
            if node.kind is Kind.VARIABLE:
                node.is_tensor = True
            elif node.kind is Kind.LAYER:
                self._visit_layer(node)
            elif node.kind is not Kind.OPTIMIZER:
                self._visit_other(node)

    def _visit_layer(self, node: Live) -> None:
        layer, parts = node.value, layers.named_parts(node.value)
        stacked = layers.stacked_layers(layer)
        stack: dict[str, Node] = {}
        if stacked is not None:
            attributes = {name: id(part) for name, part in parts}
            with_weights = 0
            for index, inner in enumerate(stacked):
                edge = f"layer-{index}"
                if layers.has_weights(inner):
                    edge = f"layer_with_weights-{with_weights}"
                    with_weights += 1
                is_free = attributes.get(inner.name, id(inner)) == id(inner)
                stack[edge] = self._node(inner, node, inner.name if is_free else edge)
                stack[edge].label = labels.of_layer(inner)
            if not layers.is_sequential(layer):
                node.places = self._places(layer, stacked)
        self._add(node, parts)
        if stacked is not None:
            node.stack_layers(stack)
        for name in layers.private_stores(layer):
            self._refuse(
                node, name, "only the layer's own code, in a .keras file, can save this"
            )
        if layers.is_model(layer):
            node.optional = frozenset({"optimizer"})
        elif layers.is_built_in(layer):
            # Which layers keep these differs from one Keras to the next.
            for name, child in node.children.items():
                if child.kind is Kind.SEED_GENERATOR or name in ("states", "_states"):
                    node.optional |= {name}

    def _places(self, model: Any, stacked: list[Any]) -> dict[Node, labels.Place]:
        nodes = [self._by_id[id(layer)] for layer in stacked]
        found = labels.places(model, {id(n.value): n.label for n in nodes if n.label})
        return {node: found.get(id(node.value), labels.Place()) for node in nodes}

    def _visit_other(self, node: Live) -> None:
        value = node.value
        if isinstance(value, states.State):
            node.is_tensor, node.state = True, value
        elif trackables.is_mutable_table(value):
            node.is_tensor, node.state = True, states.Table(value)
        elif node.kind is Kind.SET:
            node.refusal = "a set has no order and no keys to save its members under"
        elif node.kind is Kind.TRACKABLE and trackables.has_own_tensors(value):
            node.refusal = (
                f"the state of this {type(value).__name__} cannot be checked before "
                "it is restored"
            )
        else:
            self._add(node, anatomy.parts(value))
            if node.kind is Kind.DICT and any(
                " at 0x" in name and name not in value for name in node.children
            ):
                node.refusal = "its keys would not be the same in another run"

    def _refuse_plain_values(self, root: dict[Any, Any]) -> None:
        """Whoever names `"epoch": 3` in a root expects to get it back."""
        for key, value in root.items():
            if value is not None and kind_of(value) is Kind.STATELESS:
                name = type(value).__name__
                reason = f"a plain {name} cannot be restored in place, so keep it in a variable"
                self._refuse(self.root, anatomy.key_name(key), reason)

    def _refuse(self, parent: Live, name: str, reason: str) -> None:
        """Adds a node for state that has no object, so that `skip` can name it."""
        if name not in parent.children:
            self._add(parent, [(name, types.SimpleNamespace())])
        parent.children[name].refusal = reason

    def _add_unattached_variables(self, node: Live) -> None:
        """Names the weights that `add_weight` made and no attribute holds."""
        for variable in layers.own_variables(node.value):
            if id(variable) in self._by_id or kind_of(variable) is not Kind.VARIABLE:
                continue
            if isinstance(node.children.get("bin_boundaries"), Live):
                continue  # Keras 2's `summary` is scratch state.
            # The number in a made-up name differs from run to run.
            stem = re.sub(
                r"^[Vv]ariable(_\d+)?$", "variable", variables.short_name(variable)
            )
            name, count = stem, 0
            while name in node.children:
                count += 1
                name = f"{stem}_{count}"
            self._add(node, [(name, variable)])

    def _visit_optimizers(self) -> None:
        """Comes last, so that each slot can be tied to its variable's node."""
        if not self.of_kind(Kind.OPTIMIZER):
            return
        listed = {}
        by_identity = {
            variables.identity(n.value): n for n in self.of_kind(Kind.VARIABLE)
        }
        known = {identity: node.value for identity, node in by_identity.items()}
        for node in self.nodes:  # It grows on the way: an optimizer may hold others.
            if node.kind is not Kind.OPTIMIZER:
                continue
            optimizer = self._substitutes.get(id(node.value), node.value)
            contents = optimizers.Contents(optimizer, known)
            self._add(node, contents.parts)
            self._visit_new_nodes()
            node.algorithm = optimizers.algorithm(optimizer)
            node.is_built = optimizers.is_built(optimizer)
            node.optional = optimizers.HYPERPARAMETERS
            node.slots = {
                (name, by_identity[owner]): self._node(slot, node, name)
                for name, owner, slot in contents.slots
                if owner in by_identity
            }
            node.place_slots()
            self._visit_new_nodes()
            listed[node] = contents.variables
        for node, own in listed.items():
            untied = [v for v in own if id(v) not in self._by_id]
            if untied:
                node.refusal = (
                    f"it has slots, like {variables.short_name(untied[0])}, for "
                    "variables that the root does not hold. Put their model in the "
                    'root too, as in {"model": model, "optimizer": optimizer}'
                )
