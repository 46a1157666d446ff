"""The values of a model that change within an epoch, besides its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckptstructs.adapters.keras import layers
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.keras.optimizers import unwrapped
from ckptstructs.adapters.keras.variables import VARIABLES, transfer_for
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import OptimizerNode, VariableNode
from ckptstructs.live.leaves import (
    Action,
    as_numpy,
)
from ckptstructs.live.walk import Walk

_MOST_BYTES_OF_A_SETTING = 64


def iterations(model: Any) -> int:
    """How many batches the model's optimizer has been given, or 0 if it has none."""
    layers.sync_state(model)
    optimizer = unwrapped(getattr(model, "optimizer", None))
    # With gradient accumulation, the public one counts updates.
    count = getattr(optimizer, "_iterations", None)
    count = getattr(optimizer, "iterations", None) if count is None else count
    return 0 if count is None else int(count.numpy())


def _metric_variables(model: Any) -> list[Any]:
    layers.sync_state(model)
    return [variable for metric in model.metrics for variable in metric.variables]


def metric_values(model: Any) -> list[Array]:
    return [np.array(variable.numpy()) for variable in _metric_variables(model)]


def set_metrics(model: Any, values: list[Array], build: Callable[[], object]) -> bool:
    """Returns whether the values fit. `build` is called if the metrics may be unbuilt."""
    if len(_metric_variables(model)) < len(values):
        try:
            build()
        except Exception:  # A model that only runs eagerly can raise anything.
            return False
    held = _metric_variables(model)
    if [tuple(v.shape) for v in held] != [value.shape for value in values]:
        return False
    for variable, value in zip(held, values, strict=True):
        variable.assign(value)
    return True


def on_host(logs: Any) -> Any:
    if isinstance(logs, Mapping):
        return {name: on_host(value) for name, value in logs.items()}
    found = as_numpy(logs)
    return logs if found is None else np.array(found)[()]


def keep_settings(model: Any) -> Action:
    """Returns what puts back its rates, seeds and counts: small, and trained by nothing."""
    walk = Walk(model).finish()
    optimizers = [n for n in walk.of(OPTIMIZERS) if isinstance(n, OptimizerNode)]
    slots = {slot for optimizer in optimizers for slot in optimizer.variable_of}
    held = [
        walk.objects[node]
        for node in walk.of(VARIABLES)
        if isinstance(node, VariableNode)
        and (node.size <= _MOST_BYTES_OF_A_SETTING or node.is_per_batch)
        and node not in slots
        and (not walk.objects[node].trainable or node.parent in optimizers)
    ]
    put_back = transfer_for(held).copy(held)

    def restore() -> None:
        layers.sync_state(model)
        put_back()

    return restore
