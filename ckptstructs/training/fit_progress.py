"""One `fit` under a `TrainingCheckpoint`: when it saves, and what."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ckptstructs import errors
from ckptstructs.adapters import data_digests, generators, settings, workers
from ckptstructs.adapters.keras import (
    build_configs,
    callback_lists,
    callback_states,
    csv_logs,
    fit_loop,
    fitting,
    running_values,
)
from ckptstructs.adapters.keras import settings as keras_settings
from ckptstructs.errors import CheckpointError
from ckptstructs.live.walk import Walk
from ckptstructs.matching.explain import HOW_TO_BUILD
from ckptstructs.runs.arguments import require_monitor, single_numbers
from ckptstructs.runs.identity import several_fits_error
from ckptstructs.runs.run import Run
from ckptstructs.training import earlier_fits, position
from ckptstructs.training.earlier_fits import EarlierFit
from ckptstructs.training.position import Position
from ckptstructs.training.resuming import Moment, Resumption, with_moment
from ckptstructs.training.triggers import DeferredSignals, Triggers

_ARRAYS = ("x", "y", "sample_weight", "validation_data")
# Gives all callbacks their turn.
Others = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Schedule:
    every_steps: int | None
    every_epochs: int | None
    every_seconds: float | None
    background: bool


class FitProgress:
    """Make it inside `on_train_begin`.

    Its methods that are named like a callback's hooks run around those of all callbacks.

    Attributes:
        epoch_logs: The logs that the callbacks share at the end of an epoch, and add to.
    """

    def __init__(
        self,
        run: Run,
        schedule: Schedule,
        state: Any,
        params: Any,
        listed: Any,
        allow_missing: bool,
    ) -> None:
        self._run, self._model, self._schedule = run, run.root, schedule
        self._state, self._params = state, params
        self.loop = fit_loop.of_caller(self._model, listed)
        self._resumption = Resumption(run, self.loop, state, allow_missing)
        self._position = Position()
        self.record = EarlierFit(0, {})
        self.epoch_logs: Any = None
        self._triggers: Triggers | None = None
        self._csv_logs: list[csv_logs.CsvLog] = []
        self._unrecorded: set[str] = set()
        # Set until an unbuilt model is built.
        self._weights_at_start: int | None = None
        self._saved: Moment = {}
        self._is_due = self._has_begun = False
        self._random_at_epoch_start: dict[str, Any] = {}
        self._iterations = 0  # The optimizer's count at the start of the epoch.
        self._reset_for_epoch()

    def _reset_for_epoch(self) -> None:
        self._logs: Any = None
        self._at_validation: tuple[Moment, Callable[[], object]] | None = None
        self._is_cut = False

    @property
    def callbacks(self) -> list[Any]:
        return self.loop.callback_list.callbacks if self.loop.callback_list else []

    def on_train_begin(self, others: Others, *_: Any) -> None:
        """The others begin first, so that they see the model as an unbroken run showed it."""
        run = self._run
        with run.failing_together():
            self._note_settings()
            with csv_logs.spared(self.callbacks) as self._csv_logs:
                others()
            run.wait_for_all()
        try:
            self._find_position()
        except BaseException:
            for log in self._csv_logs:
                log.close()
            raise
        self.record.made_with = run.identity.made_with.copy()
        run.identity.of_fit["fit"] = self.record.number
        earlier_fits.note(self._model, run.folder, self.record)
        run.step_writer.has_start_note = True
        team, seconds = run.in_lockstep(), self._schedule.every_seconds
        self._triggers = Triggers(
            DeferredSignals(self.loop.frame_test()), team, seconds
        )

    def _walk(self) -> Walk:
        return Walk(with_moment(self._model, {}, self._state), is_of_a_run=True)

    def _note_settings(self) -> None:
        self._run.look_at(self._walk())
        given, found = self.loop.given, self._run.identity.of_fit
        arrays = {name: given.get(name) for name in _ARRAYS}
        data = data_digests.of_arrays(arrays)
        if any(name.startswith("x") for name in data):
            data["batch_size"] = int(given["batch_size"] or 32)
            data["shuffle"] = settings.plain(given["shuffle"])
            data["has sample_weight"] = given["sample_weight"] is not None
        data |= data_digests.of_datasets(arrays)
        if "class_weight" in given:
            data["class_weight"] = settings.plain(given["class_weight"])
        found["layers"] = keras_settings.of_layers(Walk(self._model))
        found |= {**keras_settings.of_loss(self._model), "data": data}
        if steps := self._params.get("steps"):
            found["batches"] = int(steps)

    def _find_position(self) -> None:
        run, resumption, identity = self._run, self._resumption, self._run.identity
        is_afresh = identity.resume == "never" and not run.has_folder
        earlier = None if is_afresh else earlier_fits.last(self._model, run.folder)
        with workers.rendezvous_of(run.team() if earlier else None) as rendezvous:
            newest = rendezvous.tell(run.folder.newest() if earlier else None)
        if earlier and (number := earlier.next_number(newest)) is not None:
            if earlier.is_amid_others:
                raise several_fits_error(run.folder)
            curves = {name: values.copy() for name, values in earlier.history.items()}
            self.record = EarlierFit(number, curves, newest)
            self._position.steps_before = newest or 0
            resumption.build_config = earlier.build_config
            run.go_on()
            return self._start_logs_anew()
        if earlier:
            identity.most_fits = earlier.number
            if identity.present() == earlier.last_seen:
                identity.made_with = earlier.made_with.copy()
        is_built = fitting.is_built(self._model)
        weights = None if is_built else fitting.count_weights(self._model)
        if not resumption.load_newest(is_built=is_built):
            self._weights_at_start = weights
            return self._start_logs_anew()
        self._position, self._saved = resumption.position, resumption.moment
        curves = self._saved.get("history") or {}
        if not curves:
            curves = position.of_older_steps(run.records(), self._position.epoch)
        is_amid_others = resumption.fit > identity.most_fits
        number = 0 if is_amid_others else resumption.fit
        self.record = EarlierFit(number, curves, is_amid_others=is_amid_others)
        resumption.restore_callbacks(self.callbacks)
        return self._start_at_position()

    def _start_logs_anew(self) -> None:
        """A note in the folder serves a `fit` that is killed before its first save."""
        run, step = self._run, self._position.step
        note = run.folder.start_note()
        lines = dict(
            enumerate(note.get("csv_logs", ()) if note.get("step") == step else ())
        )
        for number, log in enumerate(self._csv_logs):
            log.start(lines.get(number), self.loop.initial_epoch)
        with workers.rendezvous_of(run.team()) as rendezvous:
            own = {"step": step, "csv_logs": [log.lines for log in self._csv_logs]}
            rendezvous.meet(decide=lambda _: run.step_writer.note_start(own))

    def _start_at_position(self) -> None:
        epoch, epochs = self._position.epoch, self._params.get("epochs")
        where = f"The run in {self._run.folder.path}"
        has_stopped = callback_states.have_stopped(self.callbacks)
        is_over = has_stopped or (epochs is not None and epoch >= epochs)
        states = dict(enumerate(self._saved.get("csv_logs") or ()))
        for number, log in enumerate(self._csv_logs):
            log.resume(states.get(number, {}), None if is_over else epoch)
        if not is_over:
            self._warn_if_batches_differ(where)
            self._resumption.wind_forward(self._pass_signal_on)
            fitting.start_at_epoch(self._model, epoch)
            return
        errors.warn(
            f"{where} was ended by EarlyStopping after {epoch} epochs, so this fit trains "
            "nothing. To train on, raise its patience or leave it out."
            if has_stopped
            else f"{where} has finished its {epoch} epochs, so this fit trains nothing. To "
            'train on, run it again with more epochs. To start afresh, pass resume="never".'
        )
        self._resumption.wind_to_the_end()
        if epoch == epochs:
            callback_states.end_averaging(self.callbacks)
        fitting.start_at_epoch(self._model, max(epoch, epochs or 0))

    def _warn_if_batches_differ(self, where: str) -> None:
        there, here = self._resumption.batches, self._params.get("steps")
        if self._position.batch and there and here and there != here:
            errors.warn(
                f"{where} stopped after batch {self._position.batch} of {there}, but an "
                f"epoch now has {here}. That epoch will not see each row once."
            )

    def on_epoch_begin(self, others: Others, epoch: int, *_: Any) -> None:
        # Now, and not only at the end, which a failing `fit` never reports.
        fitting.start_at_epoch(self._model, None)
        self._has_begun = True
        self._position.move_to(epoch)
        self._reset_for_epoch()
        self._random_at_epoch_start = generators.global_states()
        if self.loop.stride > 1:
            self._iterations = (
                running_values.iterations(self._model) - self._position.batch
            )
        others()
        self.record.last_seen = self._run.identity.present()

    def on_train_batch_end(self, others: Others, batch: int, logs: Any = None) -> None:
        """Unless it saves, it must read nothing from the device."""
        others()
        if self._weights_at_start is not None:
            self._refuse_if_not_resumable()
            self._run.look_at(self._walk(), only_new=True)
        position, length = self._position, self._params.get("steps")
        before, self._logs = position.step, logs
        position.batch += self.loop.stride
        if every := self._schedule.every_steps:
            self._is_due |= position.step // every > before // every
        if length and position.batch >= length:
            position.batch = length  # The end of the epoch is about to save.
        elif self._must_save(after_batch=True):
            self._save_in_epoch(self._moment())

    def on_test_begin(self, others: Others, *_: Any) -> None:
        if self._has_begun and not self._at_validation:
            self._resumption.enter_validation()
            self._note_if_cut()
            # Validating resets the metrics, and may draw from the model's seeds.
            moment = self._moment()
            self._at_validation = moment, running_values.keep_settings(self._model)
            self._is_due |= self._must_save()
            self._save_if_signalled()
        others()

    def on_test_batch_end(self, others: Others, *_: Any) -> None:
        others()
        self._save_if_signalled()

    def _save_if_signalled(self) -> None:
        if self._at_validation and self._triggers and self._triggers.signal:
            self._save_as_before_validation()

    def _note_if_cut_in_validation(self) -> None:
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

    def on_epoch_end(self, others: Others, epoch: int, logs: Any = None) -> None:
        self._note_if_cut_in_validation()
        self.epoch_logs = logs
        with callback_states.last_epoch_unannounced(self.callbacks):
            others()
        position.add_epoch(self.record.history, self.epoch_logs or {})
        for log in self._csv_logs:
            log.note_epoch()
        self.record.last_seen = self._run.identity.present()
        if not self._is_cut:
            self._finish_epoch(epoch)
        if epoch + 1 == self._params.get("epochs"):
            callback_states.end_averaging(self.callbacks)

    def _finish_epoch(self, epoch: int) -> None:
        self._position.move_to(epoch + 1)
        every, ranking = (
            self._schedule.every_epochs,
            self._run.step_writer.retention.ranking,
        )
        metrics = single_numbers(self.epoch_logs or {}, self._unrecorded)
        is_last = self._model.stop_training or epoch + 1 == self._params.get("epochs")
        # With `validation_freq`, most epochs have no validation metrics.
        is_unranked = self.loop.validates and not self._at_validation
        lacks_monitor = ranking and not is_unranked and ranking.monitor not in metrics
        if (
            self._must_save()
            or is_last
            or lacks_monitor
            or (every and (epoch + 1) % every == 0)
        ):
            self._save(self._moment_between_epochs(), metrics)
            self._pass_signal_on()
        if ranking and lacks_monitor:
            self._run.wait()
            self.release_signals()
            require_monitor(ranking.monitor, metrics)

    def on_train_end(self, others: Others, *_: Any) -> None:
        fitting.start_at_epoch(self._model, None)
        try:
            self._run.wait()
            if self._triggers:
                self._triggers.deliver()
        finally:
            self.release_signals()
        self.record.last_step = self._position.step
        self.record.build_config = self._resumption.build_config
        others()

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

    def _moment_between_epochs(self) -> Moment:
        skip_frozen = self._run.skip_frozen
        return {
            "callbacks": callback_states.read(self.callbacks, skip_frozen=skip_frozen),
            "csv_logs": [log.state() for log in self._csv_logs],
            "history": self.record.history,
            "random": generators.global_states(),
        }

    def _moment(self) -> Moment:
        callback_lists.finish_batch(self.loop.callback_list)
        return {
            **self._moment_between_epochs(),
            "random_at_epoch_start": self._random_at_epoch_start,
            "metrics": running_values.metric_values(self._model),
            "logs": running_values.on_host(self._logs or self._saved.get("logs") or {}),
        }

    def _save_in_epoch(self, moment: Moment) -> None:
        self._count_last_execution()
        if self._position.batch and not self._is_cut:
            self._save(moment, {})
        self._pass_signal_on()

    def _save(self, moment: Moment, metrics: dict[str, float]) -> None:
        resumption = self._resumption
        resumption.build_config = resumption.build_config or build_configs.of(
            self._model
        )
        progress = {
            **self._position.as_progress(),
            "batches": self._params.get("steps"),
            "build_config": resumption.build_config,
        }
        record: dict[str, Any] = {"metrics": metrics, "progress": progress}
        if metrics and callback_states.scores_with_averages(self.callbacks):
            record["scored_averages"] = True
        self._run.save(
            self._position.step,
            record,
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
