"""How a layer that holds things plugs into Keras 3."""

import contextlib
from typing import TYPE_CHECKING, Any, NoReturn

import keras
from keras.src.backend.common import global_state
from keras.src.saving.serialization_lib import ObjectSharingScope

from ckptstructs.adapters.keras import active, variables
from ckptstructs.adapters.keras.classes import (
    is_layer,
    is_variable,
)
from ckptstructs.adapters.keras.layer_nodes import CONTAINERS, LAYERS, METRICS, SEEDS
from ckptstructs.containers.layer.keras3 import backends, model_metrics, proxies
from ckptstructs.live.handlers import Handler, handler_for

if TYPE_CHECKING or active.backend() == "tensorflow":
    from ckptstructs.containers.layer.keras3.on_tensorflow import (
        OnTensorFlow as _Backend,
    )
else:
    _Backend = backends.OnTorch if active.backend() == "torch" else backends.Stateless

_LIST_FOR: dict[Handler, str] = {
    LAYERS: "_layers",
    CONTAINERS: "_layers",
    METRICS: "_metrics",
    SEEDS: "_seed_generators",
}


class BaseLayer(_Backend):
    """Fills Keras's tracking lists directly: its tracker refuses once a layer is built."""

    TRACKING_LISTS = (
        "_layers",
        "_trainable_variables",
        "_non_trainable_variables",
        "_metrics",
        "_seed_generators",
    )

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        # The name of the list that each member is in, by id.
        self.__dict__["_enlisted"] = {}

    def _enlist(self, name: str, member: Any) -> None:
        list_name = _LIST_FOR.get(handler_for(member))
        listed = member
        if is_variable(member):
            listed = proxies.for_keras(member, f"{self.name}/{name}")
            prefix = "" if member.trainable else "_non"
            list_name = f"{prefix}_trainable_variables"
        if list_name is None or listed is None or id(member) in self._enlisted:
            return
        self._enlisted[id(member)] = list_name
        getattr(self, list_name).append(listed)
        self._show_to_backend(name, listed)
        if not self.trainable:
            self._freeze(member)

    def _delist(self, name: str, member: Any) -> None:
        self.__dict__.pop(name, None)
        if list_name := self._enlisted.pop(id(member), None):
            listed = getattr(self, list_name)
            listed[:] = [m for m in listed if proxies.original(m) is not member]

    def _freeze(self, member: Any) -> None:
        if is_layer(member):
            member.trainable = False
        elif self._trains_when_thawed(member):
            proxies.for_keras(member).trainable = False

    def _trains_when_thawed(self, variable: Any) -> bool:
        return bool(self._enlisted.get(id(variable)) == "_trainable_variables")

    def _sublayers(self) -> list[Any]:
        return list(self._layers)

    def _rename(self, name: str) -> None:
        self.name = name

    def _is_framework_attribute(self, name: str) -> bool:
        return name in ("_torch_params", "torch_params")

    @property
    def trainable(self) -> bool:
        """Whether the entries train. Setting it reaches every one of them."""
        return bool(self._trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Layer.trainable.fset(self, value)
        for layer in self._flatten_layers() if value else ():
            for variable in layer._trainable_variables:
                variables.let_tapes_watch(variable)

    @property
    def weights(self) -> list[Any]:
        self._note_use()
        return list(super().weights)

    @property
    def updates(self) -> list[Any]:
        """Always empty: Keras 3 applies updates at once."""
        return []

    @property
    def metrics(self) -> list[keras.Metric]:
        return model_metrics.of(self)

    def quantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        # This is how `model.quantize` is told to move on to the entries.
        raise NotImplementedError(
            f"A {type(self).__name__} has nothing to quantize but its entries. "
            "Call quantize on the model, or on each entry."
        )

    def _open_name_scope(self) -> Any:
        # Calling an entry opens no scope for its container. If rebuilding from a
        # config did, variable paths would differ, and state trees match on those.
        return contextlib.nullcontext()

    @staticmethod
    def _in_keras_file() -> bool:
        shared = global_state.get_global_attribute("shared_objects/id_to_obj_map")
        return shared is not None

    @classmethod
    def _sharing_objects(cls) -> Any:
        return (
            contextlib.nullcontext() if cls._in_keras_file() else ObjectSharingScope()
        )
