"""Entries as Keras configs, for a container that is passed to a constructor."""

import base64
import sys
from typing import Any

import numpy as np

from ckptstructs.adapters.keras import active, variables
from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_variable,
)
from ckptstructs.formats.bundle import serialized
from ckptstructs.graph import dtypes

keras = active.module()
register = keras.saving.register_keras_serializable("ckptstructs")


def serialize(key: str, entry: Any, container: Any) -> dict[str, Any]:
    described = entry
    if is_variable(entry):
        described = Variable(entry, container)
    elif not hasattr(entry, "get_config"):
        raise NotImplementedError(
            f"Entry {key!r}, a {type(entry).__name__}, cannot be rebuilt from a "
            "config. Give its class get_config and from_config and register it with "
            "Keras, or create the container in the model's __init__."
        )
    # Keras adds the id on meeting an object again, to a dict it has already copied.
    return {
        **keras.saving.serialize_keras_object(described),
        "shared_object_id": id(entry),
    }


def deserialize(config: dict[str, Any]) -> Any:
    return keras.saving.deserialize_keras_object(config)


@register
class Variable:
    """Describes a bare variable, which Keras has no config for."""

    def __init__(self, variable: Any, container: Any) -> None:
        self._variable = variable
        self._container = container

    def get_config(self) -> dict[str, Any]:
        variable, dtype = self._variable, variables.dtype_of(self._variable)
        config = {
            "of_keras": generation_of(variable) == 3,
            "name": variables.short_name(variable),
            "shape": list(variable.shape),
            "dtype": dtype.name,
            "trainable": self._container._trains_when_thawed(variable),
        }
        # The initializer is long gone. With no weights file to follow, as in
        # `clone_model`, the present value is the only sound start.
        if _is_eager() and not self._container._in_keras_file():
            encoded = serialized.encode(
                np.asarray(variable.numpy(), dtype.numpy), dtype
            )
            config["value"] = base64.b64encode(encoded).decode()
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        dtype = dtypes.named(config["dtype"])
        if "value" in config:
            value = serialized.decode(base64.b64decode(config["value"]), dtype)
        else:
            value = np.full(
                config["shape"], b"" if dtype.holds_bytes else 0, dtype.numpy
            )
        of_keras = active.generation() == 3 and (
            config["of_keras"] or active.backend() != "tensorflow"
        )
        return (keras if of_keras else sys.modules["tensorflow"]).Variable(
            value, dtype=dtype.name, trainable=config["trainable"], name=config["name"]
        )


def _is_eager() -> bool:
    on_tensorflow = active.backend() == "tensorflow"
    return not on_tensorflow or bool(sys.modules["tensorflow"].executing_eagerly())
