"""What the handlers of dicts, lists, records and plain values have in common."""

import ast
import contextlib
import enum
import re
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

from ckptstructs.graph import forms
from ckptstructs.graph.forms import Form
from ckptstructs.graph.nodes import DataNode, FoldedNode, Node
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import freeze
from ckptstructs.live import descriptions
from ckptstructs.live.descriptions import NOTHING, Decoder, Encoder
from ckptstructs.live.handlers import (
    NO_ARRAYS,
    SCALAR_ARRAYS,
    UNTRACKED_TYPES,
    WEIGHTS,
    At,
    Content,
    DoesNotFitError,
    Handler,
    Parts,
    handler_for,
)
from ckptstructs.live.slots import Attribute, Holder, Members, Slot
from ckptstructs.live.states import ObjectState, methods_of, state_node
from ckptstructs.live.walk import Scan, Walk

SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
# Above these sizes plain data is folded, since a node costs far more than a value does.
_MOST_VALUES, _MOST_WITH_ARRAYS = 256, 5000
_DEEPEST_SEARCH = 50
_OF_ONE_RUN = re.compile(r" at 0x|frozenset\(.*['\"]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def key_name(key: Any) -> str:
    """The name of the edge for a key."""
    if isinstance(key, enum.Enum) and not isinstance(key, str):
        return key.name or str(key.value)  # How one prints depends on the version.
    return str.__str__(key) if isinstance(key, str) else str(key)


class Value(Handler):
    """Handles plain values that have no members, and that a load replaces."""

    def content(self, value: Any, scan: Any) -> Content:
        return Content()

    def identity(self, value: Any, slot: Any) -> Hashable:
        return None

    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        return walk.fold(slot, Role.PLACEHOLDER if value is None else Role.VALUE)


class Setting(Handler):
    """Handles what is no state, such as a function. The root keeps its own."""

    def content(self, value: Any, scan: Any) -> Content:
        return Content(size=0)

    def node(self, walk: Any, value: Any, slot: Any) -> Node:
        node = Node()
        node.form = forms.SETTING
        return node

    def visit(self, walk: Any, node: Node, value: Any) -> None:
        pass

    def describe(self, value: Any, encoder: Any, at: At) -> Any:
        return forms.SETTING

    def restore(self, description: Any, like: Any, decoder: Any) -> Any:
        return like


class Structure(Handler):
    """Handles objects that are nothing but their members: items, and further attributes.

    Attributes:
        is_keyed: Whether its items go by key, and not by position.
    """

    is_keyed = True

    # What a kind of structure supplies.

    def items(self, value: Any) -> Members:
        raise NotImplementedError

    def attributes(self, value: Any) -> dict[str, Any]:
        return {}

    def form(self, value: Any) -> dict[str, Any]:
        """What it takes to make the like of it, besides its members."""
        raise NotImplementedError

    def is_mutable(self, value: Any) -> bool:
        raise NotImplementedError

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        """Makes one. If it is mutable, it may leave the items to `fill`."""
        raise NotImplementedError

    def fill(self, value: Any, items: Members) -> None:
        """Replaces all the items of a mutable one."""

    def resizes(self, value: Any) -> bool:
        """Whether its keys or its length are data, and not fixed by its class."""
        return True

    def is_log(self, value: Any) -> bool:
        """Whether the arrays of no dimension in it count as plain numbers."""
        return False

    def is_buffer(self, value: Any) -> bool:
        """Whether its items come and go, whatever they are."""
        return False

    def takes(self, value: Any, other: "Structure", new: Any) -> bool:
        """Whether it can be given the members of `new`, which `other` handles."""
        return other is self

    def objection(self, value: Any, new: Any) -> str | None:
        return None

    def stand_in(self, value: Any) -> Any:
        """The like of a member that it does not have yet."""
        return NOTHING

    # What follows from that.

    def members(self, value: Any) -> Members:
        more = [(Attribute(n), part) for n, part in self.attributes(value).items()]
        return self.items(value) + more if more else self.items(value)

    def named(self, value: Any) -> list[tuple[str, Any, Any]]:
        return [(key_name(key), key, member) for key, member in self.members(value)]

    def parts(self, value: Any) -> Parts:
        return [(name, member) for name, _, member in self.named(value)]

    def values(self, value: Any) -> Iterable[Any]:
        return [member for _, member in self.members(value)]

    def can_be_root(self, value: Any) -> bool:
        return True

    def may_hold_state(self, value: Any, outer: tuple[int, ...]) -> bool:
        if id(value) in outer:
            return False
        if len(outer) > _DEEPEST_SEARCH:
            return (
                True  # The walk has the limit on depth, and no recursion to overflow.
            )
        members = self.values(value)
        if UNTRACKED_TYPES.issuperset(map(type, members)):
            return False
        outer = (*outer, id(value))
        return any(handler_for(m).may_hold_state(m, outer) for m in members)

    def with_members(self, value: Any, members: Members) -> Any:
        if not self.is_mutable(value):
            return self.remade(value, members)
        kept = {key.name for key, _ in members if type(key) is Attribute}
        for name in self.attributes(value).keys() - kept:
            object.__delattr__(value, name)
        return self._filled(value, members)

    def remade(self, like: Any, members: Members) -> Any:
        return self._made(
            self.form(like), members, like, Decoder(dict[str, Any]().__getitem__)
        )

    def _made(self, form: Form, members: Members, like: Any, decoder: Decoder) -> Any:
        items = [member for member in members if type(member[0]) is not Attribute]
        return self._filled(self.new(form, items, like, decoder), members)

    def _filled(self, value: Any, members: Members) -> Any:
        items = []
        for member in members:
            if type(member[0]) is Attribute:
                object.__setattr__(value, member[0].name, member[1])
            else:
                items.append(member)
        if self.is_mutable(value):
            self.fill(value, items)
        return value

    def content(self, value: Any, scan: Scan) -> Content:
        members = list(self.values(value))
        arrays, is_plain, size = NO_ARRAYS, True, len(members)
        if not SCALAR_TYPES.issuperset(map(type, members)):
            found = [scan(member) for member in members]
            arrays = max(content.arrays for content in found)
            is_plain = all(content.is_plain for content in found)
            size = sum(content.size for content in found)
        if arrays < WEIGHTS and methods_of(value):
            return Content(is_plain=False)
        if arrays == SCALAR_ARRAYS and self.is_log(value):
            arrays = NO_ARRAYS
        if (
            self.is_keyed
            and self.resizes(value)
            and not self._has_plain_keys(value, scan)
        ):
            is_plain = False
        # An empty one is state, and so is a dict of functions, which may gain other keys.
        is_state = not members or (self.is_keyed and self.resizes(value))
        return Content(arrays, is_plain, max(size, is_state))

    def _has_plain_keys(self, value: Any, scan: Scan) -> bool:
        keys = (key for key in value if type(key) not in SCALAR_TYPES)
        return all(found.is_plain and found.size for found in map(scan, keys))

    def identity(self, value: Any, slot: Slot | None) -> Hashable:
        # Inside a layer its plain members are config, so it has another node there.
        return id(value) if slot is None else None

    def node(self, walk: Walk, value: Any, slot: Slot | None) -> Node:
        if slot is None:
            return Node()
        content, first = walk.scan(value), walk.in_root.get(id(value))
        if first and content.is_plain and walk.is_loading:
            # The file may have two that differ, and then this place gets a new one.
            return self._described(walk, walk.fold(slot), value, slot)
        if first:
            walk.slots.get(first, []).append(slot)
            return first
        if content.arrays < WEIGHTS and (methods := methods_of(value)):
            walk.in_root[id(value)] = state_node(walk, ObjectState(*methods))
            return walk.in_root[id(value)]
        if not content.size:
            return Setting().node(walk, value, slot)
        if content.is_plain and self._is_folded(walk, value, slot, content):
            folded = walk.fold(slot)
            folded.unfold = partial(self.unfold, walk, value)
            return self._described(walk, folded, value, slot)
        node = self._described(walk, DataNode(), value, slot)
        walk.slots[node] = [slot]
        self._hold(walk, node, value)
        return node

    def _hold(self, walk: Walk, node: Node, value: Any) -> None:
        walk.holders[node] = Holder(value, self, walk.slots[node], walk.edits)
        # Equal tuples are often one object, and yet each is state of its own.
        if self.is_mutable(value) or not walk.scan(value).is_plain:
            walk.in_root[id(value)] = node

    def _is_folded(self, walk: Walk, value: Any, slot: Slot, content: Content) -> bool:
        if self.is_buffer(value) or (self.is_log(value) and not content.arrays):
            return True
        is_strict = self.is_keyed and (content.arrays or not slot.holder)
        most = _MOST_WITH_ARRAYS if content.arrays else _MOST_VALUES
        # The processes of a job need the same nodes, but not the same keys or lengths.
        if not is_strict and (
            content.size > most or (walk.is_joint and self.resizes(value))
        ):
            return True
        return _fault_in_names(self.named(value)) is not None

    def unfold(self, walk: Walk, value: Any, node: Node) -> dict[str, Node]:
        if id(value) in walk.in_root or _fault_in_names(self.named(value)):
            return {}
        known = len(walk.nodes)
        self._hold(walk, node, value)
        members = self._members(walk, node, value)
        walk.visit_new_nodes()
        freeze(walk.nodes[known:])
        return members

    def _described(self, walk: Walk, node: DataNode, value: Any, slot: Slot) -> Node:
        content = walk.scan(value)
        node.is_plain, node.has_arrays = content.is_plain, bool(content.arrays)
        node.form = self.form(value)
        has_state = any(walk.scan(member).size for member in self.values(value))
        if not has_state:
            node.role = Role.PLACEHOLDER
        elif isinstance(node, FoldedNode) and content.arrays:
            node.role = Role.ARRAY
        is_fixed = content.arrays or (self.is_keyed and has_state and not slot.holder)
        node.resizes = self.resizes(value) and (self.is_buffer(value) or not is_fixed)
        return node

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        if isinstance(node, DataNode):
            node.children.update(self._members(walk, node, value))
        elif not node.form:
            super().visit(walk, node, value)
            named = [n for n in self.named(value) if n[0] in node.children]
            if reason := _fault_in_names(named):
                walk.refuse(node, reason)

    def _members(self, walk: Walk, node: Node, value: Any) -> dict[str, Node]:
        holder, named = walk.holders[node], self.named(value)
        if reason := _fault_in_names(named):
            walk.refuse(node, reason)
        form = dict(node.form or {})
        if attributes := [name for name, key, _ in named if type(key) is Attribute]:
            form["attributes"] = attributes
        if self.is_keyed and (
            keys := {
                name: descriptions.inline(key)
                for name, key, _ in named
                if type(key) not in (str, Attribute)
            }
        ):
            form["keys"] = keys
        node.form = form
        if not walk.is_loading:  # A load must let go of each array that it replaces.
            holder.seen = [(key, part) for _, key, part in named]
        walk.make_room(len(named))
        return {
            n: walk.node_for(part, node, n, Slot(holder, key)) for n, key, part in named
        }

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        form, encode, items = self.form(value), encoder.encode, self.items(value)
        if not self.is_keyed:
            form["items"] = [encode(member, at, key) for key, member in items]
            if items and all(item == forms.SETTING for item in form["items"]):
                return forms.SETTING
        elif self.resizes(value):
            form["items"] = [
                [encode(k, at), encode(member, at, k)] for k, member in items
            ]
            if not SCALAR_TYPES.issuperset(map(type, value)) and any(
                key == forms.SETTING for key, _ in form["items"]
            ):
                return Handler.describe(self, next(iter(value)), encoder, at)
        else:
            form["fields"] = {key: encode(member, at, key) for key, member in items}
        if attributes := self.attributes(value):
            form["attributes"] = {n: encode(v, at, n) for n, v in attributes.items()}
        return (
            form["items"]
            if form.keys() == {"type", "items"} and type(value) is list
            else form
        )

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        handler = handler_for(like)
        known = dict(handler.members(like)) if isinstance(handler, Structure) else {}
        members = []
        for key, part in self._stored_members(description, like, known, decoder):
            if type(part) in SCALAR_TYPES:
                members.append((key, part))
            elif decoder.is_left_out(part):
                members += [(key, known[key])] if key in known else []
            elif (made := make_member(part, key, like, known, decoder)) is not NOTHING:
                members.append((key, made))
            elif not (self.is_keyed or type(key) is Attribute):
                raise DoesNotFitError(
                    f"had a function or the like as item {key}, which is not saved, and "
                    "the root has none there to keep"
                )
        self.require_no_gaps(key for key, _ in members)
        return self._made(description, members, like, decoder)

    def require_no_gaps(self, keys: Iterable[Any]) -> None:
        """Raises if an item that is left out would move those after it."""
        positions = () if self.is_keyed else (key for key in keys if type(key) is int)
        for expected, position in enumerate(positions):
            if position != expected:
                raise DoesNotFitError(
                    f"has no item {expected} to keep, so the file's later ones would move"
                )

    def _stored_members(
        self, description: Any, like: Any, known: dict[Any, Any], decoder: Decoder
    ) -> Members:
        """The key and the description of each member."""
        if (nodes := description.get("members")) is not None:
            names = {key_name(key): key for key in known}
            keys = keys_in(description, nodes, names, like, decoder)
            return [(keys[name], node) for name, node in nodes.items()]
        more = description.get("attributes", {}).items()
        found: Members
        if not self.is_keyed:
            found = list(enumerate(description["items"]))
        elif "fields" in description:
            found = list(description["fields"].items())
        else:
            first = next(iter(known), NOTHING)
            found = [
                (key if type(key) is str else decoder.decode(key, first), part)
                for key, part in description["items"]
            ]
        return found + [(Attribute(name), part) for name, part in more]


def make_member(
    part: Any, key: Any, holder: Any, known: Mapping[Any, Any], decoder: Decoder
) -> Any:
    """Decodes a member for `holder`, which has the `known` ones."""
    like, handler = known.get(key, NOTHING), handler_for(holder)
    is_scalar = isinstance(part, Node) and not (part.form or part.members)
    if like is NOTHING and isinstance(handler, Structure) and not is_scalar:
        like = handler.stand_in(holder)
    return decoder.decode(part, like)


def keys_in(
    form: Form | None,
    names: Iterable[str],
    known: Mapping[str, Any],
    like: Any,
    decoder: Decoder,
) -> dict[str, Any]:
    """The key for each edge of a file's structure. `known` has the root's own, by name."""
    form = form or forms.UNTYPED
    attributes, described = form.get("attributes", ()), form.get("keys", {})
    is_untyped = form["type"] == "untyped" or form.get("is_untyped")
    is_sequence = form["type"] in forms.SEQUENCES or (
        is_untyped and not getattr(handler_for(like), "is_keyed", True)
    )
    first = next(iter(known.values()), NOTHING)

    def key_for(name: str) -> Any:
        if name in attributes:
            return Attribute(name)
        if name in described:
            key = decoder.decode(described[name], known.get(name, first))
            if described[name] == forms.SETTING and name not in known:
                raise DoesNotFitError(
                    f"has the key {name} in the file, which is no value"
                )
            return key
        if is_untyped and name in known:
            return known[name]
        if is_sequence or (is_untyped and type(first) is int):
            with contextlib.suppress(ValueError):
                return int(name)
        if is_untyped and type(first) is not str and _is_literal(name):
            raise DoesNotFitError(
                f"has the key {name} in a file of format version 2, which does not say "
                "whether that is text. Give the root's own that key first"
            )
        return name

    return {name: key_for(name) for name in names}


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return False
    return True


def _fault_in_names(named: list[tuple[str, Any, Any]]) -> str | None:
    """Why these keys cannot each be an edge, if they cannot."""
    seen = set()
    for name, key, _ in named:
        if name in seen:
            return f"two of its keys are both written {name!r}"
        seen.add(name)
        if not name.isascii() and _SURROGATE.search(name):
            return f"its key {name!a} is not valid text"
        if not isinstance(key, str | int) and _OF_ONE_RUN.search(name):
            return "its keys would not be the same in another run"
    return None
