"""Arrays and variables as saving and loading see them: what each kind must offer."""

from __future__ import annotations

import abc
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.formats.bundle import protos
from ckptstructs.graph import dtypes, regions
from ckptstructs.graph.dtypes import Array, DType, Shape, Spec
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.graph.roles import Role
from ckptstructs.live.descriptions import Decoder, Encoder
from ckptstructs.live.handlers import (
    OTHER_ARRAYS,
    SCALAR_ARRAYS,
    At,
    Content,
    DoesNotFitError,
    Handler,
    handler_for,
    handler_of_tag,
)
from ckptstructs.live.slots import Slot

Action = Callable[[], object]
# Arrays by the suffix that their key has in a checkpoint.
Arrays = Mapping[str, Array]


class Incoming(NamedTuple):
    """Contiguous memory to read new values into, and what then makes them count."""

    arrays: list[Array]
    assign: Action


class Backend(abc.ABC):
    """Moves the values of one kind of variable out and in, many at a time."""

    is_sharded = False  # Far quicker than `isinstance`, for thousands of variables.

    @abc.abstractmethod
    def read(self, variables: Sequence[Any]) -> list[Array]:
        """The values. They may be views, which last until a variable next changes."""

    @abc.abstractmethod
    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        """The arrays may be the variables' own memory. Devices and sharding stay."""

    @abc.abstractmethod
    def snapshot(self, variables: Sequence[Any]) -> Action:
        """Returns what puts the present values back. It keeps none on an accelerator."""

    def watch(self, variables: Sequence[Any]) -> Callable[[], list[int]]:
        """Returns what lists the positions of those that are seen to have changed since."""
        return list

    def actual_dtype(self, variable: Any) -> DType | None:
        """The type in which the values really lie, if that may not be the variable's."""
        return None

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        """Whether `receive` would give the present memory of any of them."""
        return False

    def runs_own_code(self, variable: Any) -> bool:
        """Whether assigning runs a user's code, which may raise."""
        return False

    def is_read_jointly(self, variable: Any) -> bool:
        """Whether all workers must read it together, though only one of them writes."""
        return False


class Variables(Handler):
    """Handles objects that hold one array each, of a known shape."""

    is_tracked = True

    def backend(self, variable: Any, session: Any) -> tuple[Backend, Any]:
        """The backend of a variable, and what that takes in its place."""
        raise NotImplementedError


class ArrayLeaf:
    """A bare array, with the attributes of a variable that a backend needs.

    Attributes:
        slot: Where a load can put a new array, or None if it must fill this very one.
        is_filled: Whether a load writes into this array, and does not replace it.
        stored: What a load is about to give it.
    """

    stored: Node = Node()

    def __init__(self, array: Any, slot: Slot | None = None) -> None:
        self.array, self.slot, self.is_filled = array, slot, slot is None
        self.handler = array_handler(array)
        self._dtype, self._shape = dtype_name(array), self.handler.shape(array)

    @property
    def trainable(self) -> bool:
        return bool(getattr(self.array, "requires_grad", False))

    @property
    def _value(self) -> Any:
        return self.array

    @_value.setter
    def _value(self, array: Any) -> None:
        if self.slot:
            self.slot.set(array)
        self.array = array

    def node(self, walk: Any) -> VariableNode:
        node = VariableNode(dtypes.named(self._dtype), self._shape)
        walk.objects[node] = self
        if not (walk.is_loading or self.handler.has_values(self.array)):
            walk.refuse(node, self.handler.without_values)
        if self.slot is None:
            node.facts = self.handler.facts(self.array)
        return node


class ArrayLeaves(Variables):
    def claims(self, value: Any) -> bool:
        return type(value) is ArrayLeaf

    def identity(self, value: Any, slot: Any) -> Hashable:
        return id(value.array)

    def node(self, walk: Any, value: Any, slot: Any) -> Node:
        leaf: ArrayLeaf = value
        return leaf.node(walk)

    def backend(self, variable: Any, session: Any) -> tuple[Backend, Any]:
        return variable.handler.backend(variable), variable


