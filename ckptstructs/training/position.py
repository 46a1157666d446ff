"""How far a `fit` has come."""

import dataclasses
from typing import Any

from ckptstructs.formats.run_records import Record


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
