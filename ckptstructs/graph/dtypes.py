"""The types of tensors' values, under the names that NumPy and Keras give them."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np

# In quotes, so that naming it does not import NumPy.
Array: TypeAlias = "np.ndarray[Any, Any]"
Shape = tuple[int, ...]


class Sort(enum.IntEnum):
    BOOL = enum.auto()
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()
    QUANTIZED = enum.auto()
    STRING = enum.auto()
    OPAQUE = enum.auto()  # Only its framework knows what the bytes mean.


@dataclasses.dataclass(frozen=True, eq=False)
class DType:
    """There is one object for each type. Get it from `named`.

    Attributes:
        width: The bytes that a value takes. One of no fixed size counts for one.
    """

    name: str
    sort: Sort
    width: int = 1

    @functools.cached_property
    def is_number(self) -> bool:
        return self.sort in (Sort.BOOL, Sort.INTEGER, Sort.FLOAT, Sort.COMPLEX)

    @functools.cached_property
    def holds_bytes(self) -> bool:
        """Whether its arrays hold one `bytes` object for each value."""
        return self.sort in (Sort.STRING, Sort.OPAQUE)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        # Imported here, since looking at a file's index needs neither.
        import numpy as np

        if self.holds_bytes:
            return np.dtype(object)
        name = self.name.removeprefix("q")
        if not hasattr(np, f"{name}_" if name == "bool" else name):
            import ml_dtypes  # noqa: F401  It teaches NumPy the other names.
        return np.dtype(name)


@dataclasses.dataclass(frozen=True)
class Spec:
    """What a tensor is, apart from its values. A file's like tensors share one."""

    dtype: DType
    shape: Shape

    @functools.cached_property
    def size(self) -> int:
        """In bytes. A string counts for one."""
        return math.prod(self.shape) * self.dtype.width

    def empty(self) -> Array:
        import numpy as np

        return np.empty(self.shape, self.dtype.numpy)


# The names of each sort, by their width in bytes.
_NAMES = {
    Sort.BOOL: {1: "bool"},
    Sort.INTEGER: {
        1: "int2 uint2 int4 uint4 int8 uint8",
        2: "int16 uint16",
        4: "int32 uint32",
        8: "int64 uint64",
    },
    Sort.FLOAT: {
        1: "float4_e2m1fn float8_e5m2 float8_e4m3fn float8_e4m3fnuz "
        "float8_e4m3b11fnuz float8_e5m2fnuz float8_e8m0fnu",
        2: "float16 bfloat16",
        4: "float32",
        8: "float64",
    },
    Sort.COMPLEX: {8: "complex64", 16: "complex128"},
    Sort.QUANTIZED: {1: "qint8 quint8", 2: "qint16 quint16", 4: "qint32"},
    Sort.STRING: {1: "string"},
}
_KNOWN = {
    name: DType(name, sort, width)
    for sort, widths in _NAMES.items()
    for width, names in widths.items()
    for name in names.split()
}


@functools.cache
def named(name: str) -> DType:
    """The type of that name. One that is not known here is opaque."""
    return _KNOWN.get(name) or DType(name, Sort.OPAQUE)


STRING = named("string")
VARIANT = named("variant")


def of_array(array: Array) -> DType:
    return STRING if array.dtype == object else named(array.dtype.name)


def bytes_of(array: Array) -> Array:
    """A flat view of a contiguous array's bytes, or a copy of another's."""
    return array.ravel().view("u1")
