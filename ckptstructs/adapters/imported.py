"""Knows the frameworks' objects without importing any framework."""

import sys
from typing import Any

KERAS_PACKAGES = ("keras.", "tf_keras.", "tensorflow.python.keras.")
FRAMEWORKS = (*KERAS_PACKAGES, "torch.", "tensorflow.", "builtins")


def uses_tensorflow() -> bool:
    """Whether the program has imported TensorFlow. If not, none of its objects exist."""
    return sys.modules.get("tensorflow") is not None


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Whether it is of one of these classes of a module, such as `nn.Module` of `torch`."""
    for name in names if module in sys.modules else ():
        found: Any = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part, ())  # It may still be being imported.
        if isinstance(value, found):
            return True
    return False


def is_tensorflows(value: Any, *names: str) -> bool:
    """Whether a value is of these classes of TensorFlow, without loading its submodules."""
    bases = type(value).__mro__
    is_derived = any(base.__module__.startswith("tensorflow.") for base in bases)
    return is_derived and is_instance(value, "tensorflow", *names)
