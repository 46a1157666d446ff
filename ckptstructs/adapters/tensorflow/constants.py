"""Notices when a traced function still uses a constant that a layer has replaced."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ckptstructs.adapters.tensorflow.ops import EagerTensor


class Constants:
    """The tensors and tables that a layer holds now, and that tracing would capture."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._before = {
            n: v for n, v in vars(layer).items() if _captured(v) is not None
        }

    def replaced(self) -> Iterator[Any]:
        """The constants in whose place the layer now has another value."""
        for name, old in self._before.items():
            new = vars(self._layer).get(name, old)
            is_tensor = isinstance(old, EagerTensor) and isinstance(new, EagerTensor)
            if is_tensor and old.dtype.is_numpy_compatible and np.array_equal(old, new):
                vars(self._layer)[name] = old  # So that a later load still knows of it.
            elif new is not old:
                yield _captured(old)

    def put_back(self) -> None:
        """Gives the layer the very objects again, which is what the traces have."""
        vars(self._layer).update(self._before)


def _captured(value: Any) -> Any:
    if isinstance(value, tf.lookup.StaticHashTable):
        value = value.resource_handle
    return value if isinstance(value, EagerTensor) else None


def still_traced(by_path: Mapping[str, Constants]) -> list[str]:
    """The paths of the layers whose old constants some function has captured."""
    old = {
        id(tensor): path for path, held in by_path.items() for tensor in held.replaced()
    }
    if not old:
        return []
    gc.collect()  # Graphs that nobody uses are in cycles.
    graphs = (
        o for o in gc.get_objects() if issubclass(type(o), tf.__internal__.FuncGraph)
    )
    captured = (id(tensor) for graph in graphs for tensor in _captures(graph))
    return list(dict.fromkeys(old[number] for number in captured if number in old))


def _captures(graph: Any) -> list[Any]:
    captures = graph.function_captures
    return [*captures.by_val_external.values()]
