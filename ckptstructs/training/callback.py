"""`TrainingCheckpoint`: makes `fit` save as it goes, and resume by itself."""

import numbers
from collections.abc import Iterable
from typing import Any, Literal

from ckptstructs import errors
from ckptstructs.adapters.keras import callback_states, fitting
from ckptstructs.errors import ArgumentError
from ckptstructs.formats.run_folder import Folder
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.live.plain import require_loadable
from ckptstructs.live.walk import Walk
from ckptstructs.runs.arguments import whole_number
from ckptstructs.runs.keeper import Keeper
from ckptstructs.runs.retention import Retention
from ckptstructs.runs.run import Run
from ckptstructs.storage import places
from ckptstructs.training.fit_progress import FitProgress, Schedule

_IF_NOT_NEW = "Another run is saving there. Give each its own folder."


class TrainingCheckpoint(fitting.Callback):
    """Saves as `fit` goes, and resumes at the same batch when the script is run again.

    It saves the model with its optimizer, the state of Keras's own callbacks before it in
    the list, and the global random generators. On SIGTERM or Ctrl-C it saves at the end of
    the batch, and then passes the signal on. The end of `fit` is always saved.

    Args:
        directory: The run's folder, as for `CheckpointManager`.
        every_steps: Saves each time this many batches have been trained on, counting
            across epochs.
        every_epochs: Saves after every so many epochs, or with None after just the last.
        every_seconds: Saves after the first batch that ends this long after the last save.
        state: Anything else to save and resume, as a root for `save_weights`.
        background: Whether to write on another thread, while training goes on.
        keep: How many of the newest steps to keep, or None for all.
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
        directory: places.PathLike,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = 1,
        every_seconds: float | None = None,
        state: Any = None,
        background: bool = False,
        keep: int | None = 3,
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
        self._folder = Folder(places.resolve(directory).absolute())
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

    def on_train_begin(self, logs: Any = None) -> None:
        if self._fit:  # It has failed.
            self._fit.release_signals()
        self._fit = None
        keeper = Keeper(self._folder, self._retention, _IF_NOT_NEW)
        run = Run(self.model, keeper, self._skip, self._skip_frozen, self._collective)
        fit = FitProgress(
            run, self._schedule, self._state, self.params or {}, self._allow_missing
        )
        self._warn_of_order(fit.callbacks)
        fit.begin()
        self._fit = fit
        if listed := fit.loop.callback_list:
            listed.callbacks = [_First(self, fit), *self._others(), _Last(self, fit)]

    def _others(self) -> list[Any]:
        listed = self._fit.callbacks if self._fit else []
        return [c for c in listed if not (isinstance(c, _Helper) and c.owner is self)]

    def _warn_of_order(self, callbacks: list[Any]) -> None:
        later = callbacks[callbacks.index(self) :] if self in callbacks else []
        if names := [type(c).__name__ for c in later if callback_states.kind_of(c)]:
            errors.warn(
                f"{', '.join(names)} comes after TrainingCheckpoint in the callbacks, so "
                "each epoch is saved before that has seen it, and a resumed run may "
                "differ. Put TrainingCheckpoint after it."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit and not self._fit.loop.callback_list:
            self._fit.before_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.after_batch(logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.during_validation()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.after_epoch(epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        if fit := self._fit:
            if fit.loop.callback_list:
                fit.loop.callback_list.callbacks = self._others()
            self._fit = None
            fit.end()


class _Helper(fitting.Callback):
    """Joins the callbacks for one `fit`, to see the model before or after all the others."""

    def __init__(self, owner: TrainingCheckpoint, fit: FitProgress) -> None:
        super().__init__()
        self.owner, self._fit = owner, fit


class _First(_Helper):
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._fit.before_epoch(epoch)

    def on_test_begin(self, logs: Any = None) -> None:
        self._fit.before_validation()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._fit.after_validation()


class _Last(_Helper):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._fit.after_all_callbacks()
