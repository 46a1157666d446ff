"""Saving and restoring the steps of a run, in one process or in several."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from ckptstructs import errors
from ckptstructs.adapters import workers
from ckptstructs.checkpoint.frozen_weights import Base
from ckptstructs.checkpoint.save import RunHooks, capture
from ckptstructs.distributed.teams import Rendezvous, Team
from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    WriteError,
)
from ckptstructs.formats.run_choice import Choice, Step
from ckptstructs.formats.run_folder import Folder, has_index
from ckptstructs.formats.run_records import Record
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.live.walk import Walk
from ckptstructs.runs.background import Writer
from ckptstructs.runs.identity import Identity, refuse_foreign
from ckptstructs.runs.step_writer import StepWriter
from ckptstructs.storage import locations
from ckptstructs.storage.store import cause_of, is_on_the_web

# Loads an open step, as one process of a rendezvous. The last two are those of `identity.Load`.
Load = Callable[[WeightsFile, Record, Rendezvous, Sequence[Selector], bool], object]


def folder_of_a_run(directory: locations.PathLike) -> Folder:
    path = locations.resolve(directory).absolute()
    if is_on_the_web(path):  # It would look empty, and the run start over.
        raise ArgumentError(
            f"{path} cannot be listed, as a run's folder must be. load_weights can read "
            "its steps."
        )
    return Folder(path)


class Run:
    """What the manager and the callback share.

    Attributes:
        has_folder: Whether the folder is known to be this run's, or has been made so.
    """

    def __init__(
        self,
        root: Any,
        step_writer: StepWriter,
        identity: Identity,
        skip: Selector | Iterable[Selector],
        skip_frozen: bool,
        collective: bool | None,
    ) -> None:
        self.root, self.step_writer, self.folder = root, step_writer, step_writer.folder
        self.identity, self.has_folder = identity, False
        self.skip, self.skip_frozen = lookup.as_selectors(skip), skip_frozen
        self._base, self._has_saved = Base(), False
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
            with team.rendezvous() as rendezvous:
                self._is_apart = workers.are_apart(
                    rendezvous, self.root, str(self.folder.path)
                )
        return self._involved()

    def in_lockstep(self) -> Team | None:
        """The team that stays at one step. Under `tf.distribute`, it does so in any folders."""
        if (team := self.team()) or not self._is_apart:
            return team
        return workers.job() if workers.is_under_strategy(Walk(self.root)) else None

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Wraps what comes before a call's first meeting, so that a failure reaches the others."""
        try:
            yield
        except BaseException:
            with workers.rendezvous_of(self._involved()):
                raise

    def records(self) -> dict[int, Record]:
        """The steps that are not known to be damaged, oldest first."""
        if self.identity.resume == "never" and not self.has_folder:
            return {}
        passed_over = self.step_writer.passed_over
        return {
            step: record
            for step, record in self.folder.records().items()
            if record and not (step in passed_over and record.get("finite", True))
        }

    def look_at(self, live: Walk, *, only_new: bool = False) -> None:
        """Notes how the root stands before training."""
        is_at_start = only_new or not self.has_folder
        if not self.has_folder:
            self.identity.made_with.clear()
        self.identity.look_at(live)
        if self.skip_frozen and is_at_start and not self._has_saved:
            self._base.note_start(live, only_new=only_new)

    def go_on(self) -> None:
        """Takes the folder as it is, since this very root has saved its newest step."""
        self.identity.inherit_config(self.folder)
        self.has_folder = True

    def wait_for_all(self) -> None:
        """Waits for this run's save, and for the folder's other writers in this process."""
        self.wait()
        self._writer.wait_for_others()

    def _take_folder(self, skip: Sequence[Selector]) -> bool:
        """The chief's work before a restore. Returns whether it set another run aside."""
        if self.identity.resume == "never" and not self.has_folder:
            return self.step_writer.start_afresh()
        self.identity.check(self.folder, skip)
        return False

    def _take_folder_to_save(self) -> bool:
        is_afresh = self._take_folder(self.skip)
        if self.folder.has_foreign_state() and not self.folder.listing():
            refuse_foreign(self.folder)
            raise CheckpointError(
                f"A save would replace {self.folder.path / 'checkpoint'}, which is not this "
                "run's. Give the run a folder of its own."
            )
        return is_afresh

    def _follow_newest_step(self) -> None:
        """Takes the base from the newest step. If none can be read, nothing is left out."""
        for step in reversed(listing := self.folder.listing()):
            with (
                contextlib.suppress(FileNotFoundError, CorruptCheckpointError),
                self.folder.opened(step) as file,
            ):
                return self._base.follow(file)
        return (
            self._base.follow(None) if any(map(has_index, listing.values())) else None
        )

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
            (self.wait if self.has_folder else self.wait_for_all)()
        team, step_writer, is_afresh = self.team(), self.step_writer, False
        if job := workers.job():
            record = {**record, "job": [job.job, None if team else job.rank, job.size]}
        with workers.rendezvous_of(team) as rendezvous:
            if team:
                metrics = rendezvous.meet(
                    [step, record["metrics"]], _metrics_of_one_step
                )
                record = {**record, "metrics": metrics}
            if not self.has_folder:
                is_afresh = rendezvous.meet(
                    decide=lambda _: self._take_folder_to_save()
                )
                self.has_folder = True
            if rendezvous.is_chief and not wait:
                step_writer.in_the_way(step, self.folder.listing(), replace=replace)
            if self.skip_frozen and not self._has_saved:
                self._follow_newest_step()
            captured = capture(
                self.root if root is None else root,
                self.skip,
                skip_frozen=self.skip_frozen,
                run=RunHooks(self._base, self.identity.to_record),
                rendezvous=rendezvous,
            )
            self._has_saved = True
            if not wait:
                self._writer.copy(captured)

        def write() -> None:
            try:
                with rendezvous:
                    step_writer.write(
                        step, captured, record, rendezvous, replace=replace
                    )
            except WriteError as error:
                if not is_afresh:
                    raise
                message = (
                    f"{cause_of(error)}. The earlier run has been moved to set-aside."
                )
                raise WriteError(error.errno, message) from error

        if wait:
            write()
        else:
            self._writer.start(write)

    def restore(
        self,
        step: Step,
        load: Load,
        skip: Sequence[Selector] = (),
        *,
        is_to_resume: bool = True,
    ) -> int | None:
        """Loads a step, and returns its number. `skip` adds to what the run leaves out."""
        with self.failing_together():
            self.wait_for_all()
        skip, step_writer = [*self.skip, *skip], self.step_writer
        ranking = step_writer.retention.ranking
        choice = Choice(
            self.folder, step, ranking, step_writer.passed_over, is_to_resume
        )

        def use(file: WeightsFile, record: Record, rendezvous: Rendezvous) -> None:
            self.identity.load(
                file, rendezvous, skip, partial(load, file, record, rendezvous)
            )

        team = self.team()
        with workers.rendezvous_of(None if team else self.in_lockstep()) as lockstep:
            chosen = choice.use(use, team, partial(self._take_folder, skip))
            lockstep.meet(chosen, partial(_require_one_step, "restore"))
        if chosen is None:
            with workers.rendezvous_of(team) as rendezvous:
                rendezvous.meet(decide=lambda _: self._refuse_foreign())
        self.has_folder = True
        return chosen

    def _refuse_foreign(self) -> None:
        if not self.folder.records():  # A trainer may just have saved its first step.
            refuse_foreign(self.folder)

    def set_aside_after(self, step: int) -> None:
        with workers.rendezvous_of(self.team()) as rendezvous:
            rendezvous.meet(decide=lambda _: self.step_writer.rewind(step))


def _metrics_of_one_step(everyones: list[Any]) -> dict[str, float]:
    """The chief's metrics, each as the mean of the processes' values if those are finite."""
    _require_one_step("save", [step for step, _ in everyones])
    found = dict(everyones[0][1])
    for name in found:
        values = [metrics[name] for _, metrics in everyones if name in metrics]
        if len(set(values)) > 1 and all(map(math.isfinite, values)):
            found[name] = statistics.fmean(values)
    return found


def _require_one_step(verb: str, steps: list[int | None]) -> None:
    if len(set(steps)) > 1:
        listed = errors.shortened(list(map(str, steps)))
        raise ArgumentError(f"The processes must {verb} the same step, not {listed}.")
