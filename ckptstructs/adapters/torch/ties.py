"""Tensors that are tied by their memory. Importing this does not import torch.

`b.data = a.data` and `Parameter(a.t())` make two variables of one, so a load of two
different values would keep just the last.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import Node


def contested(
    objects: Mapping[Node, Any], read: Callable[[Node], Array]
) -> Iterator[tuple[Node, Node]]:
    """Yields the tied nodes that could not both hold the values that `read` gives."""
    if not (torch := sys.modules.get("torch")):
        return
    first_at: dict[int, Node] = {}
    for node, variable in objects.items():
        tensor: Any = getattr(variable, "_value", None)
        if type(tensor) not in (torch.nn.Parameter, torch.Tensor):
            continue
        first = first_at.setdefault(address := tensor.data_ptr(), node)
        if first is node or not address:
            continue
        both = objects[first], variable
        # An array that has a slot gets a new one there if it must.
        if not any(getattr(one, "slot", None) for one in both) and _overwrites(
            [one._value for one in both], [read(first), read(node)]
        ):
            yield first, node


def _overwrites(tensors: list[Any], values: list[Array]) -> bool:
    """Whether the second value changes the first, in memory laid out as these are."""
    memory = np.empty(max(map(_extent, tensors, values)), "u1")
    views = []
    for tensor, value in zip(tensors, values, strict=True):
        strides = [stride * value.itemsize for stride in tensor.stride()]
        views.append(np.ndarray(value.shape, value.dtype, memory, 0, strides))
        views[-1][...] = value
    return views[0].tobytes() != values[0].tobytes()


def _extent(tensor: Any, value: Array) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum(max(size - 1, 0) * stride for size, stride in steps)
    return int((last + 1) * value.itemsize)
