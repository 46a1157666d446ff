"""The variables of either Keras and of TensorFlow, and their handler."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ckptstructs.adapters.imported import KERAS_PACKAGES, uses_tensorflow
from ckptstructs.adapters.keras import active, blanks
from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_variable,
)
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Spec
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.live.leaves import (
    Action,
    ArrayLeaf,
    Backend,
    Incoming,
    Variables,
    as_numpy,
    dtype_name,
)
from ckptstructs.live.transfer import Transfer


def _wraps_its_value(variable: Any) -> bool:
    return type(variable) is ArrayLeaf or generation_of(variable) == 3


def storage_id(variable: Any) -> int:
    """The id of a variable, but one and the same for a torch tensor and all that wraps it."""
    inner = (
        variable.array
        if type(variable) is ArrayLeaf
        else variable.__dict__.get("_value")
    )
    return id(inner if _is_of_torch(type(inner)) else variable)


def _class_is_of_torch(cls: type) -> bool:
    names = (
        base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch.")
    )
    return not {"Parameter", "DTensor"}.isdisjoint(names)


_is_of_torch: Callable[[type], bool] = functools.cache(_class_is_of_torch)


def storage(variable: Any) -> Any:
    """The `tf.Variable` that holds the value, or None on JAX and torch."""
    if _wraps_its_value(variable):
        raw = variable._value
        return raw if is_variable(raw) else None
    # Under mixed precision, Keras 2 wraps each variable in one that casts.
    return variable._variable if "_variable" in variable.__dict__ else variable


def identity(variable: Any) -> Any:
    """A key for a variable's storage, which Keras 2's optimizers also go by."""
    raw = storage(variable)
    return storage_id(variable) if raw is None else raw._unique_id


def describe(variable: Any) -> tuple[DType, tuple[int | None, ...] | None, str]:
    """A variable's type, shape and short name."""
    if _wraps_its_value(variable):
        return dtypes.named(variable._dtype), tuple(variable._shape), variable.name
    shape = None if variable.shape.rank is None else tuple(variable.shape.as_list())
    return dtype_of(variable), shape, short_name(variable)


def dtype_of(variable: Any) -> DType:
    if _wraps_its_value(variable):
        return dtypes.named(variable._dtype)
    return dtypes.named(storage(variable).dtype.base_dtype.name)


def short_name(variable: Any) -> str:
    return str(variable.name).rpartition("/")[2].partition(":")[0]


def replicas(raw: Any) -> list[Any]:
    """The copies that a `tf.distribute` strategy keeps of a `tf.Variable`."""
    return list(raw.__dict__.get("_values") or [raw])


def let_tapes_watch(variable: Any) -> None:
    """Makes a variable one that a tape will watch.

    No tape watches a variable that was created frozen, even after it has thawed.
    """
    raw = storage(variable)
    for replica in () if raw is None else replicas(raw):
        replica._trainable = True


def has_own_assign(variable: Any) -> bool:
    """Whether more happens when it is assigned than for the frameworks' plain ones."""
    return "assign" in variable.__dict__ or _overrides_assign(type(variable))


def _class_overrides_assign(cls: type) -> bool:
    if getattr(cls, "is_assigned_as_usual", False):
        return False
    methods = (getattr(cls, name, None) for name in ("assign", "_direct_assign"))
    # With Flax NNX, `_value` is a property that keeps a second copy in step.
    return (hasattr(cls, "_value") and cls is not ArrayLeaf) or any(
        method and not method.__module__.startswith((*KERAS_PACKAGES, "tensorflow."))
        for method in methods
    )


_overrides_assign: Callable[[type], bool] = functools.cache(_class_overrides_assign)


class _ThroughKeras(Backend):
    """Serves any backend's variables by their public methods, with one more copy."""

    def read(self, variables: Sequence[Any]) -> list[Array]:
        # A backend may hold another type than the variable has, as JAX does for 64 bits.
        return [np.asarray(v.numpy(), dtype_of(v).numpy) for v in variables]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [spec.empty() for spec in specs]
        return Incoming(arrays, functools.partial(_assign, variables, arrays))

    def snapshot(self, variables: Sequence[Any]) -> Action:
        copies = [np.array(variable.numpy()) for variable in variables]
        return functools.partial(_assign, variables, copies)

    def actual_dtype(self, variable: Any) -> DType | None:
        dtype = dtypes.named(dtype_name(variable.value))
        return dtype if dtype.is_number else None

    def runs_own_code(self, variable: Any) -> bool:
        return has_own_assign(variable)


def _assign(variables: Sequence[Any], arrays: Sequence[Array]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


_THROUGH_KERAS = _ThroughKeras()
# Each has a function `backend_for`, which gives None for a variable that it cannot serve.
_ADAPTERS = {
    "tensorflow": "tensorflow.eager",
    "session": "tensorflow.sessions",
    "jax": "jax.arrays",
    "torch": "torch.tensors",
}


@functools.cache
def _adapter(framework: str) -> Any:
    name = _ADAPTERS.get(framework)
    return name and importlib.import_module(f"ckptstructs.adapters.{name}")


class _Variables(Variables):
    def claims(self, value: Any) -> bool:
        return is_variable(value)

    def identity(self, value: Any, slot: Any) -> int:
        return storage_id(value)

    def node(self, walk: Any, value: Any, slot: Any) -> Node:
        return VariableNode(*describe(value))

    def describe(self, value: Any, encoder: Any, at: Any) -> Any:
        return encoder.encode(as_numpy(value), at)

    def backend(self, variable: Any, session: Any) -> tuple[Backend, Any]:
        if (raw := storage(variable)) is None:
            adapter = _adapter(active.backend())
            return (
                adapter and adapter.backend_for(variable)
            ) or _THROUGH_KERAS, variable
        if session is None:
            return _adapter("tensorflow").backend_for(raw), raw
        return _adapter("session").InSession(session), raw


VARIABLES = _Variables()


def transfer_for(
    variables: Iterable[Any], session: Any = None, *, leaves_blanks: bool = False
) -> Transfer:
    """Makes the transfer that serves these variables.

    A backend goes past a variable's own methods, so any that `load_into_new` has left blank
    gets its first values here. The first variable tells whether the values are in a graph.
    """
    variables = list(variables)
    if not leaves_blanks:
        blanks.fill_all(variables)
    if not uses_tensorflow():
        return Transfer()
    return Transfer(
        _adapter("session").holding(next(filter(is_variable, variables), None), session)
    )
