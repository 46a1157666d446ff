"""Which steps are worth keeping."""

import contextlib
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptstructs.errors import ArgumentError
from ckptstructs.training.folder import Record


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Takes a variable or a tensor too, such as `optimizer.iterations`."""
    number = np.asarray(value.numpy() if hasattr(value, "numpy") else value)[()]
    if not isinstance(number, numbers.Integral) or int(number) < least:
        raise ArgumentError(
            f"{name} must be a whole number from {least} up, not {value!r}."
        )
    return int(number)


class Ranking:
    def __init__(self, keep: int, monitor: str | None, mode: str | None) -> None:
        self.keep = whole_number("keep", keep, least=1)
        self.monitor = monitor
        if monitor is None and mode is not None:
            raise ArgumentError(
                "mode needs monitor, the name of the metric to rank by."
            )
        if monitor is not None and mode not in ("min", "max"):
            raise ArgumentError(
                f'monitor={monitor!r} needs mode="min" or mode="max", to say which '
                f"values are better, but mode is {mode!r}."
            )
        self._sign = -1 if mode == "max" else 1

    def numbers_in(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        """The metrics that are single numbers, which must include the monitored one."""
        found = {}
        for name, value in (metrics or {}).items():
            with contextlib.suppress(TypeError, ValueError):
                found[str(name)] = float(value)
        if (
            metrics is not None
            and self.monitor is not None
            and self.monitor not in found
        ):
            raise ArgumentError(
                f"monitor={self.monitor!r} is not among the metrics that are single "
                f"numbers: {', '.join(map(repr, found)) or 'there are none'}."
            )
        return found

    def best(self, records: dict[int, Record]) -> int | None:
        """The earliest of the best. A NaN is never the best."""
        ranked = [
            (self._sign * value, step)
            for step, record in records.items()
            if not math.isnan(value := record["metrics"].get(self.monitor, math.nan))
        ]
        return min(ranked)[1] if ranked else None

    def kept(self, records: dict[int, Record]) -> list[int]:
        best = self.best(records)
        return sorted(
            {*sorted(records)[-self.keep :], *([] if best is None else [best])}
        )
