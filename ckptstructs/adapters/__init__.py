"""Adapters for Keras, TensorFlow, JAX and torch: live objects to a graph, and values.

The modules at this level, and those of `keras/` but for `fitting`, import no framework.
An adapter that does is imported only once an object of its framework has turned up.
"""

import sys


def uses_tensorflow() -> bool:
    """Whether the program has imported TensorFlow. If not, none of its objects exist."""
    return sys.modules.get("tensorflow") is not None
