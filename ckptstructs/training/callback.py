"""`TrainingCheckpoint`: makes `fit` save as it goes, and resume by itself."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any, Literal

from ckptstructs.adapters.keras import callback_lists, fitting
from ckptstructs.errors import ArgumentError
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.live.plain import require_loadable
from ckptstructs.live.walk import Walk
from ckptstructs.runs.arguments import as_json, whole_number
from ckptstructs.runs.identity import Identity, Resume, checked_resume
from ckptstructs.runs.retention import Keep, Retention
from ckptstructs.runs.run import Run, folder_of_a_run
from ckptstructs.runs.step_writer import StepWriter
from ckptstructs.storage import locations
from ckptstructs.training import earlier_fits
from ckptstructs.training.fit_progress import FitProgress, Schedule
from ckptstructs.training.position import History

_IF_NOT_NEW = "Another run is saving there. Give each its own folder."


class TrainingCheckpoint(fitting.Callback):
    """Saves as `fit` goes, and resumes at the same batch when the script is run again.

    It saves the model with its optimizer, the state of Keras's own callbacks, and the global
    random generators. It may stand anywhere in the list. On SIGTERM or Ctrl-C it saves at the
    end of the batch, and then passes the signal on. The end of `fit` is always saved.

    Attributes:
        history: Each metric's value in each epoch of the whole run, as in Keras's `History`.

    Args:
        directory: The run's folder, as for `CheckpointManager`.
        config: Any JSON value that tells this run from another, such as its hyperparameters.
        resume: What to do with the run that the folder holds. `"same"` resumes it, and raises
            if its `config`, layers, optimizer, loss or data differ. `"always"` goes on from
            it with the new settings. `"never"` moves it to `set-aside`, and starts afresh.
        every_steps: Saves each time this many batches have been trained on, counting
            across epochs.
        every_epochs: Saves after every so many epochs, or with None after just the last.
        every_seconds: Saves after the first batch that ends this long after the last save.
        state: Anything else to save and resume, as a root for `save_weights`.
        background: Whether to write on another thread, while training goes on.
        keep: How many of the newest steps to keep, or None for all. By default, as many
            as the folder was last told to, or else 3.
        keep_best: How many of the best epochs by `monitor` to keep as well.
        keep_every: If given, the steps that are divisible by it are kept as well.
        monitor: A key of the epoch's logs, to rank the saved epochs by.
        mode: `"min"` or `"max"`: which values of `monitor` are the better ones.
        skip: What to leave out of every save and resume, as for `save_weights`.
        skip_frozen: Whether to leave out frozen weights, as for `save_weights`.
        allow_missing: Whether to resume from a step that lacks some of the model's state or
            of `state`. That then keeps the value that it has.
        collective: By default, every process of a job makes the same calls, and they save
            together. Pass False to save from one process. A sharded root, or one under
            `tf.distribute`, always needs them all.
    """

    def __init__(
        self,
        directory: locations.PathLike,
        *,
        config: Any = None,
        resume: Resume = "same",
        every_steps: int | None = None,
        every_epochs: int | None = 1,
        every_seconds: float | None = None,
        state: Any = None,
        background: bool = False,
        keep: Keep = ...,
        keep_best: int = 1,
        keep_every: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        skip: Selector | Iterable[Selector] = (),
        skip_frozen: bool = False,
        allow_missing: bool = False,
        collective: bool | None = None,
    ) -> None:
        super().__init__()
        self._folder = folder_of_a_run(directory)
        self._config, self._resume = as_json(config), checked_resume(resume)
        self._retention = Retention.checked(keep, keep_best, keep_every, monitor, mode)
        if every_steps is not None:
            every_steps = whole_number("every_steps", every_steps, least=1)
        if every_epochs is not None:
            every_epochs = whole_number("every_epochs", every_epochs, least=1)
        if every_seconds is not None and not (
            isinstance(every_seconds, numbers.Real) and every_seconds > 0
        ):
            raise ArgumentError(
                f"every_seconds must be above 0, not {every_seconds!r}."
            )
        if state is not None:
            require_loadable(Walk(state, is_of_a_run=True))
        self._schedule = Schedule(every_steps, every_epochs, every_seconds, background)
        self._state, self._skip_frozen = state, skip_frozen
        self._skip, self._collective = lookup.as_selectors(skip), collective
        self._allow_missing = allow_missing
        self._fit: FitProgress | None = None
        # Whether a `CallbackList` drives it, and not its own hooks.
        self._has_list = False
        self.history: History = {}

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        listed = callback_lists.of_caller()
        self._has_list = listed is not None
        if listed is not None:
            callback_lists.surround(listed, self, self._take_turn)

    def _take_turn(
        self,
        listed: Any,
        hook: str,
        others: Callable[[], object],
        given: tuple[Any, ...],
    ) -> None:
        if hook == "on_train_begin":
            self._has_list = listed is not None
            return self._begin(listed, others)
        fit = self._fit
        if fit is None or fit.loop.callback_list is not listed:
            others()
            return None
        getattr(fit, hook)(others, *given)
        if hook == "on_train_end":
            self._fit = None
        return None

    def _begin(self, listed: Any, others: Callable[[], object]) -> None:
        if self._fit:  # It has failed.
            self._fit.release_signals()
        self._fit, model = None, self.model
        # Once it has started a model afresh, that model's later fits belong to the run.
        last = earlier_fits.last(model, self._folder)
        is_own = last is not None and last.history is self.history
        resume = "same" if self._resume == "never" and is_own else self._resume
        step_writer = StepWriter(self._folder, self._retention, _IF_NOT_NEW)
        identity = Identity(self._config, resume)
        run = Run(
            model,
            step_writer,
            identity,
            self._skip,
            self._skip_frozen,
            self._collective,
        )
        fit = FitProgress(
            run,
            self._schedule,
            self._state,
            self.params or {},
            listed,
            self._allow_missing,
        )
        fit.on_train_begin(others)
        self._fit, self.history = fit, fit.record.history

    def _on_its_own(self, hook: str, *given: Any) -> None:
        if not self._has_list:
            self._take_turn(None, hook, lambda: None, given)

    def on_train_begin(self, logs: Any = None) -> None:
        self._on_its_own("on_train_begin")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._on_its_own("on_epoch_begin", epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._on_its_own("on_train_batch_end", batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.epoch_logs = logs
        self._on_its_own("on_epoch_end", epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._on_its_own("on_train_end")
