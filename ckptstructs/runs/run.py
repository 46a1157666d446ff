"""Saving and restoring the steps of a run, in one process or in several."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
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
from ckptstructs.live.walk import Walk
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
        collective: bool | None,
    ) -> None:
        self.root, self.keeper, self.folder = root, keeper, keeper.folder
        self.skip, self._skip_frozen = lookup.as_selectors(skip), skip_frozen
        self._writer = Writer(self.folder.path)
        self.wait = self._writer.wait
        self._is_collective = collective is not False
        self._is_apart: bool | None = None  # Until the processes have first met.

    def _involved(self) -> Team | None:
        """The job, unless calls wait for nobody. An unbuilt model may not tell yet."""
        if self._is_apart:
            return None
        team = workers.together(
            self.root, collective=self._is_collective, by_strategy=True
        )
        self._is_collective |= team is not None
        return team

    def team(self) -> Team | None:
        """The job, if its processes save and restore this run together."""
        if self._is_apart is None and (team := self._involved()):
            with team.talk() as talk:
                self._is_apart = workers.are_apart(
                    talk, self.root, str(self.folder.path)
                )
        return self._involved()

    def in_lockstep(self) -> Team | None:
        """As `team`. But under `tf.distribute`, all stay at one step whatever their folders."""
        if (team := self.team()) or not self._is_apart:
            return team
        return workers.job() if workers.is_under_strategy(Walk(self.root)) else None

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """For what comes before a call's first meeting. The others raise there."""
        try:
            yield
        except BaseException:
            with workers.talk_of(self._involved()):
                raise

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
        with self.failing_together():
            self.wait()
        team, keeper = self.team(), self.keeper
        if job := workers.job():
            record = {**record, "job": [job.job, None if team else job.rank, job.size]}
        with workers.talk_of(team) as talk:
            if team:
                talk.meet(step, partial(_require_one_step, "save"))
            if talk.is_chief and not wait:
                keeper.in_the_way(step, self.folder.listing(), replace=replace)
            captured = capture(
                self.root if root is None else root,
                self.skip,
                skip_frozen=self._skip_frozen,
                is_of_a_run=True,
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
        with self.failing_together():
            self.wait()
            self._writer.wait_for_others()
        if not (team := self.team()):
            with workers.talk_of(self.in_lockstep()) as talk:
                own = self._choose(step, lambda file, record: load(file, record, ALONE))
                talk.meet(own, partial(_require_one_step, "restore"))
            return own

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


def _require_one_step(verb: str, steps: list[int | None]) -> None:
    if len(set(steps)) > 1:
        listed = errors.shortened(list(map(str, steps)))
        raise ArgumentError(f"The processes must {verb} the same step, not {listed}.")
