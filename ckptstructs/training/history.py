"""The logs of all of a run's epochs, as Keras's `History` keeps those of one `fit`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptstructs.formats.run_records import Record
from ckptstructs.live.leaves import as_numpy

History = dict[str, list[Any]]


def add_epoch(history: History, logs: Mapping[str, Any]) -> None:
    for name, value in logs.items():
        history.setdefault(str(name), []).append(_savable(value))


def _savable(value: Any) -> Any:
    """A callback may put anything in the logs, and that must not keep a step from being saved."""
    if isinstance(value, Mapping):
        return {str(key): _savable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_savable, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    array = np.asarray(value) if isinstance(value, np.generic) else as_numpy(value)
    if array is None or array.dtype.hasobject:
        return repr(value)
    return array.copy() if array.shape else array.item()


def of_older_steps(records: Mapping[int, Record], epochs: int) -> History:
    """Before version 3, a step had just its own metrics. An epoch whose step has gone is NaN."""
    history: History = {}
    for record in records.values():
        if 0 < (epoch := record.get("progress", {}).get("epoch", 0)) <= epochs:
            for name, value in record["metrics"].items():
                history.setdefault(name, [math.nan] * epochs)[epoch - 1] = value
    return history
