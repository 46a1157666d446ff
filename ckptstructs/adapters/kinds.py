"""What an object is, as far as state goes, whichever Keras it comes from."""

import collections
import dataclasses
import sys
import types
from collections import abc
from typing import Any, NamedTuple

from ckptstructs.adapters import uses_tensorflow
from ckptstructs.adapters.backend import State
from ckptstructs.adapters.held import HeldArray


class Kind(str):
    """Compare these with `is`. An Enum's members would take a fifth of a walk's time."""

    VARIABLE: "Kind"
    STATE: "Kind"  # One of our own `State` objects.
    ARRAY: "Kind"  # One of our own `HeldArray` objects.
    PARAMETER: "Kind"  # That of torch.
    TORCH_MODULE: "Kind"
    CONTAINER: "Kind"
    LAYER: "Kind"
    METRIC: "Kind"
    OPTIMIZER: "Kind"
    SEED_GENERATOR: "Kind"
    TRACKABLE: "Kind"  # Any other: a tf.Module, a lookup table, ...
    SEQUENCE: "Kind"
    DICT: "Kind"
    SET: "Kind"
    RECORD: "Kind"  # A dataclass, a SimpleNamespace, a loss, a schedule.
    STATELESS: "Kind"


for _name in Kind.__annotations__:
    setattr(Kind, _name, Kind(_name))

LAYERS = (Kind.LAYER, Kind.CONTAINER)
STRUCTURES = (Kind.SEQUENCE, Kind.DICT, Kind.SET, Kind.RECORD)


class Entries:
    """A container's store. Keras would wrap a list or dict, and save it by position."""

    __slots__ = ("by_key", "captured", "in_order")

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}
        self.in_order: list[Any] = []
        # Whether training, or a traced function, has relied on these entries.
        self.captured = False


class HasEntries:
    """Marks our containers, for the modules that they themselves import."""

    _entries: Entries


class _Identity(NamedTuple):
    kind: Kind
    generation: int | None = None


# Classes are known by name, so that neither Keras has to be imported to spot it.
KERAS_PACKAGES = ("keras.", "tf_keras.", "tensorflow.python.keras.")
FRAMEWORKS = (*KERAS_PACKAGES, "torch.", "tensorflow.", "builtins")
_KERAS_CLASSES = {
    "layers.layer.Layer": _Identity(Kind.LAYER, 3),
    "metrics.metric.Metric": _Identity(Kind.METRIC, 3),
    "optimizers.base_optimizer.BaseOptimizer": _Identity(Kind.OPTIMIZER, 3),
    "random.seed_generator.SeedGenerator": _Identity(Kind.SEED_GENERATOR, 3),
    "common.variables.Variable": _Identity(Kind.VARIABLE, 3),
    "common.variables.KerasVariable": _Identity(Kind.VARIABLE, 3),  # Keras 3.3
    "engine.base_layer.Layer": _Identity(Kind.LAYER, 2),
    "metrics.base_metric.Metric": _Identity(Kind.METRIC, 2),
    "optimizers.optimizer._BaseOptimizer": _Identity(Kind.OPTIMIZER, 2),
    "legacy.optimizer_v2.OptimizerV2": _Identity(Kind.OPTIMIZER, 2),
}
_TORCH_CLASSES = {
    "torch.nn.modules.module.Module": Kind.TORCH_MODULE,
    "torch.nn.parameter.Parameter": Kind.PARAMETER,
}
_STRUCTURE_CLASSES: tuple[tuple[Any, Kind], ...] = (
    ((list, tuple, collections.deque, collections.UserList), Kind.SEQUENCE),
    ((dict, collections.UserDict, types.MappingProxyType), Kind.DICT),
)
_OTHER_CLASSES: tuple[tuple[Any, Kind], ...] = (
    (State, Kind.STATE),
    (HeldArray, Kind.ARRAY),
    (type, Kind.STATELESS),
    (abc.Set, Kind.SET),
    (types.SimpleNamespace, Kind.RECORD),
)


def _tensorflow_classes(value: Any) -> tuple[tuple[Any, Kind], ...]:
    """The classes of TensorFlow to test `value` against.

    Empty unless `value` derives from one of them, so TensorFlow is imported by then.
    """
    if not any(c.__module__.startswith("tensorflow.") for c in type(value).__mro__):
        return ()
    tf = sys.modules["tensorflow"]
    return (
        (tf.Variable, Kind.VARIABLE),
        (tf.compat.v1.train.Optimizer, Kind.OPTIMIZER),
        (tf.types.experimental.Callable, Kind.STATELESS),
        (tf.__internal__.tracking.Trackable, Kind.TRACKABLE),
    )


def _identify(value: Any) -> _Identity:
    keras_class = next(
        (
            identity
            for base in type(value).__mro__
            if base.__module__.startswith(KERAS_PACKAGES)
            for suffix, identity in _KERAS_CLASSES.items()
            if f"{base.__module__}.{base.__name__}".endswith(suffix)
        ),
        None,
    )
    if keras_class and isinstance(value, HasEntries):
        return keras_class._replace(kind=Kind.CONTAINER)
    if keras_class:
        return keras_class
    # In this order: TensorFlow's list and dict wrappers are trackables too.
    for classes, kind in (
        _STRUCTURE_CLASSES + _tensorflow_classes(value) + _OTHER_CLASSES
    ):
        if isinstance(value, classes):
            return _Identity(kind)
    for base in type(value).__mro__:
        if (name := f"{base.__module__}.{base.__name__}") in _TORCH_CLASSES:
            return _Identity(_TORCH_CLASSES[name])
    is_record = dataclasses.is_dataclass(value) or _is_saveable(value)
    return _Identity(Kind.RECORD if is_record else Kind.STATELESS)


def is_config(value: Any) -> bool:
    """Whether it is a loss, a schedule or the like: config, which may yet hold variables."""
    return kind_of(value) is Kind.RECORD and _is_saveable(value)


def _is_saveable(value: Any) -> bool:
    return any(
        base.__name__ in ("Loss", "LearningRateSchedule", "KerasSaveable")
        and base.__module__.startswith(KERAS_PACKAGES)
        for base in type(value).__mro__
    )


# A walk asks about every attribute of every layer, so answers are kept by type.
_KINDS: dict[type, Kind] = {}
_GENERATIONS: dict[type, int | None] = {}
STATELESS_TYPES: set[type] = set()


def _noted(value: Any) -> _Identity:
    identity = _identify(value)
    _KINDS[type(value)], _GENERATIONS[type(value)] = identity
    if identity.kind is Kind.STATELESS:
        STATELESS_TYPES.add(type(value))
    return identity


def kind_of(value: Any) -> Kind:
    try:
        return _KINDS[type(value)]
    except KeyError:
        return _noted(value).kind


def generation_of(value: Any) -> int | None:
    """The Keras that `value` belongs to, 2 or 3, or None if it is not of Keras."""
    try:
        return _GENERATIONS[type(value)]
    except KeyError:
        return _noted(value).generation


def is_module(value: Any) -> bool:
    """Whether `value` is a `tf.Module`."""
    return uses_tensorflow() and isinstance(value, sys.modules["tensorflow"].Module)


def is_raw_variable(value: Any) -> bool:
    """Whether `value` is a `tf.Variable`, and not one of Keras 3."""
    return kind_of(value) is Kind.VARIABLE and generation_of(value) is None
