"""Reads the wiring of a Sequential or Functional model, on either Keras."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ckptstructs.adapters.keras import layers, wiring
from ckptstructs.adapters.keras.classes import (
    generation_of,
)
from ckptstructs.graph.nodes import Call, LayerNode

_SERIAL = re.compile(r"keras_tensor(?:_(\d+))?")
_PLAIN = {type(None), type(...), bool, int, float, str}
_NO_SETTINGS = {"name", "built", "seed"}
_DEEPEST = 4


def of(model: Any, nodes: Mapping[int, LayerNode]) -> list[Call]:
    """Lists a model's calls, each after those that feed it.

    `nodes` has the node of each of the model's layers, by the layer's id.
    """
    if layers.is_sequential(model):
        chain = [
            Call(nodes.get(id(layer)), *_classes(layer), ((index, 0),), serial=index)
            for index, layer in enumerate(model.layers)
        ]
        chain[-1:] = [call._replace(ends=("",)) for call in chain[-1:]]
        return [Call(None, "InputLayer", "InputLayer"), *chain]
    calls, layer_of = wiring.calls_in(model)
    positions = {id(call): position for position, call in enumerate(calls)}

    def source_of(tensor: Any) -> tuple[int | None, int]:
        layer, node, output = tensor._keras_history
        call = None if layer is None else layer._inbound_nodes[node]
        return positions.get(id(call)), output

    inputs, outputs = wiring.ends(model)
    keys = {source_of(tensor)[0]: key for key, tensor in _keyed(inputs)}
    ends: dict[int | None, list[str]] = {}
    for key, tensor in _keyed(outputs):
        ends.setdefault(source_of(tensor)[0], []).append(key)
    found = []
    is_keras_3 = generation_of(model) == 3
    for position, call in enumerate(calls):
        layer = layer_of[id(call)]
        arguments = call.arguments.keras_tensors if is_keras_3 else call.keras_inputs
        fed = (source_of(tensor) for tensor in arguments)
        sources = tuple(
            (n, output) for n, output in fed if n is not None and n < position
        )
        made = call.outputs[0] if is_keras_3 and call.outputs else None
        serial = _SERIAL.fullmatch(getattr(made, "name", ""))
        found.append(
            Call(
                nodes.get(id(layer)),
                *_classes(layer),
                sources,
                keys.get(position, ""),
                tuple(ends.get(position, ())),
                int(serial[1] or 0) if serial else None,
                _settings(layer, call.arguments.args, call.arguments.kwargs)
                if is_keras_3
                else _settings(layer, call.call_args, call.call_kwargs),
            )
        )
    return found


def _classes(layer: Any) -> tuple[str, str]:
    """The `kind` and the `detail` of its calls."""
    own = type(layer).__name__
    kind = (*layers.keras_classes(type(layer)), "")[0]
    if layers.is_stack(layer):
        return "Model", "Model"
    if kind == "InputLayer":
        shape = getattr(layer, "batch_shape", None) or getattr(
            layer, "_batch_input_shape", ()
        )
        return kind, f"{own}{tuple(shape or ())[1:]}"
    detail = vars(layer).get("activation") or vars(layer).get("function")
    own += f"({detail.__name__})" if hasattr(detail, "__name__") else ""
    return "" if kind in ("Layer", "Model", "Operation") else kind, own


def _settings(layer: Any, arguments: Any, keywords: Any) -> str:
    """A digest of a call's plain settings.

    Read from its attributes, since `get_config` is slow and may be the user's code.
    """
    own = [
        (name, value)
        for name, value in layer.__dict__.items()
        if name[0] != "_" and name not in _NO_SETTINGS
    ]
    text = _plain([*own, *arguments, *sorted(keywords.items())])
    return f"{zlib.crc32(text.encode(errors='replace')):x}"


def _plain(value: Any, depth: int = 0) -> str:
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return f"[{','.join([_plain(item, depth + 1) for item in value])}]"
    return ""


def _keyed(ends: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each tensor of the inputs or outputs, with the dict keys that lead to it."""
    if isinstance(ends, dict):
        for name, inner in ends.items():
            yield from _keyed(inner, f"{key}/{name}")
    elif isinstance(ends, list | tuple):
        for inner in ends:
            yield from _keyed(inner, key)
    elif hasattr(ends, "_keras_history"):
        yield key, ends
