"""Saving and restoring the steps of a run, in one process or in several."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

from ckptstructs import errors
from ckptstructs.adapters import workers
from ckptstructs.checkpoint.save import capture
from ckptstructs.distributed.teams import ALONE, Talk, Team
from ckptstructs.errors import ArgumentError, CorruptCheckpointError, ReplacedError
from ckptstructs.formats.opening import retried
from ckptstructs.formats.run_folder import record_in, step_of
from ckptstructs.formats.run_records import Record
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.runs import choosing
from ckptstructs.runs.background import Writer
from ckptstructs.runs.keeper import Keeper

# Loads an open step, as one process of a talk.
Load = Callable[[WeightsFile, Record, Talk], object]


class Run:
    """What the manager and the callback share."""

    def __init__(
        self,
        root: Any,
        keeper: Keeper,
        skip: Selector | Iterable[Selector],
        skip_frozen: bool,
        collective: bool,
    ) -> None:
        self.root, self.keeper, self.folder = root, keeper, keeper.folder
        self.skip, self._skip_frozen = lookup.as_selectors(skip), skip_frozen
        self._writer = Writer(self.folder.path)
        self.wait = self._writer.wait
        self._collective = collective

    def team(self) -> Team | None:
        """The job, if calls are collective. An unbuilt model may not tell yet."""
        team = workers.together(
            self.root, collective=self._collective, by_strategy=True
        )
        self._collective |= team is not None
        return team

    def records(self) -> dict[int, Record]:
        """The steps that are not known to be damaged, oldest first."""
        passed_over = self.keeper.passed_over
        return {
            step: record
            for step, record in self.folder.records().items()
            if record and not (step in passed_over and record.get("finite", True))
        }

    def save(
        self,
        step: int,
        record: Record,
        *,
        root: Any = None,
        replace: bool = False,
        wait: bool = True,
    ) -> None:
        """Saves a step. `root` is what to save, if that is more than the run's own."""
        self.wait()
        team, keeper = self.team(), self.keeper
        if job := workers.job():
            record = {**record, "job": [job.job, None if team else job.rank, job.size]}
        with workers.talk_of(team) as talk:
            if team:
                talk.meet(step, _require_one_step)
            if talk.is_chief and not wait:
                keeper.in_the_way(step, record, self.folder.listing(), replace=replace)
            captured = capture(
                self.root if root is None else root,
                self.skip,
                place=self.folder.path,
                skip_frozen=self._skip_frozen,
                list_floats=True,
                talk=talk,
            )
            if not wait:
                self._writer.copy(captured)

        def write() -> None:
            with talk:
                keeper.write(step, captured, record, talk, replace=replace)

        if wait:
            write()
        else:
            self._writer.start(write)

    def restore(self, step: int | None, load: Load) -> int | None:
        self.wait()
        self._writer.wait_for_others()
        if not (team := self.team()):
            return self._choose(step, lambda file, record: load(file, record, ALONE))

        # The chief chooses, and each step that it tries has a talk of its own.
        def lead(file: WeightsFile, record: Record) -> None:
            choice.tell([False, step_of(file.name)])
            with team.talk() as talk:
                load(file, record, talk)

        with team.talk() as choice:
            if choice.is_chief:
                chosen = self._choose(step, lead, is_alone=False)
                choice.tell([True, chosen])
                return chosen
            while True:
                is_final, chosen = choice.tell(None)
                if is_final or chosen is None:
                    return cast(int | None, chosen)
                with (
                    contextlib.suppress(CorruptCheckpointError, ReplacedError),
                    team.talk() as talk,
                    self.folder.opened(chosen) as file,
                ):
                    load(file, record_in(file) or {}, talk)

    def _choose(
        self, step: int | None, use: choosing.Use, *, is_alone: bool = True
    ) -> int | None:
        passed_over = self.keeper.passed_over
        if step is None:
            return choosing.use_newest(
                self.folder, use, passed_over, checks_first=is_alone
            )
        try:
            return retried(partial(choosing.use_step, self.folder, step, use))
        except CorruptCheckpointError:
            passed_over.add(step)
            raise

    def set_aside_after(self, step: int) -> None:
        with workers.talk_of(self.team()) as talk:
            talk.meet(decide=lambda _: self.keeper.rewind(step))


def _require_one_step(steps: list[int]) -> None:
    if len(set(steps)) > 1:
        listed = errors.shortened(list(map(str, steps)))
        raise ArgumentError(f"The processes must save the same step, not {listed}.")
