"""The hooks into `fit` that resuming needs, on either Keras."""

import contextlib
from functools import partial
from typing import Any

from ckptstructs.adapters.keras import active, build_configs
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.graph.traversal import leaves_among
from ckptstructs.live.walk import Walk

keras = active.module()


class Callback(keras.callbacks.Callback):  # type: ignore[misc, name-defined]
    # Otherwise Keras 3 waits for the device after every batch, to convert the logs.
    async_safe = True

    def __init__(self) -> None:
        super().__init__()
        # Keras 2's form of `async_safe`.
        self._supports_tf_logs = True


class _Keras2State:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def maybe_load_initial_counters_from_ckpt(self, *_: Any, **__: Any) -> Any:
        return self._epoch, 0

    def maybe_load_initial_epoch_from_ckpt(self, *_: Any, **__: Any) -> int:
        return self._epoch


def start_at_epoch(model: Any, epoch: int | None) -> None:
    """Overrides `initial_epoch` for every `fit`, until this is called with None."""
    if active.generation() == 3:
        model._initial_epoch = epoch
    else:
        model._training_state = None if epoch is None else _Keras2State(epoch)


def is_built(model: Any) -> bool:
    return all(layer.built for layer in Walk(model).objects_of(LAYERS))


def count_weights(model: Any) -> int:
    """Counts a model's weights.

    Without the optimizers' state, which a load builds by itself.
    """
    return len(leaves_among(Walk(model).nodes))


def rebuild(model: Any, config: Any) -> None:
    if build_configs.has_own_build(model):
        model.build_from_config(config)
    else:
        _trace(model, config)


def can_rebuild(model: Any) -> bool:
    config = build_configs.of(model)
    return config is not None and (
        build_configs.has_own_build(model) or _trace(model, config)
    )


def _trace(model: Any, config: Any) -> bool:
    """Builds the model, if its config says enough, without running it on any data.

    Keras's `build_from_config` would pass over sublayers if the model has a `build`,
    and cannot be tried out on a model that is built already.
    """
    shapes = (config or {}).get("input_shape")
    # On the other backends, `fit` has built the model before any callback runs.
    if shapes is None or active.backend() != "tensorflow":
        return False
    from ckptstructs.adapters.tensorflow import trackables

    for dtype in build_configs.input_dtypes():
        spec = partial(trackables.TensorSpec, dtype=dtype)
        with contextlib.suppress(Exception):  # The user's `call` can raise anything.
            trackables.trace(
                partial(model, training=True), build_configs.inputs(shapes, spec)
            )
            return True
    return False
