"""Steps, counts, metrics and configs as users give them."""

import argparse
import dataclasses
import enum
import json
import numbers
import os
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from ckptstructs import errors
from ckptstructs.errors import ArgumentError


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Takes a variable or a tensor too, such as `optimizer.iterations`."""
    number = np.asarray(value.numpy() if hasattr(value, "numpy") else value)[()]
    if not isinstance(number, numbers.Integral) or int(number) < least:
        raise ArgumentError(
            f"{name} must be a whole number from {least} up, not {value!r}."
        )
    return int(number)


def single_numbers(metrics: Mapping[str, Any], told: set[str]) -> dict[str, float]:
    """Warns of the other metrics, unless they are in `told`, which it adds them to."""
    found, others = {}, []
    for name, value in metrics.items():
        try:
            # NumPy 2 refuses an array of one element, and torch warns of a gradient.
            found[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            if str(name) not in told:
                others.append(str(name))
    if others:
        told.update(others)
        errors.warn(
            f"Only single numbers are recorded with a step, and so not the metrics "
            f"{errors.shortened(list(map(repr, others)))}."
        )
    return found


def require_monitor(monitor: str, found: Mapping[str, float]) -> None:
    if monitor not in found:
        raise ArgumentError(
            f"monitor={monitor!r} is not among the metrics that are single numbers: "
            f"{', '.join(map(repr, found)) or 'there are none'}."
        )


def as_json(config: Any) -> Any:
    """A copy of a run's config, as it will be read back."""
    try:
        return json.loads(json.dumps(config, default=_like_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"config must be something that JSON can hold: {error}."
        ) from None


def _like_json(value: Any) -> Any:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    for kind, convert in _CONVERSIONS:
        if isinstance(value, kind):
            return convert(value)
    raise TypeError(f"it has a {type(value).__name__}")


_CONVERSIONS: list[tuple[Any, Any]] = [
    (enum.Enum, lambda member: member.name),
    (os.PathLike, os.fspath),
    (np.ndarray | np.generic, lambda array: array.tolist()),
    (Mapping, dict),
    (Set, lambda items: sorted(items, key=str)),
    (Sequence, list),
]
