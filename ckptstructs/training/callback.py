"""`TrainingCheckpoint`: makes `fit` save as it goes, and resume by itself."""

import weakref
from pathlib import Path
from typing import Any, Literal

from ckptstructs import errors
from ckptstructs.errors import ArgumentError, CheckpointError, MismatchError
from ckptstructs.formats.bundle import location
from ckptstructs.frameworks.keras import fitting
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.walk import Walk
from ckptstructs.graph.traversal import reach, tensors_among
from ckptstructs.matching.explain import HOW_TO_BUILD
from ckptstructs.training.folder import Folder, Record
from ckptstructs.training.ranking import Ranking, whole_number
from ckptstructs.training.run import Run
from ckptstructs.training.sigterm import HeldSigterm

# The folder and step at which each model's last `fit` in this process ended.
_ENDED_AT: weakref.WeakKeyDictionary[Any, tuple[Path, int]] = (
    weakref.WeakKeyDictionary()
)


class TrainingCheckpoint(fitting.Callback):
    """Saves after each epoch, and resumes when the same script is run again.

    It saves the model with its optimizer. On SIGTERM it saves at the end of the batch,
    and then lets the process end. The state of other callbacks is not saved.

    Args:
        directory: The run's folder, as for `CheckpointManager`.
        every_steps: If given, also saves each time this many batches have been trained
            on, counting across epochs.
        keep: How many of the newest checkpoints to keep.
        monitor: A key of the epoch's logs. The best epoch by it is kept as well.
        mode: `"min"` or `"max"`: which values of `monitor` are the better ones.
    """

    def __init__(
        self,
        directory: location.PathLike,
        *,
        every_steps: int | None = None,
        keep: int = 3,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        super().__init__()
        self._folder = Folder(location.local(directory).absolute())
        self._ranking = Ranking(keep, monitor, mode)
        if every_steps is not None:
            every_steps = whole_number("every_steps", every_steps, least=1)
        self._every_steps = every_steps
        self._sigterm: HeldSigterm | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._release_sigterm()
        self._run = Run(self.model, self._folder, self._ranking)
        # The epoch to resume at: the one in progress, or the next.
        self._epoch = 0
        self._build_config = None
        layers = Walk(self.model).objects_of(Kind.LAYER)
        self._unbuilt = not all(layer.built for layer in layers)
        self._weights_at_start = _count_weights(self.model)
        step = self._resume()
        self._step = self._first_step = step or 0
        if step is not None:
            self._unbuilt = False
            fitting.start_at_epoch(self.model, self._epoch)
            if self._epoch >= (self.params.get("epochs") or self._epoch + 1):
                errors.warn(
                    f"The run in {self._folder.path} has finished its {self._epoch} "
                    "epochs, so this fit trains nothing. To train on, raise epochs; "
                    "to start over, use another folder."
                )
        if not self._run.workers.are_several:
            self._sigterm = HeldSigterm()

    def _resume(self) -> int | None:
        # After a `fit` that ended well, the model is as the newest step or as the user
        # has changed it since, with a lower learning rate for one. Loading would undo that.
        folder, step = _ENDED_AT.pop(self.model, (None, None))
        records = self._run.records() if folder == self._folder.path else {}
        if step is not None and step == max(records, default=None):
            self._prepare_to_resume(records[step])
            return step
        try:
            return self._run.restore(None, self._prepare_to_resume)
        except MismatchError as error:
            advice = (
                "Those are arguments of load_weights. To train a changed model, load it "
                "with that first, and give TrainingCheckpoint a new folder."
            )
            raise MismatchError(f"{error}\n{advice}", error.report) from None

    def _prepare_to_resume(self, record: Record) -> None:
        if "progress" not in record:
            raise CheckpointError(
                f"{self._folder.path} was written by a CheckpointManager, and does not "
                "say which epoch to resume at. Give this callback its own folder."
            )
        self._epoch = record["progress"]["epoch"]
        config = self._build_config = record["progress"]["build_config"]
        if self._unbuilt and config is not None:
            if fitting.has_own_rebuild(self.model):
                self.model.build_from_config(config)
            else:
                fitting.trace(self.model, config)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Now, and not only at the end, which a failing `fit` never reports.
        fitting.start_at_epoch(self.model, None)
        self._epoch, self._first_step = epoch, self._step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._unbuilt:
            self._refuse_if_not_resumable()
        before, self._step = self._step, self._first_step + batch + 1
        is_last = batch + 1 >= (self.params.get("steps") or batch + 2)
        self._epoch += is_last
        self._end_if_terminated()
        every = self._every_steps
        if every and self._step // every > before // every and not is_last:
            self._save()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._end_if_terminated()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        try:
            metrics = self._ranking.numbers_in(logs or {})
        except ArgumentError:
            self._save()  # The epoch's work is still good.
            raise
        self._save(metrics)
        if self._sigterm and self._sigterm.received:
            self._sigterm.deliver()

    def on_train_end(self, logs: Any = None) -> None:
        fitting.start_at_epoch(self.model, None)
        if self._sigterm and self._sigterm.received:
            self._sigterm.deliver()
        self._release_sigterm()
        _ENDED_AT[self.model] = (self._folder.path, self._step)

    def _save(self, metrics: dict[str, float] | None = None) -> None:
        self._build_config = self._build_config or fitting.build_config(self.model)
        progress = {"epoch": self._epoch, "build_config": self._build_config}
        record = {"metrics": metrics or {}, "progress": progress}
        # Where an epoch's length is unknown, its last batch may have been saved already.
        self._run.save(self._step, record, replace=True)

    def _end_if_terminated(self) -> None:
        if self._sigterm and self._sigterm.received:
            self._save()
            self._sigterm.deliver()

    def _release_sigterm(self) -> None:
        if self._sigterm:
            self._sigterm.release()
        self._sigterm = None

    def _refuse_if_not_resumable(self) -> None:
        """Runs after the first batch, which is what built the model."""
        self._unbuilt = False
        if _count_weights(self.model) == self._weights_at_start:
            return
        config = fitting.build_config(self.model)
        if config is None or not (
            fitting.has_own_rebuild(self.model) or fitting.trace(self.model, config)
        ):
            self._release_sigterm()
            raise CheckpointError(
                "This model got its weights from its first batch, and cannot be rebuilt "
                f"from its build config, so a crashed run could not resume. {HOW_TO_BUILD}"
            )


def _count_weights(model: Any) -> int:
    """Without the optimizers' state, which a load builds by itself."""
    walk = Walk(model)
    return len(tensors_among(reach(walk.root, walk.of_kind(Kind.OPTIMIZER))))
