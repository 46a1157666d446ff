"""Which of Keras's classes an object is of, whichever Keras it comes from."""

from typing import Any, NamedTuple

from ckptstructs.adapters.imported import KERAS_PACKAGES, is_tensorflows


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
    base: str = ""
    generation: int | None = None


# Classes are known by name, so that neither Keras has to be imported to spot it.
_BASES = {
    "layers.layer.Layer": _Identity("Layer", 3),
    "metrics.metric.Metric": _Identity("Metric", 3),
    "optimizers.base_optimizer.BaseOptimizer": _Identity("Optimizer", 3),
    "random.seed_generator.SeedGenerator": _Identity("SeedGenerator", 3),
    "common.variables.Variable": _Identity("Variable", 3),
    "common.variables.KerasVariable": _Identity("Variable", 3),  # Keras 3.3
    "engine.base_layer.Layer": _Identity("Layer", 2),
    "metrics.base_metric.Metric": _Identity("Metric", 2),
    "optimizers.optimizer._BaseOptimizer": _Identity("Optimizer", 2),
    "legacy.optimizer_v2.OptimizerV2": _Identity("Optimizer", 2),
}


class _Identities(dict[type, _Identity]):
    def of(self, value: Any) -> _Identity:
        return self.get(type(value)) or self.setdefault(type(value), _identify(value))


def _identify(value: Any) -> _Identity:
    bases = [c for c in type(value).__mro__ if c.__module__.startswith(KERAS_PACKAGES)]
    for base in bases:
        for suffix, identity in _BASES.items():
            if f"{base.__module__}.{base.__name__}".endswith(suffix):
                return identity
    if is_tensorflows(value, "Variable"):
        return _Identity("Variable")
    if is_tensorflows(value, "compat.v1.train.Optimizer"):
        return _Identity("Optimizer")
    configs = ("Loss", "LearningRateSchedule", "KerasSaveable")
    return _Identity("config" if any(c.__name__ in configs for c in bases) else "")


_identity_of = _Identities().of


def generation_of(value: Any) -> int | None:
    """The Keras that `value` belongs to, 2 or 3, or None if it is not of Keras."""
    return _identity_of(value).generation


def is_layer(value: Any) -> bool:
    """Our containers are layers too."""
    return _identity_of(value).base == "Layer"


def is_container(value: Any) -> bool:
    return is_layer(value) and isinstance(value, HasEntries)


def is_metric(value: Any) -> bool:
    return _identity_of(value).base == "Metric"


def is_optimizer(value: Any) -> bool:
    """Whether it is one of either Keras, or of TensorFlow 1."""
    return _identity_of(value).base == "Optimizer"


def is_seed_generator(value: Any) -> bool:
    return _identity_of(value).base == "SeedGenerator"


def is_variable(value: Any) -> bool:
    """Whether it is one of Keras 3, or a `tf.Variable`."""
    return _identity_of(value).base == "Variable"


def is_raw_variable(value: Any) -> bool:
    """Whether `value` is a `tf.Variable`, and not one of Keras 3."""
    return _identity_of(value) == ("Variable", None)


def is_config(value: Any) -> bool:
    """Whether it is a loss, a schedule or the like: config, which may yet hold variables."""
    return _identity_of(value).base == "config"


def is_module(value: Any) -> bool:
    """Whether `value` is a `tf.Module`."""
    return is_tensorflows(value, "Module")
