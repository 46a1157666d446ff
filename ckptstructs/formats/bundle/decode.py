"""From a checkpoint's object graph, whoever wrote it, to our graph of nodes."""

import functools
import json
from collections.abc import Collection
from typing import Any, TypeVar

from ckptstructs.compat.notes import upgrade
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import keys, object_graph, old_files, origin, protos
from ckptstructs.formats.bundle.stack_edges import pop_stack
from ckptstructs.formats.foreign import scopes
from ckptstructs.formats.weights_file import Described, FileGraph
from ckptstructs.graph import dtypes, labels, paths
from ckptstructs.graph.dtypes import Spec
from ckptstructs.graph.nodes import (
    DESCRIPTION,
    Call,
    LayerNode,
    LeftOutNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
)
from ckptstructs.graph.roles import Role

_Node = TypeVar("_Node", bound=Node)
_Notes = dict[str, Any]  # The parsed JSON.


def file_graph(file: Described, layer_classes: Collection[str]) -> FileGraph:
    if object_graph.is_name_based(file):
        return scopes.file_graph(file, layer_classes)
    objects = object_graph.read(file).nodes[:]
    notes = _read_notes(file)
    try:
        nodes = _nodes(file, objects, _noted_nodes(notes) if notes else {})
        root = nodes[0]
        if notes:
            _apply(notes, nodes, layer_classes)
            if notes["version"] < keys.FORMAT_VERSION:
                upgrade(notes, nodes, file.read_text)
            _stack_layers(notes, nodes)
            graph = FileGraph(root, notes.get("keras"), notes["version"])
            if origin.NOTE in notes:
                graph = origin.graph_of(notes[origin.NOTE], root, graph.generation)
        else:
            graph = FileGraph(old_files.modernise(root, layer_classes))
    except (LookupError, ValueError, AttributeError, TypeError, OverflowError):
        raise file.damaged("its object graph is inconsistent") from None
    return graph


def _read_notes(file: Described) -> _Notes | None:
    if keys.NOTES_KEY not in file.tensors:
        return None
    text = file.read_text(keys.NOTES_KEY)
    try:
        notes: _Notes = json.loads(text)
        is_newer = notes["version"] > keys.FORMAT_VERSION
    except (ValueError, LookupError, TypeError, RecursionError):
        raise file.damaged(f"{keys.NOTES_KEY} cannot be parsed") from None
    if is_newer:
        raise CheckpointError(
            f"{file.name} has format version {notes['version']}, and this ckptstructs "
            f"reads up to {keys.FORMAT_VERSION}. Upgrade ckptstructs."
        )
    return notes


def _noted_nodes(notes: _Notes) -> dict[int, Node]:
    """The nodes that TensorFlow's graph does not tell from any other."""
    listed: dict[str, type[Node]] = {
        "chosen_names": LayerNode,
        "generated_names": LayerNode,
        "stacks": StackNode,
        "optimizers": OptimizerNode,
    }
    layers = notes[origin.NOTE]["layers"] if origin.NOTE in notes else ()
    found: dict[int, Node] = {int(n): LayerNode() for n in layers}
    found |= {int(n): cls() for name, cls in listed.items() for n in notes[name]}
    for number, (dtype, shape, checksum) in notes.get("frozen", {}).items():
        spec = Spec(dtypes.named(str(dtype)), tuple(map(int, shape)))
        found[int(number)] = LeftOutNode(spec, int(checksum))
    return found


def _nodes(
    file: Described, objects: list[protos.Message], noted: dict[int, Node]
) -> list[Node]:
    nested = _nested_state(file.tensors)
    nodes: list[Node] = []
    # A slice is a list. A repeated field's own iterator ends in a costly exception.
    for number, proto in enumerate(objects):
        node = (
            _stored_node(file, listed[:], nested)
            if (listed := proto.attributes)
            else None
        )
        if not node and proto.slots:
            nodes.append(OptimizerNode())
        else:
            nodes.append(node or noted.get(number) or Node())
    by_id = dict(enumerate(nodes))  # A list would take negative numbers.
    for parent, proto in zip(nodes, objects, strict=True):
        for edge in edges[:] if (edges := proto.children) else ():
            name = edge.local_name
            name = keys.key_of_edge(name) if "." in name else name
            parent.children[name] = by_id[edge.node_id]
        if type(parent) is OptimizerNode:
            parent.slots = {
                (slot.name, by_id[slot.variable_id]): by_id[slot.slot_id]
                for slot in proto.slots
            }
    return nodes


def _nested_state(listed: Collection[str]) -> dict[str, dict[str, str]]:
    """Under each key that is only the stem of several, those keys by their suffixes."""
    found: dict[str, dict[str, str]] = {}
    for key in listed:
        stem, end, suffix = key.partition(keys.VALUE_END)
        if suffix:
            found.setdefault(stem + end, {})[suffix] = key
    return found


