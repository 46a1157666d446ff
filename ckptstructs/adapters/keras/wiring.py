"""How a Functional model's layers are connected and labelled, on either Keras."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ckptstructs.adapters.keras.classes import (
    generation_of,
)
from ckptstructs.graph.labels import GraphPosition, Label, family_of, of_name

Names = frozenset[str]


def named_neighbours(
    model: Any, chosen_name: Callable[[Any], str | None]
) -> dict[int, tuple[Names, Names]]:
    """For each layer's id, the nearest chosen names before it, and those after it.

    The keys of a dict of inputs or outputs count as names.
    """
    calls, layer_of = calls_in(model)
    inputs, outputs = ends(model)
    names = {key: chosen_name(layer) for key, layer in layer_of.items()}
    before, after = _keys_by_call(inputs, calls), _keys_by_call(outputs, calls)

    def pass_on(found: dict[int, set[str]], source: Any, target: Any) -> None:
        if id(source) in found and id(target) in found:
            name = names[id(source)]
            found[id(target)] |= {name} if name else found[id(source)]

    for call in calls:
        for parent in call.parent_nodes:
            pass_on(before, parent, call)
    for call in reversed(calls):
        for parent in call.parent_nodes:
            pass_on(after, call, parent)

    around: dict[int, tuple[Names, Names]] = {}
    for key, layer in layer_of.items():  # A shared layer has several calls.
        earlier, later = around.get(id(layer), (frozenset(), frozenset()))
        around[id(layer)] = (earlier | before[key], later | after[key])
    return around


def ranks(model: Any, family: Callable[[Any], Hashable]) -> dict[int, int]:
    """For each layer's id, the most layers of its family on any path that leads to it."""
    calls, layer_of = calls_in(model)
    passed: dict[int, Counter[Hashable]] = {}
    found: dict[int, int] = {}
    for call in calls:
        counts = passed[id(call)] = Counter()
        for parent in call.parent_nodes:
            counts |= passed.get(id(parent), Counter())
        layer = layer_of[id(call)]
        found.setdefault(id(layer), counts[family(layer)])
        counts[family(layer)] += 1
    return found


def ends(model: Any) -> tuple[Any, Any]:
    """A Functional model's inputs and outputs, nested as the user gave them."""
    if generation_of(model) == 3:
        return model._inputs_struct, model._outputs_struct
    return model._nested_inputs, model._nested_outputs


def calls_in(model: Any) -> tuple[list[Any], dict[int, Any]]:
    """The calls, each after those that it depends on, and the layer of each by its id."""
    by_depth = model._nodes_by_depth
    calls = [
        call for depth in sorted(by_depth, reverse=True) for call in by_depth[depth]
    ]
    is_keras_3 = generation_of(model) == 3
    return calls, {id(c): c.operation if is_keras_3 else c.layer for c in calls}


def _keys_by_call(ends: Any, calls: Iterable[Any]) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {id(call): set() for call in calls}
    for key, tensor in ends.items() if isinstance(ends, dict) else ():
        if history := getattr(tensor, "_keras_history", None):
            layer, index, _ = history
            found.get(id(layer._inbound_nodes[index]), set()).add(str(key))
    return found


def of_layer(layer: Any) -> Label:
    cls = type(layer).__name__
    if cls.endswith("OpLambda"):  # Keras 2 names these after their op.
        return Label(layer.name)
    if cls == "InputLayer":
        return of_name(layer.name, (family_of(cls), "input"))
    return of_name(layer.name, (family_of(cls),))


def positions(model: Any, by_id: dict[int, Label]) -> dict[int, GraphPosition]:
    names = {key: label.name for key, label in by_id.items() if label.chosen}
    families = {key: label.family for key, label in by_id.items()}
    around = named_neighbours(model, lambda layer: names.get(id(layer)))
    ranked = ranks(model, lambda layer: families.get(id(layer)) or id(type(layer)))
    return {
        key: GraphPosition(_digest(before), _digest(after), ranked[key])
        for key, (before, after) in around.items()
    }


def _digest(names: Names) -> str:
    text = json.dumps(sorted(names))
    return hashlib.sha256(text.encode()).hexdigest()[:12] if names else ""
