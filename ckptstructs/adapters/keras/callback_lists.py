"""Gives one callback a turn before and after all the others, wherever it stands among them.

It wraps the hooks of the one `CallbackList` that `fit` has made. A hook of its own would not
do for a batch either: Keras would first wait for the device, to turn the logs into floats.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from ckptstructs.adapters.keras.layers import keras_classes

HOOKS = (
    *("on_train_begin", "on_epoch_begin", "on_train_batch_end", "on_test_begin"),
    *("on_test_batch_end", "on_epoch_end", "on_train_end"),
)
_OWNERS = "ckptstructs_owners"
# Takes the list, the hook's name, what calls all callbacks, and the hook's arguments.
Around = Callable[[Any, str, Callable[[], object], tuple[Any, ...]], object]


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def of_caller() -> Any:
    """The list that is calling a callback's `set_model`, if any is."""
    for frame in stack(inspect.currentframe()):
        if frame.f_code.co_name == "set_model":
            owner = frame.f_locals.get("self")
            if "CallbackList" in keras_classes(type(owner)):
                return owner
    return None


def surround(listed: Any, owner: Any, around: Around) -> None:
    """Has `around` called in place of each of the `HOOKS`, once for each owner."""
    owners = vars(listed).setdefault(_OWNERS, [])
    if any(other is owner for other in owners):
        return
    owners.append(owner)
    for name in HOOKS:
        setattr(
            listed, name, partial(_call, around, listed, name, getattr(listed, name))
        )


def _call(
    around: Around, listed: Any, name: str, hook: Any, *given: Any, **named: Any
) -> None:
    around(listed, name, partial(hook, *given, **named), (*given, *named.values()))


def finish_batch(listed: Any) -> None:
    """Waits for the callbacks that Keras 3 has left to another thread."""
    if getattr(listed, "_futures", None):
        listed._flush_futures()
