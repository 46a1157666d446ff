"""From a checkpoint's object graph, whoever wrote it, to our graph of nodes."""

import json
from collections.abc import Collection
from typing import Any

from google.protobuf.message import DecodeError

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import old_files
from ckptstructs.formats.bundle.encode import (
    FORMAT_VERSION,
    GRAPH_KEY,
    NOTES_KEY,
    SLOTS_EDGE,
    VALUE,
)
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.bundle.saved import Saved, pop_stack, settle_paths
from ckptstructs.frameworks.tensorflow import trackables
from ckptstructs.frameworks.tensorflow.protos import TrackableObjectGraph
from ckptstructs.graph import labels, paths
from ckptstructs.graph.nodes import Node, check_count


def is_name_based(reader: Reader) -> bool:
    return GRAPH_KEY not in reader.shapes and not any(
        "/.ATTRIBUTES/" in key for key in reader.shapes
    )


def object_graph(reader: Reader) -> Any:
    if is_name_based(reader):
        raise CheckpointError(
            f"{reader.prefix} is a name-based checkpoint, from TensorFlow 1's "
            "tf.train.Saver. It does not say which object each tensor belongs to. Read "
            "it with tf.train.load_checkpoint, and assign the tensors by name."
        )
    if GRAPH_KEY not in reader.shapes:
        raise reader.damaged("its index has lost the object graph")
    check_count(len(reader.shapes))
    try:
        graph = TrackableObjectGraph.FromString(reader.read_text(GRAPH_KEY))
    except (DecodeError, TypeError):
        raise reader.damaged("its object graph cannot be parsed") from None
    check_count(len(graph.nodes))
    return graph


class Decoded:
    """A file's graph.

    Attributes:
        root: The root node.
        nodes: All nodes, by their numbers in the file.
        generation: The Keras that ckptstructs wrote the file on. None for other writers.
    """

    def __init__(self, reader: Reader, live_objects: Collection[Any] = ()) -> None:
        """The classes of `live_objects` help to tell which layer names were made up."""
        self._reader = reader
        protos = object_graph(reader).nodes
        notes = self._notes()
        self.generation: int | None = notes and notes.get("keras")
        self.nodes = [Saved() for _ in protos]
        try:
            for node, proto in zip(self.nodes, protos, strict=True):
                self._fill(node, proto)
            self.root = self.nodes[0]
            if notes:
                self._apply(notes)
            else:
                old_files.modernise(self.root, labels.known_families(live_objects))
        except (LookupError, ValueError, AttributeError, TypeError):
            raise reader.damaged("its object graph is inconsistent") from None
        settle_paths(self.root)

    def _notes(self) -> Any:
        if NOTES_KEY not in self._reader.shapes:
            return None
        try:
            notes = json.loads(self._reader.read_text(NOTES_KEY))
            is_newer = notes["version"] > FORMAT_VERSION
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._reader.damaged(f"{NOTES_KEY} cannot be parsed") from None
        if is_newer:
            raise CheckpointError(
                f"{self._reader.prefix} has format version {notes['version']}, and this "
                f"ckptstructs reads up to {FORMAT_VERSION}. Upgrade ckptstructs."
            )
        return notes

    def _fill(self, node: Saved, proto: Any) -> None:
        nodes = self.nodes
        # A slice is a list. A repeated field's own iterator ends in a costly exception.
        for edge in proto.children[:]:
            name = edge.local_name
            name = trackables.key_of_edge(name) if "." in name else name
            node.children[name] = nodes[edge.node_id]
        for attribute in proto.attributes[:]:
            self._add_tensors(node, attribute)
        if not node.is_tensor and proto.slot_variables:
            node.slots = {
                (slot.slot_name, nodes[slot.original_variable_node_id]): nodes[
                    slot.slot_variable_node_id
                ]
                for slot in proto.slot_variables
            }

    def _add_tensors(self, node: Saved, attribute: Any) -> None:
        name, key, shapes = (
            attribute.name,
            attribute.checkpoint_key,
            self._reader.shapes,
        )
        if name == "OBJECT_CONFIG_JSON":
            return
        is_one = name == VALUE and key in shapes and key + "-idf_weights" not in shapes
        keys = {"": key} if is_one else self._keys_under(key)
        if not keys:
            raise self._reader.damaged(f"its index has lost {paths.printable(key)}")
        if node.is_tensor:  # Another object's second attribute.
            keys = node.keys | {name + s: k for s, k in keys.items()}
        node.is_tensor, node.keys, node.full_name = True, keys, attribute.full_name
        node.shape = tuple(shapes[key]) if key in shapes else None

    def _keys_under(self, key: str) -> dict[str, str]:
        """One attribute can stand for several tensors, whose keys extend its own."""
        shapes = self._reader.shapes
        known = ("", "-keys", "-values", "-idf_weights")
        found = {suffix: key + suffix for suffix in known if key + suffix in shapes}
        return found or {k.removeprefix(key): k for k in shapes if k.startswith(key)}

    def _apply(self, notes: dict[str, Any]) -> None:
        nodes = self.nodes
        for number, name in notes["chosen_names"].items():
            nodes[int(number)].label = labels.Label(name, chosen=True)
        for number, name in notes["generated_names"].items():
            nodes[int(number)].label = labels.of_name(name, None)
        for number, edges in notes["optional"].items():
            nodes[int(number)].optional = frozenset(edges)
        for number, facts in notes["optimizers"].items():
            node: Node = nodes[int(number)]
            node.algorithm, node.is_built = facts["algorithm"], facts["built"]
            node.slots = node.children.pop(SLOTS_EDGE).slots or {}
        for number, places in notes["places"].items():
            nodes[int(number)].places = {
                nodes[int(n)]: labels.Place(*at) for n, at in places.items()
            }
        for number in notes["stacks"]:
            nodes[number].stack_layers(pop_stack(nodes[number]))
