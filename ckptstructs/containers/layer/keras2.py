"""How a layer that holds things plugs into Keras 2."""

import contextlib
import importlib
from typing import Any

import tensorflow as tf

from ckptstructs.adapters.keras import active, variables
from ckptstructs.adapters.keras.classes import (
    is_layer,
    is_metric,
    is_variable,
)
from ckptstructs.adapters.tensorflow import trackables

keras = active.module()
# Holds the scope in which Keras rebuilds a shared object only once.
_serialization = importlib.import_module(
    f"{keras.__name__}.src.saving.serialization_lib"
)


class BaseLayer(keras.layers.Layer):  # type: ignore[misc, name-defined]
    """Fills Keras's tracking lists directly, because its `setattr` is O(n)."""

    TRACKING_LISTS = (
        "_self_tracked_trackables",
        "_trainable_weights",
        "_non_trainable_weights",
        "_metrics",
    )

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)
        trackables.forget_dependencies(self)
        self._enlisted: set[int] = set()

    def _enlist(self, name: str, member: Any) -> None:
        if id(member) in self._enlisted:
            return
        if is_variable(member) and member.trainable:
            self._trainable_weights.append(member)
        elif is_variable(member):
            self._non_trainable_weights.append(member)
        elif is_metric(member):
            self._metrics.append(member)
        elif is_layer(member):
            self._self_tracked_trackables.append(member)
        self._enlisted.add(id(member))
        if is_variable(member):
            # In graph mode, Keras's session initializes the variables it knows of.
            keras.__internal__.backend.track_variable(member)
        if not self.trainable:
            self._freeze(member)

    def _delist(self, name: str, member: Any) -> None:
        self.__dict__.pop(name, None)
        self._enlisted.discard(id(member))
        for list_name in self.TRACKING_LISTS:
            listed = getattr(self, list_name)
            listed[:] = [other for other in listed if other is not member]

    def _freeze(self, member: Any) -> None:
        if is_layer(member):
            member.trainable = False

    @property
    def _trainable(self) -> Any:
        return self.__dict__["_trainable"]

    @_trainable.setter
    def _trainable(self, trainable: Any) -> None:
        # A host sets this flag directly, and not through `trainable`.
        if trainable and not self.__dict__.get("_trainable", True):
            for layer in self._flatten_layers():
                for weight in layer._trainable_weights:
                    variables.let_tapes_watch(weight)
        self.__dict__["_trainable"] = trainable

    def _trains_when_thawed(self, variable: Any) -> bool:
        return bool(getattr(variable, "trainable", False))

    def _sublayers(self) -> list[Any]:
        return list(self._self_tracked_trackables)

    def _rename(self, name: str) -> None:
        self._name = name

    def _show_to_tensorflow(self, key: str, entry: Any) -> None:
        self._track_trackable(entry, key)

    def _is_framework_attribute(self, name: str) -> bool:
        """Whether Keras, and not the user, sets this attribute.

        Keras's SavedModel loader and saver keep their notes on each layer.
        """
        return name in ("_serialized_attributes", "keras_api", "_metrics", "call")

    def _is_being_captured(self) -> bool:
        return trackables.in_function_or_tape()

    def _note_use(self, *, training: bool = False) -> None:
        """Lets a subclass note that it is in use.

        Called when the host gathers what it is about to train.
        """

    @property
    def trainable_weights(self) -> list[Any]:
        self._note_use()
        return list(super().trainable_weights)

    @property
    def _updates(self) -> Any:
        # In graph mode, updates are gathered only to make a training op.
        self._note_use(training=not tf.executing_eagerly())
        return self.__dict__["_updates"]

    @_updates.setter
    def _updates(self, updates: Any) -> None:
        self.__dict__["_updates"] = updates

    @property
    def updates(self) -> list[Any]:
        """The entries' update ops in graph mode. Eagerly, they run at once."""
        if tf.compat.v1.executing_eagerly_outside_functions():
            return []
        return list(super().updates)

    # A model calls these two on its direct layers only.

    def finalize_state(self) -> None:
        for layer in self._sublayers():
            layer.finalize_state()

    def reset_states(self) -> None:
        for layer in self._sublayers():
            if layer.stateful and hasattr(layer, "reset_states"):
                layer.reset_states()

    @staticmethod
    def _in_keras_file() -> bool:
        return bool(getattr(_serialization.SHARED_OBJECTS, "enabled", False))

    @classmethod
    def _sharing_objects(cls) -> Any:
        if cls._in_keras_file():
            return contextlib.nullcontext()
        return _serialization.ObjectSharingScope()