class ArrayHandler(Handler):
    """Handles one framework's arrays. Its first tag is the name that a file gives them."""

    level = OTHER_ARRAYS
    without_values = ""  # Why a save refuses an array of which `has_values` is false.

    def to_numpy(self, array: Any) -> tuple[str, Array]:
        """What sort of array it is, which starts with the handler's tag, and its values."""
        raise NotImplementedError

    def from_numpy(self, sort: str, values: Array, like: Any) -> Any:
        """Undoes `to_numpy`, on the devices of `like` if that is such an array too."""
        raise NotImplementedError

    def backend(self, leaf: ArrayLeaf) -> Backend:
        raise NotImplementedError

    def sort(self, array: Any) -> str:
        return self.tags[0]

    def shape(self, array: Any) -> Shape | None:
        """An array's shape, or None if a load is to decide it."""
        return tuple(array.shape)

    def has_values(self, array: Any) -> bool:
        """Whether an array is more than a placeholder for a load to fill."""
        return True

    def facts(self, array: Any) -> Mapping[str, Any]:
        """What to note on the node of an array that must stay the object that it is."""
        return {}

    def is_dense(self, array: Any) -> bool:
        """Whether it is a dense array of numbers that a checkpoint has a type for."""
        dtype = dtypes.named(dtype_name(array))
        return dtype.is_number and protos.is_storable(dtype)

    def is_sharded(self, array: Any) -> bool:
        """Whether some process may lack a part of it."""
        return False

    def is_distributed_array(self, array: Any) -> bool:
        """Whether its backend is a `ShardedBackend`."""
        return self.is_sharded(array)

    def sharded_like(self, like: Any, spec: Spec) -> Any:
        """Makes an array to be filled, which lies across processes as `like` does.

        None if `like` gives it no such layout.
        """
        return None

    def is_in_a_job(self) -> bool:
        """Whether the framework runs as several processes."""
        return False

    def overlap(self, one: Any, other: Any) -> bool:
        """Whether two arrays of one `memory` may have a value in common."""
        return True

    def memory(self, array: Any) -> Hashable:
        """A key for arrays that share their memory, or None if that never changes."""
        return None

    def can_fill(self, array: Any, holder: Any = None) -> bool:
        """Whether it may be written to, and is no view of other data.

        `holder` is the structure that it is in.
        """
        return False

    def snapshot(self, array: Any) -> Action:
        """Returns what puts the present values back into `array`."""
        raise NotImplementedError

    def fill(self, array: Any, values: Any) -> None:
        """Copies the like of it into `array`."""
        raise NotImplementedError

    def content(self, value: Any, scan: Any) -> Content:
        level = self.level if len(value.shape) else SCALAR_ARRAYS
        return Content(level, is_plain=not self.is_sharded(value))

    def identity(self, value: Any, slot: Any) -> Hashable:
        return None

    def node(self, walk: Any, value: Any, slot: Any) -> Node:
        node = ArrayLeaf(value, slot).node(walk) if self.is_dense(value) else None
        if node is None:
            folded: Node = walk.fold(slot, Role.ARRAY)
            return folded
        node.role, node.form = Role.ARRAY, {"type": "array", "of": self.sort(value)}
        return node

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        if (
            self.is_distributed_array(value)
            and self.is_dense(value)
            and self.has_values(value)
        ):
            return {
                "type": "array",
                "of": self.sort(value),
                "shape": tuple(value.shape),
                "dtype": dtype_name(value),
                "sharded": self.is_sharded(value),
                **encoder.store_sharded(ArrayLeaf(value), at),
            }
        sort, array = self.to_numpy(value)
        found = {"type": "array", "of": sort, "shape": array.shape}
        if array.dtype == object:
            return {**found, "items": encoder.encode(array.ravel().tolist(), at)}
        if array_handler(array).is_dense(array):
            return {**found, "dtype": array.dtype.name, **encoder.store(array, at)}
        if array.dtype.hasobject or array.dtype.isbuiltin == 2:
            return super().describe(value, encoder, at)
        # Text, times, records, or the other byte order.
        layout = encoder.encode(np.lib.format.dtype_to_descr(array.dtype), at)
        raw = np.frombuffer(array.tobytes(), "u1")
        return {**found, "layout": layout, **encoder.store(raw, at)}

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        if description.get("key") in decoder.ready:
            return decoder.ready[description["key"]]
        sort = description["of"]
        maker = handler_of_tag(sort.partition(" ")[0])
        if not isinstance(maker, ArrayHandler):
            raise ValueError(f"{sort} is no sort of array.")
        if "dtype" in description:
            spec = Spec(dtypes.named(description["dtype"]), tuple(description["shape"]))
            if (blank := maker.sharded_like(like, spec)) is not None:
                return _filled_by_slices(ArrayLeaf(blank), description, decoder)
        is_placed = isinstance(handler_for(like), ArrayHandler)
        if description.get("sharded") and maker.is_in_a_job() and not is_placed:
            raise DoesNotFitError(
                "has a sharded array in the file, and none here to show how to shard it"
            )
        return maker.from_numpy(sort, _values(description, decoder), like)


