"""Decides whether the frameworks in use could train and save a would-be entry."""

from typing import Any

from ckptstructs.adapters.imported import uses_tensorflow
from ckptstructs.adapters.keras import active
from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_layer,
    is_raw_variable,
)
from ckptstructs.adapters.python.structures import DICTS, SEQUENCES
from ckptstructs.adapters.torch.handlers import PARAMETERS
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.containers.layer.wrapper import is_member
from ckptstructs.live.handlers import (
    handler_for,
    search,
)
from ckptstructs.live.states import Stateful


def objection(value: Any, container: Any) -> str | None:
    """Why `value` cannot be an entry of `container`, and what to do, or None."""
    handler, name = handler_for(value), type(value).__name__
    if _is_no_dependency(value):
        return "a container tracks every entry, so keep a NoDependency value outside it"
    if handler in (SEQUENCES, DICTS) or isinstance(value, tuple):
        plain, ours = ("dict", "Mapping") if handler is DICTS else ("list", "List")
        return (
            f"it is a plain {plain}, and a copy would miss what is added to it later. "
            f"Wrap it: ckptstructs.{ours}(...)"
        )
    if isinstance(value, type):
        return f"it is the class {value.__name__}. Add an instance of it"
    if not handler.is_tracked or isinstance(handler, Stateful):
        return (
            f"a value of type {name} cannot be checkpointed. Add a layer, variable, "
            "metric, optimizer, tf.Module or container, and keep other values outside"
        )
    if handler is PARAMETERS:
        return (
            "Keras does not train a bare torch parameter. Wrap it: keras.Variable(...)"
        )
    if handler is MODULES:
        if active.backend() == "torch":
            return None
        return f"Keras's {active.backend()} backend cannot train a torch {name}"
    if active.backend() != "tensorflow" and generation_of(value) is None:
        return (
            f"Keras's {active.backend()} backend cannot train a TensorFlow {name}. "
            "Use a keras.Variable or a keras.Layer"
        )
    for _, member in search(value, is_member):
        if problem := _member_objection(member, container):
            return f"it {'is' if member is value else 'holds'} {problem}"
    return None


def _is_no_dependency(value: Any) -> bool:
    if not uses_tensorflow():
        return False
    from ckptstructs.adapters.tensorflow.checkpointable import NoDependency

    return isinstance(value, NoDependency)


def _member_objection(member: Any, container: Any) -> str | None:
    generation = generation_of(member)
    if generation not in (None, active.generation()):
        return (
            f"a {type(member).__name__} of Keras {generation}, but tf.keras, and so "
            f"this container, is Keras {active.generation()}. Use one Keras throughout; "
            "TF_USE_LEGACY_KERAS=1, set before TensorFlow is imported, selects Keras 2"
        )
    if is_layer(member):
        if any(layer is container for layer in member._flatten_layers()):
            return (
                "this container or something that holds it, and a container cannot be "
                "inside itself. Add a copy, or a new container"
            )
    elif active.generation() == 3 and is_raw_variable(member) and member.trainable:
        from ckptstructs.containers.layer.keras3.proxies import can_describe

        if not can_describe(member):
            return (
                f"a variable of shape {member.shape} and type {member.dtype.name}, "
                "which Keras cannot train. Change those, or pass trainable=False"
            )
    return None
