"""Types and shapes, as TensorFlow's messages give them."""

import functools

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import protos
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import DType, Shape, Spec

# In the order of TensorFlow's numbers for them, from 1.
_NAMES = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8
    qint32 bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32
    uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz
    int4 uint4 int2 uint2 float4_e2m1fn
    """.split()  # noqa: SIM905
_NUMBERS = {name: number for number, name in enumerate(_NAMES, 1) if name != "resource"}
_MOST_DIMENSIONS = 254


def is_storable(dtype: DType) -> bool:
    return dtype.name in _NUMBERS


@functools.lru_cache(maxsize=4096)
def encode(dtype: DType, shape: Shape) -> tuple[int, bytes]:
    if not is_storable(dtype):
        raise CheckpointError(f"A checkpoint cannot hold values of type {dtype.name}.")
    message = protos.Shape(dim=[{"size": size} for size in shape])
    return _NUMBERS[dtype.name], message.SerializeToString()


@functools.lru_cache(maxsize=4096)
def decode(number: int, encoded_shape: bytes) -> Spec:
    """Reads an entry's type and shape.

    A number from a later TensorFlow is no damage. It gives an opaque type.
    """
    message = protos.parse(protos.Shape, encoded_shape)
    if number < 1 or message.unknown_rank or len(message.dim) > _MOST_DIMENSIONS:
        raise Malformed("a tensor has no type, or no shape")
    shape = tuple(dimension.size for dimension in message.dim)
    if min(shape, default=0) < 0:
        raise Malformed("a tensor has a negative size")
    name = _NAMES[number - 1] if number <= len(_NAMES) else f"type {number}"
    return Spec(dtypes.named(name), shape)
