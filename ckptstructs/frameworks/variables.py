"""Reads and writes many variables at once, on any backend, eagerly or in a session."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from ckptstructs.frameworks.keras.active import GENERATION
from ckptstructs.frameworks.kinds import Kind, generation_of, kind_of
from ckptstructs.frameworks.tensorflow import ops

Shape = tuple[int | None, ...] | None

# File I/O is done by eager ops even where the variables live in a graph.
eagerly = context.eager_mode
_as_dtype = functools.cache(tf.as_dtype)


def storage(variable: Any) -> Any:
    """The `tf.Variable` that holds the value, or None on JAX and torch."""
    if generation_of(variable) == 3:
        raw = variable._value
        is_raw = type(raw) is ResourceVariable or kind_of(raw) is Kind.VARIABLE
        return raw if is_raw else None
    # Under mixed precision, Keras 2 wraps each variable in one that casts.
    return variable._variable if "_variable" in variable.__dict__ else variable


def identity(variable: Any) -> Any:
    """Equal for all objects that share one storage. Keras 2's optimizers key on it."""
    raw = storage(variable)
    return id(variable) if raw is None else raw._unique_id


def shape_of(variable: Any) -> Shape:
    if generation_of(variable) == 3:
        return tuple(variable._shape)
    return None if variable.shape.rank is None else tuple(variable.shape)


def dtype_of(variable: Any) -> Any:
    if generation_of(variable) != 3:
        return storage(variable).dtype.base_dtype
    return _as_dtype(variable._dtype)


def saved_dtypes(index: Any) -> dict[str, Any]:
    """A checkpoint's dtypes, as the same objects that `dtype_of` gives: `==` is slow."""
    return {
        key: _as_dtype(int(n)) for key, n in index._GetVariableToDataTypeMap().items()
    }


def short_name(variable: Any) -> str:
    return str(variable.name).split("/")[-1].split(":")[0]


def in_graph(variable: Any) -> bool:
    return bool(getattr(storage(variable), "_in_graph_mode", False))


def default_session() -> Any:
    if GENERATION == 2 and not tf.executing_eagerly():
        # This is the default session if there is one, with Keras's variables ready.
        return tf.compat.v1.keras.backend.get_session()
    return tf.compat.v1.get_default_session()


def as_array(tensor: Any) -> Any:
    """A NumPy view of `tensor`, where `.numpy()` would copy."""
    value = tensor._numpy() if tf.is_tensor(tensor) else tensor
    return np.asarray(value, object if isinstance(value, bytes) else None)


def read(variables: Sequence[Any], session: Any) -> list[Any]:
    """The values, as tensors that share the variables' memory where TensorFlow can."""
    stored = [storage(variable) for variable in variables]
    if session is not None:
        return [as_array(value) for value in session.run(stored)]
    return _read_eagerly(variables, stored)


def _read_eagerly(variables: Sequence[Any], stored: Sequence[Any]) -> list[Any]:
    plain = iter(ops.read_variables([r for r in stored if type(r) is ResourceVariable]))
    return [
        next(plain) if type(raw) is ResourceVariable else _read_one(variable, raw)
        for variable, raw in zip(variables, stored, strict=True)
    ]


def _read_one(variable: Any, raw: Any) -> Any:
    if raw is None:
        return np.asarray(variable.numpy(), dtype_of(variable).as_numpy_dtype)
    return (raw if _is_combined_on_read(raw) else _replicas(raw)[0]).read_value()


def _replicas(raw: Any) -> Sequence[Any]:
    return raw.__dict__.get("_values") or [raw]


def let_tapes_watch(variable: Any) -> None:
    """No tape watches a variable that was created frozen, even after it has thawed."""
    raw = storage(variable)
    for replica in () if raw is None else _replicas(raw):
        replica._trainable = True


def _is_combined_on_read(raw: Any) -> bool:
    return bool(
        raw.synchronization == tf.VariableSynchronization.ON_READ
        and raw.aggregation != tf.VariableAggregation.NONE
    )


def replace(pending: list[tuple[Any, Any]], undo: list[tuple[Any, Any]]) -> None:
    """Assigns and drains `pending`. To revert, pass what it adds to `undo` back in.

    On TensorFlow the old and new values change places without a copy.
    """
    raws, values = [], []
    while pending:
        variable, value = pending.pop()
        raw = storage(variable)
        if type(raw) is ResourceVariable and type(value) is EagerTensor:
            raws.append(raw)
            values.append(value)
        elif raw is not None:
            # Each replica is kept apart: reading them as one would be a collective.
            parts = _replicas(raw)
            undo.extend(zip(parts, _read_eagerly(parts, parts), strict=True))
            raw.assign(value)
        else:
            undo.append((variable, variable.numpy()))
            variable.assign(as_array(value))
    undo.extend(zip(raws, ops.read_variables(raws), strict=True))
    ops.assign(raws, values)


def replace_in_session(pending: list[tuple[Any, Any]], session: Any) -> None:
    """Feeds each variable's own initializer, so that the graph does not grow."""
    for batch in _without_shared_feeds(pending):
        feeds = {op.inputs[1]: as_array(value) for op, value in batch}
        session.run([op for op, _ in batch], feeds)


def _without_shared_feeds(pending: list[tuple[Any, Any]]) -> Iterator[list[Any]]:
    """Variables that were made from one tensor cannot be fed in one run."""
    batch: dict[str, Any] = {}
    for variable, value in pending:
        op = storage(variable).initializer
        if op.inputs[1].name in batch:
            yield list(batch.values())
            batch = {}
        batch[op.inputs[1].name] = (op, value)
    yield list(batch.values())


def rough_size(tensor: Any) -> int:
    """About the size in bytes, for sharing out work. `tensor.shape` is too slow."""
    return int(
        tensor.nbytes if isinstance(tensor, np.ndarray) else 4 * tensor._num_elements()
    )
