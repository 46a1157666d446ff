"""The layers and the wiring in a Keras config, which is read as data and never built."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptstructs.graph.keras_names import SLOT_OPTIONS, common_settings
from ckptstructs.graph.nodes import Call, LayerNode

_STACKS = ("Functional", "Model", "Sequential")
# A layer's name, which of its calls, and which output of that.
_Reference = tuple[str, int, int]
_NONSENSE = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Entry(NamedTuple):
    """A layer or an operation of a model."""

    name: str
    cls: str
    whole: Mapping[str, Any]

    @property
    def is_layer(self) -> bool:
        return ".ops." not in f"{self.whole.get('module')}."

    @property
    def is_stack(self) -> bool:
        return self.cls in _STACKS or "output_layers" in self.whole["config"]


def entries(model: Any) -> list[Entry]:
    """The layers and operations of a Sequential or Functional model. Other configs have none."""
    try:
        config = model["config"]
        if model["class_name"] not in _STACKS and "output_layers" not in config:
            return []
        return [
            Entry(
                str(inner.get("name") or inner["config"]["name"]),
                str(inner["class_name"]),
                inner,
            )
            for inner in (config if isinstance(config, list) else config["layers"])
        ]
    except _NONSENSE:
        return []


def stacks_in(config: Any) -> Iterator[tuple[str, Any]]:
    """Each Sequential or Functional model anywhere in it, with its name."""
    pending = [config]
    while pending:
        if isinstance(value := pending.pop(), dict):
            if entries(value) and isinstance(value["config"], dict):
                yield str(value["config"].get("name")), value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def layers_in(config: Any) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """The name, the class and the settings of each layer anywhere in it."""
    pending = [config]
    while pending:
        if isinstance(value := pending.pop(), dict):
            own = value.get("config")
            if isinstance(own, dict) and "name" in own and "class_name" in value:
                yield str(own["name"]), str(value["class_name"]), own
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def vocabulary_in(settings: Mapping[str, Any]) -> bytes | None:
    """A vocabulary in a layer's config, as the file that Keras writes for an adapted one."""
    tokens = settings.get("vocabulary")
    if isinstance(tokens, dict):  # An array.
        tokens = tokens.get("config", {}).get("value")
    if not isinstance(tokens, list) or not all(type(t) in (str, int) for t in tokens):
        return None
    text = "\n".join(map(str, tokens))
    is_clear = text.splitlines() == list(map(str, tokens))
    return text.encode(errors="replace") if tokens and is_clear else None


def optimizer_of(model: Any) -> dict[str, Any] | None:
    """The `algorithm` that a model was compiled with, its `rate`, and its `options`."""
    try:
        config = model["compile_config"]["optimizer"]
        if isinstance(config, str):
            return {"algorithm": config.lower(), "rate": None, "options": []}
        config = config["config"].get("inner_optimizer", config)
        own = config["config"]
        rate = own["learning_rate"]
        return {
            "algorithm": str(config["class_name"]).rpartition(">")[2].lower(),
            "rate": rate if isinstance(rate, float) else "schedule",
            "options": [name for name in SLOT_OPTIONS if own.get(name)],
        }
    except _NONSENSE:
        return None


def wiring(model: Any, nodes: Mapping[str, LayerNode]) -> list[Call]:
    """Reads a model's calls from its config.

    `nodes` are the model's layers, by name. A config that is not clear gives no calls.
    """
    try:
        if model["class_name"] == "Sequential":
            return _chain(entries(model), nodes)
        return _Graph(model, nodes).calls()
    except _NONSENSE:
        return []


def _call(entry: Entry, nodes: Mapping[str, LayerNode]) -> Call:
    config, detail = entry.whole["config"], entry.cls
    if entry.is_stack:
        return Call(nodes.get(entry.name), "Model", "Model")
    if entry.cls == "InputLayer":
        shape = config.get("batch_shape") or config.get("batch_input_shape") or ()
        detail += str(tuple(shape)[1:])
    elif isinstance(activation := config.get("activation"), str):
        detail += f"({activation})"
    return Call(
        nodes.get(entry.name), entry.cls, detail, settings=common_settings(config)
    )


def _chain(listed: list[Entry], nodes: Mapping[str, LayerNode]) -> list[Call]:
    calls = [Call(None, "InputLayer", "InputLayer")]
    for index, entry in enumerate(e for e in listed if e.cls != "InputLayer"):
        calls.append(_call(entry, nodes)._replace(sources=((index, 0),), serial=index))
    calls[-1] = calls[-1]._replace(ends=("",))
    return calls


class _Graph:
    """A Functional model."""

    def __init__(self, model: Any, nodes: Mapping[str, LayerNode]) -> None:
        self._config, self._nodes = model["config"], nodes
        self._entries = {entry.name: entry for entry in entries(model)}
        self._positions: dict[tuple[str, int], int] = {}

    def calls(self) -> list[Call]:
        calls: list[Call] = []
        waiting = [
            (entry, index, [found for _, found in self._references(arguments)])
            for entry in self._entries.values()
            for index, arguments in enumerate(entry.whole["inbound_nodes"] or [()])
        ]
        while waiting:  # Only a shared layer is listed before one that feeds it.
            later = []
            for entry, index, fed in waiting:
                if any(found[:2] not in self._positions for found in fed):
                    later.append((entry, index, fed))
                    continue
                sources = tuple((self._positions[found[:2]], found[2]) for found in fed)
                self._positions[entry.name, index] = len(calls)
                calls.append(_call(entry, self._nodes)._replace(sources=sources))
            if len(later) == len(waiting):
                raise ValueError("Some calls are never fed.")
            waiting = later
        for key, found in self._references(self._config["input_layers"]):
            at = self._positions[found[:2]]
            calls[at] = calls[at]._replace(key=key)
        for key, found in self._references(self._config["output_layers"]):
            at = self._positions[found[:2]]
            calls[at] = calls[at]._replace(ends=(*calls[at].ends, key))
        return calls

    def _references(
        self, value: Any, key: str = ""
    ) -> Iterator[tuple[str, _Reference]]:
        """Each tensor in nested arguments, with the dict keys that lead to it."""
        if isinstance(value, dict):
            for name in sorted(value):
                yield from self._references(value[name], f"{key}/{name}")
        elif isinstance(value, list):
            if [*map(type, value[:3])] == [str, int, int] and value[0] in self._entries:
                name, index, output, *value = value
                yield key, (name, self._call_number(self._entries[name], index), output)
            for inner in value:
                yield from self._references(inner, key)

    def _call_number(self, entry: Entry, index: int) -> int:
        """Which of a layer's listed calls a config refers to.

        A nested Functional model counts its own inner call, which is not listed.
        """
        if len(entry.whole["inbound_nodes"]) <= 1:
            return 0
        return index - (entry.is_stack and entry.cls != "Sequential")
