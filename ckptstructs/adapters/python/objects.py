"""The handlers of all other objects: generators, settings, and those with own methods."""

import functools
import random
import types
from typing import Any

import numpy as np

from ckptstructs.adapters.imported import FRAMEWORKS, is_instance, is_tensorflows
from ckptstructs.graph.nodes import Node, free_name
from ckptstructs.graph.roles import Role
from ckptstructs.live.handlers import At, Content, Handler, UnsavableError
from ckptstructs.live.leaves import Arrays
from ckptstructs.live.states import (
    METHODS,
    ObjectState,
    State,
    Stateful,
    Stored,
    methods_of,
    state_node,
)
from ckptstructs.live.structures import Setting
from ckptstructs.live.walk import Walk

_SETTINGS = (
    type,
    types.GenericAlias,
    types.UnionType,
    functools.partial,
    np.dtype,
    np.ufunc,
)


class Unsavable(State):
    """Stands for an object that a save must be told to skip. `owner` says why."""

    role = Role.OBJECT

    def read(self, session: Any) -> Arrays:
        raise UnsavableError(self.owner)

    def objection(self, arrays: Stored, session: Any) -> str | None:
        return f"cannot be loaded: {self.owner}"

    def write(self, arrays: Arrays, session: Any) -> None:
        raise UnsavableError(self.owner)


class _Settings(Setting):
    tags = ("setting", "skipped")

    def claims(self, value: Any) -> bool:
        return (
            isinstance(value, _SETTINGS)
            or is_instance(value, "torch", "dtype", "device", "layout", "qscheme")
            or is_instance(value, "torch", "memory_format")
            or is_instance(value, "jax", "Device", "sharding.Sharding", "sharding.Mesh")
            or is_instance(value, "jax", "sharding.PartitionSpec")
            or is_tensorflows(value, "DType", "DeviceSpec")
        )


SETTINGS = _Settings()


def _is_function(value: Any) -> bool:
    """A function has a name, however it is wrapped. An object that can be called has none."""
    return callable(value) and isinstance(getattr(value, "__name__", None), str)


def _methods(value: Any) -> tuple[Any, Any] | None:
    return (random.getstate, random.setstate) if value is random else methods_of(value)


class _Others(Handler):
    """Asks each object itself, since a module or a proxy has methods that its type lacks."""

    def claims(self, value: Any) -> bool:
        return True

    def can_be_root(self, value: Any) -> bool:
        return bool(_methods(value))

    def _is_setting(self, value: Any) -> bool:
        return _is_function(value) and not _methods(value)

    def content(self, value: Any, scan: Any) -> Content:
        return Content(size=0) if self._is_setting(value) else Content(is_plain=False)

    def node(self, walk: Any, value: Any, slot: Any) -> Node:
        if slot is None:
            return Node()
        if self._is_setting(value):
            return SETTINGS.node(walk, value, slot)
        if methods := _methods(value):
            return state_node(walk, ObjectState(*methods))
        reason = (
            f"a {type(value).__name__} is no plain value or array, and has neither "
            "state_dict and load_state_dict nor get_state and set_state"
        )
        return state_node(walk, Unsavable(reason))

    def describe(self, value: Any, encoder: Any, at: At) -> Any:
        if self._is_setting(value):
            return SETTINGS.describe(value, encoder, at)
        return super().describe(value, encoder, at)


class _Generators(Stateful):
    def claims(self, value: Any) -> bool:
        return isinstance(
            value, np.random.Generator | np.random.BitGenerator | random.Random
        )

    def state(self, value: Any) -> State:
        if isinstance(value, random.Random):
            return ObjectState(value.getstate, value.setstate)
        bits = getattr(value, "bit_generator", value)
        return ObjectState(
            functools.partial(_state_of, bits), functools.partial(_set_state, bits)
        )


def _seed_sequence(bits: Any) -> Any:
    """What `spawn` draws from. Only from NumPy 2 on is it part of a generator's state."""
    state = bits.__getstate__()
    is_there = isinstance(state, tuple) and type(state[1]) is np.random.SeedSequence
    return state[1] if is_there else None


def _state_of(bits: Any) -> Any:
    seeds = _seed_sequence(bits)
    return {**bits.state, **({"seed_sequence": seeds.state} if seeds else {})}


def _set_state(bits: Any, state: Any) -> None:
    if (seeds := state.pop("seed_sequence", None)) and _seed_sequence(bits):
        bits.__setstate__((state, np.random.SeedSequence(**seeds)))
    else:
        bits.state = state


HANDLERS = (_Others(), SETTINGS, _Generators())


def add_own_state(walk: Walk, node: Node, owner: Any) -> None:
    cls = type(owner)
    for names in METHODS:
        get, put = (getattr(cls, name, None) for name in names)
        # A `state_dict` that a framework has too only gives the variables again.
        is_stock = any(
            names[0] in vars(base) and base.__module__.startswith(FRAMEWORKS)
            for base in cls.__mro__
        )
        if callable(get) and callable(put) and not is_stock:
            state = ObjectState(*(getattr(owner, name) for name in names))
            walk.attach(node, free_name(node.children, "own_state"), state)
            return
