"""The settings that an object was made with, as JSON that is the same in every process.

They are read from the attributes that are named like its constructor's parameters. A Keras
config would serve less well: it has made-up names, file paths and whole pickled modules, and
many classes have none. A false alarm ends a job, so whatever may differ between two starts of
one script is left out: paths, addresses, and the insides of objects that we do not know.
"""

import contextlib
import dis
import enum
import functools
import inspect
import json
import math
import numbers
import re
import sys
import time
import types
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ckptstructs.adapters.imported import FRAMEWORKS, is_instance, is_tensorflows
from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_container,
    is_layer,
    is_variable,
)
from ckptstructs.adapters.keras.layers import keras_classes
from ckptstructs.live.leaves import as_numpy, is_dense_array

# Made up, or else saved and loaded: the state of a seed, and what `adapt` learns.
_NO_SETTINGS = frozenset(
    {
        *("self", "name", "seed", "optimizer", "last_epoch", "verbose", "weights"),
        *("vocabulary", "vocabulary_size", "idf_weights", "bin_boundaries"),
        *("mean", "variance", "params", "state"),
    }
)
_CONFIG_CLASSES = {
    *("Loss", "LearningRateSchedule", "Regularizer", "Constraint", "Initializer"),
    *("BaseOptimizer", "DTypePolicy", "Policy"),
}
_PATH_OR_ADDRESS = re.compile(r"[/\\]\w|0x[0-9a-fA-F]{6}")
_DEEPEST, _LONGEST_SHOWN = 8, 32
_SECONDS_IN_A_MONTH = 3e6
_ABSENT: Any = object()
# Bytecode is compared only under one version of Python.
CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"


def of_object(
    owner: Any, own: Mapping[str, Any] | None = None, depth: int = 0
) -> dict[str, Any]:
    """An object's class and settings. `own` has values to take in place of its attributes."""
    cls = type(owner)
    is_stock = cls.__module__.startswith(FRAMEWORKS)
    given = {name: _attribute(owner, name, own or {}) for name in _parameters(cls)}
    lacking = {name for name, value in given.items() if value is _ABSENT}
    if lacking or not is_stock:
        given |= {
            name: value
            for name, value in _config_of(owner).items()
            if (name in lacking or not (is_stock or name in given))
            and name not in _NO_SETTINGS
            and _is_simple(value)
        }
    is_initializer = "Initializer" in keras_classes(cls)
    settings = {
        name: plain(value, depth + 1)
        for name, value in given.items()
        if value is not _ABSENT
        # A user's dict may hold all of a script's options, with its epochs and its start.
        and (is_stock or not isinstance(value, Mapping))
        # The load replaces first values, which are often drawn with no seed.
        and (not is_initializer or np.isscalar(value))
    }
    return {**settings, "class": cls.__name__}


def _find_parameters(cls: type) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for base in cls.__mro__[:-1]:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            for name, one in inspect.signature(
                vars(base)["__init__"]
            ).parameters.items():
                if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
                    found[name] = None
    return tuple(name for name in found if name not in _NO_SETTINGS)


_parameters: Callable[[type], tuple[str, ...]] = functools.lru_cache(maxsize=1024)(
    _find_parameters
)


def _attribute(owner: Any, name: str, own: Mapping[str, Any]) -> Any:
    held = getattr(owner, "__dict__", {})
    for where, key in ((own, name), (held, name), (held, f"_{name}")):
        if key in where:
            return where[key]
    try:
        value = getattr(owner, name)
    except Exception:  # A property can raise anything.
        return _ABSENT
    return _ABSENT if getattr(value, "__self__", None) is owner else value


def _config_of(owner: Any) -> Mapping[str, Any]:
    # Keras 3 imports TensorFlow to write a config. These two would add nothing for that.
    if is_container(owner):
        return {}
    method = getattr(getattr(owner, "get_config", None), "__qualname__", None)
    if method == "Layer.get_config" and generation_of(owner) == 3:
        return getattr(vars(owner).get("_auto_config"), "config", {})
    # The user's own method can raise anything, and Keras warns of a lambda.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return dict(owner.get_config())
    return {}


