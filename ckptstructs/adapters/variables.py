"""What there is to know about a variable, of either Keras or of TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

from ckptstructs.adapters.held import HeldArray
from ckptstructs.adapters.keras import active
from ckptstructs.adapters.kinds import KERAS_PACKAGES, Kind, generation_of, kind_of
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import DType


def _wraps_its_value(variable: Any) -> bool:
    return type(variable) is HeldArray or generation_of(variable) == 3


def storage_id(value: Any, kind: Kind) -> int:
    """The id of `value`, but one and the same for a torch tensor and all that wraps it."""
    if kind is Kind.VARIABLE:
        inner = value.__dict__.get("_value")
        return id(inner if _is_of_torch(type(inner)) else value)
    return id(value._value if kind is Kind.ARRAY and not value.place else value)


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
        return raw if kind_of(raw) is Kind.VARIABLE else None
    # Under mixed precision, Keras 2 wraps each variable in one that casts.
    return variable._variable if "_variable" in variable.__dict__ else variable


def identity(variable: Any) -> Any:
    """Equal for all objects that share one storage. Keras 2's optimizers key on it."""
    raw = storage(variable)
    return storage_id(variable, kind_of(variable)) if raw is None else raw._unique_id


def describe(variable: Any) -> tuple[DType, tuple[int | None, ...] | None, str]:
    """Its type, its shape and its short name."""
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


def backend_name(variable: Any) -> str:
    """The framework that holds the value of a variable that is not TensorFlow's."""
    return variable.framework if type(variable) is HeldArray else active.backend()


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
    methods = (getattr(cls, name, None) for name in ("assign", "_direct_assign"))
    # With Flax NNX, `_value` is a property that keeps a second copy in step.
    return (hasattr(cls, "_value") and cls is not HeldArray) or any(
        method and not method.__module__.startswith((*KERAS_PACKAGES, "tensorflow."))
        for method in methods
    )


_overrides_assign: Callable[[type], bool] = functools.cache(_class_overrides_assign)
