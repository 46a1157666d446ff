"""One tensor on its own, in the bytes that `tf.io.serialize_tensor` gives.

Keras's files and configs hold some of our entries in this form.
"""

from __future__ import annotations

import itertools

import numpy as np

from ckptstructs.formats.bundle import protos
from ckptstructs.formats.bundle.wire import Malformed, read_varint, varint
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType


def encode(array: Array, dtype: DType) -> bytes:
    message = protos.Tensor()
    message.dtype, message.shape = protos.encode(dtype, array.shape)
    if dtype is dtypes.STRING:
        message.strings.extend(
            value.encode() if isinstance(value, str) else value for value in array.flat
        )
    elif dtype is dtypes.VARIANT:
        lengths = (varint(len(value)) for value in array.flat)
        message.content = b"".join([*lengths, *array.flat])
    else:
        message.content = array.tobytes()
    return bytes(message.SerializeToString())


def decode(data: bytes, dtype: DType) -> Array:
    """Raises ValueError unless `data` is a tensor of `dtype`."""
    try:
        message = protos.parse(protos.Tensor, data)
        spec = protos.decode(message.dtype, message.shape)
        if spec.dtype is not dtype:
            raise ValueError(f"it is {spec.dtype.name}, not {dtype.name}")
        if not dtype.holds_bytes:
            return (
                np.frombuffer(message.content, dtype.numpy).reshape(spec.shape).copy()
            )
        values = message.strings[:] or _split(message.content, spec.size)
    except Malformed as error:
        raise ValueError(f"it is not a tensor: {error}") from None
    return np.array(values, object).reshape(spec.shape)


def _split(content: bytes, count: int) -> list[bytes]:
    """Cuts a block into strings. All the lengths come first, and then all the bytes."""
    lengths, at = [], 0
    for _ in range(count):
        length, at = read_varint(content, at)
        lengths.append(length)
    edges = itertools.accumulate(lengths, initial=at)
    return [content[start:end] for start, end in itertools.pairwise(edges)]
