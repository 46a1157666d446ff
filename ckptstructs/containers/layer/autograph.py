"""Keeps TensorFlow's AutoGraph out of the containers, without importing it."""

import inspect
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def untraced(cls: _Class) -> _Class:
    """Marks a class's methods as converted already, with no wrapper to pay for per call."""
    for method in vars(cls).values():
        if inspect.isfunction(method):
            vars(method)["autograph_info__"] = None
    return cls
