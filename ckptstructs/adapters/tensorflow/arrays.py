"""Between TensorFlow's eager tensors and NumPy's arrays, without a copy where possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ckptstructs.adapters.tensorflow import ops
from ckptstructs.formats.bundle import serialized
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Sort, Spec

# The types that every supported TensorFlow can allocate, or allocate as another type.
_ALLOCATED_AS = {
    **{name: name for name in ("float16", "float32", "float64", "int32", "int64")},
    **{"bfloat16": "float16", "int8": "uint8", "uint8": "uint8"},
}
_VARIANT = tf.variant.as_datatype_enum
_SMALL_BYTES = 16 << 10


def as_array(value: Any) -> Array:
    """A view of a tensor or of what a session gives, where `.numpy()` would copy."""
    if type(value) is ops.EagerTensor:
        if ops.HAS_SHORTCUTS and value._datatype_enum() != _VARIANT:
            value = value._numpy()
        elif value.dtype == tf.variant:
            encoded = tf.io.serialize_tensor(value).numpy()
            return serialized.decode(encoded, dtypes.VARIANT)
        else:
            value = value.numpy()
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array[array.dtype.names[0]] if array.dtype.names else array  # Quantized.


def as_fed(array: Array, dtype: DType) -> Array:
    """The array in TensorFlow's own NumPy type, which differs if it is quantized."""
    if dtype.sort is not Sort.QUANTIZED:
        return array
    fed: Array = array.view(tf.as_dtype(dtype.name).as_numpy_dtype)
    return fed


def as_tensor(array: Array, dtype: DType) -> Any:
    if dtype is dtypes.VARIANT:
        return tf.io.parse_tensor(serialized.encode(array, dtype), tf.variant)
    return tf.constant(as_fed(array, dtype), dtype.name)


def as_constant(array: Array) -> Any:
    return as_tensor(array, dtypes.of_array(array))


class Blanks:
    """Arrays to fill, which then become tensors. Use it eagerly, on the CPU.

    A variable's present memory must not be filled: tensors read from it share that.
    """

    def __init__(self, specs: Sequence[Spec]) -> None:
        groups: dict[int, list[int]] = {}
        for index, spec in enumerate(specs):
            groups.setdefault(id(spec), []).append(index)
        self._specs = specs
        # Each tensor, with the positions of the arrays in it.
        self._singles: list[tuple[Any, int]] = []
        self._stacks: list[tuple[Any, list[int]]] = []
        arrays: dict[int, Array] = {}
        for group in groups.values():
            spec = specs[group[0]]
            if not (
                ops.HAS_SHORTCUTS and spec.dtype.name in _ALLOCATED_AS and spec.size
            ):
                arrays.update((index, spec.empty()) for index in group)
            elif spec.size <= _SMALL_BYTES:
                # One op then makes all their tensors. A lone scalar would have no view.
                stack = _allocate(spec.dtype, (len(group), *spec.shape))
                self._stacks.append((stack, group))
                rows = _memory_of(stack)
                arrays.update((index, rows[n, ...]) for n, index in enumerate(group))
            else:
                for index in group:
                    self._singles.append((_allocate(spec.dtype, spec.shape), index))
                    arrays[index] = _memory_of(self._singles[-1][0])
        self.arrays = [arrays[index] for index in range(len(specs))]

    def tensors(self) -> list[Any]:
        made = {index: tensor for tensor, index in self._singles}
        for stack, group in self._stacks:
            rows = tf.raw_ops.Unpack(value=stack, num=len(group))
            made.update(zip(group, rows, strict=True))
        return [
            made[index] if index in made else as_tensor(array, spec.dtype)
            for index, (array, spec) in enumerate(
                zip(self.arrays, self._specs, strict=True)
            )
        ]


def blank(dtype: str, shape: tuple[int, ...]) -> Any:
    """A tensor whose memory is not touched, or None if that type has no such."""
    return _allocate(dtypes.named(dtype), shape) if dtype in _ALLOCATED_AS else None


def _allocate(dtype: DType, shape: tuple[int, ...]) -> Any:
    like = _ALLOCATED_AS[dtype.name]
    try:
        tensor = tf.raw_ops.Empty(shape=np.array(shape, "int32"), dtype=like)
    except tf.errors.ResourceExhaustedError as error:
        raise MemoryError(f"There is no room for a tensor of shape {shape}.") from error
    return tensor if like == dtype.name else tf.bitcast(tensor, dtype.name)


def _memory_of(tensor: Any) -> Array:
    array: Array = tensor._numpy_internal()
    if array.flags.owndata:  # Variables would get whatever the fresh memory held.
        raise RuntimeError(
            "This TensorFlow does not share a tensor's memory with NumPy."
        )
    return array
