"""One handler for each type of object, which says how the walk treats it.

The walk sees an object in one of two ways. In the root's own dicts, lists and records,
everything is state. Inside a layer or a module, only what is *tracked* is state: layers,
variables and the like. The plain attributes there are config.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from ckptstructs.errors import CheckpointError
from ckptstructs.graph.nodes import Node

Parts = list[tuple[str, Any]]
# The keys that lead to a value, from the plain data that is being read or written.
At = tuple[Any, ...]

# The arrays in some data, by how little a load may change about them.
NO_ARRAYS, SCALAR_ARRAYS, NUMPY_ARRAYS, OTHER_ARRAYS, WEIGHTS = range(5)


class Content(NamedTuple):
    """What a value holds, at any depth.

    Attributes:
        is_plain: Whether nothing in it must stay the very object that it is.
        size: How many values and arrays it has. Functions and the like do not count.
    """

    arrays: int = NO_ARRAYS
    is_plain: bool = True
    size: int = 1


class UnsavableError(CheckpointError):
    """State holds something that only pickling could save."""

    names_its_path = False


class DoesNotFitError(CheckpointError):
    """What a file has cannot take the place of a live value. It reads on from a path."""


class Handler:
    """Treats the objects of one type. `walk` is a `Walk`, and `slot` a `Slot` or None.

    Attributes:
        is_tracked: Whether its objects are state inside a layer too.
        tags: The types, in a description, that it can make objects of.
    """

    is_tracked = False
    tags: tuple[str, ...] = ()

    def claims(self, value: Any) -> bool:
        """Whether it handles `value`. The answer is kept for all values of that type."""
        raise NotImplementedError

    def may_hold_state(self, value: Any, outer: tuple[int, ...]) -> bool:
        """Whether it is tracked, or holds what is. `outer` are the ids around it."""
        return self.is_tracked

    def can_be_root(self, value: Any) -> bool:
        return self.is_tracked

    def parts(self, value: Any) -> Parts:
        """A value's children by name, among which are all that are tracked."""
        return []

    def content(self, value: Any, scan: Any) -> Content:
        return Content(WEIGHTS if self.is_tracked else NO_ARRAYS, is_plain=False)

    def identity(self, value: Any, slot: Any) -> Hashable:
        """A key for the objects that share a node, or None if each slot has its own."""
        return id(value)

    def node(self, walk: Any, value: Any, slot: Any) -> Node:
        """Makes its node. `slot` is where the root's own structures hold it, if they do."""
        return Node()

    def visit(self, walk: Any, node: Node, value: Any) -> None:
        """Gives a node that is no leaf its children."""
        walk.attach_all(node, tracked_parts(value))

    def complete(self, walk: Any) -> None:
        """Adds what can be told only once all objects have been visited."""

    def finish(self, walk: Any) -> None:
        """Adds what a load may first have to build, as it does an optimizer's slots."""

    def describe(self, value: Any, encoder: Any, at: At) -> Any:
        """The value as JSON, for one that is plain or part of an object's state."""
        raise UnsavableError(f"only pickling could save the {type(value).__name__}")

    def restore(self, description: Any, like: Any, decoder: Any) -> Any:
        """Undoes `describe`. `like` is what the root has in that place."""
        raise NotImplementedError


_REGISTERED: list[Handler] = []
_BY_TYPE: dict[Any, Handler] = {}
_BY_TAG: dict[str, Handler] = {}
# A walk asks about every attribute of every layer, and most are of these.
UNTRACKED_TYPES: set[type] = set()


def register(*handlers: Handler) -> None:
    """Adds a handler. Of two that claim a value, the one that was added later has it."""
    for handler in handlers:
        _REGISTERED.append(handler)
        _BY_TAG.update(dict.fromkeys(handler.tags, handler))
    _BY_TYPE.clear()
    UNTRACKED_TYPES.clear()


def registered() -> list[Handler]:
    return _REGISTERED


def handler_for(value: Any) -> Handler:
    try:
        return _BY_TYPE[type(value)]
    except KeyError:
        if value.__class__ is not type(value):  # A proxy is whatever it stands for.
            kind = type(value), value.__class__
            return _BY_TYPE.get(kind) or _BY_TYPE.setdefault(kind, _claimant(value))
        found = _claimant(value)
    _BY_TYPE[type(value)] = found
    if not found.is_tracked and type(found).may_hold_state is Handler.may_hold_state:
        UNTRACKED_TYPES.add(type(value))
    return found


def _claimant(value: Any) -> Handler:
    return next(handler for handler in reversed(_REGISTERED) if handler.claims(value))


def handler_of_tag(tag: str) -> Handler:
    return _BY_TAG[tag]


def is_never_tracked(value: Any) -> bool:
    """Whether no object of its type is tracked, or holds what is."""
    handler_for(value)
    return type(value) in UNTRACKED_TYPES


def may_hold_state(value: Any) -> bool:
    """Whether a value is more than plain data, or lists and dicts of that."""
    return handler_for(value).may_hold_state(value, ())


def tracked_parts(value: Any) -> Parts:
    return only_tracked(handler_for(value).parts(value))


def only_tracked(parts: Parts) -> Parts:
    return [
        part
        for part in parts
        if type(part[1]) not in UNTRACKED_TYPES and may_hold_state(part[1])
    ]


def search(
    root: Any, is_wanted: Callable[[Any], bool]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each wanted object among the tracked ones, and does not look inside it.

    Its path is the shortest and then the first by name, so the order in which `root` was
    put together does not matter.
    """
    seen = {id(root): root}
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), root)])
    while queue:
        path, value = queue.popleft()
        if is_wanted(value):
            yield path, value
            continue
        for name, part in sorted(tracked_parts(value), key=lambda named: named[0]):
            if id(part) not in seen:
                seen[id(part)] = part
                queue.append(((*path, name), part))
