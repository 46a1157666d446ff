"""The slots of the root's own structures, and how a load puts new values there.

A structure that cannot change is rebuilt in its parent. Changes are gathered and then made
from the bottom up, so a tuple is rebuilt once, however many of its members are new.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

Members = list[tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Attribute:
    """The key of a member that a structure has besides its items or fields."""

    name: str

    def __str__(self) -> str:
        return self.name


class Editable(Protocol):
    """The methods of a structure's handler that change its members."""

    def members(self, value: Any) -> Members: ...

    def is_mutable(self, value: Any) -> bool: ...

    def with_members(self, value: Any, members: Members) -> Any: ...


class Holder:
    """A structure in the root, with the changes that are still to be made to it."""

    def __init__(
        self, value: Any, handler: Editable, slots: list[Slot], edits: Edits
    ) -> None:
        self.value, self.handler, self.slots, self.edits = value, handler, slots, edits
        slot = slots[0]
        self.depth: int = slot.holder.depth + 1 if slot.holder else 0
        self.can_change: bool = handler.is_mutable(value) or slot.can_change
        self.seen: Members = []  # Its members when a save's walk came by.
        self.changes: dict[Any, Any] = {}

    def become(self, value: Any) -> None:
        if value is not self.value:
            self.value = value
            for slot in self.slots:
                slot.set(value)


class Slot(NamedTuple):
    """Where a value is held: under a key of a dict, for one. A root has no holder."""

    holder: Holder | None = None
    key: Any = None

    @property
    def can_change(self) -> bool:
        return bool(self.holder and self.holder.can_change)

    def set(self, value: Any) -> None:
        """Puts a value in the slot, as of the next `Edits.flush`."""
        if holder := self.holder:
            if not holder.changes:
                holder.edits.note(holder)
            holder.changes[self.key] = value


class Edits:
    """All the changes that one load makes to the root's structures.

    Attributes:
        on_undo: Takes what undoes each change, for as long as that is wanted.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[int, int, Holder]] = []
        self._serials = itertools.count()
        self.on_undo: Callable[[Callable[[], object]], object] | None = None

    def note(self, holder: Holder) -> None:
        heapq.heappush(self._pending, (-holder.depth, next(self._serials), holder))

    def flush(self) -> None:
        while self._pending:
            holder = heapq.heappop(self._pending)[2]
            changes, holder.changes = holder.changes, {}
            present = holder.handler.members(holder.value)
            members = [(key, changes.get(key, member)) for key, member in present]
            holder.become(self.put(holder.handler, holder.value, members))

    def put(self, handler: Editable, value: Any, members: Members) -> Any:
        """Returns `value` with these members, or a new one if it cannot change."""
        if self.on_undo and handler.is_mutable(value):
            self.on_undo(partial(handler.with_members, value, handler.members(value)))
        return handler.with_members(value, members)
