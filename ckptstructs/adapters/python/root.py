"""Adds to a walk the plain state in the root's dicts, lists, tuples and dataclasses.

Earlier releases passed over most of it without a word. So it may be on one side only, and
what cannot be saved gets a warning, except right in a dict root, where it was refused.
"""

from __future__ import annotations

import collections
import enum
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ckptstructs.adapters import anatomy, held
from ckptstructs.adapters.backend import State
from ckptstructs.adapters.held import HeldArray, Place
from ckptstructs.adapters.kinds import STRUCTURES, Kind, is_config, kind_of
from ckptstructs.adapters.python import arrays, holders, snapshot, states
from ckptstructs.adapters.python.holders import Holder
from ckptstructs.graph.nodes import MAX_DEPTH, Node

if TYPE_CHECKING:
    from ckptstructs.adapters.walk import Walk

_VALUES = (type(None), bool, int, float, complex, str, bytes, bytearray)
_OWN_STATE = "own_state"
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_root(root: Any, walk: Walk | None = None) -> Any:
    """`root`, or the `State` that stands for the whole of it."""
    return _whole_state(root, walk) or root


def add_plain_state(walk: Walk, start: Node) -> None:
    root = walk.objects[start]
    _add_own_state(walk, start)
    if not holders.is_structure(root):
        return
    top = Holder(root)
    seen = {id(root): (start, top)}
    # Each structure, and whether a load can get a new member into the root through it.
    pending = [(start, top, top.is_mutable)]
    for node, holder, can_change in pending:
        names = set()
        for name, member, place in holder.members():
            if name in node.children and name not in names:
                child = node.children[name]
                _add_own_state(walk, child)
            elif not name.isascii() and _SURROGATE.search(name):
                walk.report(node, f"its key {name!a} is not valid text")
                continue
            elif name in node.children:
                walk.report(node, f"two of its keys are both written {name!r}")
                continue
            elif id(member) in seen:
                child = node.children[name] = seen[id(member)][0]
            else:
                child = _add(
                    walk, node, name, member, place, can_change or not walk.is_loading
                )
            names.add(name)
            if id(member) in seen:
                seen[id(member)][1].places.append(place)
            elif walk.objects[child] is member and holders.is_structure(member):
                inner = Holder(member)
                inner.places.append(place)
                pending.append((child, inner, can_change or inner.is_mutable))
                # Equal tuples are often one object, and yet each is state of its own.
                if inner.is_mutable or anatomy.may_hold_state(member):
                    seen[id(member)] = (child, inner)


def _add_own_state(walk: Walk, node: Node) -> None:
    """For a layer or a `tf.Module` to which the user has added a pair of methods."""
    if walk.kind(node) in (Kind.LAYER, Kind.TRACKABLE) and node not in walk.states:
        state = states.of_object(walk.objects[node], is_added=True)
        if state and _OWN_STATE not in node.children:
            walk.attach(node, _OWN_STATE, state)
            node.excuse(_OWN_STATE, with_warning=True)


def _add(
    walk: Walk, node: Node, name: str, member: Any, place: Place, can_change: bool
) -> Node:
    is_top = node is walk.root and type(walk.objects[node]) is dict
    if state := _whole_state(member, walk):
        child = walk.attach(node, name, state, key=member)
    elif holders.is_structure(member):
        return walk.attach(node, name, member, key=object())
    elif is_config(member):
        return walk.attach(node, name, member)
    elif held.is_plain_array(member) and getattr(member, "requires_grad", False):
        # It is filled and not replaced, since an optimizer holds it.
        child = walk.attach(node, name, HeldArray(member, name))
    elif not (can_change and (held.is_plain_array(member) or _is_value(member))):
        child = walk.attach(node, name, object())
        walk.report(
            child,
            _why_not(member, can_change),
            is_error=is_top and kind_of(member) is Kind.STATELESS,
        )
    elif held.is_plain_array(member):
        child = walk.attach(node, name, HeldArray(member, name, place))
    else:
        child = walk.attach(node, name, states.Value(place))
    if " at 0x" in name:
        walk.report(child, "its key would not be the same in another run")
    is_empty = member is None or (
        isinstance(member, list | collections.deque) and not member
    )
    node.excuse(name, with_warning=not is_empty)
    if is_top and kind_of(member) is Kind.STATELESS:
        walk.must_be_read.add(child)
    return child


def _why_not(member: Any, can_change: bool) -> str:
    if not can_change and (held.is_plain_array(member) or _is_value(member)):
        return "a root that cannot change cannot take a new value, so put it in a dict"
    return (
        f"a {type(member).__name__} is no number, text or array, and has neither "
        "state_dict and load_state_dict nor get_state and set_state"
    )


def _whole_state(value: Any, walk: Walk | None) -> State | None:
    kind = kind_of(value)
    if kind is not Kind.STATELESS and (kind not in STRUCTURES or is_config(value)):
        return None
    if type(value) in _VALUES or (kind in STRUCTURES and anatomy.may_hold_state(value)):
        return None
    if state := states.of_object(value):
        return state
    is_optimizers = type(value) is dict and value.keys() == {"state", "param_groups"}
    is_whole = is_optimizers or isinstance(value, list | collections.deque)
    if not is_whole or (walk and id(value) in walk.lists_in_parts):
        return None
    # A list of sharded arrays is saved member by member. A load goes by the file.
    is_apart = (
        held.is_distributed_tensor if walk and walk.is_loading else _is_saved_apart
    )
    return states.Refilled(value) if _is_data(value, is_apart) else None


def _is_saved_apart(value: Any) -> bool:
    return held.is_sharded(value) or held.is_distributed_tensor(value)


def _is_value(value: Any) -> bool:
    if type(value) in _VALUES or isinstance(value, np.generic | enum.Enum):
        return True
    return kind_of(value) is Kind.STATELESS and arrays.is_array(value)


def _is_data(value: Any, is_apart: Callable[[Any], bool], depth: int = 0) -> bool:
    """Whether nothing in it must stay the very object that it is."""
    if type(value) in _VALUES:
        return True
    if _is_value(value):
        return not (getattr(value, "requires_grad", False) or is_apart(value))
    if type(value) in (dict, collections.OrderedDict, collections.Counter):
        members = value.values()
    elif isinstance(value, list | tuple | collections.deque):
        members = value
    elif snapshot.is_record(value) and not states.of_object(value):
        members = [
            getattr(value, name, None) for name in snapshot.fields_of(type(value))
        ]
    else:
        return False
    return depth < MAX_DEPTH // 4 and all(
        _is_data(m, is_apart, depth + 1) for m in members
    )
