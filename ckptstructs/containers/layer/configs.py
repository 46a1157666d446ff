"""Entries as Keras configs, for a container that is passed to a constructor."""

import base64
from typing import Any

import numpy as np
import tensorflow as tf

from ckptstructs.frameworks import variables
from ckptstructs.frameworks.keras.active import BACKEND, GENERATION, keras
from ckptstructs.frameworks.kinds import Kind, generation_of, kind_of

register = keras.saving.register_keras_serializable("ckptstructs")


def serialize(key: str, entry: Any, container: Any) -> dict[str, Any]:
    described = entry
    if kind_of(entry) is Kind.VARIABLE:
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
        variable = self._variable
        config = {
            "of_keras": generation_of(variable) == 3,
            "name": variables.short_name(variable),
            "shape": list(variable.shape),
            "dtype": tf.as_dtype(variable.dtype).name,
            "trainable": self._container._trains_when_thawed(variable),
        }
        # The initializer is long gone. With no weights file to follow, as in
        # `clone_model`, the present value is the only sound start.
        if tf.executing_eagerly() and not self._container._in_keras_file():
            encoded = tf.io.serialize_tensor(variable.numpy()).numpy()
            config["value"] = base64.b64encode(encoded).decode()
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        dtype = tf.as_dtype(config["dtype"])
        if "value" in config:
            value = tf.io.parse_tensor(base64.b64decode(config["value"]), dtype).numpy()
        else:
            fill = b"" if dtype == tf.string else 0
            value = np.full(config["shape"], fill, dtype.as_numpy_dtype)
        of_keras = GENERATION == 3 and (config["of_keras"] or BACKEND != "tensorflow")
        return (keras.Variable if of_keras else tf.Variable)(
            value, dtype=dtype.name, trainable=config["trainable"], name=config["name"]
        )
