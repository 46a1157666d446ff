"""Which steps are worth keeping."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from types import EllipsisType

from ckptstructs.errors import ArgumentError
from ckptstructs.formats.run_records import Ranking, Record, is_finite, ranking_of
from ckptstructs.runs.arguments import whole_number

DEFAULT_KEEP = 3
# `...` stands for what the folder remembers.
Keep = int | EllipsisType | None


@dataclasses.dataclass(frozen=True)
class Retention:
    keep: Keep
    keep_every: int | None
    ranking: Ranking | None

    @classmethod
    def checked(
        cls,
        keep: Keep,
        keep_best: int,
        keep_every: int | None,
        monitor: str | None,
        mode: str | None,
    ) -> "Retention":
        keep_best = whole_number("keep_best", keep_best, least=0)
        if monitor is None and (mode is not None or keep_best > 1):
            raise ArgumentError(
                f"{'mode' if mode else 'keep_best'} needs monitor, the name of the "
                "metric to rank by."
            )
        if monitor is not None and mode not in ("min", "max"):
            raise ArgumentError(
                f'monitor={monitor!r} needs mode="min" or mode="max", to say which '
                f"values are better, but mode is {mode!r}."
            )
        return cls(
            keep
            if keep is None or keep is ...
            else whole_number("keep", keep, least=1),
            None
            if keep_every is None
            else whole_number("keep_every", keep_every, least=1),
            None if monitor is None else Ranking(monitor, str(mode), keep_best),
        )

    def as_record(self) -> Record:
        """The options as a step records them, so that a later manager honours them too."""
        return {
            "keep": self.keep,
            "ranking": self.ranking,
            "keep_every": self.keep_every,
        }

    def kept(self, records: Mapping[int, Record]) -> set[int]:
        """The steps that must stay.

        `records` is oldest first. A step that is not finite pushes out no finite one.
        """
        if not isinstance(self.keep, int):
            return set(records)
        finite = [step for step, record in records.items() if is_finite(record)]
        milestones = [
            step
            for step in finite
            if (every := self.keep_every or records[step].get("keep_every"))
            and step % every == 0
        ]
        newest = [*finite[-self.keep :], *list(records)[-self.keep :]]
        return {*newest, *milestones, *self.best(records)}

    def best(self, records: Mapping[int, Record]) -> Iterator[int]:
        """The steps that stay for being the best.

        By this ranking and, among the steps that were saved under another, by that.
        """
        if self.ranking:
            yield from _best_of(self.ranking, records)
        others: dict[Ranking, dict[int, Record]] = {}
        usual = self.ranking and list(self.ranking)
        for step, record in records.items():
            if record.get("ranking", ...) == usual:
                continue
            for ranking in self._other_rankings(record):
                others.setdefault(ranking, {})[step] = record
        for ranking, ranked in others.items():
            yield from _best_of(ranking, ranked)

    def _other_rankings(self, record: Record) -> list[Ranking]:
        if "ranking" not in record and not self.ranking:
            # Version 1 did not say what it ranked by, so it may have been anything.
            return [
                Ranking(n, mode) for n in record["metrics"] for mode in ("min", "max")
            ]
        own = ranking_of(record)
        return [own] if own and own[:2] != (self.ranking or ())[:2] else []


def _best_of(ranking: Ranking, records: Mapping[int, Record]) -> set[int]:
    """The best steps, and the best of those whose metric is finite.

    An infinite metric may be a perfect score, but is more often a fault.
    """
    finite = {
        step: record
        for step, record in records.items()
        if math.isfinite(record["metrics"].get(ranking.monitor, math.nan))
    }
    return {*ranking.best(records), *ranking.best(finite)}
