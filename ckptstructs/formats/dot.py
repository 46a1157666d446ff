"""A checkpoint's object graph in Graphviz's DOT language."""

import graphviz

from ckptstructs.errors import shortened
from ckptstructs.formats.opening import as_step, opened
from ckptstructs.formats.run_choice import Step
from ckptstructs.graph import paths
from ckptstructs.graph.nodes import Node, OptimizerNode, StoredNode
from ckptstructs.graph.traversal import leaves_among, reachable
from ckptstructs.storage import locations


def dot_graph_from_checkpoint(path: locations.PathLike, *, step: Step = None) -> str:
    """Returns the DOT source of a picture of a checkpoint's objects and tensors.

    Objects that hold no tensor are left out. Dashed edges lead to optimizer slots.

    Args:
        path: Any TensorFlow checkpoint, in any form that `load_weights` takes.
        step: In a run's folder, the step to draw, as for `load_weights`.
    """
    style = {"fontname": "Helvetica", "fontsize": "10"}
    picture = graphviz.Digraph(
        graph_attr={"rankdir": "LR"}, node_attr=style, edge_attr=style
    )
    with opened(path, as_step(step)) as file:
        nodes = _with_tensors(file.graph().root)
    ids = {node: str(number) for number, node in enumerate(nodes)}
    for node in nodes:
        if isinstance(node, StoredNode):
            specs = (file.tensors[key] for key in node.keys.values())
            label = shortened([f"{spec.dtype.name} {spec.shape}" for spec in specs])
            label = label or "frozen, and left out"
            picture.node(ids[node], label, shape="box", height="0.25", style="rounded")
        else:
            picture.node(ids[node], "", shape="point", width="0.12")
        for name, child in node.children.items():
            if child in ids:
                picture.edge(ids[node], ids[child], _text(name))
        slots = node.slots if isinstance(node, OptimizerNode) else {}
        for (name, variable), slot in slots.items():
            if slot in ids and variable in ids:
                label = _text(f"{node.shown}: {name}")
                picture.edge(ids[variable], ids[slot], label, style="dashed")
    return str(picture.source)


def _with_tensors(root: Node) -> list[Node]:
    nodes = reachable(root)
    above: dict[Node, list[Node]] = {}
    for node in nodes:
        for child in node.children.values():
            above.setdefault(child, []).append(node)
    pending: list[Node] = [*leaves_among(nodes)]
    kept = {root, *pending}
    for node in pending:
        pending += [parent for parent in above.get(node, ()) if parent not in kept]
        kept.update(above.get(node, ()))
    return [node for node in nodes if node in kept]


def _text(key: str) -> str:
    """Escapes text for a label.

    Graphviz would read backslashes, angle brackets and entities as markup.
    """
    escaped: str = graphviz.escape(paths.printable(key).replace("&", "&amp;"))
    return escaped
