"""Builds a model by tracing a call, so that it runs on no data."""

from typing import Any

import tensorflow as tf


def can_trace(model: Any, shapes: Any, dtype: str) -> bool:
    try:
        step = tf.function(lambda inputs: model(inputs, training=True))
        step.get_concrete_function(_specs(shapes, dtype))
    except Exception:  # The user's `call` can raise anything.
        return False
    return True


def _specs(shapes: Any, dtype: str) -> Any:
    if isinstance(shapes, dict):
        return {key: _specs(inner, dtype) for key, inner in shapes.items()}
    if any(isinstance(inner, list | dict) for inner in shapes):
        return tuple(_specs(inner, dtype) for inner in shapes)
    return tf.TensorSpec(shapes, dtype)
