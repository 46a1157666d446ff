"""The Keras that `tf.keras` resolves to, which is the one our containers belong to."""

import importlib
from typing import Any

import tensorflow as tf

keras: Any = importlib.import_module(tf.keras.layers.Layer.__module__.split(".")[0])

GENERATION = 3 if hasattr(keras, "ops") else 2
BACKEND: str = keras.backend.backend()
