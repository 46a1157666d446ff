"""What each backend of Keras 3 asks of a layer that holds things."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import get_stateless_scope

from ckptstructs.containers.layer.keras3 import tf_checkpoints
from ckptstructs.frameworks.kinds import LAYERS, Kind, kind_of
from ckptstructs.frameworks.tensorflow import trackables, views


class Stateless(keras.Layer):  # type: ignore[misc]
    """JAX, and any backend that keeps no lists of its own."""

    def __init__(self, name: str | None) -> None:
        super().__init__(name=name)

    def _show_to_backend(self, name: str, member: Any) -> None:
        pass

    def _show_to_tensorflow(self, key: str, entry: Any) -> None:
        pass

    def _is_being_captured(self) -> bool:
        # Training and evaluation steps collect losses. Shape inference does not.
        scope = get_stateless_scope()
        return scope is not None and scope.collect_losses

    def _note_use(self, *, training: bool = False) -> None:
        """Called when the host gathers what it is about to train."""


class OnTorch(Stateless):
    """torch clears gradients, and moves weights, through its own registry."""

    def _show_to_backend(self, name: str, member: Any) -> None:
        if kind_of(member) in LAYERS:
            self._modules[name] = member
        elif kind_of(member) is Kind.VARIABLE:
            self._parameters[name] = member.value

    def _track_variables(self) -> None:
        # Keras's version lists the variables once, by paths that may collide.
        self.__dict__["_torch_params"] = {}

    def train(self, mode: bool = True) -> Any:
        self._note_use(training=mode)
        return super().train(mode)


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
    """Also a `tf.Module`, so that one can be the host."""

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
