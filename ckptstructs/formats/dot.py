"""A checkpoint's object graph in Graphviz's DOT language."""

from typing import Any, cast

import graphviz

from ckptstructs.formats import catalog
from ckptstructs.formats.bundle import location, reader
from ckptstructs.formats.bundle.saved import Saved
from ckptstructs.graph import nodes as graph
from ckptstructs.graph import paths
from ckptstructs.graph.nodes import Node


def dot_graph_from_checkpoint(path: location.PathLike) -> str:
    """Returns the DOT source of a picture of a checkpoint's objects and tensors.

    Objects that hold no tensor are left out. Dashed edges lead to optimizer slots.

    Args:
        path: Any TensorFlow checkpoint, in any form that `load_weights` takes.
    """
    style = {"fontname": "Helvetica", "fontsize": "10"}
    picture = graphviz.Digraph(
        graph_attr={"rankdir": "LR"}, node_attr=style, edge_attr=style
    )
    with reader.opened(path) as file:
        nodes = _with_tensors(catalog.root_of(file))
    ids = {node: str(number) for number, node in enumerate(nodes)}
    for node in nodes:
        if node.is_tensor:
            keys = cast(Saved, node).keys.values()
            label = ", ".join(
                f"{file.dtypes[k].name} {tuple(file.shapes[k])}" for k in keys
            )
            picture.node(ids[node], label, shape="box", height="0.25", style="rounded")
        else:
            picture.node(ids[node], "", shape="point", width="0.12")
        for name, child in node.children.items():
            if child in ids:
                picture.edge(ids[node], ids[child], _text(name))
        for (name, variable), slot in (node.slots or {}).items():
            if slot in ids:
                label = _text(f"{node.shown}: {name}")
                picture.edge(ids[variable], ids[slot], label, style="dashed")
    return str(picture.source)


def _with_tensors(root: Node) -> list[Node]:
    nodes = graph.reach(root)
    above: dict[Node, list[Node]] = {}
    for node in nodes:
        for child in node.children.values():
            above.setdefault(child, []).append(node)
    pending = [node for node in nodes if node.is_tensor]
    kept = {root, *pending}
    for node in pending:
        pending += [parent for parent in above.get(node, ()) if parent not in kept]
        kept.update(above.get(node, ()))
    return [node for node in nodes if node in kept]


def _text(key: str) -> Any:
    """Graphviz would read backslashes, angle brackets and entities as markup."""
    return graphviz.escape(paths.printable(key).replace("&", "&amp;"))