def _stored_node(
    file: Described,
    attributes: list[protos.Message],
    nested: dict[str, dict[str, str]],
) -> StoredNode | None:
    node, tensors = None, file.tensors
    for attribute in attributes:
        name, key = attribute.name, attribute.checkpoint_key
        if name == "OBJECT_CONFIG_JSON":
            continue
        spec = tensors.get(key)
        if name == keys.VALUE and key.endswith(keys.VALUE_END):
            found = {"": key} if spec else {}
            if key in nested:
                found |= nested[key]
        else:
            found = _keys_under(key, tensors)
        if not found:
            raise file.damaged(f"its index has lost {paths.printable(key)}")
        if node:  # Another object's second attribute.
            found = node.keys | {name + suffix: k for suffix, k in found.items()}
        node = StoredNode(found, spec, attribute.full_name)
    if node and DESCRIPTION in node.keys:
        node.describe = functools.cache(
            functools.partial(_description, file, node.keys[DESCRIPTION])
        )
        node.specs = tensors
    return node


def _description(file: Described, key: str) -> Any:
    try:
        return json.loads(file.read_text(key))
    except (ValueError, RecursionError):
        raise file.damaged(f"{paths.of_key(key)} cannot be parsed") from None


def _keys_under(key: str, listed: Collection[str]) -> dict[str, str]:
    """The keys of an attribute's tensors, by suffix.

    One attribute can stand for several tensors, whose keys extend its own.
    """
    known = ("", "-keys", "-values")
    found = {suffix: key + suffix for suffix in known if key + suffix in listed}
    return found or {k.removeprefix(key): k for k in listed if k.startswith(key)}


def _node_at(nodes: list[Node], number: str | int, cls: type[_Node]) -> _Node:
    if not isinstance(node := nodes[int(number)], cls):
        raise TypeError(f"Node {number} is not a {cls.__name__}.")
    return node


def _apply(notes: _Notes, nodes: list[Node], layer_classes: Collection[str]) -> None:
    for number, name in notes["chosen_names"].items():
        _node_at(nodes, number, LayerNode).label = labels.Label(str(name), chosen=True)
    for number, name in notes["generated_names"].items():
        _node_at(nodes, number, LayerNode).label = labels.of_name(name, None)
    if origin.NOTE in notes:
        origin.describe_layers(notes[origin.NOTE], nodes, layer_classes)
    for number, facts in notes["optimizers"].items():
        optimizer = _node_at(nodes, number, OptimizerNode)
        optimizer.algorithm = facts["algorithm"] and str(facts["algorithm"])
        optimizer.is_built = bool(facts["built"])
        if isinstance(slots := optimizer.children.pop(keys.SLOTS_EDGE), OptimizerNode):
            optimizer.slots = slots.slots
    for role, numbers in notes.get("roles", {}).items():
        for number in numbers:
            nodes[number].role = Role(role)
    for form, numbers in notes.get("forms", ()):
        for number in numbers:
            nodes[number].form = {**form, "type": str(form["type"])}
    for facts, numbers in notes.get("facts", ()):
        for number in numbers:
            nodes[number].facts = {**facts}
    for number, positions in notes.get("places", {}).items():
        _node_at(nodes, number, StackNode).positions = {
            _node_at(nodes, layer, LayerNode): labels.GraphPosition(
                str(before), str(after), int(rank)
            )
            for layer, (before, after, rank) in positions.items()
        }
    for number in notes.get("skipped_layers", ()):
        _node_at(nodes, number, LayerNode).is_left_out = True


def _stack_layers(notes: _Notes, nodes: list[Node]) -> None:
    for number in notes["stacks"]:
        model = _node_at(nodes, number, StackNode)
        model.stack_layers(pop_stack(model))
    for number, calls in notes.get("wiring", {}).items():
        _node_at(nodes, number, StackNode).wiring = [
            _call(
                n, None if layer is None else _node_at(nodes, layer, LayerNode), *facts
            )
            for n, (layer, *facts) in enumerate(calls)
        ]


def _call(index: int, layer: LayerNode | None, *facts: Any) -> Call:
    kind, detail, sources, key, ends, serial, settings = facts
    fed = tuple((int(source), int(output)) for source, output in sources)
    if not all(0 <= source < index for source, _ in fed):
        raise ValueError("A call comes before one that feeds it.")
    serial = None if serial is None else int(serial)
    ends = tuple(map(str, ends))
    return Call(
        layer, str(kind), str(detail), fed, str(key), ends, serial, str(settings)
    )
