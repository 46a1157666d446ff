"""Arrays that no Keras variable wraps, with as much of one's face as a backend needs."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.formats.bundle import specs
from ckptstructs.graph import dtypes


class Place(NamedTuple):
    """Where a value is held: under a key of a dict, for one."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


class HeldArray:
    """An array of NumPy, JAX or torch.

    Attributes:
        place: Where a load puts a new array, or None if it must fill this very one.
    """

    def __init__(self, array: Any, name: str = "", place: Place | None = None) -> None:
        self.name, self.place, self.array = name, place, array
        self.framework = framework_of(array) or ""
        self._dtype, self._shape = dtype_name(array), tuple(array.shape)

    @property
    def is_parameter(self) -> bool:
        is_of_torch = self.framework == "torch"
        return is_of_torch and isinstance(self.array, sys.modules["torch"].nn.Parameter)

    @property
    def trainable(self) -> bool:
        return bool(getattr(self.array, "requires_grad", False))

    @property
    def _value(self) -> Any:
        return self.array

    @_value.setter
    def _value(self, array: Any) -> None:
        if self.place:
            self.place.set(array)
        self.array = array


def framework_of(value: Any) -> str | None:
    """Which framework `value` is an array of. None is imported to find that out."""
    if type(value) is np.ndarray:
        return "numpy"
    for name, cls in (("jax", "Array"), ("torch", "Tensor")):
        if isinstance(value, getattr(sys.modules.get(name), cls, ())):
            return name
    return None


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def is_plain_array(value: Any) -> bool:
    """Whether it is a dense array of numbers that a checkpoint has a type for."""
    framework = framework_of(value)
    if framework is None:
        return False
    if framework == "torch":
        torch = sys.modules["torch"]
        is_usual = type(value) in (torch.Tensor, torch.nn.Parameter)
        is_usual = is_usual or is_distributed_tensor(value)
        if not is_usual or value.layout is not torch.strided or value.is_meta:
            return False
    dtype = dtypes.named(dtype_name(value))
    return dtype.is_number and specs.is_storable(dtype)


def is_distributed_tensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def is_sharded(value: Any) -> bool:
    """Whether it is an array of which some process may lack a part."""
    if is_distributed_tensor(value):
        places = enumerate(value.placements)
        return any(
            value.device_mesh.size(n) > 1 for n, p in places if not p.is_replicate()
        )
    if framework_of(value) != "jax" or value.is_fully_addressable:
        return False
    from ckptstructs.adapters.jax import arrays

    return not arrays.is_whole_everywhere(value.sharding, value.shape)
