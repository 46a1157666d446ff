"""`WeightLayout`, and its JSON."""

from __future__ import annotations

import base64
import dataclasses
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, Shape
from ckptstructs.layouts import steps
from ckptstructs.layouts.steps import Source
from ckptstructs.storage import locations
from ckptstructs.storage.store import read_whole

VERSION = 1
_MOST_VALUES_LISTED = 64


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class WeightLayout:
    """How each weight of a Keras model is made of the tensors of a torch module.

    Get one from `port_weights` or `WeightLayout.load`, and pass it to `load_weights` or
    `save_weights`. It is plain data.

    Attributes:
        weights: For each Keras weight, its torch keys and the steps between them. A layer
            whose name Keras made up goes by its class and count, as in `Dense 2/kernel`.
        shapes: The shape of each of those keys.
        duplicates: Torch keys that are tied to another, with that other.
        constants: Torch keys that need no pair, like `num_batches_tracked`, with their values.
        torch_only: Torch weights that the Keras model has no use for, or that were skipped.
        keras_only: Keras weights that the module has no use for, or that were skipped.
        built_in: Those constants that the module computes with. The Keras model has their
            values in its code, so a file must have the same.
        aliases: For a key, the other names that published files have for it.
        prefix: What a file of the module with a head has before the module's own keys.
        ignored: Patterns for the keys that published files have beyond the module's.
        difference: The largest difference between the two models' outputs, when it was found.
    """

    weights: Mapping[str, Source]
    shapes: Mapping[str, Shape]
    duplicates: Mapping[str, str] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    torch_only: Sequence[str] = ()
    keras_only: Sequence[str] = ()
    built_in: Sequence[str] = ()
    aliases: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    ignored: Sequence[str] = ()
    difference: float | None = None

    def __repr__(self) -> str:
        proof = (
            ""
            if self.difference is None
            else f", largest difference {self.difference:.2g}"
        )
        width = max(map(len, self.weights), default=0)
        lines = [
            f"  {p:<{width}}  <-  {steps.described(s)}" for p, s in self.weights.items()
        ]
        for title, listed in {
            "Keras": self.keras_only,
            "torch": [*self.torch_only, *self.built_in],
        }.items():
            lines += [f"  only in {title}: {', '.join(listed)}"] if listed else []
        return (
            "\n".join([f"<WeightLayout of {len(self.weights)} weights{proof}", *lines])
            + ">"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightLayout) and self._as_json() == other._as_json()

    __hash__ = None  # type: ignore[assignment]

    def shapes_of(self, source: Source) -> list[Shape]:
        """The shapes of a weight's torch keys."""
        return [self.shapes[key] for key in source.keys]

    def save(self, path: locations.PathLike) -> str:
        """Writes it as JSON, with a line for each weight, and returns the path."""
        fields = []
        for name, value in self._as_json().items():
            text = json.dumps(value, ensure_ascii=False)
            if value and isinstance(value, dict):
                rows = (
                    json.dumps({k: v}, ensure_ascii=False)[1:-1]
                    for k, v in value.items()
                )
                text = "{\n    " + ",\n    ".join(rows) + "\n  }"
            fields.append(f'  "{name}": {text}')
        location = locations.resolve(path)
        store, name = locations.store_of(location), location.name
        store.make(durable=True)
        with store.changing(name), store.draft(name, durable=True) as draft:
            draft.publish(name, ("{\n" + ",\n".join(fields) + "\n}\n").encode())
        return str(location)

    @classmethod
    def load(cls, path: locations.PathLike) -> WeightLayout:
        """Reads what `save` wrote. It runs no code."""
        location = locations.resolve(path)
        text = read_whole(locations.store_of(location), location.name)
        try:
            found = json.loads(text)
            if found["version"] > VERSION:
                raise CheckpointError(
                    f"{location} is a layout of version {found['version']}, and this "
                    f"ckptstructs reads up to {VERSION}. Upgrade ckptstructs."
                )
            return cls._from_json(found)
        except (*_NONSENSE, re.error, zlib.error) as error:
            raise CheckpointError(
                f"{location} is not a valid layout: {error!r}."
            ) from None

    def _as_json(self) -> dict[str, Any]:
        found = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(self)
        }
        found["weights"] = {path: s._asdict() for path, s in self.weights.items()}
        found["constants"] = {
            key: _as_json(array) for key, array in self.constants.items()
        }
        return dict(json.loads(json.dumps({"version": VERSION, **found})))

    @classmethod
    def _from_json(cls, found: dict[str, Any]) -> WeightLayout:
        known = {"version", *(field.name for field in dataclasses.fields(cls))}
        if unknown := found.keys() - known:
            raise ValueError(f"it has no such field as {min(unknown)}")
        layout = cls(
            {
                p: Source(*map(_frozen, (s["keys"], s["steps"])))
                for p, s in found["weights"].items()
            },
            {key: tuple(map(int, shape)) for key, shape in found["shapes"].items()},
            {key: str(other) for key, other in found.get("duplicates", {}).items()},
            {
                key: _from_json(value)
                for key, value in found.get("constants", {}).items()
            },
            _texts(found.get("torch_only", [])),
            _texts(found.get("keras_only", [])),
            [
                key
                for key in _texts(found.get("built_in", []))
                if found["constants"][key]
            ],
            {key: _texts(names) for key, names in found.get("aliases", {}).items()},
            str(found.get("prefix", "")),
            [
                re.compile(pattern).pattern
                for pattern in _texts(found.get("ignored", []))
            ],
            None if found.get("difference") is None else float(found["difference"]),
        )
        for path, source in layout.weights.items():
            try:
                source.shapes(layout.shapes_of(source))
            except _NONSENSE as error:
                raise ValueError(f"in {paths.printable(path)}: {error!r}") from None
        return layout


_NONSENSE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _texts(listed: Any) -> list[str]:
    if not isinstance(listed, list):
        raise TypeError(f"{listed!r} is no list")
    return list(map(str, listed))


def _as_json(array: Array) -> dict[str, Any]:
    found = {"dtype": array.dtype.name, "shape": array.shape}
    is_plain = array.dtype.kind in "biuf" and np.isfinite(array).all()
    if array.size <= _MOST_VALUES_LISTED and is_plain:
        return {**found, "values": array.tolist()}
    return {**found, "zlib": base64.b64encode(zlib.compress(array.tobytes())).decode()}


def _from_json(found: dict[str, Any]) -> Array:
    spec = dtypes.Spec(dtypes.named(found["dtype"]), tuple(found["shape"]))
    if not spec.dtype.is_number:
        raise TypeError(f"{spec.dtype.name} is no type of number")
    if "values" in found:
        return np.array(found["values"], spec.dtype.numpy).reshape(spec.shape)
    data = zlib.decompressobj().decompress(
        base64.b64decode(found["zlib"]), spec.size + 1
    )
    return np.frombuffer(data, spec.dtype.numpy).reshape(spec.shape)
