"""What all containers share: adding entries all or nothing, copying and printing."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from ckptstructs import errors
from ckptstructs.containers.admission import objection
from ckptstructs.containers.layer.autograph import untraced
from ckptstructs.containers.layer.container_layer import ContainerLayer
from ckptstructs.containers.printing import describe

Entry = TypeVar("Entry")
_Self = TypeVar("_Self", bound="Container[Any]")


class RemovalError(AttributeError, TypeError):
    """Python raises `TypeError` for this; `tf.contrib` raised `AttributeError`."""


class AppendOnly:
    """What a type checker sees in place of a method that only raises.

    It cannot be called. A method that returned `NoReturn` would not be flagged, and would
    hide every line after its call from the checker.
    """


@untraced
class Container(ContainerLayer, Generic[Entry]):
    """Append-only entries under string keys."""

    def _add(self, items: Iterable[tuple[str, Any]]) -> None:
        held = self._entries.by_key
        new: dict[str, Any] = {}
        for key, value in items:
            entry = self._as_entry(key, value, self._label(key))
            if held.get(key, new.get(key, entry)) is not entry:
                raise ValueError(
                    f"Cannot replace {self._label(key)}: a {type(self).__name__} is "
                    "append-only, so that each key names one object in every "
                    "checkpoint. Use a new key."
                )
            if key not in held:
                new[key] = entry
        if new:
            self._warn_if_late(next(iter(new)))
        for key, entry in new.items():
            self._adopt(key, entry)

    def _as_entry(self, key: str, value: Any, label: str) -> Any:
        if isinstance(value, tuple):
            return self._list_of(
                self._as_entry(key, item, f"item {index} of {label}")
                for index, item in enumerate(value)
            )
        if reason := objection(value, self):
            raise ValueError(
                f"Cannot add {label} to a {type(self).__name__}: {reason}."
            )
        return value

    def _list_of(self, entries: Iterable[Any]) -> "Container[Any]":
        """Makes the `List` that a tuple becomes."""
        raise NotImplementedError

    def _label(self, key: str) -> str:
        return f"entry {key!r}"

    def _warn_if_late(self, key: str) -> None:
        # While a trace or a tape is still open, it will see the new entry.
        if self._entries.captured and not self._is_being_captured():
            errors.warn(
                f"This {type(self).__name__} gained {self._label(key)} after training "
                "or tracing began, and what was compiled before will neither call nor "
                "train it. Compile the model again, with a new optimizer. In a loop of "
                "your own, make a new optimizer and a new tf.function."
            )
            self._entries.captured = False

    def _with_same_entries(self: _Self) -> _Self:
        other = self._empty()
        other.__setstate__({**self.__getstate__(), "name": other.name})
        return other

    __copy__ = _with_same_entries

    def __len__(self) -> int:
        return len(self._in_use().in_order)

    def __repr__(self) -> str:
        return describe(self)
