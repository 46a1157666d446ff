"""The labels of live layers, and where they stand, for a file that has no wiring."""

import hashlib
import json
from typing import Any

from ckptstructs.adapters.keras import wiring
from ckptstructs.graph.labels import GraphPosition, Label, family_of, of_name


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
    around = wiring.named_neighbours(model, lambda layer: names.get(id(layer)))
    ranks = wiring.ranks(
        model, lambda layer: families.get(id(layer)) or id(type(layer))
    )
    return {
        key: GraphPosition(_digest(before), _digest(after), ranks[key])
        for key, (before, after) in around.items()
    }


def _digest(names: wiring.Names) -> str:
    text = json.dumps(sorted(names))
    return hashlib.sha256(text.encode()).hexdigest()[:12] if names else ""
