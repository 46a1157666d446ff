"""NumPy's arrays and scalars."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import Node
from ckptstructs.live.descriptions import Decoder, Encoder
from ckptstructs.live.handlers import NUMPY_ARRAYS, At
from ckptstructs.live.leaves import (
    Action,
    ArrayHandler,
    ArrayLeaf,
    Backend,
    Incoming,
    is_only_holder,
)
from ckptstructs.live.structures import Value
from ckptstructs.live.walk import Walk

_VIEW_OF_NOTHING_ELSE = np.zeros(1)[:]


class _NumPy(Backend):
    def read(self, variables: Sequence[Any]) -> list[Array]:
        return [leaf.array for leaf in variables]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [
            leaf.array if _is_read_into(leaf) else spec.empty()
            for leaf, spec in zip(variables, specs, strict=True)
        ]

        def assign() -> None:
            for leaf, array in zip(variables, arrays, strict=True):
                if array is leaf.array:
                    continue
                if leaf.is_filled:
                    leaf.array[...] = array
                elif array.tobytes() != leaf.array.tobytes():
                    leaf._value = array

        return Incoming(arrays, assign)

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        return any(map(_is_read_into, variables))

    def snapshot(self, variables: Sequence[Any]) -> Action:
        undoing = [ARRAYS.snapshot(leaf.array) for leaf in variables if leaf.is_filled]
        return lambda: [undo() for undo in undoing]


def _is_read_into(leaf: ArrayLeaf) -> bool:
    return bool(leaf.is_filled and leaf.array.flags.c_contiguous)


class _Arrays(ArrayHandler):
    tags = ("numpy", "array")
    level = NUMPY_ARRAYS
    _backend = _NumPy()

    def claims(self, value: Any) -> bool:
        return type(value) is np.ndarray

    def to_numpy(self, array: Any) -> tuple[str, Array]:
        return "numpy", array

    def from_numpy(self, sort: str, values: Array, like: Any) -> Any:
        return values

    def backend(self, leaf: ArrayLeaf) -> Backend:
        return self._backend

    def memory(self, array: Any) -> Hashable:
        base = array.base if isinstance(array.base, np.ndarray) else array
        # By its address, since a torch tensor may lie there too.
        return "cpu", base.__array_interface__["data"][0]

    def can_fill(self, array: Any, holder: Any = None) -> bool:
        if not array.flags.writeable or array.base is None:
            return bool(array.flags.writeable)
        is_all_of_it = (
            type(array.base) is np.ndarray
            and array.base.flags.owndata
            and array.base.nbytes == array.nbytes
        )
        return is_all_of_it and is_only_holder(array, _VIEW_OF_NOTHING_ELSE, "base")

    def snapshot(self, array: Any) -> Action:
        return partial(np.copyto, array, array.copy())

    def fill(self, array: Any, values: Any) -> None:
        np.copyto(array, values)


class _Scalars(Value):
    tags = ("scalar",)

    def claims(self, value: Any) -> bool:
        return isinstance(value, np.generic)

    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        node = super().node(walk, value, slot)
        if ARRAYS.is_dense(value):
            node.form = {"type": "scalar"}
        return node

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        return {"type": "scalar", "of": encoder.encode(np.asarray(value), at)}

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        array = description.get("of") or {**description, "type": "array", "of": "numpy"}
        return decoder.decode(array, None)[()]


ARRAYS = _Arrays()
HANDLERS = (ARRAYS, _Scalars())
