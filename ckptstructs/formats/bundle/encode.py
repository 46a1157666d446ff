"""From a graph of nodes to checkpoint keys and TensorFlow's object graph."""

import json
from collections.abc import Mapping
from typing import Any

from ckptstructs.formats.bundle import keys, protos
from ckptstructs.graph.nodes import (
    LeftOutNode,
    Node,
    OptimizerNode,
    StackNode,
    StateNode,
    StoredNode,
    TensorNode,
)
from ckptstructs.graph.traversal import holds_required_state


class Encoding:
    """The keys of the tensors among `nodes`, and the texts that describe them all."""

    def __init__(
        self,
        nodes: list[Node],
        generation: int | None,
        left_out: Mapping[Node, LeftOutNode],
    ) -> None:
        """`nodes` is in the order of `reach`, and `generation` that of their Keras."""
        self.keys: dict[TensorNode, str] = {}
        self.ids = {node: index for index, node in enumerate(nodes)}
        self._names = {nodes[0]: ""}
        self._root = nodes[0]
        self._graph = protos.Graph()
        self._protos = [self._graph.nodes.add() for _ in nodes]
        self.notes: dict[str, Any] = {
            "version": keys.FORMAT_VERSION,
            "keras": generation,
            "chosen_names": {},
            "generated_names": {},
            "stacks": [],
            "wiring": {},
            "skipped_layers": [],
            "optimizers": {},
            "optional": {},
            "lenient": {},
            "frozen": {},
        }
        for node in nodes:
            if node.children:
                self._add_edges(node)
        for node, proto in zip(nodes, self._protos, strict=True):
            if node in left_out and (spec := left_out[node].spec):
                facts = [spec.dtype.name, spec.shape, left_out[node].checksum]
                self.notes["frozen"][self.ids[node]] = facts
            elif isinstance(node, TensorNode):
                self._add_tensor(node, proto)
            elif isinstance(node, OptimizerNode):
                self._add_optimizer(node)

    def texts(self) -> dict[str, bytes]:
        return {
            keys.GRAPH_KEY: self._graph.SerializeToString(),
            keys.NOTES_KEY: json.dumps(self.notes, ensure_ascii=False).encode(),
        }

    def _add_edges(self, node: Node) -> None:
        ids, names, number = self.ids, self._names, self.ids[node]
        edges = (
            self._stack_edges(node) if isinstance(node, StackNode) else node.children
        )
        above = "" if node is self._root else names[node] + "/"
        add = self._protos[number].children.add
        for name, child in edges.items():
            if child in ids:
                edge = keys.edge_name(name) if "." in name else name
                add(node_id=ids[child], local_name=edge)
                if child not in names:
                    names[child] = above + keys.escape(edge)
        if node.optional and (optional := sorted(node.optional & edges.keys())):
            self.notes["optional"][number] = optional
        if node.lenient and (lenient := sorted(node.lenient & edges.keys())):
            self.notes["lenient"][number] = lenient

    def _stack_edges(self, node: StackNode) -> dict[str, Node]:
        edges: dict[str, Node] = {}
        ids = self.ids
        self.notes["stacks"].append(ids[node])
        for index, (edge, layer) in enumerate(node.stack.items()):
            if layer not in ids:  # It is skipped, but its place guides the others.
                ids[layer] = len(self._graph.nodes)
                self._graph.nodes.add()
                if holds_required_state(layer):
                    self.notes["skipped_layers"].append(ids[layer])
            if layer.is_left_out:
                self.notes["skipped_layers"].append(ids[layer])
            edges[edge] = edges[f"layer-{index}"] = layer
            kind = "chosen_names" if layer.label.chosen else "generated_names"
            self.notes[kind][ids[layer]] = layer.label.name or ""
        self.notes["wiring"][ids[node]] = [
            [call.layer and ids[call.layer], *call[1:]] for call in node.wiring
        ]
        return edges | {name: node.children[name] for name in node.attribute_names}

    def _add_tensor(self, node: TensorNode, proto: protos.Message) -> None:
        attribute = node.attribute if isinstance(node, StateNode) else keys.VALUE
        full_name = node.path
        if isinstance(node, StoredNode):
            attribute, full_name = keys.attribute_of(node.keys), node.full_name
        key = self.keys[node] = f"{self._names[node]}/.ATTRIBUTES/{attribute}"
        proto.attributes.add(name=attribute, checkpoint_key=key, full_name=full_name)

    def _add_optimizer(self, node: OptimizerNode) -> None:
        ids, names = self.ids, self._names
        self.notes["optimizers"][ids[node]] = {
            "algorithm": node.algorithm,
            "built": node.is_built,
        }
        self._protos[ids[node]].children.add(
            node_id=len(self._graph.nodes), local_name=keys.SLOTS_EDGE
        )
        slot_list = self._graph.nodes.add()
        for (name, variable), slot in node.slots.items():
            if slot in ids:
                slot_list.slots.add(
                    variable_id=ids[variable], name=name, slot_id=ids[slot]
                )
                above = f"{names[variable]}/.OPTIMIZER_SLOT/{names[node]}"
                names[slot] = f"{above}/{keys.escape(name)}"
