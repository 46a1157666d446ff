"""Builds a model by tracing a call, so that it runs on no data."""

from typing import Any

import tensorflow as tf

TensorSpec = tf.TensorSpec


def trace(call: Any, *specs: Any, **named: Any) -> None:
    # Through a lambda, since `tf.function` would read the signature of a partial.
    tf.function(lambda *a, **k: call(*a, **k)).get_concrete_function(*specs, **named)
