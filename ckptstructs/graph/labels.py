"""What a layer's name says about which layer it is."""

import hashlib
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ckptstructs.frameworks.keras import layers, wiring

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?", re.DOTALL)


class Label(NamedTuple):
    name: str | None
    # Whether the user certainly chose the name.
    chosen: bool = False
    # For a name that Keras made up, `dense_7`: its family, `dense`, and its number.
    family: str | None = None
    number: int = 0
    # Further names that it may have had. Old files only hint at a layer's name.
    aliases: frozenset[str] = frozenset()


class Place(NamedTuple):
    """Where a layer stands in a Functional model."""

    # Digests of the nearest chosen names on either side, or "" where there is none.
    before: str = ""
    after: str = ""
    # How many layers of its class come before it. Chosen names are counted apart.
    rank: int = 0


def family_of(name: str) -> str:
    """What a class name and its snake_case form have in common."""
    family = name.replace("_", "").lower()
    return "model" if family == "functional" else family


def of_name(name: str, families: Collection[str] | None) -> Label:
    """Reads `name` as made up if its stem is in `families`, or if that is None."""
    match = _NUMBERED.fullmatch(name)
    assert match
    family = family_of(match[1])
    if families is None or family in families:
        return Label(name, False, family, int(match[2] or 0))
    return Label(name, True)


def of_layer(layer: Any) -> Label:
    cls = type(layer).__name__
    if cls.endswith("OpLambda"):  # Keras 2 names these after their op.
        return Label(layer.name)
    return of_name(layer.name, (family_of(cls), *["input"] * (cls == "InputLayer")))


def places(model: Any, by_id: dict[int, Label]) -> dict[int, Place]:
    names = {key: label.name for key, label in by_id.items() if label.chosen}
    families = {key: label.family for key, label in by_id.items()}
    around = wiring.named_neighbours(model, lambda layer: names.get(id(layer)))
    ranks = wiring.ranks(
        model, lambda layer: families.get(id(layer)) or id(type(layer))
    )
    return {
        key: Place(_digest(before), _digest(after), ranks[key])
        for key, (before, after) in around.items()
    }


def _digest(names: wiring.Names) -> str:
    text = json.dumps(sorted(names))
    return hashlib.sha256(text.encode()).hexdigest()[:12] if names else ""


def known_families(live_objects: Collection[Any]) -> set[str]:
    names = {*layers.built_in_names(), *(type(o).__name__ for o in live_objects)}
    return set(map(family_of, names))
