"""What a load does with plain data that it takes whole.

The file's value is made first. It is then merged with the root's, so that the root's own
lists, dicts and arrays stay the same objects. Merging changes nothing: it lists the edits.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ckptstructs.errors import ArgumentError
from ckptstructs.graph import casts, dtypes
from ckptstructs.graph.nodes import DataNode, FoldedNode, Node, form_of
from ckptstructs.graph.roles import Role
from ckptstructs.live import descriptions
from ckptstructs.live.descriptions import NOTHING, path_of
from ckptstructs.live.handlers import (
    NUMPY_ARRAYS,
    SCALAR_ARRAYS,
    At,
    DoesNotFitError,
    handler_for,
)
from ckptstructs.live.leaves import (
    Action,
    ArrayHandler,
    ArrayLeaf,
    Arrays,
    array_handler,
    dtype_name,
)
from ckptstructs.live.slots import Attribute, Holder, Members
from ckptstructs.live.states import Stored
from ckptstructs.live.structures import SCALAR_TYPES, Structure, keys_in, make_member
from ckptstructs.live.walk import Walk

_IN_A_DEQUE = "A buffer whose length changes belongs in a deque"
CANNOT_CHANGE = (
    "cannot be replaced, since the root cannot change. Put the root in a dict, as in "
    'run = {"state": state}, and use run["state"] from then on'
)


class PlainLoad:
    """All the plain data of one load.

    Attributes:
        missing: The paths of what the root has and keeps, since the file lacks it.
        removed: The paths of the keys that go.
    """

    def __init__(self, live: Walk, kept: dict[Node, Node]) -> None:
        """`kept` has the structures that are loaded member by member, with their partners."""
        self._live, self._edits, self._resizes = live, list[Action](), list[Action]()
        self.missing: list[str] = []
        self.removed: list[str] = []
        self._path = ""
        # What each structure that stays the same object will hold: a value, or a node's.
        self._claimed = {id(live.objects[n]): theirs for n, theirs in kept.items()}

    def apply(self) -> None:
        # Each flush comes before the keys that it goes by can change.
        for edits in (self._edits, *([edit] for edit in reversed(self._resizes))):
            for edit in edits:
                edit()
            self._live.edits.flush()
        self._edits, self._resizes = [], []

    def take(self, node: Node, stored: Stored) -> None:
        """Plans to give `node` the file's value. Raises DoesNotFitError if it cannot."""
        old, slots, self._path = (
            self._live.objects[node],
            self._live.slots[node],
            node.path,
        )
        if self._claimed.get(id(old)) is stored.node:
            return  # It is one object on both sides, and has another path.
        if stored.node.role is Role.OBJECT and not isinstance(old, dict):
            raise DoesNotFitError("is the state of an object in the file")
        new = self._merged(old, stored.decoder.of_node(stored.node, old), (), True)
        if new is not old and slots[0].can_change:
            self._edits += [partial(slot.set, new) for slot in slots]
        elif new is not old and not _are_same(old, new):
            raise DoesNotFitError(CANNOT_CHANGE)

    def resize(
        self,
        node: DataNode,
        stored: Stored,
        added: Sequence[str],
        removed: Sequence[str],
    ) -> None:
        """Plans to give a structure the members that it lacks, in the file's order."""
        holder, theirs = self._live.holders[node], stored.node
        handler, value = holder.handler, holder.value
        assert isinstance(handler, Structure)
        known = {name: key for name, key, _ in handler.named(value)}
        keys = keys_in(form_of(theirs), theirs.members, known, value, stored.decoder)
        with stored.decoder.checked():
            made = (
                (
                    keys[n],
                    make_member(theirs.members[n], keys[n], value, {}, stored.decoder),
                )
                for n in added
            )
            new = {key: member for key, member in made if member is not NOTHING}
        gone = set(removed)
        order = [(keys[n], known.get(n, NOTHING)) for n in theirs.members]
        order += [
            (key, key) for n, key in known.items() if n not in keys and n not in gone
        ]
        if not handler.is_keyed:
            order.sort(key=lambda both: isinstance(both[0], Attribute))
        elif not node.resizes:  # It only gains attributes.
            order = [(key, key) for key in known.values()] + [(k, NOTHING) for k in new]
        order = [(key, own) for key, own in order if own is not NOTHING or key in new]
        handler.require_no_gaps(key for key, _ in order)
        if not _are_same([key for key, _ in order], list(known.values())):
            if not holder.can_change:
                raise DoesNotFitError(CANNOT_CHANGE)
            self._resizes.append(partial(self._reorder, holder, order, new))

    def _reorder(self, holder: Holder, order: Members, new: dict[Any, Any]) -> None:
        """Puts keys in the file's order. `order` has each with its present key, if it has one."""
        present = dict(holder.handler.members(holder.value))
        members = [(k, new[k] if own is NOTHING else present[own]) for k, own in order]
        holder.become(holder.edits.put(holder.handler, holder.value, members))

    def _merged(
        self, old: Any, new: Any, at: At, in_place: bool, is_log: bool = False
    ) -> Any:
        if type(old) in SCALAR_TYPES or new is old:
            return new
        handler = handler_for(old)
        if isinstance(handler, ArrayHandler):
            return self._array(handler, old, new, at, in_place, is_log)
        if isinstance(handler, Structure):
            return self._structure(handler, old, new, at, in_place, is_log)
        return new if self._live.scan(old).size else old  # A function stays.

    def _structure(
        self,
        handler: Structure,
        old: Any,
        new: Any,
        at: At,
        in_place: bool,
        is_log: bool,
    ) -> Any:
        level, other = self._live.scan(old).arrays, handler_for(new)
        is_log |= handler.is_log(old) and level <= SCALAR_ARRAYS
        is_loose = is_log or not level or handler.is_buffer(old)
        if not (isinstance(other, Structure) and handler.takes(old, other, new)):
            if is_loose:
                return new
            raise _misfit(
                at, f"is a {_named(new)} in the file, and a {_named(old)} here"
            )
        if in_place and handler.is_mutable(old):
            if id(old) not in self._claimed:
                self._claimed[id(old)] = new
            elif _are_same(self._claimed[id(old)], new):
                return old
            else:
                in_place = False
        ours, theirs = handler.members(old), other.members(new)
        if reason := handler.objection(old, new):
            raise _misfit(at, reason)
        is_resized = not handler.is_keyed and len(old) != len(new)
        if is_resized and not (
            is_loose or (level == NUMPY_ARRAYS and _is_uniform(old, new))
        ):
            sizes = f"has {len(new)} items in the file, {len(old)} here"
            raise _misfit(at, f"{sizes}. {_IN_A_DEQUE}")
        are_new = handler.is_buffer(old) or (is_resized and (level or is_log))
        if SCALAR_TYPES.issuperset(type(member) for _, member in ours):
            are_new = True
        members, present = [], dict(ours)
        for key, member in theirs:
            if key not in present:
                if type(key) is Attribute and "class" not in handler.form(old):
                    continue
                if handler.is_keyed and not is_loose and self._live.scan(member).arrays:
                    raise _misfit((*at, key), "is only in the file")
            elif not are_new or isinstance(key, Attribute):
                member = self._merged(
                    present[key], member, (*at, key), in_place, is_log
                )
            members.append((key, member))
        members += self._only_in_the_root(handler, ours, dict(theirs), at, is_loose)
        if not (in_place and handler.is_mutable(old)):
            is_same = len(ours) == len(members) and all(
                a[1] is b[1] and (type(a[0]), a[0]) == (type(b[0]), b[0])
                for a, b in zip(ours, members, strict=True)
            )
            return old if is_same and in_place else other.remade(new, members)
        self._edits.append(partial(self._live.edits.put, handler, old, members))
        return old

    def _only_in_the_root(
        self, handler: Structure, ours: Members, theirs: Any, at: At, is_loose: bool
    ) -> Iterator[tuple[Any, Any]]:
        """Yields the members that stay, and notes the others."""
        for key, member in ours:
            if key in theirs or not (handler.is_keyed or isinstance(key, Attribute)):
                continue
            path = (self._path + path_of((*at, key))).removeprefix("/")
            is_state = self._live.scan(member).size
            if is_loose and is_state and not isinstance(key, Attribute):
                self.removed.append(path)
                continue
            self.missing += [path] if is_state else []
            yield key, member

    def _array(
        self,
        handler: ArrayHandler,
        old: Any,
        new: Any,
        at: At,
        in_place: bool,
        is_log: bool,
    ) -> Any:
        if not is_log and isinstance(new, int | float | complex | np.generic):
            new = np.asarray(new)
        other = handler_for(new)
        if not isinstance(other, ArrayHandler) or tuple(old.shape) != tuple(new.shape):
            if is_log:
                return new
            there = (
                tuple(new.shape)
                if isinstance(other, ArrayHandler)
                else f"a {_named(new)}"
            )
            raise _misfit(at, f"is {there} in the file, {tuple(old.shape)} here")
        is_alike = handler is other and old.dtype == new.dtype
        if not (is_alike or is_log) and handler.is_dense(old) and other.is_dense(new):
            values, dtype = other.to_numpy(new)[1], dtypes.named(dtype_name(old))
            if reason := casts.objection(values, dtype):
                raise _misfit(at, reason)
            values, is_alike = casts.cast(values, dtype.numpy), True
            new = handler.from_numpy(handler.sort(old), values, old)
        can_fill = is_alike and in_place and handler.can_fill(old)
        if not (can_fill and self._uses[handler.memory(old)] == 1):
            return new
        self._edits.append(partial(self._fill, handler, old, new))
        return old

    def _fill(self, handler: ArrayHandler, old: Any, new: Any) -> None:
        if self._live.edits.on_undo:
            self._live.edits.on_undo(handler.snapshot(old))
        handler.fill(old, new)

    @cached_property
    def _uses(self) -> Counter[Hashable]:
        """How many of the root's arrays lie in each piece of memory."""
        live = self._live
        held = (getattr(v, "_value", None) for v in live.variables())
        folded = (live.objects[node] for node in live.slots if not node.children)
        found = arrays_in([*held, *folded])
        return Counter(array_handler(array).memory(array) for array in found)


