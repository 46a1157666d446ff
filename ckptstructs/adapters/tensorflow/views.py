"""Trackables that speak for what TensorFlow cannot track, like Keras 3's metrics."""

import weakref
from typing import Any

from ckptstructs.adapters.tensorflow.trackables import Trackable
from ckptstructs.live.handlers import (
    tracked_parts,
)


class TrackableView(Trackable):  # type: ignore[misc]
    """Shows TensorFlow the parts of an object as they are at the time of asking."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self._children: dict[str, Any] = {}

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # TensorFlow tells nodes apart by identity, so their views must stay alive.
        parts = tracked_parts(self.original)
        self._children = {name: trackable_for(part) for name, part in parts}
        return dict(self._children)

    def _lookup_dependency(self, name: str, children: Any = None) -> Any:
        return (children or self._trackable_children()).get(name)


# A view keeps its original alive, so that id is not reused while it is listed.
_VIEWS: weakref.WeakValueDictionary[int, TrackableView] = weakref.WeakValueDictionary()


def trackable_for(value: Any) -> Any:
    """`value` if TensorFlow can track it, and otherwise its one view."""
    if isinstance(value, Trackable):
        return value
    return _VIEWS.setdefault(id(value), TrackableView(value))
