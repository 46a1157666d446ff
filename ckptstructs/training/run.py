"""Saving and restoring the steps of a run, in one process or in several."""

import errno
from collections.abc import Callable
from typing import Any

from ckptstructs import errors
from ckptstructs.checkpoint.load import load_weights
from ckptstructs.checkpoint.save import Capture, capture
from ckptstructs.errors import ArgumentError, CheckpointError, CorruptCheckpointError
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.walk import Walk
from ckptstructs.frameworks.workers import Workers, sharing
from ckptstructs.training.folder import Folder, Record
from ckptstructs.training.ranking import Ranking

_NO_STEP = -1


class Run:
    """What the manager and the callback share."""

    def __init__(self, root: Any, folder: Folder, ranking: Ranking) -> None:
        self.root, self.folder, self.ranking = root, folder, ranking
        self.damaged: set[int] = set()
        self._workers: Workers | None = None

    @property
    def workers(self) -> Workers:
        if self._workers:
            return self._workers
        shared = Walk(self.root).objects_of(Kind.VARIABLE)
        workers = sharing(shared)
        self._workers = workers if shared else None  # An unbuilt model does not tell.
        return workers

    def records(self) -> dict[int, Record]:
        """The steps that are not known to be damaged, oldest first."""
        found = self.folder.records().items()
        return {s: record for s, record in found if record and s not in self.damaged}

    def refuse_old_step(self, step: int) -> None:
        for other in reversed(self.folder.records()):
            if other >= step and self.folder.is_intact(other):
                raise ArgumentError(
                    f"Cannot save step {step}: {self.folder.path} already holds step "
                    f"{other}. Call restore() and count on from the step it returns, or "
                    "start the new run in another folder."
                )

    def save(self, step: int, record: Record, *, replace: bool = False) -> None:
        # Every worker reads the variables, since that can be a collective.
        captured = capture(self.root)
        self._on_chief(lambda: self.write(step, captured, record, replace=replace))

    def write(
        self, step: int, captured: Capture, record: Record, *, replace: bool = False
    ) -> int:
        with self.folder.sole_writer():
            self.refuse_old_step(step + replace)
            self.folder.write(step, captured, record)
            self.damaged.discard(step)
            # Whatever lies beyond `step` is damaged, or it would have been refused.
            sound = {s: record for s, record in self.records().items() if s <= step}
            if step not in sound:
                message = f"Step {step} was deleted or changed as it was saved"
                raise OSError(errno.EIO, message, str(self.folder.path))
            self.folder.keep_only(self.ranking.kept(sound), set(self.folder.records()))
        return step

    def restore(
        self, step: int | None, prepare: Callable[[Record], None]
    ) -> int | None:
        """`prepare` sees the record of the step that is about to be loaded."""

        def load(chosen: int) -> int:
            prepare(self.folder.records().get(chosen) or {})
            load_weights(self.root, self.folder.prefix(chosen))
            return chosen

        def verify(chosen: int) -> int:
            self.folder.verify(chosen)
            return chosen

        if not self.workers.are_several:
            chosen = self._newest_that_works(step, load)
        else:
            # Loading may build an optimizer, which is a collective. So no worker starts
            # until all have seen the step that the chief chose.
            chosen = self._on_chief(lambda: self._newest_that_works(step, verify))
            if chosen != _NO_STEP:
                self._together(lambda: verify(chosen))
                self._together(lambda: load(chosen))
        return None if chosen == _NO_STEP else chosen

    def _newest_that_works(
        self, step: int | None, attempt: Callable[[int], int]
    ) -> int:
        records = self.folder.records()
        if step is not None:
            if step not in records:
                held = errors.shortened([str(other) for other in records]) or "none"
                message = f"No step {step} among those kept ({held})"
                raise FileNotFoundError(errno.ENOENT, message, str(self.folder.path))
            return attempt(step)
        if not records:
            if foreign := self.folder.foreign_checkpoints():
                errors.warn(
                    f"Starting over: {errors.shortened(foreign)} in {self.folder.path} "
                    "did not come from this manager. To load one, use load_weights."
                )
            return _NO_STEP
        failures: list[str] = []
        for candidate in reversed(records):
            try:
                if failures:
                    # The warning may be made an error, so it comes before the load.
                    self.folder.verify(candidate)
                    errors.warn(
                        f"Restoring step {candidate} instead. {' '.join(failures)}"
                    )
                elif records[candidate] is None:
                    self.folder.verify(candidate)
                return attempt(candidate)
            except CorruptCheckpointError as error:
                self.damaged.add(candidate)
                failures.append(str(error))
        raise CorruptCheckpointError(
            f"Every checkpoint in {self.folder.path} is damaged. To start over, move "
            f"the folder away. {' '.join(failures)}"
        )

    def _on_chief(self, work: Callable[[], int]) -> int:
        return self._together(work if self.workers.is_chief else lambda: 0)

    def _together(self, work: Callable[[], int]) -> int:
        """Returns the chief's result once all are done. If one raises, all do."""
        try:
            result = work()
        except Exception:
            self.workers.agree(0, failed=True)
            raise
        result, failed = self.workers.agree(result, failed=False)
        if failed:
            raise CheckpointError(
                f"Another worker failed on {self.folder.path}, and its log says why."
            )
        return result
