"""Notices when a traced function still uses a constant that a layer has replaced."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ckptstructs.adapters.tensorflow.ops import EagerTensor


class Constants:
    """The tensors and tables that a layer holds now, and that tracing would capture."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._before = dict(_held(layer))

    def are_still_in_use(self) -> bool:
        """Whether one was replaced by another value, and yet lives on somewhere."""
        replaced = list(self._replaced())
        self._before.clear()
        if replaced:
            gc.collect()  # Graphs that nobody uses are in cycles.
        return any(old() is not None for old in replaced)

    def _replaced(self) -> Iterator[weakref.ref[Any]]:
        for name, new in list(_held(self._layer)):
            old = self._before.get(name, new)
            if old is new:
                continue
            if old.dtype.is_numpy_compatible and np.array_equal(old, new):
                vars(self._layer)[name] = old  # So that a later load still knows of it.
            else:
                yield weakref.ref(old)


def _held(layer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(layer).items():
        if isinstance(value, tf.lookup.StaticHashTable):
            value = value.resource_handle
        if isinstance(value, EagerTensor):
            yield name, value
