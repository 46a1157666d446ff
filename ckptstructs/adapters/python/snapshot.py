"""Nested Python state as JSON and arrays. Nothing is pickled.

In the JSON, null, booleans, integers, finite floats, text and lists are themselves.
Anything else is an object whose `type` says what it is.
"""

import collections
import dataclasses
import enum
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptstructs.adapters.backend import Arrays
from ckptstructs.adapters.python import arrays
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import specs
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import DESCRIPTION, MAX_DEPTH, PACKED

# A replay buffer has millions of small arrays. All but the first few share one tensor.
_MOST_NAMED = 1000
_SMALL_BYTES = 64 << 10
_AS_THEY_ARE = (type(None), bool, int, str)
_SEQUENCES = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_DICTS = {c.__name__: c for c in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {cls.__name__: cls for cls in (dict, list, set, int, float)}
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class UnsavableError(CheckpointError):
    """State holds something that only pickling could save."""


def encode(state: Any) -> dict[str, Array]:
    """The arrays may be views of those in `state`."""
    encoder = _Encoder()
    text = json.dumps(encoder.encode(state, ()), separators=(",", ":"))
    found = {DESCRIPTION: np.array(text.encode(), object), **encoder.named}
    if encoder.packed:
        found[PACKED] = np.frombuffer(encoder.packed, "u1")
    return found


def decode(stored: Arrays, like: Any = None, *, outline: bool = False) -> Any:
    """Each array goes on the devices of the one in the same place in `like`, if any.

    In an `outline`, arrays have their shapes but no values, and take no memory.
    """
    try:
        description = json.loads(stored[DESCRIPTION].item())
        return _Decoder(stored, outline).decode(description, like)
    except _NONSENSE as error:
        raise CheckpointError(f"its description is not valid ({error})") from error


def is_record(value: Any) -> bool:
    return _is_record_class(type(value))


def fields_of(cls: Any) -> list[str]:
    if issubclass(cls, tuple):
        return list(getattr(cls, "_fields", ()))
    return (
        [f.name for f in dataclasses.fields(cls)]
        if dataclasses.is_dataclass(cls)
        else []
    )


class _Encoder:
    def __init__(self) -> None:
        self.named: dict[str, Array] = {}
        self.packed = bytearray()

    def encode(self, value: Any, at: tuple[Any, ...]) -> Any:
        cls = type(value)
        if cls in _AS_THEY_ARE or (cls is float and math.isfinite(value)):
            return value
        if len(at) > MAX_DEPTH // 2:
            raise UnsavableError("it holds itself, or is nested too deep")
        if cls is list:
            return [self.encode(item, (*at, n)) for n, item in enumerate(value)]
        if cls in (float, complex):
            return {"type": cls.__name__, "text": repr(value)}
        if cls in (bytes, bytearray):
            return {
                "type": cls.__name__,
                **self._stored(np.frombuffer(value, "u1"), at),
            }
        if isinstance(value, np.generic):
            return {"type": "scalar", "of": self.encode(np.asarray(value), at)}
        if found := arrays.to_numpy(value):
            return {"type": "array", "of": found[0], **self._array(found[1], at)}
        return self._structure(value, at)

    def _structure(self, value: Any, at: tuple[Any, ...]) -> Any:
        cls = type(value)
        name, named = cls.__name__, {"class": [cls.__module__, cls.__qualname__]}
        if isinstance(value, enum.Enum):
            return {"type": "enum", **named, "name": value.name}
        if is_record(value):
            fields = {
                n: self.encode(getattr(value, n), (*at, n)) for n in fields_of(cls)
            }
            return {"type": "record", **named, "fields": fields}
        if cls is collections.deque:
            items = self.encode(list(value), at)
            return {"type": name, "items": items, "maxlen": value.maxlen}
        if cls in _SEQUENCES.values() or (cls.__module__, name) == ("torch", "Size"):
            name = name if name in _SEQUENCES else "tuple"
            return {"type": name, "items": self.encode(list(value), at)}
        if cls in _DICTS.values() or cls is collections.defaultdict:
            items = [
                [self.encode(k, at), self.encode(v, (*at, k))] for k, v in value.items()
            ]
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            if factory is None or factory in _FACTORIES:
                return {"type": name, "items": items, "factory": factory}
        where = f" at {_path(at)[1:]}" if at else ""
        raise UnsavableError(f"only pickling could save the {name}{where}")

    def _array(self, array: Array, at: tuple[Any, ...]) -> dict[str, Any]:
        shape = {"shape": array.shape}
        if array.dtype.hasobject:
            return {**shape, "items": self.encode(array.ravel().tolist(), at)}
        dtype = dtypes.of_array(array)
        if dtype.is_number and specs.is_storable(dtype) and array.dtype.isnative:
            return {**shape, "dtype": dtype.name, **self._stored(array, at)}
        layout = np.lib.format.dtype_to_descr(array.dtype)  # Text, times or records.
        raw = np.frombuffer(array.tobytes(), "u1")
        return {**shape, "layout": self.encode(layout, at), **self._stored(raw, at)}

    def _stored(self, array: Array, at: tuple[Any, ...]) -> dict[str, Any]:
        if len(self.named) >= _MOST_NAMED and array.nbytes < _SMALL_BYTES:
            self.packed += array.tobytes()
            return {"span": [len(self.packed) - array.nbytes, len(self.packed)]}
        suffix = _path(at) or "/"
        if suffix in self.named:
            suffix += f"#{len(self.named)}"
        self.named[suffix] = array
        return {"key": suffix}


def _path(at: tuple[Any, ...]) -> str:
    return "".join(f"/{paths.escape(str(key))}" for key in at)


class _Decoder:
    def __init__(self, stored: Arrays, outline: bool) -> None:
        self._arrays, self._outline = stored, outline
        self._packed: Array | None = None
        self._classes: dict[str, list[type]] = {}

    def decode(self, node: Any, like: Any) -> Any:
        if isinstance(node, list):
            likes = (
                list(like) if isinstance(like, list | tuple | collections.deque) else []
            )
            # An item past the end is taken for another like the first.
            return [
                self.decode(item, likes[n if n < len(likes) else 0] if likes else None)
                for n, item in enumerate(node)
            ]
        if not isinstance(node, dict):
            return node
        name = node["type"]
        if name in ("float", "complex"):
            return (float if name == "float" else complex)(node["text"])
        if name in ("bytes", "bytearray", "scalar") and self._outline:
            return None
        if name in ("bytes", "bytearray"):
            return (bytes if name == "bytes" else bytearray)(self._stored(node).data)
        if name == "scalar":
            return self.decode(node["of"], None)[()]
        if name == "array" and self._outline:
            return np.broadcast_to(0, node["shape"])
        if name == "array":
            return arrays.from_numpy(node["of"], self._array(node), like)
        return self._structure(name, node, like)

    def _structure(self, name: str, node: Any, like: Any) -> Any:
        if name == "enum":
            return self._class(node, like, lambda c: issubclass(c, enum.Enum))[
                node["name"]
            ]
        if name == "record":
            return self._record(node, like)
        if name == "deque":
            return collections.deque(self.decode(node["items"], like), node["maxlen"])
        if name in _SEQUENCES:
            return _SEQUENCES[name](self.decode(node["items"], like))
        made: dict[Any, Any]
        if name == "defaultdict":
            made = collections.defaultdict(_FACTORIES.get(node["factory"]))
        else:
            made = _DICTS[name]()
        for encoded, item in node["items"]:
            key = self.decode(encoded, None)
            made[key] = self.decode(
                item, like.get(key) if isinstance(like, dict) else None
            )
        return made

    def _record(self, node: Any, like: Any) -> Any:
        """Decodes a dataclass or a named tuple.

        Made without running any code of its class.
        """
        names = list(node["fields"])
        cls = self._class(
            node, like, lambda c: _is_record_class(c) and fields_of(c) == names
        )
        values = [self.decode(node["fields"][n], getattr(like, n, None)) for n in names]
        if issubclass(cls, tuple):
            return tuple.__new__(cls, values)
        record = object.__new__(cls)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(record, name, value)
        return record

    def _class(self, node: Any, like: Any, fits: Any) -> Any:
        """Finds the class that a file names.

        One that the program has defined. A file never causes an import.
        """
        module, name = node["class"]
        if type(like).__qualname__ == name and fits(type(like)):
            return type(like)
        if name not in self._classes:
            self._classes[name] = [c for c in _all_classes() if c.__qualname__ == name]
        found = list(filter(fits, self._classes[name]))
        if not found:
            raise CheckpointError(
                f"the file has a {name} of {module}, and no such class with the same "
                "fields is defined. Import it first"
            )
        return ([cls for cls in found if cls.__module__ == module] or found)[-1]

    def _array(self, node: Any) -> Array:
        if "items" in node:
            array = np.empty(len(node["items"]), object)
            for index, item in enumerate(self.decode(node["items"], None)):
                array[index] = item
        elif "layout" in node:
            dtype = np.lib.format.descr_to_dtype(self.decode(node["layout"], None))
            array = np.frombuffer(self._stored(node).data, dtype)
        else:
            array = dtypes.bytes_of(self._stored(node)).view(
                dtypes.named(node["dtype"]).numpy
            )
        return array.reshape(node["shape"])

    def _stored(self, node: Any) -> Array:
        if "key" in node:
            return self._arrays[node["key"]]
        if self._packed is None:
            self._packed = self._arrays[PACKED]
        part: Array = self._packed[slice(*node["span"])]
        return part.copy()


def _is_record_class(cls: type) -> bool:
    return (
        hasattr(cls, "_fields")
        if issubclass(cls, tuple)
        else dataclasses.is_dataclass(cls)
    )


def _all_classes() -> Iterator[type]:
    pending: list[type] = [object]
    seen = set()
    for cls in pending:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                pending.append(subclass)
                yield subclass