def _is_simple(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(item is None or np.isscalar(item) for item in items)


def plain(value: Any, depth: int = 0) -> Any:
    """A value as JSON. Of an object that is not known, only the name of its class."""
    inner = functools.partial(plain, depth=depth + 1)
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | np.bool_):
        return None if value is None else bool(value)
    if isinstance(value, numbers.Real):
        return _number(value)
    if isinstance(value, str):
        return "a path" if _PATH_OR_ADDRESS.search(value) else str(value)
    if depth > _DEEPEST or is_layer(value) or is_variable(value):
        return "an object"
    if is_dense_array(value) or is_tensorflows(value, "Tensor"):
        return _of_array(value, depth)
    if isinstance(value, slice):
        return inner([value.start, value.stop, value.step])
    if isinstance(value, Mapping):
        return _short(sorted(([inner(k), inner(v)] for k, v in value.items()), key=str))
    if isinstance(value, Set):
        return _short(sorted(map(inner, value), key=str))
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return _short(list(map(inner, value)))
    return _of_callable_or_other(value, depth)


def _of_array(array: Any, depth: int) -> Any:
    """A large one is more likely weights or data than a setting."""
    with contextlib.suppress(Exception):  # It may be symbolic, or on the meta device.
        if math.prod(array.shape) > _LONGEST_SHOWN:
            return f"an array of {[*array.shape]}"
        values = np.asarray(array if (found := as_numpy(array)) is None else found)
        return plain(list(values) if values.shape else values[()], depth + 1)
    return "an array"


def _of_callable_or_other(value: Any, depth: int) -> Any:
    if isinstance(value, functools.partial):
        keywords = {k: v for k, v in value.keywords.items() if k not in _NO_SETTINGS}
        return plain([value.func, *value.args, keywords], depth + 1)
    if isinstance(value, types.FunctionType | types.MethodType):
        return _of_function(inspect.unwrap(getattr(value, "__func__", value)), depth)
    if not _CONFIG_CLASSES.isdisjoint(keras_classes(type(value))) or is_instance(
        value, "torch.optim", "lr_scheduler.LRScheduler"
    ):
        return of_object(value, depth=depth)
    is_named = isinstance(value, type | types.BuiltinFunctionType)
    return (value if is_named else type(value)).__name__


def _number(value: Any) -> int | float | str:
    if isinstance(value, numbers.Integral):
        return int(value)
    # The shortest text of a float32 is the number that the user wrote.
    number = float(str(value) if isinstance(value, np.floating) else value)
    return number if math.isfinite(number) else str(number)


def _short(items: list[Any]) -> Any:
    if len(items) <= _LONGEST_SHOWN:
        return items
    return f"{len(items)} items with the digest {digest(items)}"


def digest(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value).encode()):08x}"


def _of_function(function: Any, depth: int) -> Any:
    """A library's function is known by its name, and the user's also by what it does."""
    name, code = getattr(function, "__name__", ""), getattr(function, "__code__", None)
    if code is None or (function.__module__ or "").startswith((*FRAMEWORKS, "jax.")):
        return name
    found = {"function": name}
    if "-packages" not in code.co_filename:  # An upgrade is not another run.
        found[CODE] = digest(list(_steps(code)))
    for key, value in _bound_values(function):
        is_function = isinstance(value, types.FunctionType) and key in code.co_freevars
        if key not in _NO_SETTINGS and (is_function or is_steady_number(value)):
            found.setdefault(key, plain(value, depth + 1))
    return found


def is_steady_number(value: Any) -> bool:
    """Whether it is a number, and not the time at which the script began."""
    is_time = (
        isinstance(value, float) and abs(value - time.time()) < _SECONDS_IN_A_MONTH
    )
    return isinstance(value, numbers.Real) and not is_time


def _bound_values(function: Any) -> Iterator[tuple[str, Any]]:
    """A function's defaults, and what it reads from its closure or, if the user's, its module."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    yield from zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if "-packages" not in code.co_filename:
        steps = dis.get_instructions(code)
        names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        yield from ((name, function.__globals__.get(name)) for name in names)
    for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield key, cell.cell_contents


def _steps(code: types.CodeType) -> Iterator[Any]:
    """A function's instructions, with no line numbers, docstring or names of local variables."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            yield from _steps(step.argval)
        elif step.opcode in dis.hasconst or step.opcode in dis.hasname:
            yield step.opname, plain(step.argval)
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            is_jump = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
            yield step.opname, None if is_jump else step.arg
