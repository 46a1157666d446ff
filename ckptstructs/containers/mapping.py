"""The append-only mapping."""

from __future__ import annotations

from collections import abc
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import six

from ckptstructs.containers.base import AppendOnly, Container, Entry, RemovalError
from ckptstructs.containers.layer.autograph import untraced
from ckptstructs.containers.layer.configs import register
from ckptstructs.containers.list import List

_Default = TypeVar("_Default")


@register
@untraced
class Mapping(Container[Entry]):
    """An append-only mapping whose entries are trained and saved with its model.

    Keys are strings, and keep their insertion order. Entries are checkpointed under
    their keys, so the order in which they were added does not matter to a load.

    Args:
        *args: A mapping, or pairs of key and entry, as for `dict`.
        **kwargs: More entries. `name` is a key like any other.

    Raises:
        TypeError: A key is not a string.
        ValueError: A value cannot be checkpointed, or a key already has another.
    """

    @overload
    def __init__(self, /, **kwargs: Entry) -> None: ...

    @overload
    def __init__(
        self,
        entries: abc.Mapping[str, Entry] | Mapping[Entry] | Iterable[tuple[str, Entry]],
        /,
        **kwargs: Entry,
    ) -> None: ...

    def __init__(self, /, *args: Any, **kwargs: Entry) -> None:
        super().__init__()
        self.update(*args, **kwargs)

    def update(self, /, *args: Any, **kwargs: Entry) -> None:
        """Adds entries as `dict.update` does or, if one is refused, none of them."""
        if len(args) > 1:
            raise TypeError(f"Expected at most 1 positional argument, got {len(args)}.")
        source = args[0] if args else ()
        if hasattr(source, "keys"):
            source = [(key, source[key]) for key in source.keys()]  # noqa: SIM118
        # Not through a dict, which would drop the first of two values for one key.
        pairs = [*source, *kwargs.items()]
        self._add((checked_key(key), value) for key, value in pairs)

    def _list_of(self, entries: Iterable[Any]) -> List[Any]:
        return List(entries)

    def setdefault(self, key: str, default: Entry | None = None) -> Entry:
        """Returns the entry under `key`, first adding `default` if there is none."""
        if key not in self._entries.by_key:
            self._add([(checked_key(key), default)])
        return self[key]

    @overload
    def get(self, key: str) -> Entry | None: ...

    @overload
    def get(self, key: str, default: _Default) -> Entry | _Default: ...

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the entry under `key`, or `default`."""
        return self._in_use().by_key.get(key, default)

    def keys(self) -> abc.KeysView[str]:
        """Returns a live view of the keys."""
        return self._in_use().by_key.keys()

    def values(self) -> abc.ValuesView[Entry]:
        """Returns a live view of the entries."""
        return _Values(self._in_use().by_key)

    def items(self) -> abc.ItemsView[str, Entry]:
        """Returns a live view of the pairs of key and entry."""
        return _Items(self._in_use().by_key)

    def copy(self) -> Mapping[Entry]:
        """Returns a new `Mapping` that shares these entries."""
        return self._with_same_entries()

    def __getitem__(self, key: str) -> Entry:
        entry: Entry = self._in_use().by_key[key]
        return entry

    def __setitem__(self, key: str, value: Entry) -> None:
        self._add([(checked_key(key), value)])

    def __iter__(self) -> Iterator[str]:
        return iter(self._in_use().by_key)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._in_use().by_key)

    def __contains__(self, key: object) -> bool:
        return key in self._in_use().by_key

    def __or__(self, other: Any) -> Mapping[Entry]:
        if not hasattr(other, "keys"):
            return NotImplemented
        return Mapping([*self.items(), *dict(other).items()])

    def __ror__(self, other: Any) -> Mapping[Entry]:
        if not hasattr(other, "keys"):
            return NotImplemented
        return Mapping([*dict(other).items(), *self.items()])

    def __ior__(self, other: Any) -> Mapping[Entry]:
        self.update(other)
        return self

    if TYPE_CHECKING:
        __delitem__: AppendOnly
        pop: AppendOnly
        popitem: AppendOnly
        clear: AppendOnly
    else:

        def __delitem__(self, key: str) -> NoReturn:
            _refuse(f"entry {key!r}")

        def pop(self, key: str, default: object = None) -> NoReturn:
            _refuse(f"entry {key!r}")

        def popitem(self) -> NoReturn:
            _refuse("an entry")

        def clear(self) -> NoReturn:
            _refuse("the entries")


def checked_key(key: Any) -> str:
    """`key` as a plain string that a checkpoint can hold."""
    if not isinstance(key, six.string_types):
        raise TypeError(
            f"The key {key!r} is of type {type(key).__name__}, but keys name entries "
            f"in checkpoints and must be strings. Use {str(key)!r}."
        )
    try:
        return key.encode().decode()
    except UnicodeEncodeError:
        raise ValueError(
            f"The key {key!r} cannot be written as UTF-8. Remove its surrogates."
        ) from None


def _refuse(what: str) -> NoReturn:
    raise RemovalError(
        f"Cannot remove {what}: a Mapping is append-only, so that no weight drops out "
        "of its checkpoints. Build a new Mapping with the entries that you want."
    )


# A dict's own views test with `==`, which on variables compares the values.


class _Values(abc.ValuesView[Any]):
    _mapping: dict[str, Any]

    def __contains__(self, value: object) -> bool:
        return any(entry is value for entry in self)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._mapping.values())


class _Items(abc.ItemsView[str, Any]):
    _mapping: dict[str, Any]

    def __contains__(self, item: Any) -> bool:
        key, value = item
        return key in self._mapping and self._mapping[key] is value

    def __reversed__(self) -> Iterator[tuple[str, Any]]:
        return reversed(self._mapping.items())
