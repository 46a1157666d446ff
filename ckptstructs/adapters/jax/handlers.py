"""The handlers of JAX's arrays and pytrees. Importing this does not import JAX."""

import dataclasses
import importlib
import sys
from typing import Any

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.python.objects import add_own_state
from ckptstructs.adapters.python.structures import RECORDS, Records, own_settings
from ckptstructs.graph import forms
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.forms import Form
from ckptstructs.graph.nodes import Node
from ckptstructs.live import descriptions
from ckptstructs.live.descriptions import NOTHING, Decoder, class_name
from ckptstructs.live.handlers import (
    WEIGHTS,
    Content,
    DoesNotFitError,
    Parts,
    UnsavableError,
    handler_for,
)
from ckptstructs.live.leaves import ArrayHandler, ArrayLeaf, Backend
from ckptstructs.live.slots import Members
from ckptstructs.live.structures import key_name
from ckptstructs.live.walk import Walk


def _adapter() -> Any:
    return importlib.import_module("ckptstructs.adapters.jax.arrays")


class _Arrays(ArrayHandler):
    tags: tuple[str, ...] = ("jax",)

    def claims(self, value: Any) -> bool:
        return is_instance(value, "jax", "Array")

    def to_numpy(self, array: Any) -> tuple[str, Array]:
        found: tuple[str, Array] = _adapter().to_numpy(array)
        return found

    def from_numpy(self, sort: str, values: Array, like: Any) -> Any:
        return _adapter().from_numpy(sort, values, like)

    def backend(self, leaf: ArrayLeaf) -> Backend:
        found: Backend = _adapter().backend_for(leaf)
        return found

    def sort(self, array: Any) -> str:
        return str(_adapter().sort_of(array))

    def is_sharded(self, array: Any) -> bool:
        sharding = _adapter().sharding_of(array)
        if sharding.is_fully_addressable:
            return False
        return not _adapter().is_whole_everywhere(sharding, array.shape)

    def sharded_like(self, like: Any, spec: Spec) -> Any:
        handler = handler_for(like)
        if (
            isinstance(handler, _Arrays)
            and like.shape == spec.shape
            and handler.is_dense(like)
            and handler.is_sharded(like)
        ):
            return _adapter().placeholder_like(like, spec)
        return None

    def is_in_a_job(self) -> bool:
        return bool(importlib.import_module("jax").process_count() > 1)


class _Placeholders(_Arrays):
    """Handles what `jax.eval_shape` gives: a place for a load to fill."""

    tags = ()
    without_values = "it is a ShapeDtypeStruct, which has no values"

    def claims(self, value: Any) -> bool:
        return is_instance(value, "jax", "ShapeDtypeStruct")

    def has_values(self, array: Any) -> bool:
        return False

    def to_numpy(self, array: Any) -> tuple[str, Array]:
        raise UnsavableError(self.without_values)


