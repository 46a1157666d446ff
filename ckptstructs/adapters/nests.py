"""Finds the tensors in a call's arguments or results."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def leaves(nested: Any, is_leaf: Any, key: str = "") -> list[tuple[str, Any]]:
    """The tensors in tuples, lists and dicts, each with the keys and positions that lead to it."""
    if is_leaf(nested):
        return [(key, nested)]
    if dataclasses.is_dataclass(nested) and not isinstance(nested, Mapping | type):
        nested = vars(nested)
    members: Any = nested.items() if isinstance(nested, Mapping) else ()
    members = enumerate(nested) if isinstance(nested, list | tuple) else members
    return [
        found
        for name, inner in members
        for found in leaves(inner, is_leaf, f"{key}/{name}")
    ]