def require_loadable(live: Walk) -> None:
    """Raises for a root that a load would have to replace, like a Flax `TrainState`.

    A loop replaces such a root too, so whoever kept it would only ever see the first.
    """
    for node in live.nodes:
        value = live.objects[node]
        if type(value) is ArrayLeaf:
            slot, is_filled = value.slot, value.handler.can_fill(value.array)
        elif isinstance(node, FoldedNode) and value is not None:
            handler, slot = handler_for(value), live.slots[node][0]
            is_filled = isinstance(handler, Structure) and handler.is_mutable(value)
        else:
            continue
        if slot and not (is_filled or slot.can_change):
            raise ArgumentError(
                f"This root cannot be restored: {node.shown} {CANNOT_CHANGE}."
            )


def arrays_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(handler := handler_for(value), Structure):
            yield from arrays_in(member for _, member in handler.members(value))
        elif isinstance(handler, ArrayHandler):
            yield value


def _misfit(at: At, reason: str) -> DoesNotFitError:
    return DoesNotFitError(f"at {path_of(at)[1:]} {reason}" if at else reason)


def _named(value: Any) -> str:
    return type(value).__name__


def _is_uniform(*lists: Any) -> bool:
    """Whether all the items of these lists have arrays of the same keys and shapes."""
    return len({_outline(item) for items in lists for item in items}) == 1


def _outline(value: Any) -> Hashable:
    if isinstance(handler := handler_for(value), Structure):
        parts = ((str(key), _outline(member)) for key, member in handler.members(value))
        return frozenset(part for part in parts if part[1])
    return tuple(value.shape) if isinstance(handler, ArrayHandler) else None


def _are_same(one: Any, other: Any) -> bool:
    """Whether two values would be saved alike, bit for bit."""
    if isinstance(one, Node):
        return False
    if isinstance(one, list) and isinstance(other, list) and len(one) != len(other):
        return False
    if isinstance(one, list) and all(a is b for a, b in zip(one, other, strict=False)):
        return isinstance(other, list)
    return repr(descriptions.inline(one)) == repr(descriptions.inline(other))


def read(value: Any, node: Node) -> Arrays:
    """The tensors of folded data. A number or a line of text is one, as a variable's is."""
    cls = type(value)
    if cls is str and value.isprintable():
        return {"": np.array(value.encode(), object)}
    is_scalar = bool(node.form and node.form["type"] == "scalar")
    if is_scalar or cls in (bool, float) or (cls is int and value.bit_length() < 64):
        return {"": np.array(value)}
    return descriptions.encode(value)
