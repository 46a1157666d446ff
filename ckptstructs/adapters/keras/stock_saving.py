"""What a layer's own `weights` and `save_weights` would cover, on either Keras."""

import importlib
from collections.abc import Iterator
from typing import Any

from ckptstructs.adapters.keras import layers, variables
from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_config,
    is_layer,
    is_module,
    is_variable,
)
from ckptstructs.live.handlers import (
    tracked_parts,
)
from ckptstructs.live.leaves import (
    ArrayLeaf,
)


class Coverage:
    """What a host lists and saves. A layer counts by id, a variable by its identity.

    Attributes:
        listed: What an optimizer would be given, and the layers that it comes from.
        saved: What the host's `save_weights` would write, or None if it has none.
        by_position: The layers that it would store by their place in `model.layers`.
    """

    def __init__(self, host: Any) -> None:
        self.by_position: set[int] = set()
        self.saved: set[Any] | None = None
        if generation_of(host) is None:
            self.listed = {key_of(v) for v in (*host.variables, *host.submodules)}
            return
        inner = list(host._flatten_layers())
        if generation_of(host) == 2:  # It also lists the variables of modules.
            modules = [m for m in host._flatten_modules() if generation_of(m) is None]
            inner += [m for module in modules for m in module.submodules]
        owned = [v for layer in inner for v in _own_variables(layer)]
        if generation_of(host) == 2:
            owned += [v for module in modules for v in module.variables]
        self.listed = set(map(key_of, inner + owned))
        self.saved = set()
        if generation_of(host) == 3:
            self._follow_keras_3(host, self.saved)
        else:
            self.saved.update(map(key_of, _tracked_by_tensorflow(host)))

    def _follow_keras_3(self, layer: Any, saved: set[Any]) -> None:
        saving = importlib.import_module("keras.src.saving.saving_lib")
        saved.add(id(layer))
        saved.update(map(key_of, _own_variables(layer)))
        # Older versions do not look into a list or dict that is inside another.
        goes_deep = (
            "_save_container_state" in saving._save_container_state.__code__.co_names
        )
        for name, value in saving._walk_saveable(layer):
            for inner in _layers_in(value, 99 if goes_deep else 1):
                if id(inner) not in saved:
                    if name == "layers":
                        self.by_position.add(id(inner))
                    self._follow_keras_3(inner, saved)


def key_of(value: Any) -> Any:
    return (
        variables.identity(value)
        if is_variable(value)
        else id(value.array if type(value) is ArrayLeaf else value)
    )


def _own_variables(layer: Any) -> list[Any]:
    if not is_layer(layer):
        return []
    if generation_of(layer) == 2:
        layer._update_trackables()  # As reading `weights` does.
    return [v for v in layers.own_variables(layer) if is_variable(v)]


def _layers_in(value: Any, depth: int) -> Iterator[Any]:
    if is_layer(value) and generation_of(value) == 3:
        yield value
    elif is_config(value) and hasattr(value, "_obj_type"):  # Keras looks into these.
        for member in vars(value).values():
            yield from _layers_in(member, depth)
    elif depth and isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(member, depth - 1)


def _tracked_by_tensorflow(host: Any) -> list[Any]:
    from ckptstructs.adapters.tensorflow import trackables

    found, seen = [host], {id(host)}
    for value in found:
        for _, part in [*tracked_parts(value), *enumerate(_own_variables(value))]:
            if id(part) not in seen and isinstance(part, trackables.Trackable):
                seen.add(id(part))
                found.append(part)
    return found


def is_host(value: Any) -> bool:
    return is_layer(value) or is_module(value)
