"""What a layer's name says about which layer it is."""

import re
from collections.abc import Collection
from typing import NamedTuple

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?", re.DOTALL)
_OF_KERAS_1 = re.compile(r"^convolution(?=\dd)")


class Label(NamedTuple):
    name: str | None
    # Whether the user certainly chose the name.
    chosen: bool = False
    # For a name that Keras made up, `dense_7`: its family, `dense`, and its number.
    family: str | None = None
    number: int = 0
    # Further names that it may have had. Old files only hint at a layer's name.
    aliases: frozenset[str] = frozenset()


class GraphPosition(NamedTuple):
    """Where a layer stands in a Functional model."""

    # Digests of the nearest chosen names on either side, or "" where there is none.
    before: str = ""
    after: str = ""
    # How many layers of its class come before it. Chosen names are counted apart.
    rank: int = 0


def family_of(name: str) -> str:
    """What a class name and its snake_case form have in common."""
    family = _OF_KERAS_1.sub("conv", name.replace("_", "").lower())
    return "model" if family == "functional" else family


def of_name(name: str, families: Collection[str] | None) -> Label:
    """Reads `name` as made up if its stem is in `families`, or if that is None."""
    match = _NUMBERED.fullmatch(name)
    assert match
    family = family_of(match[1])
    if families is None or family in families:
        return Label(name, False, family, int(match[2] or 0))
    return Label(name, True)
