"""What the JAX and torch backends of Keras 3 ask of a layer that holds things."""

from typing import Any

import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope

from ckptstructs.adapters.keras.classes import (
    is_layer,
    is_variable,
)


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
        """Lets a subclass note that it is in use.

        Called when the host gathers what it is about to train.
        """


class OnTorch(Stateless):
    """Keeps entries in torch's own registry, through which it clears gradients and moves them."""

    def _show_to_backend(self, name: str, member: Any) -> None:
        if is_layer(member):
            self._modules[name] = member
        elif is_variable(member):
            self._parameters[name] = member.value

    def _track_variables(self) -> None:
        # Keras's version lists the variables once, by paths that may collide.
        # Before Keras 3.6, it has no underscore.
        name = (
            "_torch_params" if hasattr(keras.Layer, "torch_params") else "torch_params"
        )
        self.__dict__[name] = {}

    def train(self, mode: bool = True) -> Any:
        self._note_use(training=mode)
        return super().train(mode)
