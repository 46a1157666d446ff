"""The Keras that `tf.keras` resolves to, which is the one our containers belong to."""

import functools
import importlib
import os
import sys
from typing import Any

from ckptstructs.adapters.imported import uses_tensorflow


@functools.cache
def module() -> Any:
    """Imports that Keras, and TensorFlow only if Keras itself does."""
    if uses_tensorflow() and hasattr(tf := sys.modules["tensorflow"], "keras"):
        name = tf.keras.layers.Layer.__module__.partition(".")[0]
    else:
        is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
        name = "tf_keras" if is_legacy else "keras"
    return importlib.import_module(name)


@functools.cache
def generation() -> int:
    return 3 if hasattr(module(), "ops") else 2


def generation_in_use() -> int:
    """The major version of Keras, or 3 if the program has not imported it."""
    is_imported = any(sys.modules.get(name) for name in ("keras", "tf_keras"))
    return generation() if is_imported else 3


@functools.cache
def backend() -> str:
    return str(module().backend.backend())
