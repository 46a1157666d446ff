"""What each step of a run says of itself, and which steps are the best."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

# JSON. The format page lists its fields. Version 1 had just `metrics` and `progress`.
RECORD_KEY = "_CKPTSTRUCTS_RECORD"
Record = dict[str, Any]
# JSON too: what made the step. It is apart from the record, since it can be large.
SETTINGS_KEY = "_CKPTSTRUCTS_SETTINGS"
Settings = dict[str, Any]


def is_finite(record: Record) -> bool:
    return bool(record.get("finite", True))


class Ranking(NamedTuple):
    """The best `most` steps by the metric `monitor`, whose better end `mode` names."""

    monitor: str
    mode: str
    most: int = 1

    def best(self, records: Mapping[int, Record]) -> list[int]:
        """The best first, and of equals the earliest. None has a NaN, in weights or value."""
        sign = -1 if self.mode == "max" else 1
        ranked = sorted(
            (sign * value, step)
            for step, record in records.items()
            if is_finite(record)
            and not math.isnan(value := record["metrics"].get(self.monitor, math.nan))
        )
        return [step for _, step in ranked[: self.most]]


def ranking_of(record: Record) -> Ranking | None:
    """The one that was in force when the step was saved."""
    return Ranking(*record["ranking"]) if record.get("ranking") else None


def latest_ranking(records: Mapping[int, Record]) -> Ranking | None:
    return next(filter(None, map(ranking_of, reversed(list(records.values())))), None)
