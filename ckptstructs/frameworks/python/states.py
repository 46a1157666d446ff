"""The states of plain values, and of objects that can tell and take their own."""

import collections
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.frameworks import held
from ckptstructs.frameworks.backend import Action, Arrays, State
from ckptstructs.frameworks.python import snapshot
from ckptstructs.graph import dtypes
from ckptstructs.graph.nodes import DESCRIPTION

_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


class Nested(State):
    """State that `get` gives as nested Python values and arrays, and that `put` takes."""

    is_essential = False

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._get, self._put = get, put

    def read(self, session: Any) -> Arrays:
        return snapshot.encode(self._get())

    def write(self, arrays: Arrays, session: Any) -> None:
        self._put(snapshot.decode(arrays, self._present()))

    def _present(self) -> Any:
        try:
            return self._get()
        except Exception:  # A fresh object may have no state to tell yet.
            return None

    def objection(self, arrays: Arrays, session: Any) -> str | None:
        if DESCRIPTION not in arrays:
            return "is an array or a number in the file, and other state here"
        try:
            self._fit(snapshot.decode(arrays, outline=True))
        except CheckpointError as error:
            return f"cannot be loaded: {error}"
        return None

    def _fit(self, outline: Any) -> None:
        """Raises CheckpointError if a state of this outline has no place here."""

    def keep(self, session: Any) -> Action:
        if (present := self._present()) is None:
            return lambda: None
        try:
            # Copied, since `put` may write into the arrays that `get` gave.
            copies = {k: array.copy() for k, array in snapshot.encode(present).items()}
        except snapshot.UnsavableError:
            return partial(self._put, present)
        return lambda: self.write(copies, session)


def of_object(value: Any) -> State | None:
    """The state of a generator, or of an object with a pair of methods for it."""
    if isinstance(value, type):
        return None
    if isinstance(value, np.random.Generator):
        value = value.bit_generator
    if isinstance(value, np.random.BitGenerator):
        return Nested(lambda: value.state, lambda state: setattr(value, "state", state))
    if isinstance(value, random.Random):
        return Nested(value.getstate, value.setstate)
    for names in _METHODS:
        get, put = (getattr(value, name, None) for name in names)
        if callable(get) and callable(put):
            is_optimizer = isinstance(getattr(value, "param_groups", None), list)
            return (_TorchOptimizer if is_optimizer else Nested)(get, put)
    return None


class _TorchOptimizer(Nested):
    """torch would take slots of any shape, and the settings of another algorithm."""

    def __init__(self, get: Any, put: Callable[[Any], object]) -> None:
        super().__init__(get, put)
        self._optimizer = getattr(get, "__self__", None)

    def _fit(self, outline: Any) -> None:
        if not (
            isinstance(outline, dict) and {"state", "param_groups"} <= outline.keys()
        ):
            return
        ours, theirs = (
            getattr(self._optimizer, "param_groups", []),
            outline["param_groups"],
        )
        here, there = (
            [len(group["params"]) for group in groups] for groups in (ours, theirs)
        )
        if here != there:
            raise CheckpointError(f"it trains {there} tensors in the file, {here} here")
        for mine, other in zip(ours, theirs, strict=True):
            # Schedulers and later versions of torch add settings, but on one side only.
            if mine.keys() - other.keys() and other.keys() - mine.keys() - {
                "initial_lr"
            }:
                raise CheckpointError("the file has the settings of another algorithm")
            for parameter, number in zip(mine["params"], other["params"], strict=True):
                for slot in outline["state"].get(number, {}).values():
                    if _is_slot_of_another(slot, parameter):
                        raise CheckpointError(
                            f"the file has a slot of {slot.shape} for a tensor of "
                            f"{tuple(parameter.shape)}"
                        )


def _is_slot_of_another(slot: Any, parameter: Any) -> bool:
    """A factored slot has a size of one on some axes."""
    return (
        held.framework_of(slot) is not None
        and slot.ndim == parameter.ndim
        and any(
            n not in (1, size)
            for n, size in zip(slot.shape, parameter.shape, strict=True)
        )
    )


class Value(Nested):
    """A number, text or the like, which a load replaces in the structure that holds it.

    A number or text is stored as one scalar, as a variable's would be.
    """

    def __init__(self, place: held.Place) -> None:
        super().__init__(place.get, place.set)

    def read(self, session: Any) -> Arrays:
        value = self._get()
        if type(value) is str and value.isprintable():
            return {"": np.array(value.encode(), object)}
        is_small = type(value) is int and value.bit_length() < 64
        if is_small or type(value) in (bool, float):
            return {"": np.array(value)}
        return super().read(session)

    def objection(self, arrays: Arrays, session: Any) -> str | None:
        if DESCRIPTION in arrays:
            return super().objection(arrays, session)
        if arrays.keys() != {""}:
            return "is a table in the file, and a plain value here"
        if arrays[""].ndim and self._get() is not None:
            return (
                f"is an array of shape {arrays[''].shape} in the file, one value here"
            )
        return None

    def write(self, arrays: Arrays, session: Any) -> None:
        if DESCRIPTION in arrays:
            super().write(arrays, session)
            return
        array, present = arrays[""], self._get()
        if array.ndim:
            self._put(array)
        elif dtypes.of_array(array) is dtypes.STRING:
            text = array.item()
            self._put(
                text
                if isinstance(present, bytes)
                else text.decode(errors="surrogateescape")
            )
        else:
            self._put(array[()] if isinstance(present, np.generic) else array.item())

    def keep(self, session: Any) -> Action:
        present = self._get()
        return partial(self._put, present)


class Refilled(Nested):
    """A list or deque of plain values, or a torch optimizer's state as a dict.

    It stays the same object, and takes the file's length.
    """

    def __init__(self, structure: Any) -> None:
        super().__init__(lambda: structure, self._refill)
        self._structure = structure

    def read(self, session: Any) -> Arrays:
        plain = dict if isinstance(self._structure, dict) else list
        return snapshot.encode(plain(self._structure))

    def _refill(self, members: Any) -> None:
        self._structure.clear()
        if isinstance(self._structure, dict):
            self._structure.update(members)
        else:
            self._structure.extend(members)

    def _fit(self, outline: Any) -> None:
        own = self._structure
        if not isinstance(outline, dict if isinstance(own, dict) else list):
            raise CheckpointError(f"it is a {type(outline).__name__} in the file")
        if isinstance(own, collections.deque):
            if own.maxlen is not None and len(outline) > own.maxlen:
                raise CheckpointError(
                    f"the file has {len(outline)} items, but maxlen={own.maxlen}"
                )
        elif isinstance(own, list) and len(own) == len(outline):
            for here, there in _arrays_side_by_side(own, outline):
                if tuple(here.shape) != there.shape:
                    raise CheckpointError(
                        f"it holds an array of {there.shape} in the file, {tuple(here.shape)} here"
                    )

    def keep(self, session: Any) -> Action:
        members = self._structure.copy()
        return lambda: self._refill(members)


def _arrays_side_by_side(ours: Any, theirs: Any) -> Iterator[tuple[Any, Any]]:
    """Those of JAX and torch, which in a list are weights far more often than a log."""
    if held.framework_of(ours) in ("jax", "torch") and held.is_plain_array(ours):
        if held.framework_of(theirs):
            yield ours, theirs
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours.keys() & theirs.keys():
            yield from _arrays_side_by_side(ours[key], theirs[key])
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=False):
            yield from _arrays_side_by_side(*pair)
