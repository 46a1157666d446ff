"""What a checkpoint notes so that a model which is not built yet can be, and building it."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ckptstructs.adapters.keras import active
from ckptstructs.adapters.keras.classes import generation_of


def of(layer: Any) -> Any:
    """A layer's build config as JSON holds it, or None if it has none."""
    try:
        return json.loads(json.dumps(layer.get_build_config(), default=list))
    except (TypeError, ValueError):
        return None


def has_own_build(layer: Any) -> bool:
    keras = active.module()
    stock = keras.Model.build_from_config, keras.layers.Layer.build_from_config
    return type(layer).build_from_config not in stock


def input_dtypes() -> tuple[str, ...]:
    """A config has the inputs' shapes, but not their type."""
    return active.module().backend.floatx(), "int32", "string"


def inputs(shapes: Any, make: Callable[[Any], Any]) -> Any:
    """What `make` gives for each shape, nested as the shapes are."""
    if isinstance(shapes, dict):
        return {key: inputs(inner, make) for key, inner in shapes.items()}
    if shapes is not None and any(isinstance(inner, list | dict) for inner in shapes):
        return [inputs(inner, make) for inner in shapes]
    return None if shapes is None else make(tuple(shapes))


def attempts(layer: Any, config: Any) -> Iterator[None]:
    """Tries one way to build it at each step. None runs it on any data.

    Keras's `build_from_config` passes over the sublayers of a model that has a `build`.
    """
    if has_own_build(layer):
        yield layer.build_from_config(config)
    for is_training in (False, True):
        for dtype in input_dtypes():
            # The user's `call` can raise anything, and Keras then warns too.
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _call(layer, config, dtype, is_training=is_training)
            yield


def _call(layer: Any, config: Any, dtype: str, *, is_training: bool) -> None:
    if generation_of(layer) == 3:
        make = partial(active.module().KerasTensor, dtype=dtype)
        call = partial(layer, training=True) if is_training else layer
    else:
        from ckptstructs.adapters.tensorflow import trackables

        make = partial(trackables.TensorSpec, dtype=dtype)
        call = partial(trackables.trace, partial(layer, training=is_training))
    if "input_shape" in config:
        call(inputs(config["input_shape"], make))
    else:
        named = inputs(config["shapes_dict"], make)
        call(**{name.removesuffix("_shape"): given for name, given in named.items()})
