"""Replaces a member of a structure. One that cannot change is rebuilt in its parent."""

import copy
import dataclasses
import sys
import types
from collections.abc import MutableMapping, MutableSequence
from functools import partial
from typing import Any

from ckptstructs.adapters import anatomy
from ckptstructs.adapters.held import Place
from ckptstructs.adapters.kinds import Kind, is_config, kind_of

_MUTABLE = (MutableMapping, MutableSequence, types.SimpleNamespace)


class Holder:
    """A dict, list, tuple, dataclass or pytree node in the root.

    Attributes:
        places: Where the structure itself is held. There are none for the root.
    """

    def __init__(self, structure: Any) -> None:
        self.structure = structure
        self.places: list[Place] = []
        self._is_pytree = _is_pytree_node(structure)

    @property
    def is_mutable(self) -> bool:
        structure = self.structure
        if dataclasses.is_dataclass(structure):
            return not getattr(structure, "__dataclass_params__").frozen  # noqa: B009
        return isinstance(structure, _MUTABLE)

    def members(self) -> list[tuple[str, Any, Place]]:
        """Each member with its name and its place."""
        structure, kind = self.structure, kind_of(self.structure)
        keys: list[Any]
        if self._is_pytree:
            named = [
                (_name_of(path[0]), member) for path, member in _flatten(structure)[0]
            ]
            is_record = dataclasses.is_dataclass(structure) and self.is_mutable
            keys = [name for name, _ in named] if is_record else list(range(len(named)))
            self._is_pytree = not is_record
        else:
            named = anatomy.items(structure, kind)
            if kind is Kind.RECORD:
                keys = [name for name, _ in named]
            else:
                keys = list(structure if kind is Kind.DICT else range(len(named)))
        return [
            (name, member, Place(partial(self._get, key), partial(self._set, key)))
            for (name, member), key in zip(named, keys, strict=True)
        ]

    def _get(self, key: Any) -> Any:
        if self._is_pytree:
            return _flatten(self.structure)[0][key][1]
        if kind_of(self.structure) is Kind.RECORD:
            return getattr(self.structure, key, None)
        return self.structure[key]

    def _set(self, key: Any, member: Any) -> None:
        structure = self.structure
        if self._is_pytree:
            named, definition = _flatten(structure)
            members = [member if n == key else old for n, (_, old) in enumerate(named)]
            self._rebuilt(definition.unflatten(members))
        elif kind_of(structure) is Kind.RECORD:
            record = structure if self.is_mutable else copy.copy(structure)
            object.__setattr__(record, key, member)
            self._rebuilt(record)
        elif self.is_mutable:
            structure[key] = member
        elif isinstance(structure, tuple):
            members = [*structure[:key], member, *structure[key + 1 :]]
            self._rebuilt(getattr(structure, "_make", structure.__class__)(members))
        else:
            self._rebuilt(types.MappingProxyType({**structure, key: member}))

    def _rebuilt(self, structure: Any) -> None:
        if structure is not self.structure:
            self.structure = structure
            for place in self.places:
                place.set(structure)


def is_structure(value: Any) -> bool:
    is_plain = kind_of(value) in (Kind.SEQUENCE, Kind.DICT, Kind.RECORD)
    return (is_plain and not is_config(value)) or _is_pytree_node(value)


def _is_pytree_node(value: Any) -> bool:
    """Whether its class has told JAX which of its parts are state, and which config."""
    if kind_of(value) not in (Kind.RECORD, Kind.STATELESS) or value is None:
        return False
    tree_util = getattr(sys.modules.get("jax"), "tree_util", None)
    return bool(tree_util and not tree_util.all_leaves([value]))


def _flatten(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    flatten = sys.modules["jax"].tree_util.tree_flatten_with_path
    found: tuple[list[tuple[Any, Any]], Any] = flatten(
        node, lambda member: member is not node
    )
    return found


def _name_of(key: Any) -> str:
    return anatomy.key_name(
        next(getattr(key, n) for n in ("name", "key", "idx") if hasattr(key, n))
    )
