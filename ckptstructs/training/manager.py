"""`CheckpointManager`: numbered checkpoints, of which the newest and the best are kept."""

from collections.abc import Mapping
from typing import Any, Literal

from ckptstructs.checkpoint.save import capture
from ckptstructs.errors import ArgumentError
from ckptstructs.formats.bundle import location
from ckptstructs.training.background import Buffers, Job
from ckptstructs.training.folder import Folder
from ckptstructs.training.ranking import Ranking, whole_number
from ckptstructs.training.run import Run


class CheckpointManager:
    """Saves numbered steps of a training run in one folder, and restores the newest.

    All its state is on disk, so a new process carries on where the last one ended.
    Under `MultiWorkerMirroredStrategy`, every worker makes the same calls, on a folder
    that they share.

    Args:
        root: What to save, as for `save_weights`.
        directory: The folder. It is made at the first save.
        keep: How many of the newest steps to keep.
        monitor: The name of a metric. The best step by it is kept as well.
        mode: `"min"` or `"max"`: which values of `monitor` are the better ones.
    """

    def __init__(
        self,
        root: Any,
        directory: location.PathLike,
        *,
        keep: int = 3,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        folder = Folder(location.local(directory).absolute())
        self._run = Run(root, folder, Ranking(keep, monitor, mode))
        self._buffers = Buffers()
        self._job: Job | None = None

    @property
    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return list(self._run.records())

    @property
    def best_step(self) -> int | None:
        """The committed step with the best value of `monitor`, or None."""
        return self._run.ranking.best(self._run.records())

    def save(
        self, step: int, metrics: Mapping[str, Any] | None = None, *, wait: bool = True
    ) -> None:
        """Saves the root as `step`, and then deletes the steps that are no longer kept.

        Args:
            step: A whole number, above the newest step that is intact.
            metrics: Values by name, including `monitor`. Without them, the step cannot
                be the best.
            wait: If false, returns once the values are copied, and writes them in the
                background. The next `save`, `restore` or `wait` raises any failure.

        Raises:
            ValueError: The step is not new, or `metrics` lacks `monitor`.
        """
        self.wait()
        run, step = self._run, whole_number("step", step, least=0)
        record = {"metrics": run.ranking.numbers_in(metrics)}
        if wait:
            run.save(step, record)
            return
        if run.workers.are_several:
            raise ArgumentError(
                "wait=False cannot be used with several workers, which must agree that "
                "a save has ended before they train on."
            )
        run.refuse_old_step(step)
        captured = capture(run.root)
        captured.batches = [self._buffers.copy(captured.batches)]
        self._job = Job(lambda: run.write(step, captured, record))

    def wait(self) -> None:
        """Returns once a background save has ended, and raises its failure, if any."""
        if self._job:
            self._job.finish()

    def restore(self, step: int | None = None) -> int | None:
        """Loads `step`, or else the newest step that is intact.

        Returns:
            The step, or None if the folder holds none.

        Raises:
            CorruptCheckpointError: `step`, or every step, is damaged.
            MismatchError: The checkpoint does not fit the root.
            FileNotFoundError: There is no such `step`.
        """
        self.wait()
        step = None if step is None else whole_number("step", step, least=0)
        return self._run.restore(step, lambda record: None)
