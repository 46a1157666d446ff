"""The states of plain values, and of objects that can tell and take their own."""

import collections
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ckptstructs.adapters import held
from ckptstructs.adapters.backend import Action, Arrays, State
from ckptstructs.adapters.kinds import FRAMEWORKS
from ckptstructs.adapters.python import snapshot
from ckptstructs.errors import CheckpointError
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
            self._fit(snapshot.decode(arrays, outline=True), arrays)
        except CheckpointError as error:
            return f"cannot be loaded: {error}"
        return None

    def _fit(self, outline: Any, arrays: Arrays) -> None:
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


def of_object(value: Any, *, is_added: bool = False) -> State | None:
    """The state of a generator, or of an object with a pair of methods for it.

    With `is_added`, methods that are a framework's own do not count.
    """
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
        is_stock = str(getattr(get, "__module__", "")).startswith(FRAMEWORKS)
        if callable(get) and callable(put) and not (is_added and is_stock):
            if isinstance(getattr(value, "param_groups", None), list):
                from ckptstructs.adapters.torch.optimizers import OptimizerState

                return OptimizerState(value, get, put)
            return Nested(get, put)
    return None


class Value(Nested):
    """A number, text or the like, which a load replaces in the structure that holds it.

    A number or text is stored as one scalar, as a variable's would be.
    """

    def __init__(self, place: held.Place) -> None:
        super().__init__(place.get, place.set)

    def _fit(self, outline: Any, arrays: Arrays) -> None:
        if isinstance(outline, dict | tuple):
            raise CheckpointError("it is the state of an object in the file")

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
        self.structure = structure

    def read(self, session: Any) -> Arrays:
        plain = dict if isinstance(self.structure, dict) else list
        return snapshot.encode(plain(self.structure))

    def _refill(self, members: Any) -> None:
        self.structure.clear()
        if isinstance(self.structure, dict):
            self.structure.update(members)
        else:
            self.structure.extend(members)

    def _fit(self, outline: Any, arrays: Arrays) -> None:
        own = self.structure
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

    def caution(self, arrays: Arrays, session: Any) -> str | None:
        """Says how the file would change the form of the list, if it would.

        A list of arrays may be a model's weights, which the file is not meant to recast.
        """
        own = self.structure
        if not (isinstance(own, list) and own):
            return None
        outline = snapshot.decode(arrays, outline=True)
        is_resized = len(own) != len(outline) and _holds_weights(own)
        if is_resized or any(
            _form(ours) != _form(theirs) and _form(ours) is not None
            for ours, theirs in zip(own, outline, strict=False)
        ):
            return "replaces its arrays with others, in number, keys or shapes"
        return None

    def keep(self, session: Any) -> Action:
        members = self.structure.copy()
        return lambda: self._refill(members)


def _form(value: Any) -> Any:
    """The keys and shapes of the arrays in it, or None if it has none but scalars."""
    if held.framework_of(value):
        return tuple(value.shape) or None
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {k: form for k, v in value.items() if (form := _form(v))} or None
    return None


def _holds_weights(value: Any) -> bool:
    return any(ours.ndim for ours, _ in _arrays_side_by_side(value, value))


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
