"""The nested `repr` of a container."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import Any

from ckptstructs.adapters import anatomy
from ckptstructs.adapters.kinds import Kind, kind_of


def describe(value: Any) -> str:
    kind, name = kind_of(value), type(value).__name__
    if kind is Kind.CONTAINER:
        lines = "\n".join(_keyed(value) if hasattr(value, "keys") else _folded(value))
        return f"{name}(\n{textwrap.indent(lines, '  ')}\n)" if lines else f"{name}()"
    if kind is Kind.VARIABLE:
        return f"Variable({value.shape}, {getattr(value.dtype, 'name', value.dtype)})"
    if kind is not Kind.LAYER:
        return name
    if not value.built:
        return f"{name}(unbuilt)"
    count = sum(math.prod(weight.shape) for weight in value.weights)
    return f"{name}({count:,} params)" if count else name


def _keyed(container: Any) -> Iterator[str]:
    for key, entry in anatomy.parts(container):
        yield f"{key!r}: {describe(entry)}"


def _folded(container: Any) -> Iterator[str]:
    texts = [(key, describe(entry)) for key, entry in anatomy.parts(container)]
    for text, run in itertools.groupby(texts, key=lambda keyed: keyed[1]):
        keys = [key for key, _ in run]
        if len(keys) == 1:
            yield f"({keys[0]}): {text}"
        else:
            yield f"({keys[0]}-{keys[-1]}): {len(keys)} x {text}"
