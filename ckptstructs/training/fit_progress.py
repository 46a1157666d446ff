"""One `fit` under a `TrainingCheckpoint`: when it saves, and what."""

import dataclasses
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptstructs import errors
from ckptstructs.adapters import generators
from ckptstructs.adapters.keras import (
    callback_states,
    fit_loop,
    fitting,
    running_values,
)
from ckptstructs.errors import CheckpointError
from ckptstructs.matching.explain import HOW_TO_BUILD
from ckptstructs.runs.arguments import require_monitor, single_numbers
from ckptstructs.runs.run import Run
from ckptstructs.training.position import Position
from ckptstructs.training.resuming import Moment, Resumption, with_moment
from ckptstructs.training.signals import HeldSignals
from ckptstructs.training.triggers import Triggers

# The folder, the position and the moment at which each model's last `fit` here ended.
_ENDED_AT: weakref.WeakKeyDictionary[Any, tuple[Path, Position, Moment]] = (
    weakref.WeakKeyDictionary()
)


@dataclasses.dataclass(frozen=True)
class Schedule:
    every_steps: int | None
    every_epochs: int | None
    every_seconds: float | None
    background: bool


class FitProgress:
    """Make it inside `on_train_begin`. Its methods follow the hooks of a callback."""

    def __init__(
        self, run: Run, schedule: Schedule, state: Any, params: Any, allow_missing: bool
    ) -> None:
        self._run, self._model, self._schedule = run, run.root, schedule
        self._state, self._params = state, params
        self.loop = fit_loop.of_caller(self._model)
        self._resumption = Resumption(run, self.loop, state, allow_missing)
        self._position = Position()
        self._triggers: Triggers | None = None
        self._unrecorded: set[str] = set()
        # Set until an unbuilt model is built.
        self._weights_at_start: int | None = None
        self._saved: Moment = {}
        self._is_due = self._has_begun = False
        self._metrics: dict[str, float] = {}
        self._random_at_epoch_start: dict[str, Any] = {}
        self._iterations = 0  # The optimizer's count at the start of the epoch.
        self._reset_for_epoch()

    def _reset_for_epoch(self) -> None:
        self._logs: Any = None
        self._at_validation: tuple[Moment, Callable[[], object]] | None = None
        self._is_cut = self._is_epoch_saved = False

    @property
    def callbacks(self) -> list[Any]:
        return self.loop.callback_list.callbacks if self.loop.callback_list else []

    def begin(self) -> None:
        weights = (
            None
            if fitting.is_built(self._model)
            else fitting.count_weights(self._model)
        )
        resumption = self._resumption
        if self._goes_on() or resumption.load_newest(is_built=weights is None):
            self._position, self._saved = resumption.position, resumption.moment
            resumption.restore_callbacks()
            self._start_at_position()
        else:
            self._weights_at_start = weights
        team, seconds = self._run.in_lockstep(), self._schedule.every_seconds
        self._triggers = Triggers(HeldSignals(self.loop.frame_test()), team, seconds)

    def _goes_on(self) -> bool:
        """Whether the model has come out of the `fit` that saved the newest step.

        It may have been changed since, with a lower rate for one. A load would undo that.
        """
        ended = _ENDED_AT.pop(self._model, None)
        if not ended or ended[0] != self._run.folder.path:
            return False
        records = self._run.records()
        step = max(records, default=None)
        if step != ended[1].step or not records[step].get("finite", True):
            return False
        self._resumption.position, self._resumption.moment = ended[1:]
        self._resumption.build_config = records[step]["progress"]["build_config"]
        return True

    def _start_at_position(self) -> None:
        epoch, epochs = self._position.epoch, self._params.get("epochs")
        where = f"The run in {self._run.folder.path}"
        if self._resumption.is_loaded and callback_states.have_stopped(self.callbacks):
            errors.warn(
                f"{where} was ended by EarlyStopping after {epoch} epochs, so this fit "
                "trains nothing. To train on, raise its patience or leave it out."
            )
        elif epochs and epoch >= epochs:
            errors.warn(
                f"{where} has finished its {epoch} epochs, so this fit trains nothing. "
                "To train on, raise epochs; to start over, use another folder."
            )
        else:
            self._warn_if_batches_differ(where)
            self._resumption.wind_forward(self._pass_signal_on)
            fitting.start_at_epoch(self._model, epoch)
            return
        self._resumption.load_users_state()
        fitting.start_at_epoch(self._model, max(epoch, epochs or 0))

    def _warn_if_batches_differ(self, where: str) -> None:
        there, here = self._resumption.batches, self._params.get("steps")
        if self._position.batch and there and here and there != here:
            errors.warn(
                f"{where} stopped after batch {self._position.batch} of {there}, but an "
                f"epoch now has {here}. That epoch will not see each row once."
            )

    def before_epoch(self, epoch: int) -> None:
        # Now, and not only at the end, which a failing `fit` never reports.
        fitting.start_at_epoch(self._model, None)
        if not self._has_begun:  # Later callbacks have reset themselves since `begin`.
            self._resumption.restore_callbacks()
        self._has_begun = True
        self._position.move_to(epoch)
        self._reset_for_epoch()
        self._random_at_epoch_start = generators.global_states()
        if self.loop.stride > 1:
            self._iterations = (
                running_values.iterations(self._model) - self._position.batch
            )

    def after_batch(self, logs: Any) -> None:
        if self._weights_at_start is not None:
            self._refuse_if_not_resumable()
        position, length = self._position, self._params.get("steps")
        before, self._logs = position.step, logs
        position.batch += self.loop.stride
        if every := self._schedule.every_steps:
            self._is_due |= position.step // every > before // every
        if length and position.batch >= length:
            position.batch = length  # The end of the epoch is about to save.
        elif self._must_save(after_batch=True):
            self._save_in_epoch(self._moment())

    def before_validation(self) -> None:
        """Comes before any other callback's turn, and so does `after_validation`."""
        if not self._has_begun or self._at_validation:
            return
        self._resumption.enter_validation()
        self._note_if_cut()
        # Validating resets the metrics, and may draw from the model's seeds.
        self._at_validation = self._moment(), running_values.keep_settings(self._model)
        self._is_due |= self._must_save()
        self.during_validation()

    def during_validation(self) -> None:
        if self._at_validation and self._triggers and self._triggers.signal:
            self._save_as_before_validation()

    def after_validation(self) -> None:
        model = self._model
        if not self._at_validation:
            self._note_if_cut()
        elif model.stop_training and getattr(model, "stop_evaluating", False):
            self._save_as_before_validation()
            self._is_cut = True

    def _note_if_cut(self) -> None:
        """Notes whether the epoch was cut short.

        After `stop_training`, Keras ends the epoch as if it were whole.
        """
        # Keras 3.3 calls no callback after an execution that runs out of data.
        self._count_last_execution(may_be_unseen=not self._model.stop_training)
        length = self._params.get("steps")
        if not self._model.stop_training:
            return
        if length and self._position.batch >= length:
            self.loop.finish_epoch()
        else:
            self._save_in_epoch(self._moment())
            self._is_cut = True

    def _save_as_before_validation(self) -> None:
        assert self._at_validation
        moment, undo = self._at_validation
        callback_states.put_averages_back(self.callbacks)
        undo()
        self._save_in_epoch({**moment, "validating": True})

    def after_epoch(self, epoch: int, logs: Any) -> None:
        if self._is_cut:
            return
        self._position.move_to(epoch + 1)
        every, ranking = self._schedule.every_epochs, self._run.keeper.retention.ranking
        self._metrics = single_numbers(logs or {}, self._unrecorded)
        is_last = self._model.stop_training or epoch + 1 == self._params.get("epochs")
        # With `validation_freq`, most epochs have no validation metrics.
        is_unranked = self.loop.validates and not self._at_validation
        lacks_monitor = (
            ranking and not is_unranked and ranking.monitor not in self._metrics
        )
        if (
            self._must_save()
            or is_last
            or lacks_monitor
            or (every and (epoch + 1) % every == 0)
        ):
            self._save_epoch()
        if ranking and lacks_monitor:
            self._run.wait()
            self.release_signals()
            require_monitor(ranking.monitor, self._metrics)

    def after_all_callbacks(self) -> None:
        """Saves the epoch if a later callback has made it the last."""
        if self._model.stop_training and not (self._is_cut or self._is_epoch_saved):
            self._save_epoch()

    def end(self) -> None:
        fitting.start_at_epoch(self._model, None)
        try:
            self._run.wait()
            if self._triggers:
                self._triggers.deliver()
        finally:
            self.release_signals()
        moment = self._saved if self._position.batch else {}
        _ENDED_AT[self._model] = (self._run.folder.path, self._position, moment)

    def release_signals(self) -> None:
        if self._triggers:
            self._triggers.release()

    def _must_save(self, *, after_batch: bool = False) -> bool:
        is_called = self._triggers and self._triggers.must_save(after_batch=after_batch)
        return self._is_due or bool(is_called)

    def _count_last_execution(self, *, may_be_unseen: bool = False) -> None:
        """Counts the batches of an epoch's last execution.

        Keras does not say how many batches it had, but an optimizer usually counts them.
        """
        if self.loop.stride > 1:
            counted = running_values.iterations(self._model) - self._iterations
            extra, stride = counted - self._position.batch, self.loop.stride
            if abs(extra) < stride or (may_be_unseen and extra == stride):
                self._position.batch = counted

    def _moment(self) -> Moment:
        return {
            "callbacks": callback_states.read(self.callbacks),
            "random": generators.global_states(),
            "random_at_epoch_start": self._random_at_epoch_start,
            "metrics": running_values.metric_values(self._model),
            "logs": running_values.on_host(self._logs or self._saved.get("logs") or {}),
        }

    def _save_in_epoch(self, moment: Moment) -> None:
        self._count_last_execution()
        if self._position.batch and not self._is_cut:
            self._save(moment, {})
        self._pass_signal_on()

    def _save_epoch(self) -> None:
        moment = {
            "callbacks": callback_states.read(self.callbacks),
            "random": generators.global_states(),
        }
        self._save(moment, self._metrics)
        self._is_epoch_saved = True
        self._pass_signal_on()

    def _save(self, moment: Moment, metrics: dict[str, float]) -> None:
        resumption = self._resumption
        resumption.build_config = resumption.build_config or fitting.build_config(
            self._model
        )
        progress = {
            **self._position.as_progress(),
            "batches": self._params.get("steps"),
            "build_config": resumption.build_config,
        }
        self._run.save(
            self._position.step,
            {"metrics": metrics, "progress": progress},
            root=with_moment(self._model, moment, self._state),
            # The last batch of an epoch may have been saved before the epoch ended.
            replace=True,
            wait=not self._schedule.background,
        )
        self._saved, self._is_due = moment, False
        if self._triggers:
            self._triggers.note_save()

    def _pass_signal_on(self) -> None:
        if self._triggers and self._triggers.signal:
            self._run.wait()
            self._triggers.deliver()

    def _refuse_if_not_resumable(self) -> None:
        """Runs after the first batch, which is what built the model."""
        before, self._weights_at_start = self._weights_at_start, None
        if fitting.count_weights(self._model) != before and not fitting.can_rebuild(
            self._model
        ):
            self.release_signals()
            raise CheckpointError(
                "This model got its weights from its first batch, and cannot be rebuilt "
                f"from its build config, so a crashed run could not resume. {HOW_TO_BUILD}"
            )
