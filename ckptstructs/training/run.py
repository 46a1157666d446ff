"""Saving and restoring the steps of a run, in one process or in several."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ckptstructs.checkpoint.save import capture
from ckptstructs.errors import ArgumentError, CheckpointError
from ckptstructs.formats.run_records import Record
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.walk import Walk
from ckptstructs.frameworks.workers import Workers, sharing
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.training import choosing
from ckptstructs.training.background import Writer
from ckptstructs.training.keeper import Keeper

_NO_STEP = -1


class Run:
    """What the manager and the callback share."""

    def __init__(
        self,
        root: Any,
        keeper: Keeper,
        skip: Selector | Iterable[Selector],
        skip_frozen: bool,
    ) -> None:
        self.root, self.keeper, self.folder = root, keeper, keeper.folder
        self.skip, self._skip_frozen = lookup.as_selectors(skip), skip_frozen
        self._writer = Writer(self.folder.path)
        self.wait = self._writer.wait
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
        passed_over = self.keeper.passed_over
        return {
            step: record
            for step, record in self.folder.records().items()
            if record and not (step in passed_over and record.get("finite", True))
        }

    def save(
        self,
        step: int,
        record: Record,
        *,
        root: Any = None,
        replace: bool = False,
        wait: bool = True,
    ) -> None:
        """`root` is what to save, if that is more than the run's own."""
        self.wait()
        if not wait:
            self.refuse_several_workers("wait=False")
            self.keeper.in_the_way(step, self.folder.listing(), replace=replace)
        # Every worker reads the variables, since that can be a collective.
        captured = capture(
            self.root if root is None else root,
            self.skip,
            skip_frozen=self._skip_frozen,
            list_trained=True,
        )
        write = partial(self.keeper.write, step, captured, record, replace=replace)
        if wait:
            self._on_chief(write)
        else:
            self._writer.start(captured, write)

    def refuse_several_workers(self, option: str) -> None:
        if self.workers.are_several:
            raise ArgumentError(
                f"{option} cannot be used with several workers, which must agree that a "
                "save has ended before they train on."
            )

    def restore(self, step: int | None, load: choosing.Use) -> int | None:
        self.wait()
        self._writer.wait_for_others()

        def choose(use: choosing.Use) -> int | None:
            if step is not None:
                return choosing.use_step(self.folder, step, use)
            return choosing.use_newest(self.folder, use, self.keeper.passed_over)

        if not self.workers.are_several:
            return choose(load)
        # Loading may build an optimizer, which is a collective. So no worker starts
        # until all have seen the step that the chief chose.
        chosen = self._on_chief(partial(choose, _verify))
        for use in () if chosen is None else (_verify, load):
            self._together(partial(choosing.use_step, self.folder, chosen or 0, use))
        return chosen

    def set_aside_after(self, step: int) -> None:
        self._on_chief(partial(self.keeper.rewind, step))

    def _on_chief(self, work: Callable[[], int | None]) -> int | None:
        return self._together(work if self.workers.is_chief else lambda: None)

    def _together(self, work: Callable[[], int | None]) -> int | None:
        """Returns the chief's step once all are done. If one raises, all do."""
        workers = self.workers
        try:
            step = work()
        except Exception:
            workers.agree(0, failed=True)
            raise
        step, failed = workers.agree(_NO_STEP if step is None else step, failed=False)
        if failed:
            raise CheckpointError(
                f"Another worker failed on {self.folder.path}, and its log says why."
            )
        return None if step == _NO_STEP else step


def _verify(file: WeightsFile, record: Record) -> None:
    file.check(list(file.tensors))
