"""What a checkpoint needs to know about layers and models, of either Keras."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ckptstructs.adapters.imported import KERAS_PACKAGES
from ckptstructs.adapters.keras import active, attributes
from ckptstructs.adapters.keras.bins import BinBoundaries
from ckptstructs.adapters.keras.classes import (
    generation_of,
)
from ckptstructs.graph.keras_names import LOOKUP_SCRATCH
from ckptstructs.live.handlers import (
    Parts,
)

# A Sequential or Functional model's own indexes of its layers.
_STACK_INDEXES = frozenset(
    {
        "_functional",
        "_layers",
        "_operations",
        "_operations_by_depth",
        "_nodes",
        "_nodes_by_depth",
    }
)


def _keras_classes(cls: type) -> tuple[str, ...]:
    """The names of the classes of Keras that `cls` derives from, nearest first."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith(KERAS_PACKAGES)]
    return tuple(base.__name__ for base in bases)


keras_classes: Callable[[type], tuple[str, ...]] = functools.cache(_keras_classes)


class Traits(NamedTuple):
    """What the walk asks of every layer, answered once for each class."""

    is_model: bool
    is_stack: bool
    is_built_in: bool
    is_stock: bool
    wraps_torch: bool
    is_recurrent: bool


def _traits(cls: type) -> Traits:
    classes = keras_classes(cls)
    is_base = cls.__name__ in ("Layer", "Model")
    return Traits(
        is_model="Model" in classes,
        is_stack="Sequential" in classes or "Functional" in classes,
        is_built_in=classes[:1] != ("Layer",) and "Model" not in classes,
        is_stock=cls.__module__.startswith(KERAS_PACKAGES) and not is_base,
        wraps_torch="TorchModuleWrapper" in classes,
        is_recurrent="RNN" in classes,
    )


traits: Callable[[type], Traits] = functools.cache(_traits)


def is_model(value: Any) -> bool:
    return traits(type(value)).is_model


def is_sequential(value: Any) -> bool:
    return "Sequential" in keras_classes(type(value))


def is_built_in(layer: Any) -> bool:
    """Whether `layer` is one of Keras's ready-made layers, or derives from one."""
    return traits(type(layer)).is_built_in


def is_stock(layer: Any) -> bool:
    """Whether the very class of `layer` is Keras's, and not a mere base to fill."""
    return traits(type(layer)).is_stock


@functools.cache
def built_in_names() -> tuple[str, ...]:
    return tuple(dir(active.module().layers))


def is_stack(layer: Any) -> bool:
    """Whether it is a Sequential or Functional model."""
    return traits(type(layer)).is_stack


def has_weights(layer: Any) -> bool:
    """Whether a layer has weights, as Keras 2 judges for its `layer_with_weights` edges."""
    if is_model(layer) and not layer.built and generation_of(layer) == 2:
        return False  # It would raise.
    return bool(layer.weights)


def named_parts(layer: Any) -> Parts:
    """A layer's parts, apart from its stacked layers, and with what it has learned."""
    classes = keras_classes(type(layer))
    if "Sequential" in classes or "Functional" in classes:
        return [
            (name, part)
            for name, part in attributes.of(layer, _STACK_INDEXES)
            if not name.startswith(("layer-", "layer_with_weights-"))
        ]
    if "IndexLookup" in classes:  # These layers run on TensorFlow on any backend.
        from ckptstructs.adapters.tensorflow.states import Vocabulary

        parts = attributes.of(layer, LOOKUP_SCRATCH | {"lookup_table"})
        return [*parts, ("vocabulary", Vocabulary(layer))]
    if "Discretization" in classes and layer.num_bins is not None:
        parts = attributes.of(layer, frozenset({"summary"}))
        return [*parts, ("bin_boundaries", BinBoundaries(layer))]
    return attributes.of(layer)


def own_variables(layer: Any) -> list[Any]:
    """The variables that `layer` itself tracks, with or without an attribute."""
    if generation_of(layer) == 3:
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [
        *trainable_when_thawed(layer),
        *vars(layer).get("_non_trainable_weights", ()),
    ]


def own_state_variables(layer: Any) -> list[Any]:
    """A layer's own variables, less the scratch state of Keras 2's `Discretization`."""
    found = own_variables(layer)
    if "Discretization" in keras_classes(type(layer)) and layer.num_bins is not None:
        return [v for v in found if v is not getattr(layer, "summary", None)]
    return found


def is_compiled(model: Any) -> bool:
    return bool(vars(model).get("compiled") or vars(model).get("_is_compiled"))


def trainable_when_thawed(layer: Any) -> list[Any]:
    """A layer's own variables that were made to be trained."""
    if generation_of(layer) == 3:
        return list(layer._trainable_variables)
    # Keras 2's FeatureSpace never calls the constructor of Layer.
    return list(vars(layer).get("_trainable_weights", ()))


def derives_state(cls: type) -> bool:
    """Whether its `finalize_state` recomputes something from a layer's variables."""
    finalize = getattr(cls, "finalize_state", None)
    return finalize is not None and finalize.__qualname__ != "Layer.finalize_state"


def sync_state(model: Any) -> None:
    """Brings a model's variables up to date.

    During `fit`, JAX keeps the values outside the variables.
    """
    if getattr(model, "_jax_state", None):
        model.jax_state_sync()


def retrace(model: Any) -> None:
    """Has a model trace its functions again.

    Traced functions hold derived state, like a vocabulary, as a constant.
    """
    for step in ("train", "test", "predict"):
        if getattr(model, f"{step}_function", None) is not None:
            getattr(model, f"make_{step}_function")(force=True)
