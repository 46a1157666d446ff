"""`CheckpointManager`: numbered checkpoints, of which the newest and the best are kept."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ckptstructs.checkpoint.load import load_from
from ckptstructs.checkpoint.options import LoadOptions
from ckptstructs.distributed.teams import Rendezvous
from ckptstructs.formats.opening import as_step
from ckptstructs.formats.run_choice import Step
from ckptstructs.formats.run_records import Record, latest_ranking
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.live.plain import require_loadable
from ckptstructs.live.walk import Walk
from ckptstructs.matching.match import Rename
from ckptstructs.runs import finiteness
from ckptstructs.runs.arguments import (
    as_json,
    require_monitor,
    single_numbers,
    whole_number,
)
from ckptstructs.runs.identity import Identity, Resume, checked_resume
from ckptstructs.runs.retention import Keep, Retention
from ckptstructs.runs.run import Run, folder_of_a_run
from ckptstructs.runs.step_writer import StepWriter
from ckptstructs.storage import locations

_IF_NOT_NEW = (
    "Call restore() and count on from the step it returns, go back with rewind(step), or "
    "start the new run in another folder."
)


class CheckpointManager:
    """Saves numbered steps of a training run in one folder, and restores the newest.

    All its state is on disk, so a new process carries on where the last one ended. As a
    context manager, it waits for a background save on the way out.

    Args:
        root: What to save, as for `save_weights`.
        directory: The folder, or an fsspec URL. It is made at the first save.
        config: Any JSON value that tells this run from another, such as its hyperparameters.
        resume: What to do with the run that the folder holds. `"same"` resumes it, and raises
            if its `config` differs, or the settings of a torch optimizer, a scheduler or
            optax's `inject_hyperparams`.
            `"always"` goes on from it with the new settings. `"never"` moves it to
            `set-aside`, at the first `restore` or `save`.
        keep: How many of the newest steps to keep, or None for all. By default, as many
            as the folder was last told to, or else 3.
        keep_best: How many of the best steps by `monitor` to keep as well.
        keep_every: If given, the steps that are divisible by it are kept as well.
        monitor: The name of a metric to rank the steps by.
        mode: `"min"` or `"max"`: which values of `monitor` are the better ones.
        skip: What to leave out of every save and restore, as for `save_weights`.
        skip_frozen: Whether to leave out frozen weights, as for `save_weights`.
        collective: By default, every process of a job makes the same calls, and they save
            together. Pass False to save from one process. A sharded root, or one under
            `tf.distribute`, always needs them all.
    """

    def __init__(
        self,
        root: Any,
        directory: locations.PathLike,
        *,
        config: Any = None,
        resume: Resume = "same",
        keep: Keep = ...,
        keep_best: int = 1,
        keep_every: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        skip: Selector | Iterable[Selector] = (),
        skip_frozen: bool = False,
        collective: bool | None = None,
    ) -> None:
        folder = folder_of_a_run(directory)
        retention = Retention.checked(keep, keep_best, keep_every, monitor, mode)
        identity = Identity(as_json(config), checked_resume(resume))
        require_loadable(live := Walk(root, is_of_a_run=True))
        step_writer = StepWriter(folder, retention, _IF_NOT_NEW)
        step_writer.finite_at_start = finiteness.finite_arrays(live)
        self._run = Run(root, step_writer, identity, skip, skip_frozen, collective)
        self._run.look_at(live)
        self._ranking = retention.ranking
        self._unrecorded: set[str] = set()

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    @property
    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return list(self._run.records())

    @property
    def history(self) -> dict[int, dict[str, float]]:
        """The metrics of each committed step, oldest first."""
        return {step: record["metrics"] for step, record in self._run.records().items()}

    @property
    def best_step(self) -> int | None:
        """The best committed step by `monitor`, or by the last one that the folder had."""
        records = self._run.records()
        ranking = self._ranking or latest_ranking(records)
        return next(
            iter(ranking._replace(most=1).best(records) if ranking else ()), None
        )

    def save(
        self, step: int, metrics: Mapping[str, Any] | None = None, *, wait: bool = True
    ) -> None:
        """Saves the root as `step`, and then deletes the steps that are no longer kept.

        Args:
            step: A whole number, above the newest good step.
            metrics: Values by name, including `monitor`. Without them, the step cannot
                be the best. Where the processes' values differ, their mean counts.
            wait: If false, returns once the values are copied, and writes them in the
                background. The next `save`, `restore` or `wait` raises any failure.

        Raises:
            ValueError: The step is not new, or `metrics` lacks `monitor`.
        """
        with self._run.failing_together():
            self.wait()
            step = whole_number("step", step, least=0)
            found = single_numbers(metrics or {}, self._unrecorded)
            if self._ranking and metrics is not None:
                require_monitor(self._ranking.monitor, found)
        self._run.save(step, {"metrics": found}, wait=wait)

    def wait(self) -> None:
        """Returns once a background save has ended, and raises its failure, if any."""
        self._run.wait()

    def restore(
        self,
        step: Step = None,
        *,
        rename: Rename | None = None,
        skip: Selector | Iterable[Selector] = (),
        allow_missing: bool = False,
        allow_unused: bool = False,
    ) -> int | None:
        """Loads `step`, or else the newest step that is intact and, if any is, finite.

        `step` is a number or `"best"`. The other arguments are as for `load_weights`.

        Returns:
            The step, or None if the folder holds none.

        Raises:
            CorruptCheckpointError: `step`, or every step, is damaged.
            MismatchError: The checkpoint does not fit the root, or is of another run.
            CheckpointError: There is no best step, or the folder is another tool's.
            FileNotFoundError: There is no such `step`.
        """
        with self._run.failing_together():
            step, skipped = as_step(step), lookup.as_selectors(skip)
        options = {"allow_missing": allow_missing, "allow_unused": allow_unused}
        return self._restore(
            step, skipped, is_to_resume=False, rename=rename, **options
        )

    def _restore(
        self,
        step: Step,
        skip: Sequence[Selector],
        *,
        is_to_resume: bool,
        **options: Any,
    ) -> int | None:
        run = self._run

        def load(
            file: WeightsFile,
            record: Record,
            rendezvous: Rendezvous,
            skip: Sequence[Selector],
            may_separate: bool,
        ) -> None:
            load_from(
                file,
                run.root,
                LoadOptions.of(skip=skip, **options),
                may_separate=may_separate,
                unavailable=["subtree", "grow"],
                rendezvous=rendezvous,
            )

        # The root may have been built, or given its base, since the manager was made.
        with run.failing_together():
            run.look_at(Walk(run.root, is_of_a_run=True))
        return run.restore(step, load, skip, is_to_resume=is_to_resume)

    def rewind(self, step: int) -> int:
        """Restores `step`, and moves the later steps to the subfolder `set-aside`.

        The run can then be saved from there on again. If the restore fails, nothing moves.

        Returns:
            The step.
        """
        with self._run.failing_together():
            step = whole_number("step", step, least=0)
        self._restore(step, (), is_to_resume=True)
        self._run.set_aside_after(step)
        return step
