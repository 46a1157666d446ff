"""The handlers of Python's dicts, sequences, sets and records, and of their subclasses."""

import argparse
import contextlib
import dataclasses
import functools
import types
from collections import (
    Counter,
    OrderedDict,
    UserDict,
    UserList,
    abc,
    defaultdict,
    deque,
)
from collections.abc import Iterable
from typing import Any

from ckptstructs.adapters.imported import FRAMEWORKS
from ckptstructs.adapters.torch.kinds import as_json, metadata_of
from ckptstructs.graph import forms
from ckptstructs.graph.forms import Form
from ckptstructs.graph.nodes import Node
from ckptstructs.live.descriptions import NOTHING, Decoder, class_name
from ckptstructs.live.handlers import Content, DoesNotFitError, handler_for
from ckptstructs.live.slots import Members, Slot
from ckptstructs.live.structures import Structure
from ckptstructs.live.walk import Scan, Walk

_FACTORIES = {
    cls.__name__: cls
    for cls in (
        dict,
        list,
        set,
        int,
        float,
        str,
        bool,
        tuple,
        deque,
        Counter,
        OrderedDict,
    )
}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


def _attributes(value: Any) -> dict[str, Any]:
    """All that an object has in its `__dict__` and its `__slots__`."""
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    found.pop("__orig_class__", None)  # `Box[int]()` sets this, which is no state.
    return found


class _Collections(Structure):
    """Handles some built-in classes, the most particular first, and their subclasses."""

    bases: tuple[Any, ...]
    # The classes that keep their items in the attribute `data`.
    wrappers: tuple[Any, ...] = ()

    def __init__(self) -> None:
        self._by_tag = {cls.__name__: cls for cls in self.bases}
        self.tags = tuple(self._by_tag)

    def claims(self, value: Any) -> bool:
        return isinstance(value, self.bases + self.wrappers)

    def _is_subclass(self, value: Any) -> bool:
        """Whether its class is more than a built-in one, or a framework's stand-in."""
        cls = type(value)
        return cls not in self.bases and not cls.__module__.startswith(FRAMEWORKS)

    def attributes(self, value: Any) -> dict[str, Any]:
        if not self._is_subclass(value):
            return {}
        found = _attributes(value)
        if isinstance(value, self.wrappers):
            found.pop("data", None)
        return found

    def values(self, value: Any) -> Iterable[Any]:
        if self._is_subclass(value):
            return super().values(value)
        found: Iterable[Any] = value.values() if self.is_keyed else value
        return found

    def form(self, value: Any) -> dict[str, Any]:
        named = {"class": class_name(value)} if self._is_subclass(value) else {}
        return {"type": self._base(value).__name__, **named}

    def _base(self, value: Any) -> Any:
        return next(
            (cls for cls in self.bases if isinstance(value, cls)), self.bases[-1]
        )

    def _raw(self, value: Any) -> tuple[Any, Any]:
        """A class, and what its methods change the items in without any code of a subclass."""
        if isinstance(value, self.wrappers):
            return type(value.data), value.data
        return self._base(value) if self._is_subclass(value) else type(value), value

    def _class(self, form: Form, like: Any, decoder: Decoder) -> Any:
        base = self._by_tag[form["type"]]
        if "class" not in form:
            return base
        bases = (base, *self.wrappers)
        return decoder.find_class(form["class"], like, lambda c: issubclass(c, bases))

    def _blank(self, form: Form, like: Any, decoder: Decoder, *arguments: Any) -> Any:
        """Makes one without running any code of a subclass."""
        cls, base = self._class(form, like, decoder), self._by_tag[form["type"]]
        if issubclass(cls, self.wrappers):
            made = object.__new__(cls)
            vars(made)["data"] = base()
            return made
        made = base.__new__(cls, *arguments)
        if base in (deque, defaultdict):
            base.__init__(made, *arguments)
        return made


