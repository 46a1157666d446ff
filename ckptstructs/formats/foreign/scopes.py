"""TensorFlow 1's name-based checkpoints, whose scopes we read as layers."""

import re
from collections.abc import Collection

from ckptstructs.formats.foreign import trees
from ckptstructs.formats.weights_file import Described, FileGraph
from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import LayerNode, Node, StoredNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import reachable

_COUNTER = re.compile(r"(global_step|beta[12]_power)(_\d+)?")


def file_graph(file: Described, layer_classes: Collection[str]) -> FileGraph:
    root = LayerNode()
    families = {*trees.families_of(layer_classes), *keras_names.TF1_FAMILIES}
    for key in sorted(file.tensors):
        trees.insert(root, key.split("/"), trees.stored(key, file.tensors), families)
    has_slots = False
    for node in reachable(root):
        # Nothing but a slot or a moving average is named after a variable.
        is_variable = isinstance(node, StoredNode)
        has_slots |= is_variable and bool(node.children)
        for name, child in node.children.items():
            if is_variable or _COUNTER.fullmatch(name):
                child.role = Role.COMPILED
    has_slots |= _mark_slots_in_scopes(root)
    return FileGraph(root, scheme=Scheme.SCOPES, has_loose_slots=has_slots)


def _mark_slots_in_scopes(root: Node) -> bool:
    """Gives their role to the slots whose names begin with another scope.

    An optimizer that is made in a scope puts it before each name: `train/fc/w/Adam`.
    """
    found = False
    pending: list[tuple[Node, tuple[str, ...]]] = [(root, ())]
    variables: dict[tuple[str, ...], StoredNode] = {}
    for node, names in pending:
        for name, child in node.children.items():
            pending.append((child, (*names, name)))
            if isinstance(child, StoredNode):
                variables[(*names, name)] = child
    for names, slot in variables.items():
        served = (variables.get(names[start:-1]) for start in range(1, len(names) - 1))
        if names[-1][:1].isupper() and any(v and v.shape == slot.shape for v in served):
            slot.role = Role.COMPILED
            found = True
    return found
