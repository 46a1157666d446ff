"""The hooks into `fit` that resuming needs, on either Keras."""

import json
from typing import Any

import tensorflow as tf

from ckptstructs.frameworks.keras.active import GENERATION, keras


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        # Otherwise Keras 2 waits for the device after every batch, to convert the logs.
        self._supports_tf_logs = True


class _Keras2State:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def maybe_load_initial_counters_from_ckpt(self, *_: Any, **__: Any) -> Any:
        return self._epoch, 0

    def maybe_load_initial_epoch_from_ckpt(self, *_: Any, **__: Any) -> int:
        return self._epoch


def start_at_epoch(model: Any, epoch: int | None) -> None:
    """Overrides `initial_epoch` for every `fit`, until this is called with None."""
    if GENERATION == 3:
        model._initial_epoch = epoch
    else:
        model._training_state = None if epoch is None else _Keras2State(epoch)


def build_config(model: Any) -> Any:
    """The model's build config as JSON holds it, or None if it has no such config."""
    try:
        return json.loads(json.dumps(model.get_build_config(), default=list))
    except (TypeError, ValueError):
        return None


def has_own_rebuild(model: Any) -> bool:
    return type(model).build_from_config is not keras.Model.build_from_config


def trace(model: Any, config: Any) -> bool:
    """Builds the model, if its config says enough, without running it on any data.

    Keras's `build_from_config` would pass over sublayers if the model has a `build`,
    and cannot be tried out on a model that is built already.
    """
    shapes = (config or {}).get("input_shape")
    # The config has the inputs' shapes, but not their type.
    for dtype in () if shapes is None else (keras.backend.floatx(), "int32", "string"):
        try:
            step = tf.function(lambda inputs: model(inputs, training=True))
            step.get_concrete_function(_specs(shapes, dtype))
        except Exception:  # The user's `call` can raise anything.
            continue
        return True
    return False


def _specs(shapes: Any, dtype: str) -> Any:
    if isinstance(shapes, dict):
        return {key: _specs(inner, dtype) for key, inner in shapes.items()}
    if any(isinstance(inner, list | dict) for inner in shapes):
        return tuple(_specs(inner, dtype) for inner in shapes)
    return tf.TensorSpec(shapes, dtype)
