"""How far a `fit` has come, and the logs of all the epochs on the way."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptstructs.formats.run_records import Record
from ckptstructs.live.leaves import as_numpy


@dataclasses.dataclass
class Position:
    """Counts the batches that were really trained on.

    Attributes:
        epoch: The one in progress, or else the next.
        batch: How many of its batches are done.
        steps_before: How many batches the earlier epochs had.
        first_epoch: The one at which the data began. None until an epoch has.
    """

    epoch: int = 0
    batch: int = 0
    steps_before: int = 0
    first_epoch: int | None = None

    @classmethod
    def of_step(cls, step: int, record: Record) -> "Position":
        progress = record["progress"]  # Version 1 has only the epoch.
        batch = progress.get("batch", 0)
        return cls(
            progress["epoch"], batch, step - batch, progress.get("first_epoch", 0)
        )

    @property
    def step(self) -> int:
        return self.steps_before + self.batch

    def as_progress(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batch": self.batch,
            "first_epoch": self.first_epoch,
        }

    def move_to(self, epoch: int) -> None:
        if self.first_epoch is None:
            self.first_epoch = epoch
        if epoch != self.epoch:
            self.epoch, self.batch, self.steps_before = epoch, 0, self.step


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
