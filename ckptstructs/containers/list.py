"""The append-only sequence."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, overload

from ckptstructs.containers.base import AppendOnly, Container, Entry, RemovalError
from ckptstructs.containers.layer.autograph import untraced
from ckptstructs.containers.layer.configs import register


@register
@untraced
class List(Container[Entry]):
    """An append-only sequence whose entries are trained and saved with its model.

    Entries are checkpointed as `0`, `1`, ... and are compared by identity.

    Args:
        iterable: The first entries: layers, variables, metrics, optimizers, seed
            generators, trackables, torch modules or containers. A tuple becomes a `List`.

    Raises:
        ValueError: A value cannot be checkpointed, or is a plain list or dict.
    """

    def __init__(self, iterable: Iterable[Entry] = ()) -> None:
        super().__init__()
        self.extend(iterable)

    def append(self, value: Entry) -> None:
        """Adds `value` at the end."""
        self.extend((value,))

    def extend(self, values: Iterable[Entry]) -> None:
        """Adds all of `values` at the end or, if one is refused, none of them."""
        # A generator may itself read, or grow, this list.
        values = list(values)
        first = len(self._entries.in_order)
        self._add((str(index), value) for index, value in enumerate(values, first))

    def _list_of(self, entries: Iterable[Any]) -> List[Any]:
        return List(entries)

    def copy(self) -> List[Entry]:
        """Returns a new `List` that shares these entries."""
        return self._with_same_entries()

    def index(self, value: object, start: int = 0, stop: int = sys.maxsize) -> int:
        """Returns the position of the first entry that is `value`."""
        for position in range(len(self))[start:stop]:
            if self[position] is value:
                return position
        raise ValueError(f"This {type(value).__name__} is not in the List.")

    def count(self, value: object) -> int:
        """Returns how many entries are `value`."""
        return sum(entry is value for entry in self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Entry: ...

    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return self._in_use().in_order[index]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._in_use().in_order)

    def __reversed__(self) -> Iterator[Entry]:
        entries: list[Entry] = self._in_use().in_order
        return reversed(entries)

    def __contains__(self, value: object) -> bool:
        return any(entry is value for entry in self)

    def __iadd__(self, values: Iterable[Entry]) -> List[Entry]:
        self.extend(values)
        return self

    def __add__(self, values: Iterable[Entry]) -> List[Entry]:
        return List([*self, *values])

    def __radd__(self, values: Iterable[Entry]) -> List[Entry]:
        return List([*values, *self])

    def __mul__(self, times: SupportsIndex) -> List[Entry]:
        return List(list(self) * times)

    __rmul__ = __mul__

    def __imul__(self, times: SupportsIndex) -> List[Entry]:
        if (count := operator.index(times)) < 1 and self:
            raise ValueError(
                f"Cannot multiply a List by {count} in place: it is append-only, and "
                "that would remove its entries."
            )
        self.extend(list(self) * (count - 1))
        return self

    def __setitem__(self, index: SupportsIndex | slice, value: Entry) -> None:
        # `rows[0] += [layer]` ends by assigning the entry to its own place.
        if isinstance(index, slice) or self[index] is not value:
            _refuse(f"replace entry {index}")

    if TYPE_CHECKING:
        __delitem__: AppendOnly
        pop: AppendOnly
        remove: AppendOnly
        clear: AppendOnly
        insert: AppendOnly
        sort: AppendOnly
        reverse: AppendOnly
    else:

        def __delitem__(self, index: SupportsIndex | slice) -> NoReturn:
            _refuse(f"remove entry {index}")

        def pop(self, index: SupportsIndex = -1) -> NoReturn:
            _refuse(f"remove entry {index}")

        def remove(self, value: object) -> NoReturn:
            _refuse("remove an entry")

        def clear(self) -> NoReturn:
            _refuse("remove the entries")

        def insert(self, index: SupportsIndex, value: object) -> NoReturn:
            _refuse(f"insert before entry {index}")

        def sort(self, **_: object) -> NoReturn:
            _refuse("reorder the entries")

        def reverse(self) -> NoReturn:
            _refuse("reorder the entries")

    def _label(self, key: str) -> str:
        return f"entry {key}"


def _refuse(action: str) -> NoReturn:
    raise RemovalError(
        f"Cannot {action}: a List is append-only, so that each position names one "
        "object in every checkpoint. Build a new List with the entries that you want."
    )
