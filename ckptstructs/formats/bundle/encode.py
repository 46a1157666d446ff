"""From the graph of live objects to checkpoint keys and TensorFlow's object graph."""

import json
from typing import Any

from ckptstructs.frameworks.keras.active import GENERATION
from ckptstructs.frameworks.tensorflow import trackables
from ckptstructs.frameworks.tensorflow.protos import TrackableObjectGraph
from ckptstructs.frameworks.walk import Live
from ckptstructs.graph.nodes import Node

FORMAT_VERSION = 1
GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# JSON with what TensorFlow's graph has no field for. Stock readers pass it over.
NOTES_KEY = "_CKPTSTRUCTS_NOTES"
VALUE = "VARIABLE_VALUE"
# Slots hang from this child of an optimizer. On the optimizer itself, they would make
# Keras 2's `load_weights` take it for a legacy one, and raise.
SLOTS_EDGE = "slots"


class Encoding:
    """The keys of the tensors among `nodes`, and the texts that describe them all."""

    def __init__(self, nodes: list[Live]) -> None:
        """`nodes` is in the order of `graph.reach`."""
        self.keys: dict[Live, str] = {}
        self._ids: dict[Node, int] = {node: index for index, node in enumerate(nodes)}
        self._names: dict[Node, str] = {nodes[0]: ""}
        self._root = nodes[0]
        self._graph = TrackableObjectGraph()
        self._protos = [self._graph.nodes.add() for _ in nodes]
        self._notes: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "keras": GENERATION,
            "chosen_names": {},
            "generated_names": {},
            "stacks": [],
            "places": {},
            "optimizers": {},
            "optional": {},
        }
        for node in nodes:
            if node.children:
                self._add_edges(node)
        for node, proto in zip(nodes, self._protos, strict=True):
            if node.is_tensor:
                self._add_tensor(node, proto)
            elif node.slots is not None:
                self._add_optimizer(node)

    def texts(self) -> dict[str, bytes]:
        return {
            GRAPH_KEY: self._graph.SerializeToString(),
            NOTES_KEY: json.dumps(self._notes, ensure_ascii=False).encode(),
        }

    def _add_edges(self, node: Node) -> None:
        ids, names, number = self._ids, self._names, self._ids[node]
        edges = node.children if node.stack is None else self._stack_edges(node)
        above = "" if node is self._root else names[node] + "/"
        add = self._protos[number].children.add
        for name, child in edges.items():
            if child in ids:
                edge = trackables.edge_name(name) if "." in name else name
                add(node_id=ids[child], local_name=edge)
                if child not in names:
                    names[child] = above + _escape(edge)
        if node.optional and (optional := sorted(node.optional & edges.keys())):
            self._notes["optional"][number] = optional

    def _stack_edges(self, node: Node) -> dict[str, Node]:
        edges: dict[str, Node] = {}
        stack = node.stack or {}
        self._notes["stacks"].append(self._ids[node])
        if node.places:
            places = {
                self._ids[n]: at for n, at in node.places.items() if n in self._ids
            }
            self._notes["places"][self._ids[node]] = places
        for index, (edge, layer) in enumerate(stack.items()):
            edges[edge] = edges[f"layer-{index}"] = layer
            if layer in self._ids and layer.label:
                kind = "chosen_names" if layer.label.chosen else "generated_names"
                self._notes[kind][self._ids[layer]] = layer.label.name
        return edges | {name: node.children[name] for name in node.attribute_names}

    def _add_tensor(self, node: Live, proto: Any) -> None:
        attribute = node.state.attribute if node.state else VALUE
        key = self.keys[node] = f"{self._names[node]}/.ATTRIBUTES/{attribute}"
        proto.attributes.add(name=attribute, checkpoint_key=key, full_name=node.path)

    def _add_optimizer(self, node: Node) -> None:
        ids, names = self._ids, self._names
        self._notes["optimizers"][ids[node]] = {
            "algorithm": node.algorithm,
            "built": node.is_built,
        }
        self._protos[ids[node]].children.add(
            node_id=len(self._graph.nodes), local_name=SLOTS_EDGE
        )
        slot_list = self._graph.nodes.add()
        for (name, variable), slot in (node.slots or {}).items():
            if slot in ids:
                slot_list.slot_variables.add(
                    original_variable_node_id=ids[variable],
                    slot_name=name,
                    slot_variable_node_id=ids[slot],
                )
                names[slot] = (
                    f"{names[variable]}/.OPTIMIZER_SLOT/{names[node]}/{_escape(name)}"
                )


def _escape(edge: str) -> str:
    """As TensorFlow escapes an edge in a key."""
    return edge.replace(".", "..").replace("/", ".S")
