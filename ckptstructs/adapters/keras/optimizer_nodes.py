"""The handler of Keras's optimizers. It comes last, so that slots can be tied to variables."""

from typing import Any

from ckptstructs.adapters.keras import classes, optimizers, variables
from ckptstructs.adapters.keras.layer_nodes import KerasHandler, add_hooks
from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import LeafNode, Node, OptimizerNode
from ckptstructs.graph.roles import Role
from ckptstructs.live.walk import Walk


class _Optimizers(KerasHandler):
    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        return OptimizerNode()

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        pass

    def finish(self, walk: Walk) -> None:
        if not walk.of(self):
            return
        listed = {}
        by_identity = {
            variables.identity(walk.objects[n]): n for n in walk.of(variables.VARIABLES)
        }
        known = {identity: walk.objects[node] for identity, node in by_identity.items()}
        for node in walk.of(self):  # It grows on the way: an optimizer may hold others.
            assert isinstance(node, OptimizerNode)
            listed[node] = _add_contents(walk, node, by_identity, known)
        for node, own in listed.items():
            if untied := [variable for variable in own if not walk.node_of(variable)]:
                walk.refuse(
                    node,
                    f"it has slots, like {variables.short_name(untied[0])}, for variables "
                    "that the root does not hold. Put their model in the root too, as in "
                    '{"model": model, "optimizer": optimizer}',
                )


def _add_contents(
    walk: Walk, node: OptimizerNode, by_identity: dict[Any, Node], known: dict[Any, Any]
) -> list[Any]:
    """Returns the variables that the optimizer itself lists."""
    optimizer = walk.objects[node]
    contents = optimizers.Contents(optimizer, known)
    walk.attach_all(node, contents.parts)
    walk.visit_new_nodes()
    node.algorithm = optimizers.algorithm(optimizer)
    node.is_built = optimizers.is_built(optimizer)
    node.hyperparameters = optimizers.hyperparameters(optimizer)
    for name, part in node.children.items():
        is_schedule = name == "learning_rate" and not isinstance(part, LeafNode)
        if is_schedule or (contents.is_legacy and name in keras_names.HYPERPARAMETERS):
            part.role = Role.COMPILED
    add_hooks(walk, node, optimizer)
    node.slots = {
        (name, by_identity[owner]): walk.node_for(slot, node, name)
        for name, owner, slot in contents.slots
        if owner in by_identity
    }
    node.attach_slots()
    if walk.is_loading:
        node.listed = list(filter(None, map(walk.node_of, contents.variables)))
        inner = vars(optimizers.unwrapped(optimizer))
        node.options = [
            name for name in keras_names.SLOT_OPTIONS if _is_set(inner.get(name))
        ]
    return contents.variables


def _is_set(setting: Any) -> bool:
    return isinstance(setting, int | float) and bool(setting)


OPTIMIZERS = _Optimizers(classes.is_optimizer)
