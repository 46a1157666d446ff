"""What the TensorFlow backend of Keras 3 asks of a layer that holds things."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from keras.src.backend.common.stateless_scope import get_stateless_scope

from ckptstructs.adapters.tensorflow import trackables, views
from ckptstructs.containers.layer.keras3 import tf_checkpoints
from ckptstructs.containers.layer.keras3.backends import Stateless


class _RawVariables(Sequence[Any]):
    """Where a `tf.Module` host, which searches `vars()`, finds Keras 3's variables."""

    def __init__(self, layer: Any) -> None:
        self._layer = weakref.ref(layer)

    def __iter__(self) -> Iterator[Any]:
        layer: Any = self._layer()
        return (variable._value for variable in layer.variables)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class OnTensorFlow(Stateless, tf.Module):  # type: ignore[misc]
    """A container on TensorFlow. It is a `tf.Module` too, so that one can be its host."""

    # Keras assigns `name`, which `tf.Module` makes read-only.
    name = ""

    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        trackables.forget_dependencies(self)
        self.__dict__["_raw_variables"] = _RawVariables(self)

    def _show_to_tensorflow(self, key: str, entry: Any) -> None:
        if key in self._deferred_dependencies:
            tf_checkpoints.prepare(entry)
        self._track_trackable(views.trackable_for(entry), key)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        # Keras would add its own lists, whose names are valid keys too.
        children = trackables.Trackable._trackable_children(self)
        for child in children.values():
            tf_checkpoints.prepare(child)
        return children

    def _is_being_captured(self) -> bool:
        # On this backend, only shape inference is stateless.
        return trackables.in_function_or_tape() and get_stateless_scope() is None
