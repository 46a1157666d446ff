"""Shows a walk's graph as a file from an earlier release, or another writer, would have it."""

from ckptstructs.adapters.keras import labelling, listed
from ckptstructs.adapters.kinds import Kind
from ckptstructs.adapters.walk import Walk
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph.labels import Place
from ckptstructs.graph.nodes import Node, OptimizerNode, StackNode, StateNode
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import reach


def adapt(live: Walk, file: FileGraph) -> None:
    if file.generation != 3:
        _excuse_other_generations(live, is_ours=file.generation is not None)
    if file.scheme is not Scheme.OBJECTS or not file.holds_text:
        _excuse_all_but_variables(live, has_loose_slots=file.has_loose_slots)
    if file.scheme is not Scheme.OBJECTS:
        listed.describe(live, file.scheme)
    elif file.version >= 2:
        return
    else:
        _as_in_version_1(live)
    for node in live.of_kind(Kind.LAYER):
        if isinstance(node, StackNode) and not node.is_sequential:
            ids = {layer: id(live.objects[layer]) for layer in node.stack.values()}
            labels = {ids[layer]: layer.label for layer in ids}
            found = labelling.places(live.objects[node], labels)
            node.places = {layer: found.get(ids[layer], Place()) for layer in ids}


def _as_in_version_1(live: Walk) -> None:
    """Shows the graph as format version 1 had it.

    It had a wrapped torch module's parameters by position, and no buffers.
    """
    for node, numbered in live.by_position.items():
        live.note_as_new(node, *node.children)
        node.children = numbered | node.children
    for node, names in live.new_edges.items():
        node.excuse(*names, with_warning=True)


def _excuse_all_but_variables(live: Walk, *, has_loose_slots: bool) -> None:
    """The format cannot hold the rest, so the user is warned and not stopped."""
    for node in reach(live.root):
        for name, child in node.children.items():
            if name in node.optional:
                continue
            if isinstance(child, StateNode):
                node.excuse(name, with_warning=True)
            elif isinstance(child, OptimizerNode):
                # Loose slots have their own warning.
                node.excuse(name, with_warning=not has_loose_slots)


def _excuse_other_generations(live: Walk, *, is_ours: bool) -> None:
    def is_never_saved(node: Node) -> bool:
        kind, state = live.kind(node), live.states.get(node)
        is_config = state is not None and state.is_config_in_old_files()
        return kind is Kind.SEED_GENERATOR or (
            not is_ours and (kind is Kind.METRIC or is_config)
        )

    for node in reach(live.root):
        if names := [
            name for name, child in node.children.items() if is_never_saved(child)
        ]:
            node.excuse(*names)
