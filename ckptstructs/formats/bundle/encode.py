"""From a graph of nodes to checkpoint keys and TensorFlow's object graph."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ckptstructs.formats.bundle import keys, protos
from ckptstructs.graph import forms
from ckptstructs.graph.forms import Form
from ckptstructs.graph.nodes import (
    LeafNode,
    LeftOutNode,
    Node,
    OptimizerNode,
    StackNode,
    StateNode,
    StoredNode,
    form_of,
)
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import holds_weights


class Encoding:
    """The keys of the tensors among `nodes`, and the texts that describe them all."""

    def __init__(
        self,
        nodes: list[Node],
        generation: int | None,
        left_out: Mapping[Node, LeftOutNode],
        unfolded: Collection[Node] = (),
    ) -> None:
        """`nodes` is in the order of `reachable`, and `generation` that of their Keras."""
        self.keys: dict[LeafNode, str] = {}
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
            "roles": {},
            "frozen": {},
        }
        # Each form, with the nodes that have it. Most have one of a few.
        self._forms: dict[str, tuple[Form, list[int]]] = {}
        by_facts: dict[str, tuple[Any, list[int]]] = {}
        for node in nodes:
            if node.facts:
                alike = by_facts.setdefault(repr(node.facts), (node.facts, []))
                alike[1].append(self.ids[node])
            if node in unfolded:
                self._add_edges(node, node.members)
            elif node.children:
                self._add_edges(node, node.children)
        usual = Role.WEIGHT
        for node, proto in zip(nodes, self._protos, strict=True):
            if node in unfolded:
                self._note_form(self.ids[node], form_of(node))
                continue
            if node.role is not usual:
                self.notes["roles"].setdefault(node.role, []).append(self.ids[node])
            if node.form:
                self._note_form(self.ids[node], node.form)
            if node in left_out and (spec := left_out[node].spec):
                facts = [spec.dtype.name, spec.shape, left_out[node].checksum]
                self.notes["frozen"][self.ids[node]] = facts
            elif isinstance(node, LeafNode):
                self._add_tensor(node, proto)
            elif isinstance(node, OptimizerNode):
                self._add_optimizer(node)
        self.notes["forms"] = list(self._forms.values())
        self.notes["facts"] = list(by_facts.values())

    def texts(self) -> dict[str, bytes]:
        return {
            keys.GRAPH_KEY: self._graph.SerializeToString(),
            keys.NOTES_KEY: json.dumps(self.notes).encode(),
        }

    def _note_form(self, number: int, form: Form | None) -> None:
        if form:
            self._forms.setdefault(repr(form), (form, []))[1].append(number)

    def _add_edges(self, node: Node, edges: Mapping[str, Node]) -> None:
        ids, names = self.ids, self._names
        if isinstance(node, StackNode):
            edges = self._stack_edges(node)
        above = "" if node is self._root else names[node] + "/"
        add = self._protos[ids[node]].children.add
        for name, child in edges.items():
            edge = keys.edge_name(name) if "." in name else name
            if child in ids:
                add(node_id=ids[child], local_name=edge)
                if child not in names:
                    names[child] = above + keys.escape(edge)
            elif form_of(node):
                # So that a load does not take it for a key that the structure has lost.
                add(node_id=len(self._graph.nodes), local_name=edge)
                self._note_form(len(self._graph.nodes), forms.SKIPPED)
                self._graph.nodes.add()

    def _stack_edges(self, node: StackNode) -> dict[str, Node]:
        edges: dict[str, Node] = {}
        ids = self.ids
        self.notes["stacks"].append(ids[node])
        for index, (edge, layer) in enumerate(node.stack.items()):
            if layer not in ids:  # It is skipped, but its place guides the others.
                ids[layer] = len(self._graph.nodes)
                self._graph.nodes.add()
                if holds_weights(layer):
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

    def _add_tensor(self, node: LeafNode, proto: protos.Message) -> None:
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
