"""Makes Keras 3 entries whole in the eyes of `tf.train.Checkpoint`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras.src.backend.common import global_state, variables

from ckptstructs.adapters.keras.classes import (
    is_layer,
)
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.tensorflow import views
from ckptstructs.adapters.tensorflow.trackables import Trackable
from ckptstructs.live.handlers import (
    handler_for,
    search,
    tracked_parts,
)

_PENDING = "_self_unconditional_deferred_dependencies"


def prepare(entry: Any) -> None:
    """Readies the layers in `entry` to be saved or restored.

    A container further in is passed over: it does the same when it is reached.
    """
    found = search(entry, lambda value: is_layer(value))
    layers = [layer for _, layer in found if handler_for(layer) is LAYERS]
    while layers:
        layer = layers.pop()
        layer._maybe_initialize_trackable()
        _track_plain_parts(layer)
        if not layer.built:
            vars(layer)[_PENDING] = _PendingRestores(vars(layer)[_PENDING])
        inner = layer._flatten_layers(include_self=False, recursive=False)
        layers.extend(other for other in inner if handler_for(other) is LAYERS)


def _track_plain_parts(layer: Any) -> None:
    """Has TensorFlow track what a layer holds in plain structures.

    Keras 3 hides a layer's lists and dicts, such as a stacked RNN's cells.
    """
    for name, part in tracked_parts(layer):
        if not isinstance(part, Trackable):
            # A restore that has waited this long would overwrite trained values.
            vars(layer)[_PENDING].pop(name, ())
            layer._track_trackable(views.trackable_for(part), name, overwrite=True)


class _PendingRestores(dict[str, Any]):
    """The values that TensorFlow holds back for attributes that do not exist yet."""

    def pop(self, name: str, default: Any = ()) -> list["_Restore"]:
        return [_Restore(position) for position in super().pop(name, default)]


class _Restore:
    """A pending value that survives Keras's symbolic build.

    During that build, variables have no storage yet. TensorFlow's restore fails on
    them, Keras swallows the error, and the value is gone.
    """

    def __init__(self, position: Any) -> None:
        self._position = position
        self.checkpoint = position.checkpoint

    def restore(self, trackable: Any) -> None:
        prepare(trackable)
        with _suspended("stateless_scope"), _suspended("autocast_scope"):
            variables.initialize_all_variables()
            self._position.restore(trackable)


@contextlib.contextmanager
def _suspended(scope_name: str) -> Iterator[None]:
    scope = global_state.get_global_attribute(scope_name)
    global_state.set_global_attribute(scope_name, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(scope_name, scope)
