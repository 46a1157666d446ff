"""The settings of a Keras model's layers, loss and optimizers, free of made-up names."""

from collections.abc import Mapping
from typing import Any

from ckptstructs.adapters import settings
from ckptstructs.adapters.keras import layers, steady_paths, wiring
from ckptstructs.adapters.keras.classes import generation_of, is_layer, is_variable
from ckptstructs.adapters.keras.layer_nodes import CONTAINERS, LAYERS
from ckptstructs.adapters.keras.optimizers import unwrapped
from ckptstructs.live.walk import Walk


def of_layers(live: Walk) -> dict[str, Any]:
    """Each layer's settings, by a path that is the same in every process."""
    paths = steady_paths.of_nodes(live)
    held = {
        paths[node]: live.objects[node]
        for node in live.of(LAYERS) + live.of(CONTAINERS)
    }
    return {path: {**_of_layer(v), "built": bool(v.built)} for path, v in held.items()}


def _of_layer(layer: Any) -> dict[str, Any]:
    policy = getattr(getattr(layer, "dtype_policy", None), "name", None)
    own = {"dtype": policy, "trainable": layer.trainable}
    if layers.is_stack(layer):
        own |= dict.fromkeys(("inputs", "outputs", "layers"))
    found = settings.of_object(layer, own)
    if layers.is_stack(layer) or not layers.is_built_in(layer):
        parts = layer._flatten_layers(include_self=False, recursive=False)
        kinds = [type(part).__name__ for part in parts if is_layer(part)]
        kinds = [kind for kind in kinds if kind != "InputLayer"]
        found["layers"] = settings.plain(
            kinds if layers.is_sequential(layer) else sorted(kinds)
        )
    if layers.is_stack(layer) and not layers.is_sequential(layer):
        found[f"wiring in Keras {generation_of(layer)}"] = settings.digest(
            _calls(layer)
        )
    return found


def _calls(model: Any) -> list[Any]:
    """What feeds each call of a Functional model, and the numbers among its arguments."""
    calls, layer_of = wiring.calls_in(model)
    positions = {id(call): position for position, call in enumerate(calls)}
    found = []
    for call in calls:
        if generation_of(model) == 3:
            given = [*call.arguments.args, *call.arguments.kwargs.values()]
        else:
            given = [*call.call_args, *call.call_kwargs.values()]
        sources = [positions.get(id(parent)) for parent in call.parent_nodes]
        numbers = [value for value in given if isinstance(value, int | float)]
        found.append([type(layer_of[id(call)]).__name__, sources, numbers])
    return found


def of_loss(model: Any) -> dict[str, Any]:
    """The loss and its weights, as they were given to `compile`."""
    compiled = vars(model).get("_compile_config")
    given = getattr(compiled, "config", None) or {}
    found = {"loss": given.get("loss"), "loss_weights": given.get("loss_weights")}
    # The keys of a dict of outputs may be names that Keras made up.
    return {
        name: settings.plain(
            [value[key] for key in sorted(value)]
            if isinstance(value, Mapping)
            else value
        )
        for name, value in found.items()
    }


def of_optimizer(optimizer: Any) -> dict[str, Any]:
    """An optimizer's present settings, with its rate as a number or a schedule."""
    inner = unwrapped(optimizer)
    # A legacy optimizer would make its variables on being asked for a setting.
    own = dict(vars(inner).get("_hyper", {}))
    own.setdefault("learning_rate", vars(inner).get("_learning_rate"))
    found = settings.of_object(inner, {name: _value(v) for name, v in own.items()})
    if inner is not optimizer:
        found["loss scaling"] = settings.of_object(optimizer, {"inner_optimizer": None})
    return found


def _value(setting: Any) -> Any:
    if not is_variable(setting):
        return setting
    try:
        return setting.numpy()[()]
    except NotImplementedError:  # Only a session could tell.
        return None