class _Dicts(_Collections):
    bases = (types.MappingProxyType, Counter, defaultdict, OrderedDict, dict)
    wrappers = (UserDict,)

    def items(self, value: Any) -> Members:
        return list(value.items())

    def attributes(self, value: Any) -> dict[str, Any]:
        found = super().attributes(value)  # Some dicts show their items as attributes.
        return {n: v for n, v in found.items() if not (n in value and value[n] is v)}

    def form(self, value: Any) -> dict[str, Any]:
        form = super().form(value)
        if isinstance(value, defaultdict) and (factory := value.default_factory):
            is_known = factory in _FACTORIES.values()
            form["factory"] = factory.__name__ if is_known else forms.SETTING
        if "class" in form and getattr(value, "__dict__", None) is value:
            form["is_own_dict"] = True
        if type(value) is OrderedDict and (versions := metadata_of(value)):
            form["metadata"] = as_json(versions)
        return form

    def is_mutable(self, value: Any) -> bool:
        return not isinstance(value, types.MappingProxyType)

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        if form["type"] == "mappingproxy":
            return types.MappingProxyType(dict(items))
        factory = form.get("factory")
        if factory == forms.SETTING and not isinstance(like, defaultdict):
            raise DoesNotFitError(
                "has a defaultdict in the file whose factory is a function, which is not "
                "saved. Give the root an empty one there"
            )
        if factory:
            is_kept = factory == forms.SETTING
            factory = like.default_factory if is_kept else _FACTORIES[factory]
        made = self._blank(form, like, decoder, *filter(None, [factory]))
        if "metadata" in form:
            made._metadata = OrderedDict(as_json(form["metadata"]))
        if form.get("is_own_dict"):
            object.__setattr__(made, "__dict__", made)
        return made

    def fill(self, value: Any, items: Members) -> None:
        kept = 0
        for own, (key, _) in zip(value, items, strict=False):
            if own is not key and (type(own) is not type(key) or own != key):
                break
            kept += 1
        (cls, raw), gone = self._raw(value), list(value)[kept:]
        for key in gone:
            cls.__delitem__(raw, key)
        for key, member in items:
            cls.__setitem__(raw, key, member)
        if self._is_subclass(value) and _mirrors_its_items(value.__class__):
            for key in gone:
                vars(value).pop(key, None)
            vars(value).update(items)

    def stand_in(self, value: Any) -> Any:
        factory = value.default_factory if isinstance(value, defaultdict) else None
        with contextlib.suppress(Exception):
            return factory() if factory else NOTHING
        return NOTHING


@functools.cache
def _mirrors_its_items(cls: Any) -> bool:
    """Whether setting an item of such a dict sets an attribute too, as in an `EasyDict`."""
    with contextlib.suppress(Exception):
        probe = cls.__new__(cls)
        probe["key"] = cls
        return vars(probe).get("key") is cls
    return False


class _Sequences(_Collections):
    is_keyed = False
    bases = (deque, tuple, list)
    wrappers = (UserList,)

    def claims(self, value: Any) -> bool:
        return super().claims(value) and not _is_named_tuple(value.__class__)

    def items(self, value: Any) -> Members:
        return list(enumerate(value))

    def content(self, value: Any, scan: Scan) -> Content:
        found = super().content(value, scan)
        # Only its own constructor can make a `struct_time` or the like.
        is_opaque = isinstance(value, tuple) and hasattr(type(value), "n_fields")
        return found._replace(is_plain=False) if is_opaque else found

    def node(self, walk: Walk, value: Any, slot: Slot | None) -> Node:
        node = super().node(walk, value, slot)
        if slot and hasattr(type(value), "n_fields"):
            walk.refuse(node, f"a load could not make a {type(value).__name__}")
        return node

    def form(self, value: Any) -> dict[str, Any]:
        more = {"maxlen": value.maxlen} if isinstance(value, deque) else {}
        return super().form(value) | more

    def is_mutable(self, value: Any) -> bool:
        return not isinstance(value, tuple)

    is_log = is_mutable

    def is_buffer(self, value: Any) -> bool:
        return isinstance(value, deque)

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        if form["type"] == "tuple":
            return self._blank(form, like, decoder, [member for _, member in items])
        bound = ((), form["maxlen"]) if form["type"] == "deque" else ()
        return self._blank(form, like, decoder, *bound)

    def fill(self, value: Any, items: Members) -> None:
        members = [member for _, member in items]
        if isinstance(value, deque):
            deque.clear(value)
            deque.extend(value, members)
        else:
            cls, raw = self._raw(value)
            cls.__setitem__(raw, slice(None), members)

    def objection(self, value: Any, new: Any) -> str | None:
        most = value.maxlen if isinstance(value, deque) else None
        if most is not None and len(new) > most:
            return f"is in the file with {len(new)} items, but maxlen={most}"
        return None

    def stand_in(self, value: Any) -> Any:
        return value[0] if len(value) else NOTHING


