"""What Keras's own callbacks remember from one epoch to the next."""

from collections.abc import Sequence
from typing import Any

from ckptstructs.adapters.keras.layers import keras_classes

_ATTRIBUTES = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "cooldown_counter", "best"),
    "ModelCheckpoint": ("best",),
}
States = dict[str, dict[str, Any]]


def kind_of(callback: Any) -> str | None:
    """The class of Keras whose state it has, if any."""
    kind = next(
        (name for name in keras_classes(type(callback)) if name in _ATTRIBUTES), None
    )
    return None if kind == "ModelCheckpoint" and not callback.save_best_only else kind


def _by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    """The callbacks whose state we keep, each under a name.

    A name stays the same if other callbacks are added, removed or reordered.
    """
    found: dict[str, Any] = {}
    for callback in filter(kind_of, callbacks):
        name = f"{kind_of(callback)} of {callback.monitor}"
        while name in found:
            name += "+"
        found[name] = callback
    return found


def read(callbacks: Sequence[Any]) -> States:
    return {
        name: {
            attribute: vars(callback)[attribute]
            for attribute in _ATTRIBUTES[name.partition(" ")[0]]
            if attribute in vars(callback)
        }
        for name, callback in _by_name(callbacks).items()
    }


def write(callbacks: Sequence[Any], states: States) -> None:
    for name, callback in _by_name(callbacks).items():
        if name not in states:
            continue
        # Some versions reset `best` when they first work out which way is better.
        if getattr(callback, "monitor_op", True) is None:
            callback._set_monitor_op()
        state = {key: value for key, value in states[name].items() if value is not None}
        vars(callback).update(state)
        if state.get("stopped_epoch") and callback.wait < callback.patience:
            callback.stopped_epoch = 0  # It has been given more patience since.


def have_stopped(callbacks: Sequence[Any]) -> bool:
    return any(kind_of(c) == "EarlyStopping" and c.stopped_epoch for c in callbacks)


def put_averages_back(callbacks: Sequence[Any]) -> None:
    """Undoes what `SwapEMAWeights` does for a validation that will not end."""
    for callback in callbacks:
        if "SwapEMAWeights" in keras_classes(type(callback)):
            callback.on_test_end()
