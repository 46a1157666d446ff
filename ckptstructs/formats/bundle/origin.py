"""The note by which a converted file is matched just as its source was."""

from collections.abc import Collection, Sequence
from typing import Any

from ckptstructs.formats.bundle.encode import Encoding
from ckptstructs.formats.foreign import trees
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import labels
from ckptstructs.graph.labels import Label
from ckptstructs.graph.nodes import LayerNode, Node, StackNode
from ckptstructs.graph.schemes import Scheme

NOTE = "origin"


def add_notes(encoding: Encoding, graph: FileGraph) -> None:
    ids, notes = encoding.ids, encoding.notes
    if graph.version >= 2:
        return
    layers = [node for node in ids if isinstance(node, LayerNode)]
    notes[NOTE] = {
        "scheme": graph.scheme.value,
        "version": graph.version,
        "loose_slots": graph.has_loose_slots,
        "layers": {
            ids[layer]: {
                "label": [*layer.label[:-1], sorted(layer.label.aliases)],
                "class": layer.family,
                "keyed": layer.is_keyed,
                "numbers": {n: ids[v] for n, v in layer.stored_as.items() if v in ids},
            }
            for layer in layers
        },
    }
    notes["places"] = {
        ids[model]: {ids[layer]: place for layer, place in model.positions.items()}
        for model in layers
        if isinstance(model, StackNode) and model.positions
    }


def describe_layers(
    note: dict[str, Any], nodes: Sequence[Node], layer_classes: Collection[str]
) -> None:
    # With no model at hand, the made-up names of the user's classes looked chosen.
    families = set(map(labels.family_of, layer_classes)) - trees.families_of(())
    for number, facts in note["layers"].items():
        layer = nodes[int(number)]
        if not isinstance(layer, LayerNode):
            raise TypeError(f"Node {number} is not a layer.")
        name, chosen, family, serial, aliases = facts["label"]
        label = Label(
            name and str(name), bool(chosen), family and str(family), int(serial)
        )
        if chosen and not note["version"]:
            label = labels.of_name(str(name), families)
        layer.label = label._replace(aliases=frozenset(map(str, aliases)))
        is_by_class = note["scheme"] == Scheme.KERAS_3.value
        layer.family = str(facts["class"]) or (is_by_class and label.family) or ""
        layer.is_keyed = bool(facts["keyed"])
        layer.stored_as = {name: nodes[int(n)] for name, n in facts["numbers"].items()}


def graph_of(note: dict[str, Any], root: Node, generation: int | None) -> FileGraph:
    version, scheme = int(note["version"]), Scheme(note["scheme"])
    return FileGraph(root, generation, version, scheme, bool(note["loose_slots"]))
