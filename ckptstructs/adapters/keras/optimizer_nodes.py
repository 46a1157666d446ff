"""The walk's step over optimizers. It comes last, so that slots can be tied to variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckptstructs.adapters import variables
from ckptstructs.adapters.keras import optimizers
from ckptstructs.adapters.keras.layer_nodes import add_hooks
from ckptstructs.adapters.kinds import Kind
from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import OptimizerNode, TensorNode

if TYPE_CHECKING:
    from ckptstructs.adapters.walk import Walk


def visit_all(walk: Walk, substitutes: dict[int, Any]) -> None:
    if not walk.of_kind(Kind.OPTIMIZER):
        return
    listed = {}
    by_identity = {
        variables.identity(walk.objects[n]): n for n in walk.of_kind(Kind.VARIABLE)
    }
    known = {identity: walk.objects[node] for identity, node in by_identity.items()}
    for node in walk.nodes:  # It grows on the way: an optimizer may hold others.
        if not isinstance(node, OptimizerNode):
            continue
        optimizer = substitutes.get(id(walk.objects[node]), walk.objects[node])
        contents = optimizers.Contents(optimizer, known)
        walk.attach_all(node, contents.parts)
        walk.visit_new_nodes()
        node.algorithm = optimizers.algorithm(optimizer)
        node.is_built = optimizers.is_built(optimizer)
        node.hyperparameters = optimizers.hyperparameters(optimizer)
        node.excuse(*keras_names.HYPERPARAMETERS)
        if not isinstance(node.children.get("learning_rate"), TensorNode | None):
            node.excuse("learning_rate")  # A schedule with variables.
        add_hooks(walk, node, optimizer)
        node.slots = {
            (name, by_identity[owner]): walk.reach(slot, node, name)
            for name, owner, slot in contents.slots
            if owner in by_identity
        }
        node.place_slots()
        listed[node] = contents.variables
    for node, own in listed.items():
        if untied := [variable for variable in own if not walk.node_of(variable)]:
            reason = (
                f"it has slots, like {variables.short_name(untied[0])}, for variables "
                "that the root does not hold. Put their model in the root too, as in "
                '{"model": model, "optimizer": optimizer}'
            )
            walk.report(node, reason, is_error=True)
