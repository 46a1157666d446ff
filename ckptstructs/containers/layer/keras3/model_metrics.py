"""Lists a container's metrics so that its model ends up with each of them once.

Recent versions of `Model.metrics` visit every layer at any depth and add up their
`metrics`, each of which already includes the layers below. Duplicates break
`get_state_tree`. Older versions, plain layers and users ask only the top layer and need
the whole list. Only the caller tells the two apart.
"""

import sys
from types import FrameType
from typing import Any

import keras

_MODEL_METRICS = keras.Model.metrics.fget.__code__
_LAYER_METRICS = keras.Layer.metrics.fget.__code__
_MODEL_VISITS_EVERY_LAYER = "_flatten_layers" in _MODEL_METRICS.co_names


def of(container: Any) -> list[Any]:
    """Lists the container's metrics that its host has not listed yet.

    Must be called directly from the container's `metrics` property.
    """
    caller = asker = sys._getframe(2)
    while asker.f_code is _LAYER_METRICS and asker.f_back:
        asker = asker.f_back
    if not (_MODEL_VISITS_EVERY_LAYER and asker.f_code is _MODEL_METRICS):
        inner = [metric for layer in container._layers for metric in layer.metrics]
        return _not_yet_listed([*container._metrics, *inner], caller)
    if caller is not asker:
        return []  # The model will ask this container itself.
    # The model passes over other models, and so over the metrics that those hold.
    models = [layer for layer in container._layers if isinstance(layer, keras.Model)]
    inner = [metric for model in models for metric in model._metrics]
    return _not_yet_listed([*container._metrics, *inner], caller)


def _not_yet_listed(metrics: list[Any], caller: FrameType) -> list[Any]:
    by_id = {id(metric): metric for metric in metrics}
    if caller.f_code in (_MODEL_METRICS, _LAYER_METRICS):
        for metric in caller.f_locals["metrics"]:
            by_id.pop(id(metric), None)
    return list(by_id.values())
