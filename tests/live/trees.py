"""Random trees of every holder and leaf, and a plain model of what a load does with them."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import types
import uuid
from typing import NamedTuple

import numpy as np


class Phase(enum.Enum):
    WARM_UP, DECAY = 1, 2


class Augment(enum.Flag):
    FLIP, CROP, BLUR = 1, 2, 4


class Transition(NamedTuple):
    state: object
    reward: object


@dataclasses.dataclass
class Progress:
    epoch: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    epoch: object


@dataclasses.dataclass(slots=True)
class Slotted:
    epoch: object


class Window(list):
    pass


class Tagged(dict):
    pass


class Holder:
    def __init__(self, state=None):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def with_attribute(value, attribute):
    value.extra = attribute
    return value


def _moment(rng):
    zone = rng.choice([None, datetime.timezone(datetime.timedelta(hours=2), "two")])
    return datetime.datetime(2000 + rng.randrange(50), 2, 3, 4, tzinfo=zone, fold=1)


VALUES = [
    lambda rng: rng.random() < 0.5,
    lambda rng: rng.randrange(-(2 ** rng.choice([3, 63, 64, 20_000])), 9),
    lambda rng: rng.choice([rng.random(), float("nan"), float("-inf"), -0.0]),
    lambda rng: complex(rng.random(), -1),
    lambda rng: rng.choice(["", "é/", "a\0", "\ud83d\ude00", str(rng.random())]),
    lambda rng: rng.randbytes(rng.randrange(3)),
    lambda rng: bytearray(rng.randbytes(2)),
    lambda rng: rng.choice(list(Phase)),
    lambda rng: Augment(rng.randrange(8)),
    lambda rng: pathlib.Path(f"runs/{rng.random()}"),
    lambda rng: pathlib.PureWindowsPath(f"c:/{rng.random()}"),
    _moment,
    lambda rng: _moment(rng).date(),
    lambda rng: _moment(rng).timetz(),
    lambda rng: datetime.timedelta(microseconds=rng.randrange(-(10**15), 10**15)),
    lambda rng: decimal.Decimal(f"{rng.randrange(99)}.10"),
    lambda rng: fractions.Fraction(rng.randrange(99), 7),
    lambda rng: uuid.UUID(int=rng.getrandbits(128)),
    lambda rng: range(rng.randrange(9)),
    lambda rng: rng.choice([np.float32, np.float64, np.int8, np.str_])(
        rng.randrange(99)
    ),
    lambda rng: np.datetime64(rng.randrange(99), "D"),
    lambda rng: {rng.randrange(9), "a", (1, Phase.DECAY)},
    lambda rng: frozenset(rng.sample(range(9), 3)),
]
KEYS = [
    *("a", "b/c", "é", "", "x.ATTRIBUTES", 0, 7, -1.5, None, b"k", (1, "t")),
    *(Phase.DECAY, Augment(3), pathlib.PurePosixPath("p"), np.int64(11)),
]
DTYPES = [
    "float32",
    "float64",
    "int16",
    "bool",
    "complex64",
    ">f4",
    "U3",
    "M8[s]",
    "i1,f2",
]
DICTS = [
    dict,
    dict,
    collections.OrderedDict,
    collections.UserDict,
    lambda items: collections.defaultdict(list, items),
    lambda items: collections.Counter(dict(items)),
    lambda items: types.MappingProxyType(dict(items)),
    lambda items: with_attribute(Tagged(items), random.random()),
]
SEQUENCES = [
    list,
    list,
    tuple,
    collections.deque,
    collections.UserList,
    lambda items: collections.deque(items, maxlen=9),
    lambda items: with_attribute(Window(items), random.random()),
]
RECORDS = [
    Transition,
    lambda a, b: with_attribute(Progress(a), b),
    lambda a, b: Frozen(a),
    lambda a, b: Slotted(a),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    lambda a, b: argparse.Namespace(a=a, b=b),
]


def recipe(plan, convert, depth=3, with_objects=True):
    """Returns what makes trees of one form, each with the values of the generator given.

    `convert` makes an array of the framework under test from one of NumPy.
    """
    choice = plan.random() * (1 if depth else 0.45)
    if choice < 0.2:
        return plan.choice(VALUES)
    if choice < 0.4:
        shape = plan.choice([(), (2,), (2,), (2, 3), (0, 2)])
        dtype, make = plan.choice(
            [(plan.choice(DTYPES), np.array), ("float32", convert)]
        )
        order = plan.choice("CF")

        def array(rng):
            values = np.random.default_rng(rng.getrandbits(32)).integers(0, 99, shape)
            return make(np.array(np.asarray(values).astype(dtype), order=order))

        return array
    if choice < 0.42:
        return lambda rng: None
    if choice < 0.45:
        if not with_objects:
            return plan.choice(VALUES)
        inner = recipe(plan, convert, min(depth, 2), with_objects=False)
        return plan.choice(
            [lambda rng: Holder(inner(rng)), lambda rng: random.Random(rng.random())]
        )
    parts = [recipe(plan, convert, depth - 1, with_objects) for _ in range(4)]
    count = plan.randrange(4)
    if choice < 0.7:
        cls, keys = plan.choice(DICTS), plan.sample(KEYS, count)
        return lambda rng: cls([(key, parts[n](rng)) for n, key in enumerate(keys)])
    if choice < 0.88:
        cls, parts = plan.choice(SEQUENCES), plan.choice([parts, parts[:1] * 4])
        return lambda rng: cls([part(rng) for part in parts[:count]])
    cls = plan.choice(RECORDS)
    return lambda rng: cls(parts[0](rng), parts[1](rng))


_MAPPINGS = (dict, collections.UserDict, types.MappingProxyType)
_LISTS = (list, collections.UserList)
_SEQUENCES = (*_LISTS, tuple, collections.deque)


def is_array(value):
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def members(value):
    """By key, and None for a leaf."""
    if isinstance(value, Holder | random.Random | enum.Enum):
        return None
    extra = {".extra": value.extra} if hasattr(value, "extra") else {}
    if isinstance(value, _MAPPINGS):
        return {**value, **extra}
    if isinstance(value, _SEQUENCES):
        return {**dict(enumerate(value)), **extra}
    if dataclasses.is_dataclass(value):
        return {"epoch": value.epoch, **extra}
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    return vars(value) if is_namespace else None


def described(value):
    """Equal only for values of the same types, bit for bit."""
    if hasattr(value, "shape"):
        array = np.asarray(value)
        return type(value), array.dtype, array.shape, array.tobytes()
    if isinstance(value, Holder | random.Random):
        state = value.state if isinstance(value, Holder) else hash(value.getstate())
        return type(value), described(state)
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if (found := members(value)) is not None:
        settings = [
            getattr(value, name, None) for name in ("maxlen", "default_factory")
        ]
        return (
            type(value),
            settings,
            [(described(k), described(v)) for k, v in found.items()],
        )
    return type(value), hex(value) if type(value) is int else repr(value)


def places(value, way=()):
    """Yields each value with the holders and the keys that lead to it."""
    yield way, value
    for key, member in (members(value) or {}).items():
        yield from places(member, (*way, (value, key)))


def has_objects(value):
    return any(isinstance(v, Holder | random.Random) for _, v in places(value))


def arrays_in(value):
    """Those that count. In a list or a deque, scalars alone are a log's numbers."""
    if is_array(value):
        return [value]
    found = [a for member in (members(value) or {}).values() for a in arrays_in(member)]
    is_log = isinstance(value, (*_LISTS, collections.deque))
    return [] if is_log and not any(array.ndim for array in found) else found


