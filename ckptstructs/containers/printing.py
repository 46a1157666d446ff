"""The nested `repr` of a container."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import Any

from ckptstructs.adapters.keras.classes import is_container, is_layer, is_variable
from ckptstructs.live.handlers import (
    tracked_parts,
)


def describe(value: Any) -> str:
    name = type(value).__name__
    if is_container(value):
        lines = "\n".join(_keyed(value) if hasattr(value, "keys") else _folded(value))
        return f"{name}(\n{textwrap.indent(lines, '  ')}\n)" if lines else f"{name}()"
    if is_variable(value):
        return f"Variable({value.shape}, {getattr(value.dtype, 'name', value.dtype)})"
    if not is_layer(value):
        return name
    if not value.built:
        return f"{name}(unbuilt)"
    count = sum(math.prod(weight.shape) for weight in value.weights)
    return f"{name}({count:,} params)" if count else name


def _keyed(container: Any) -> Iterator[str]:
    for key, entry in tracked_parts(container):
        yield f"{key!r}: {describe(entry)}"


def _folded(container: Any) -> Iterator[str]:
    texts = [(key, describe(entry)) for key, entry in tracked_parts(container)]
    for text, run in itertools.groupby(texts, key=lambda keyed: keyed[1]):
        keys = [key for key, _ in run]
        if len(keys) == 1:
            yield f"({keys[0]}): {text}"
        else:
            yield f"({keys[0]}-{keys[-1]}): {len(keys)} x {text}"