class _Sets(_Collections):
    """A set has no keys, so it is saved as one piece or not at all."""

    is_keyed = False
    bases = (frozenset, set)

    def claims(self, value: Any) -> bool:
        return isinstance(value, abc.Set)

    def items(self, value: Any) -> Members:
        return list(enumerate(value))

    def content(self, value: Any, scan: Scan) -> Content:
        found = super().content(value, scan)
        is_mixed = found.size and not all(scan(member).size for member in value)
        is_plain = super().claims(value) and not (is_mixed or found.arrays)
        return found._replace(is_plain=found.is_plain and is_plain)

    def node(self, walk: Walk, value: Any, slot: Slot | None) -> Node:
        if slot and walk.scan(value).is_plain:
            return super().node(walk, value, slot)
        node = Node()
        walk.refuse(node, "a set has no order and no keys to save its members under")
        return node

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        pass

    def unfold(self, walk: Walk, value: Any, node: Node) -> dict[str, Node]:
        return {}

    def is_mutable(self, value: Any) -> bool:
        return isinstance(value, set)

    def is_buffer(self, value: Any) -> bool:
        return True

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        return self._blank(form, like, decoder, [member for _, member in items])

    def fill(self, value: Any, items: Members) -> None:
        set.clear(value)
        set.update(value, (member for _, member in items))


def _is_named_tuple(cls: Any) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def fields_of(cls: Any) -> list[str] | None:
    """The fields of a record's class, or None for another class."""
    if _is_named_tuple(cls):
        return list(cls._fields)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return [] if issubclass(cls, _NAMESPACES) else None


class Records(Structure):
    """Handles dataclasses, named tuples and namespaces. A namespace has no fields."""

    tags: tuple[str, ...] = ("record",)

    def claims(self, value: Any) -> bool:
        return not isinstance(value, type) and fields_of(value.__class__) is not None

    def items(self, value: Any) -> Members:
        if isinstance(value, tuple):
            return list(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
        return [(n, getattr(value, n, None)) for n in fields_of(type(value)) or ()]

    def attributes(self, value: Any) -> dict[str, Any]:
        if isinstance(value, tuple):
            return (
                dict(getattr(value, "__dict__", ()))
                if type(value).__dictoffset__
                else {}
            )
        fields = fields_of(type(value)) or ()
        return {n: v for n, v in _attributes(value).items() if n not in fields}

    def form(self, value: Any) -> dict[str, Any]:
        return {"type": "record", "class": class_name(value), **own_settings(value)}

    def is_mutable(self, value: Any) -> bool:
        settings = getattr(type(value), "__dataclass_params__", None)
        return not (isinstance(value, tuple) or (settings and settings.frozen))

    def resizes(self, value: Any) -> bool:
        return False

    def takes(self, value: Any, other: Structure, new: Any) -> bool:
        return isinstance(other, Records) and class_name(value)[1] == class_name(new)[1]

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        given = dict(items)

        def fits(cls: Any) -> bool:
            # A function is not saved, but the class may have it as a field's default.
            fields = fields_of(cls)
            if fields is None or not given.keys() <= set(fields):
                return False
            absent = (name for name in fields if name not in given)
            return all(name in _default_settings(cls) for name in absent)

        if own := [n for n in form.get("own_settings", ()) if n not in given]:
            raise DoesNotFitError(
                f"has a {form['class'][1]} in the file whose {own[0]} was a function or the "
                "like, which is not saved. Give the root one there"
            )
        cls = decoder.find_class(form["class"], like, fits)
        values = {
            n: given[n] if n in given else _default(cls, n)
            for n in fields_of(cls) or ()
        }
        if issubclass(cls, tuple):
            return tuple.__new__(cls, values.values())
        is_namespace = issubclass(cls, types.SimpleNamespace)
        made = (types.SimpleNamespace if is_namespace else object).__new__(cls)
        Records.fill(self, made, list(values.items()))
        return made

    def fill(self, value: Any, items: Members) -> None:
        for name, member in items:
            object.__setattr__(value, name, member)


def _default(cls: Any, name: str) -> Any:
    if issubclass(cls, tuple):
        return cls._field_defaults.get(name)
    return cls.__dataclass_fields__[name].default


@functools.lru_cache(maxsize=256)
def _default_settings(cls: Any) -> dict[str, Any]:
    defaults = {name: _default(cls, name) for name in fields_of(cls) or ()}
    return {name: value for name, value in defaults.items() if not Scan()(value).size}


def own_settings(record: Any) -> dict[str, Any]:
    """The fields of a record for which its class's default function would be wrong."""
    defaults = _default_settings(record.__class__).items()
    names = [
        name for name, default in defaults if getattr(record, name, None) is not default
    ]
    return {"own_settings": names} if names else {}


class _Untyped(Structure):
    """Makes what format version 2 stored with no word on its class."""

    tags = ("untyped",)

    def claims(self, value: Any) -> bool:
        return False

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        model = like if isinstance(handler_for(like), Structure) else {}
        handler = handler_for(model)
        assert isinstance(handler, Structure)
        form = {**description, **handler.form(model), "is_untyped": True}
        return handler.restore(form, model, decoder)


RECORDS = Records()
DICTS, SEQUENCES = _Dicts(), _Sequences()
HANDLERS = (_Untyped(), _Sets(), SEQUENCES, DICTS)
