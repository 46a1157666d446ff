"""One view of the optimizers of Keras 3, Keras 2 and Keras 2's `legacy` module."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ckptstructs.adapters.keras import attributes, variables
from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_config,
    is_optimizer,
    is_variable,
)
from ckptstructs.adapters.keras.layers import keras_classes
from ckptstructs.graph import keras_names
from ckptstructs.live.handlers import (
    Parts,
    may_hold_state,
)
from ckptstructs.live.leaves import (
    Action,
)


def unwrapped(optimizer: Any) -> Any:
    """Loss scaling wraps the optimizer that does the work."""
    classes = keras_classes(type(optimizer))
    is_scaling = any(name.endswith("LossScaleOptimizer") for name in classes)
    return optimizer.inner_optimizer if is_scaling else optimizer


def _is_of_tensorflow_1(optimizer: Any) -> bool:
    return generation_of(optimizer) is None


def _is_legacy(optimizer: Any) -> bool:
    return _is_of_tensorflow_1(optimizer) or (
        "OptimizerV2" in keras_classes(type(optimizer))
    )


def algorithm(optimizer: Any) -> str:
    """The name of the Keras optimizer that this one is or extends, or its own."""
    cls = type(unwrapped(optimizer))
    nearest = (*keras_classes(cls), "Optimizer")[0]
    return cls.__name__ if "Optimizer" in nearest else nearest


def is_built(optimizer: Any) -> bool:
    inner = unwrapped(optimizer)
    if _is_legacy(inner):
        return bool(inner.variables())
    return bool(inner.built if generation_of(inner) == 3 else vars(inner).get("_built"))


def hyperparameters(optimizer: Any) -> dict[str, float]:
    """An optimizer's settings that are plain numbers. A legacy one has them in variables."""
    inner, found = unwrapped(optimizer), {}
    for name in sorted(keras_names.HYPERPARAMETERS):
        # A legacy optimizer would make its variables on being asked for one.
        value = vars(inner).get("_hyper", vars(inner)).get(name)
        value = 0.0 if value is None and name == "decay" else value
        if isinstance(value, int | float):
            found[name] = float(value)
    return found


def keeps_averages(optimizer: Any) -> bool:
    return bool(getattr(unwrapped(optimizer), "use_ema", False))


def _has_idle_momentum(optimizer: Any) -> bool:
    """Whether this is an SGD with no use for its slots.

    Some versions of SGD keep slots even without momentum, and some do not.
    """
    is_sgd = algorithm(optimizer) == "SGD"
    return is_sgd and hyperparameters(optimizer).get("momentum") == 0


class Contents:
    """An optimizer's own variables by name, and its slots by name and variable."""

    def __init__(self, optimizer: Any, known: dict[Any, Any]) -> None:
        """`known` maps the `variables.identity` of each variable to the variable."""
        self.parts: Parts = []
        self.slots: list[tuple[str, Any, Any]] = []
        inner = unwrapped(optimizer)
        self.is_legacy = _is_legacy(inner)
        if self.is_legacy:
            self.slots = list(_legacy_slots(inner, known))
        for name, part in attributes.of(inner, keras_names.OPTIMIZER_BOOKKEEPING):
            if slots := _slots_in(part, inner):
                self.slots += [
                    (keras_names.optimizer_part(name), *slot) for slot in slots
                ]
            else:
                self.parts.append((keras_names.optimizer_part(name), part))
        if generation_of(inner) == 2 and (schedule := _schedule_of_keras_2(inner)):
            self.parts.append(("learning_rate", schedule))
        self.variables = all_variables(optimizer)
        if _has_idle_momentum(optimizer):
            idle = {id(slot) for name, _, slot in self.slots if name == "momentums"}
            self.variables = [v for v in self.variables if id(v) not in idle]
            self.slots = [slot for slot in self.slots if slot[0] != "momentums"]
        if inner is not optimizer and hasattr(optimizer, "dynamic_scale"):
            # Under Keras 2's names.
            scale, steps = optimizer.dynamic_scale, optimizer.step_counter
            scaling = {"current_loss_scale": scale, "good_steps": steps}
            self.parts.append(("loss_scale", scaling))


def _schedule_of_keras_2(optimizer: Any) -> Any:
    """An optimizer's schedule, if that holds variables. TensorFlow does not track it."""
    own = vars(optimizer)
    rate = (
        own["_hyper"].get("learning_rate")
        if "_hyper" in own
        else own.get("_learning_rate")
    )
    return rate if is_config(rate) and may_hold_state(rate) else None


def all_variables(optimizer: Any) -> list[Any]:
    inner = unwrapped(optimizer)
    return list(inner.variables() if _is_legacy(inner) else inner.variables)


def _legacy_slots(optimizer: Any, known: dict[Any, Any]) -> Iterator[Any]:
    for name in optimizer.get_slot_names():
        for identity, variable in known.items():
            with contextlib.suppress(KeyError):
                if (slot := optimizer.get_slot(variable, name)) is not None:
                    yield keras_names.legacy_slot(name), identity, slot


def _slots_in(part: Any, optimizer: Any) -> list[tuple[Any, Any]]:
    """Pairs each slot in a list or dict with the identity of its variable."""
    if not isinstance(part, list | tuple | dict) or _is_legacy(optimizer):
        return []
    if generation_of(optimizer) == 3:
        trained = list(optimizer._trainable_variables)
        owners = [variables.identity(variable) for variable in trained]
        if isinstance(part, dict):
            part = [part.get(getattr(variable, "path", None)) for variable in trained]
    else:
        positions = getattr(optimizer, "_index_dict", {})
        owners = sorted(positions, key=lambda identity: positions[identity])
    if len(part) != len(owners):
        return []
    pairs = zip(owners, part, strict=True)
    return [(owner, slot) for owner, slot in pairs if is_variable(slot)]


def build(optimizer: Any, trained: list[Any], session: Any) -> None:
    first = variables.storage(trained[0])
    strategy = getattr(first, "_distribute_strategy", None)
    with strategy.scope() if strategy else contextlib.nullcontext():
        if _is_of_tensorflow_1(optimizer):
            optimizer._create_slots(trained)
        elif generation_of(optimizer) == 3:
            optimizer.build(trained)
        elif _is_legacy(optimizer):
            unwrapped(optimizer)._create_all_weights(trained)
        else:
            unwrapped(optimizer).build(trained)
    if session:
        session.run(
            [variables.storage(v).initializer for v in all_variables(optimizer)]
        )


def snapshot(optimizer: Any) -> Action:
    """Returns what undoes `build`, since a failed load must leave an optimizer unbuilt."""
    undo = contextlib.ExitStack()
    held = [vars(optimizer), *vars(optimizer).values()]
    if generation_of(optimizer) == 3:
        held += [vars(optimizer._tracker), *optimizer._tracker.stored_ids.values()]
    for value in held:
        if is_optimizer(value):
            undo.callback(snapshot(value))
        for plain in (list, dict, set):
            if isinstance(value, plain):
                undo.callback(
                    _refill, getattr(value, "__wrapped__", value), plain(value)
                )
    return undo.close


def _refill(collection: Any, content: Any) -> None:
    """Replaces a collection's content, past any wrapper that would track the change."""
    plain = type(content)
    collection = getattr(collection, "_storage", collection)
    plain.clear(collection)
    (list.extend if plain is list else plain.update)(collection, content)
