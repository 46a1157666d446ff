"""How the settings of two runs differ. Only what both give is compared."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptstructs.adapters.data_digests import ABOUT
from ckptstructs.graph import paths

Keys = Sequence[str]
_ABSENT = "not given"
_DERIVED = ("built", "axis", "dtype", "autocast")
_LONGEST_SHOWN, _MOST_LINES = 60, 12


class Difference(NamedTuple):
    keys: Keys
    there: Any
    here: Any

    @property
    def path(self) -> str:
        return "/".join(filter(None, self.keys))

    @property
    def is_plain(self) -> bool:
        """Whether both values are numbers, or both flags, or both text."""
        kinds = {type(self.there), type(self.here)}
        return kinds <= {int, float} or kinds in ({bool}, {str})


def between(
    there: Any, here: Any, keys: Keys = (), *, is_whole: bool = False
) -> Iterator[Difference]:
    """Lists what differs. With `is_whole`, that includes a key that only one side has."""
    if isinstance(there, dict) and isinstance(here, dict):
        if is_whole:
            names = list(there | here)
        elif ABOUT in there and ABOUT in here:
            (one, tolerance), (other, _) = there[ABOUT], here[ABOUT]
            if abs(one - other) > tolerance:
                yield Difference(keys, there, here)
            return
        else:  # The settings of two classes say nothing about each other.
            names = [name for name in here if name in there]
            kinds = [n for n in ("class", "function", "shape") if n in names]
            names = [n for n in kinds if there[n] != here[n]] or names
        for name in names:
            pair = there.get(name, _ABSENT), here.get(name, _ABSENT)
            yield from between(*pair, (*keys, name), is_whole=is_whole)
    elif _are_lists_of_parts(there, here):
        for number, pair in enumerate(zip(there, here, strict=True)):
            yield from between(*pair, (*keys, str(number)), is_whole=is_whole)
    elif there != here and json.dumps(there) != json.dumps(here):  # NaN is NaN.
        yield Difference(keys, there, here)


def of_layers(there: Any, here: Any, *, is_same_keras: bool) -> Iterator[Difference]:
    """Another Keras, or building a layer, may put a setting in another form.

    One backend builds later than another. In such cases only plain settings count.
    """
    for path in filter(there.__contains__, here):
        is_exact = is_same_keras and there[path]["built"] == here[path]["built"]
        for one in between(there[path], here[path], ["layers", path]):
            if is_exact or (
                one.is_plain and len(one.keys) == 3 and one.keys[2] not in _DERIVED
            ):
                yield one


def _are_lists_of_parts(there: Any, here: Any) -> bool:
    return (
        isinstance(there, list)
        and isinstance(here, list)
        and len(there) == len(here)
        and any(isinstance(item, dict | list) for item in there)
    )


def described(differences: Sequence[Difference]) -> str:
    """A line for each, and just one for the same change in many places."""
    alike: dict[str, list[Difference]] = {}
    for one in differences:
        alike.setdefault(str((one.keys[0], one.keys[-1], *one[1:])), []).append(one)
    lines = []
    for first, *more in alike.values():
        change = f"was {_shown(first.there)}, and is {_shown(first.here)}"
        if first.keys[0] == "data" and first.keys[-1] == "values":
            change = "are others"
        elsewhere = f" (and {len(more)} more like it)" if more else ""
        lines.append(paths.printable(f"  {first.path} {change}{elsewhere}"))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("class") or value.get("function") or value
    text = value if value is _ABSENT else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