def _flatten(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    flatten = sys.modules["jax"].tree_util.tree_flatten_with_path
    found: tuple[list[tuple[Any, Any]], Any] = flatten(
        node, lambda part: part is not node
    )
    return found


def _unflatten(cls: type, aux: Any, items: Members) -> Any:
    util = sys.modules["jax"].tree_util
    leaves = [util.tree_structure(0)] * len(items)
    make = util.PyTreeDef.from_node_data_and_children
    return make(util.default_registry, (cls, aux), leaves).unflatten(
        m for _, m in items
    )


def _name_of(key: Any) -> str:
    return key_name(
        next(getattr(key, n) for n in ("name", "key", "idx") if hasattr(key, n))
    )


class _Pytrees(Records):
    """Handles a class that has told JAX which of its parts are state, and which config."""

    tags: tuple[str, ...] = ("pytree",)

    def claims(self, value: Any) -> bool:
        tree_util = getattr(sys.modules.get("jax"), "tree_util", None)
        is_node = tree_util and not tree_util.all_leaves([value])
        return bool(is_node) and not isinstance(value, tuple)

    def items(self, value: Any) -> Members:
        return [(_name_of(path[0]), member) for path, member in _flatten(value)[0]]

    def attributes(self, value: Any) -> dict[str, Any]:
        return super().attributes(value) if self.is_mutable(value) else {}

    def parts(self, value: Any) -> Parts:
        return RECORDS.parts(value) if dataclasses.is_dataclass(value) else []

    def may_hold_state(self, value: Any, outer: tuple[int, ...]) -> bool:
        return dataclasses.is_dataclass(value) and RECORDS.may_hold_state(value, outer)

    def is_mutable(self, value: Any) -> bool:
        if not (dataclasses.is_dataclass(value) and super().is_mutable(value)):
            return False
        return dict(self.items(value)).keys() <= dict(RECORDS.items(value)).keys()

    def form(self, value: Any) -> dict[str, Any]:
        """Describes a pytree with its static parts, for a root that has None in its place."""
        form: dict[str, Any] = {"type": "pytree", "class": class_name(value)}
        if not dataclasses.is_dataclass(value):
            return {
                **form,
                "aux": descriptions.inline(_flatten(value)[1].node_data()[1]),
            }
        names = dict(self.items(value))
        static = (both for both in RECORDS.items(value) if both[0] not in names)
        form |= own_settings(value)
        return {**form, "static": {n: descriptions.inline(v) for n, v in static}}

    def remade(self, like: Any, members: Members) -> Any:
        if self.is_mutable(like):
            return super().remade(like, members)
        return self._like(like, members)

    def _like(self, like: Any, items: Members) -> Any:
        (named, definition), given = _flatten(like), dict(items)
        names = [_name_of(path[0]) for path, _ in named]
        if given.keys() != set(names):
            raise DoesNotFitError(
                f"has a {type(like).__name__} of other fields in the file"
            )
        return definition.unflatten([given[name] for name in names])

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        if class_name(like)[1] == form["class"][1] and self.claims(like):
            return self._like(like, items)
        if "aux" in form and repr(forms.SETTING) not in repr(form["aux"]):
            cls = decoder.find_class(form["class"], like, lambda _: True)
            return _unflatten(cls, decoder.decode(form["aux"], NOTHING), items)
        static = form.get("static", {"": forms.SETTING})
        made = {name: decoder.decode(part, NOTHING) for name, part in static.items()}
        try:
            known = [both for both in made.items() if both[1] is not NOTHING]
            return super().new(form, items + known, like, decoder)
        except DoesNotFitError:
            raise DoesNotFitError(
                f"has a {form['class'][1]} in the file, which cannot be made from what is "
                "saved of it. Give the root one there"
            ) from None


class _NnxObjects(_Pytrees):
    """Handles Flax's modules, optimizers and variables, which a loop holds by reference."""

    tags = ()

    def claims(self, value: Any) -> bool:
        return is_instance(value, "flax.nnx", "Pytree", "Variable") and super().claims(
            value
        )

    def attributes(self, value: Any) -> dict[str, Any]:
        return {}

    def is_mutable(self, value: Any) -> bool:
        return True

    def form(self, value: Any) -> dict[str, Any]:
        return {"type": "pytree", "class": class_name(value)}

    def content(self, value: Any, scan: Any) -> Content:
        return Content(WEIGHTS, is_plain=False)

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        super().visit(walk, node, value)
        add_own_state(walk, node, value)

    def fill(self, value: Any, items: Members) -> None:
        present = dict(self.items(value))
        changed = [(name, new) for name, new in items if new is not present[name]]
        if changed and is_instance(value, "flax.nnx", "Variable"):
            value.update_from_state(self._like(value, items))
        else:
            super().fill(value, changed)


HANDLERS = (_Pytrees(), _NnxObjects(), _Arrays(), _Placeholders())
