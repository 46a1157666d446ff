"""Brings a `fit` back to where a step of its folder left it."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ckptstructs import errors
from ckptstructs.adapters import generators, workers
from ckptstructs.adapters.keras import callback_states, fitting, running_values
from ckptstructs.adapters.keras.fit_loop import Loop
from ckptstructs.checkpoint.load import load_from
from ckptstructs.checkpoint.options import LoadOptions
from ckptstructs.distributed.teams import Rendezvous
from ckptstructs.errors import CheckpointError, MismatchError
from ckptstructs.formats.run_folder import settings_in
from ckptstructs.formats.run_records import Record
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.lookup import Selector
from ckptstructs.live.states import ObjectState
from ckptstructs.live.walk import FIT, USERS_STATE, FitRoot
from ckptstructs.runs.run import Run
from ckptstructs.training.position import Position

# What a file holds beside the model. A step at an epoch's end has just the first four.
Moment = dict[str, Any]
_PARTS = (
    "callbacks",
    "csv_logs",
    "history",
    "random",
    "random_at_epoch_start",
    "metrics",
    "logs",
    "validating",
)
_NOT_OF_THE_CALLBACK = ("grow", "subtree", "rename", "allow_unused")


def with_moment(model: Any, moment: Moment, state: Any) -> FitRoot:
    """The root that saves `moment` and `state` beside the model, or loads them."""
    parts: dict[str, Any] = {
        name: ObjectState(partial(moment.get, name), partial(moment.__setitem__, name))
        for name in moment
    }
    return FitRoot(model, parts, state)


@dataclasses.dataclass
class Resumption:
    """Loads a step, and then winds the data forward.

    Reading the data again draws from generators, and may change the user's state. So both
    are put back after it, and until then the user's state is only checked.
    """

    run: Run
    loop: Loop
    state: Any
    allow_missing: bool
    moment: Moment = dataclasses.field(default_factory=dict)
    position: Position = dataclasses.field(default_factory=Position)
    build_config: Any = None
    batches: int | None = None  # How many an epoch had.
    fit: int = 0  # How many fits of the run came before the one that saved the step.
    # False if the step has only the generators of another process.
    is_own: bool = True

    def load_newest(self, *, is_built: bool) -> bool:
        """Returns whether there was a step."""
        records = []

        def load(file: WeightsFile, record: Record, *others: Any) -> None:
            if "progress" not in record:
                raise CheckpointError(
                    f"{self.run.folder.path} was written by a CheckpointManager, and does "
                    "not say which epoch to resume at. Give this callback its own folder."
                )
            records.append(record)
            self.build_config = record["progress"]["build_config"]
            if not is_built and self.build_config is not None:
                fitting.rebuild(self.run.root, self.build_config)
            self.fit = (settings_in(file) or {}).get("fit", 0)
            self._load(file, record, *others, held_back=f"{FIT}/{USERS_STATE}")

        step = self.run.restore(None, load)
        if step is not None:
            self.position = Position.of_step(step, records[-1])
            self.batches = records[-1]["progress"].get("batches")
            self._note_whose(records[-1])
        return step is not None

    def _note_whose(self, record: Record) -> None:
        job, (_, rank, size) = workers.job(), record.get("job") or (None, 0, 1)
        self.is_own = not job or (size == job.size and rank in (None, job.rank))
        if job and rank not in (None, job.rank) and self.state is not None:
            errors.warn(
                f"This step was saved by process {rank} alone, so process {job.rank} gets "
                "that one's state. For each to get its own, leave out collective=False."
            )

    def _load(
        self,
        file: WeightsFile,
        record: Record,
        rendezvous: Rendezvous,
        skip: Sequence[Selector],
        may_separate: bool,
        *,
        held_back: str | None = None,
    ) -> None:
        self.moment.update(dict.fromkeys(_PARTS))
        try:
            load_from(
                file,
                with_moment(self.run.root, self.moment, self.state),
                LoadOptions.of(skip=skip, allow_missing=self.allow_missing),
                may_separate=may_separate,
                held_back=held_back,
                unavailable=_NOT_OF_THE_CALLBACK,
                rendezvous=rendezvous,
            )
        except MismatchError as error:
            advice = (
                "To train a changed model, load it with load_weights first, and give "
                "TrainingCheckpoint a new folder."
            )
            raise MismatchError(f"{error}\n{advice}", error.report) from None

    def load_users_state(self) -> None:
        if self.state is not None:
            self.run.restore(self.position.step, self._load)

    def restore_callbacks(self, callbacks: Sequence[Any]) -> None:
        states = self.moment.get("callbacks") or {}
        if changed := {change.keys[0] for change in self.run.identity.changes}:
            has_new_scores = not changed.isdisjoint(("loss", "loss_weights", "data"))
            states = callback_states.for_new_settings(
                states, has_new_scores=has_new_scores
            )
        callback_states.write(callbacks, states)

    def wind_to_the_end(self) -> None:
        """Moves the loop past its last epoch, since the script may go on to another `fit`."""
        first = self.position.first_epoch or 0
        if self.loop.leaves_data_changed:
            self.loop.pass_epochs(first, self.position.epoch - first)
        self.load_users_state()
        self._set_generators("random")

    def wind_forward(self, poll: Callable[[], object]) -> None:
        """Passes the finished epochs now, and the first batches of the next as it starts."""
        loop, position = self.loop, self.position
        first = position.first_epoch or 0
        if not loop.can_skip:
            if position.batch:
                errors.warn(
                    f"This fit's loop cannot start at a batch, so epoch {position.epoch} "
                    f"starts again, and its first {position.batch} batches count twice."
                )
            position.batch, position.steps_before = 0, position.step
        else:
            loop.pass_epochs(first, position.epoch - first)
        # An iterator in the user's state must not be read past its end.
        if not (position.batch and loop.reads_on):
            self.load_users_state()
        self._set_generators("random_at_epoch_start" if position.batch else "random")
        if position.batch:
            # Callbacks will begin the epoch a second time, and may set a rate by it.
            undo = running_values.keep_settings(self.run.root)
            then = partial(self._enter_epoch, undo)
            loop.pass_batches(position.batch, self.moment.get("logs") or {}, poll, then)

    def _enter_epoch(self, undo: Callable[[], object]) -> None:
        undo()
        values = self.moment.get("metrics")
        if values and not running_values.set_metrics(
            self.run.root, values, self.loop.build_metrics
        ):
            errors.warn(
                "The model's metrics are not those that were saved, so the logs of epoch "
                f"{self.position.epoch} cover only the batches that remain."
            )
        self.load_users_state()
        self._set_generators("random")

    def enter_validation(self) -> None:
        """The step may be from after the data's own end of the epoch, which has run again."""
        if self.moment.pop("validating", None):
            self.load_users_state()
            self.moment.pop("validating", None)
            self._set_generators("random")

    def _set_generators(self, name: str) -> None:
        # Processes must not all draw the same numbers.
        if self.moment.get(name) and self.is_own:
            generators.set_global_states(self.moment[name])
