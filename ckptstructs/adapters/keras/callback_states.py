"""What Keras's own callbacks remember from one epoch to the next."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckptstructs.adapters.keras import frozen
from ckptstructs.adapters.keras.layers import keras_classes
from ckptstructs.live.walk import Walk

_ATTRIBUTES = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "cooldown_counter", "best"),
    "ModelCheckpoint": ("best",),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
}
# These compare each epoch with the best so far, and forget that in a new `fit`.
_JUDGES = ("EarlyStopping", "ReduceLROnPlateau")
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
        name = f"{kind_of(callback)} of {getattr(callback, 'monitor', 'fit')}"
        while name in found:
            name += "+"
        found[name] = callback
    return found


def read(callbacks: Sequence[Any], *, skip_frozen: bool) -> States:
    states = {}
    for name, callback in _by_name(callbacks).items():
        held = vars(callback)
        state = {
            key: held[key] for key in _ATTRIBUTES[name.partition(" ")[0]] if key in held
        }
        if skip_frozen and state.get("best_weights"):
            state["best_weights"] = _without_frozen(
                state["best_weights"], callback.model
            )
        # Keras 2's TensorBoard.
        if hasattr(counter := held.get("_train_step"), "assign"):
            state["step"] = int(counter.numpy())
        states[name] = state
    return states


def _without_frozen(values: list[Any], model: Any) -> list[Any]:
    """A list of weights, with None for each frozen one that the model still has unchanged."""
    live = Walk(model).finish()
    fixed = frozen.unchanging(live)
    return [
        None
        if live.node_of(weight) in fixed and np.array_equal(weight.numpy(), value)
        else value
        for weight, value in zip(model.weights, values, strict=False)
    ] + values[len(model.weights) :]


def for_new_settings(states: States, *, has_new_scores: bool) -> States:
    """The states with which a run goes on under other settings.

    It gets a new chance, and its scores are not compared with those of another loss or data.
    """
    return {
        name: {**state, "wait": 0, "stopped_epoch": None}
        if name.startswith(_JUDGES)
        else state
        for name, state in states.items()
        if not (has_new_scores and name.startswith(_JUDGES))
    }


def write(callbacks: Sequence[Any], states: States) -> None:
    for name, callback in _by_name(callbacks).items():
        if name not in states:
            continue
        # Some versions reset `best` when they first work out which way is better.
        if getattr(callback, "monitor_op", True) is None:
            callback._set_monitor_op()
        state = {key: value for key, value in states[name].items() if value is not None}
        if any(value is None for value in state.get("best_weights", ())):
            pairs = zip(
                state["best_weights"], callback.model.get_weights(), strict=True
            )
            state["best_weights"] = [own if one is None else one for one, own in pairs]
        if (step := state.pop("step", None)) and hasattr(
            callback._train_step, "assign"
        ):
            callback._train_step.assign(step)
        vars(callback).update(state)
        if state.get("stopped_epoch") and callback.wait < callback.patience:
            callback.stopped_epoch = 0  # It has been given more patience since.


def have_stopped(callbacks: Sequence[Any]) -> bool:
    return any(kind_of(c) == "EarlyStopping" and c.stopped_epoch for c in callbacks)


def _swappers(callbacks: Sequence[Any]) -> list[Any]:
    return [c for c in callbacks if kind_of(c) == "SwapEMAWeights"]


def put_averages_back(callbacks: Sequence[Any]) -> None:
    """Undoes what `SwapEMAWeights` does for a validation that will not end."""
    for callback in _swappers(callbacks):
        callback.on_test_end()


def scores_with_averages(callbacks: Sequence[Any]) -> bool:
    """Whether validation uses averaged weights, which are now in the optimizer."""
    return any(not callback._ema_weights_in_model for callback in _swappers(callbacks))


@contextlib.contextmanager
def last_epoch_unannounced(callbacks: Sequence[Any]) -> Iterator[None]:
    """After the last epoch, `SwapEMAWeights` drops the weights that a longer run would need.

    Inside this it does not. Call `end_averaging` once they are saved.
    """
    with contextlib.ExitStack() as undo:
        for callback in _swappers(callbacks):
            undo.callback(setattr, callback, "params", callback.params)
            callback.params = {**callback.params, "epochs": 0}
        yield


def end_averaging(callbacks: Sequence[Any]) -> None:
    for callback in _swappers(callbacks):
        if callback.swap_on_epoch and callback._ema_weights_in_model:
            callback._finalize_ema_values()
