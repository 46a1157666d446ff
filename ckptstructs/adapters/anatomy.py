"""One step of the walk over an object's state: its parts, by the user's own names."""

import dataclasses
import enum
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from ckptstructs.adapters.keras import attributes as keras3_attributes
from ckptstructs.adapters.kinds import (
    STATELESS_TYPES,
    STRUCTURES,
    Kind,
    generation_of,
    kind_of,
)
from ckptstructs.adapters.torch import registry

Parts = list[tuple[str, Any]]

# Where a `Checkpointable` lists the attributes that were given as `NoDependency`.
EXEMPT = "_ckptstructs_exempt"
_LEAVES = (Kind.VARIABLE, Kind.ARRAY, Kind.PARAMETER, Kind.STATE, Kind.STATELESS)
_TORCH_REGISTRIES = ("_modules", "_parameters", "_buffers")
_WRAPPED_BY_TENSORFLOW = (list, tuple, dict, OrderedDict)


def parts(value: Any, without: frozenset[str] = frozenset()) -> Parts:
    """The direct parts of `value` that may hold state, less the attributes `without`."""
    kind = kind_of(value)
    if kind is Kind.CONTAINER:
        return list(value._entries.by_key.items())
    if kind in _LEAVES:
        return []
    if kind in STRUCTURES:
        named = items(value, kind)
    elif kind is Kind.TORCH_MODULE:
        named = list(registry.registered(value).items())
        # torch does not look into a plain list or dict, but what is there still counts.
        named += [
            (name, part)
            for name, part in vars(value).items()
            if name not in _TORCH_REGISTRIES and not _is_index(value, name, part)
        ]
    elif generation_of(value) == 3:
        named = keras3_attributes.of(value, without)
    else:
        named = [(name, part) for name, part in _tracked(value) if name not in without]
    return [pair for pair in named if may_hold_state(pair[1])]


def _is_index(module: Any, name: str, part: Any) -> bool:
    """Whether it is a private list of a module's parameters, as DDP keeps.

    That would give them shorter paths than their own.
    """
    if not (name[:1] == "_" and type(part) is list and part):
        return False
    return set(map(id, module.parameters())).issuperset(map(id, part))


def may_hold_state(value: Any, outer: tuple[int, ...] = ()) -> bool:
    """False for plain data, and for lists and dicts with nothing else in them."""
    kind = kind_of(value)
    if kind not in STRUCTURES:
        return kind is not Kind.STATELESS
    if id(value) in outer:
        return False
    if len(outer) > 50:
        return True  # The walk has the limit on depth, and no recursion to overflow.
    members = members_of(value, kind)
    if STATELESS_TYPES.issuperset(map(type, members)):
        return False
    return any(may_hold_state(member, (*outer, id(value))) for member in members)


def search(
    root: Any, is_wanted: Callable[[Any], bool]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each wanted object once, with its path, and does not look inside it.

    The path is the shortest and then the first by name, so the order in which
    `root` was put together does not matter.
    """
    seen = {id(root): root}
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), root)])
    while queue:
        path, value = queue.popleft()
        if is_wanted(value):
            yield path, value
            continue
        for name, part in sorted(parts(value), key=lambda named: named[0]):
            if id(part) not in seen:
                seen[id(part)] = part
                queue.append(((*path, name), part))


def has_own_tensors(trackable: Any) -> bool:
    """Whether a trackable has state besides its parts, as a table does."""
    from ckptstructs.adapters.tensorflow import trackables

    return trackables.has_own_tensors(trackable)


def members_of(structure: Any, kind: Kind) -> Any:
    """The values of `items`, without the cost of naming them."""
    if kind is Kind.DICT:
        return structure.values()
    if kind is Kind.RECORD:
        return [member for _, member in items(structure, kind)]
    return structure


def items(structure: Any, kind: Kind) -> Parts:
    if kind is Kind.DICT:
        return [(key_name(key), member) for key, member in structure.items()]
    if kind is not Kind.RECORD:
        names = getattr(structure, "_fields", None) or map(str, range(len(structure)))
        return list(zip(names, structure, strict=True))
    if dataclasses.is_dataclass(structure):
        fields = dataclasses.fields(structure)
        return [(field.name, getattr(structure, field.name, None)) for field in fields]
    return list(vars(structure).items())


def key_name(key: Any) -> str:
    """The edge name for a key of a plain dict."""
    if isinstance(key, str):
        return str.__str__(key)
    # How an IntEnum prints depends on the version of Python.
    return key.name if isinstance(key, enum.Enum) else str(key)


def _tracked(trackable: Any) -> Parts:
    """TensorFlow's own edges, plus the attributes that it does not know how to track."""
    from ckptstructs.adapters.tensorflow import trackables

    attributes = vars(trackable)
    # A Keras 2 optimizer would cache its answer, and leave out slots made later.
    edges = trackables.dependencies(
        trackable, plain=kind_of(trackable) is Kind.OPTIMIZER
    )
    # Keras 2 also adds an edge under each weight's own name, which may be None.
    named = {name: edges[name] for name in edges if name in attributes}
    named |= {name: part for name, part in edges.items() if isinstance(name, str)}
    exempt = attributes.get(EXEMPT, ())
    is_of_keras = generation_of(trackable) is not None
    for name, value in attributes.items():
        if (
            type(value) in STATELESS_TYPES
            or name in exempt
            or name.startswith("_self_")
        ):
            continue
        is_private = is_of_keras and name[0] == "_"
        if not (is_private or isinstance(value, trackables.Trackable)) and (
            _is_beyond_tensorflow(value)
        ):
            named[name] = value
    return list(named.items())


def _is_beyond_tensorflow(value: Any) -> bool:
    """What TensorFlow can track, but has not, was exempted on purpose."""
    if type(value) in _WRAPPED_BY_TENSORFLOW:
        return False
    return generation_of(value) == 3 or kind_of(value) in (
        *STRUCTURES,
        Kind.TORCH_MODULE,
    )
