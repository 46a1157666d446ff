"""The handlers of Python's plain values: numbers, text, enums, paths and times."""

import datetime
import decimal
import enum
import fractions
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from ckptstructs.live.descriptions import Decoder, Encoder, class_name
from ckptstructs.live.handlers import At
from ckptstructs.live.structures import SCALAR_TYPES, Value

# Each is made again from its `str`.
_BY_TEXT: dict[str, Any] = {
    "float": float,
    "complex": complex,
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
    "UUID": uuid.UUID,
    "date": datetime.date,
    "ZoneInfo": zoneinfo.ZoneInfo,
    "Path": type(pathlib.Path()),
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
# Each is made again from these attributes, as keywords.
_BY_ATTRIBUTES: dict[Any, tuple[str, ...]] = {
    datetime.datetime: ("year", "month", "day", *_CLOCK),
    datetime.time: _CLOCK,
    datetime.timedelta: ("days", "seconds", "microseconds"),
}
# And each of these from its arguments.
_BY_ARGUMENTS: dict[Any, Callable[[Any], tuple[Any, ...]]] = {
    datetime.timezone: lambda zone: zone.__reduce__()[1],
    range: lambda span: (span.start, span.stop, span.step),
}


class _Scalars(Value):
    """Handles those that JSON has too, and so describes only what it would spoil."""

    tags = ("int", "str")

    def claims(self, value: Any) -> bool:
        return type(value) in SCALAR_TYPES

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        if type(value) is float:
            return {"type": "float", "text": repr(value)}
        if type(value) is int:
            return {"type": "int", "hex": hex(value)}
        if type(value) is str and not value.isprintable():  # It may have surrogates.
            raw = value.encode(errors="surrogatepass")
            if raw != value.encode(errors="replace"):
                return {"type": "str", "hex": raw.hex()}
        return value

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        if description["type"] == "int":
            return int(description["hex"], 16)
        return bytes.fromhex(description["hex"]).decode(errors="surrogatepass")


class _Texts(Value):
    tags = tuple(_BY_TEXT)

    def claims(self, value: Any) -> bool:
        return type(value) in _BY_TEXT.values()

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        tag = next(tag for tag, cls in _BY_TEXT.items() if type(value) is cls)
        if tag == "ZoneInfo" and value.key is None:
            return super().describe(value, encoder, at)
        return {"type": tag, "text": str(value)}

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        cls = _BY_TEXT[description["type"]]
        return getattr(cls, "fromisoformat", cls)(description["text"])


class _Compounds(Value):
    _CLASSES = {cls.__name__: cls for cls in (*_BY_ATTRIBUTES, *_BY_ARGUMENTS)}  # noqa: RUF012
    tags = tuple(_CLASSES)

    def claims(self, value: Any) -> bool:
        return type(value) in self._CLASSES.values()

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        cls = type(value)
        if cls in _BY_ARGUMENTS:
            parts = list(_BY_ARGUMENTS[cls](value))
        else:
            parts = [getattr(value, name) for name in _BY_ATTRIBUTES[cls]]
        return {"type": cls.__name__, "parts": [encoder.encode(p, at) for p in parts]}

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        cls = self._CLASSES[description["type"]]
        parts = decoder.decode(description["parts"], None)
        if cls in _BY_ARGUMENTS:
            return cls(*parts)
        return cls(**dict(zip(_BY_ATTRIBUTES[cls], parts, strict=True)))


class _Bytes(Value):
    tags = ("bytes", "bytearray")

    def claims(self, value: Any) -> bool:
        return type(value) in (bytes, bytearray)

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        # A view would keep a bytearray from growing.
        stored = encoder.store(np.frombuffer(bytes(value), "u1"), at)
        return {"type": type(value).__name__, **stored}

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        cls = bytes if description["type"] == "bytes" else bytearray
        return cls(decoder.stored(description).data)


class _Enums(Value):
    tags = ("enum",)

    def claims(self, value: Any) -> bool:
        return isinstance(value, enum.Enum)

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        found = {"type": "enum", "class": class_name(value)}
        if type(value).__members__.get(value.name) is value:
            return {**found, "name": value.name}
        return {**found, "value": encoder.encode(value.value, at)}  # Combined flags.

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        cls = decoder.find_class(
            description["class"], like, lambda c: issubclass(c, enum.Enum)
        )
        if "value" in description:
            return cls(decoder.decode(description["value"], None))
        # Format version 2 has combined flags by their joined names.
        first, *others = str(description["name"]).split("|")
        found = cls(0) if description["name"] is None else cls[first]
        for name in others:
            found |= cls[name]
        return found


HANDLERS = (_Texts(), _Scalars(), _Compounds(), _Bytes(), _Enums())