def _values(description: Any, decoder: Decoder) -> Array:
    shape = description["shape"]
    if "items" in description:
        array = np.empty(len(description["items"]), object)
        for index, item in enumerate(decoder.decode(description["items"], None)):
            array[index] = item
    else:
        if "layout" in description:
            layout = decoder.decode(description["layout"], None)
            dtype = np.lib.format.descr_to_dtype(layout)
        else:
            dtype = dtypes.named(description["dtype"]).numpy
        if dtype.hasobject:
            raise ValueError("Bytes cannot stand for objects.")
        array = decoder.stored(description)
        if (array.dtype, array.shape) != (dtype, tuple(shape)):
            array = np.ndarray(shape, dtype, dtypes.bytes_of(array)).copy()
    return array if array.shape == tuple(shape) else array.reshape(shape).copy()


def _filled_by_slices(leaf: ArrayLeaf, description: Any, decoder: Decoder) -> Any:
    backend: Any = leaf.handler.backend(leaf)
    arrays, assign = backend.receive_share(leaf)
    wanted = dict(zip(backend.share(leaf), arrays, strict=True))
    if not decoder.fill_regions(description, wanted):
        whole = _values(description, decoder)
        for region, array in wanted.items():
            array[...] = whole[regions.index(region, regions.whole(whole.shape))]
    assign()
    return leaf.array


def array_handler(array: Any) -> ArrayHandler:
    handler = handler_for(array)
    assert isinstance(handler, ArrayHandler)
    return handler


def is_dense_array(value: Any) -> bool:
    handler = handler_for(value)
    return isinstance(handler, ArrayHandler) and handler.is_dense(value)


def as_numpy(value: Any) -> Array | None:
    """The values of an array or a variable of any framework. None for anything else."""
    handler = handler_for(value)
    if isinstance(handler, ArrayHandler):
        return handler.to_numpy(value)[1]
    return np.asarray(value.numpy()) if isinstance(handler, Variables) else None


def dtype_name(array: Any) -> str:
    return str(array.dtype).rpartition(".")[2]


def is_only_holder(view: Any, probe: Any, attribute: str) -> bool:
    """Whether nothing but `view` holds its base, as is known to be so for `probe`.

    `zeros(6).reshape(2, 3)` is a view by its make, and yet no other data lies behind it.
    """
    own, least = (sys.getrefcount(getattr(one, attribute)) for one in (view, probe))
    return own <= least