def _outline(value):
    if is_array(value):
        return tuple(value.shape)
    found = {
        str(key): _outline(member) for key, member in (members(value) or {}).items()
    }
    return {key: outline for key, outline in found.items() if outline}


def _is_empty(value):
    return value is None or (
        isinstance(value, (*_MAPPINGS, *_SEQUENCES)) and not members(value)
    )


def _is_needed(value):
    """Whether there is more in it than placeholders, which a file need not have."""
    inside = members(value)
    is_whole = isinstance(value, collections.deque) or (
        isinstance(value, _LISTS) and not arrays_in(value)
    )
    if inside and not is_whole:
        return any(map(_is_needed, inside.values()))
    return not _is_empty(value)


def faults(root, file, is_root=True):
    """What the manual's table finds wrong with loading plain `file` into plain `root`."""
    if isinstance(root, collections.deque) or not (arrays_in(root) or is_root):
        return set()
    if is_array(root):
        return set() if root.shape == file.shape else {"mismatched"}
    ours, theirs = members(root), members(file)
    if isinstance(root, _SEQUENCES) and len(root) != len(file):
        is_buffer = isinstance(root, _LISTS) and all(
            isinstance(array, np.ndarray) or not array.ndim for array in arrays_in(root)
        )
        outlines = [_outline(item) for item in (*root, *file)]
        return (
            set()
            if is_buffer and outlines.count(outlines[0]) == len(outlines)
            else {"mismatched"}
        )
    found = {"missing" for key in ours if key not in theirs and _is_needed(ours[key])}
    found |= {"unused" for key in theirs if key not in ours and arrays_in(theirs[key])}
    for key in filter(theirs.__contains__, ours):
        found |= faults(ours[key], theirs[key], is_root=False)
    return found
