"""Finds the step of a run to use, while a trainer may be deleting steps."""

import contextlib
import dataclasses
import errno
from collections.abc import Callable
from functools import partial
from typing import Literal, cast

from ckptstructs import errors
from ckptstructs.distributed.teams import ALONE, Rendezvous, Team
from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    ReplacedError,
)
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.run_folder import (
    Folder,
    Listing,
    has_index,
    record_in,
    step_of,
    with_finiteness,
)
from ckptstructs.formats.run_records import Ranking, Record, is_finite, latest_ranking
from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import OptimizerNode, StoredNode
from ckptstructs.graph.traversal import reachable
from ckptstructs.storage.store import retried

# A number, the best step, or with None the newest that is intact and, if any is, finite.
Step = int | Literal["best"] | None
# Does something with an open step, and changes nothing if that proves to be damaged.
Use = Callable[[Reader, Record], object]
# A `Use` that is one process of a rendezvous.
SharedUse = Callable[[Reader, Record, Rendezvous], object]


@dataclasses.dataclass
class Choice:
    """Chooses a step of a folder, and has it used.

    Attributes:
        ranking: What makes a step the best. By default, what the folder last ranked by.
        passed_over: Gains the steps that prove to be damaged or not finite.
        is_to_resume: Whether to give a best step as it was trained, and not as it was scored.
    """

    folder: Folder
    step: Step
    ranking: Ranking | None = None
    passed_over: set[int] = dataclasses.field(default_factory=set)
    is_to_resume: bool = False

    def use(
        self,
        use: SharedUse,
        team: Team | None = None,
        first: Callable[[], object] = lambda: None,
    ) -> int | None:
        """Returns the step, or None if the folder has none. The chief calls `first`."""
        if not team:
            first()
            return self._choose(partial(self._use, use, ALONE), is_alone=True)

        # The chief chooses, and each step that it tries has a rendezvous of its own.
        def lead(file: Reader, record: Record) -> None:
            choice.tell([False, step_of(file.name)])
            with team.rendezvous() as rendezvous:
                self._use(use, rendezvous, file, record)

        with team.rendezvous() as choice:
            if choice.is_chief:
                first()
                chosen = self._choose(lead, is_alone=False)
                choice.tell([True, chosen])
                return chosen
            while True:
                is_final, chosen = choice.tell(None)
                if is_final or chosen is None:
                    return cast(int | None, chosen)
                with (
                    contextlib.suppress(CorruptCheckpointError, ReplacedError),
                    team.rendezvous() as rendezvous,
                    self.folder.opened(chosen) as file,
                ):
                    self._use(use, rendezvous, file, record_in(file) or {})

    def _use(
        self, use: SharedUse, rendezvous: Rendezvous, file: Reader, record: Record
    ) -> None:
        was_averaged = record.get("scored_averages") and not self.is_to_resume
        if was_averaged and self.step is not None:
            records = self._records()
            ranking = self.ranking or latest_ranking(records)
            best = ranking.best(records) if ranking else []
            if self.step == "best" or self.step in best:
                file.substitute(_averages_in(file))
        use(file, record, rendezvous)

    def _records(self) -> dict[int, Record]:
        return {step: found for step, found in self.folder.records().items() if found}

    def _choose(self, use: Use, *, is_alone: bool) -> int | None:
        if self.step is None:
            return _use_newest(self.folder, use, self.passed_over, is_alone)
        return retried(partial(self._use_named, use))

    def _use_named(self, use: Use) -> int:
        step = self._best() if self.step == "best" else cast(int, self.step)
        try:
            with self.folder.opened(step) as file:
                if record := record_in(file):
                    use(file, record)
                    return step
        except CorruptCheckpointError:
            self.passed_over.add(step)
            raise
        except FileNotFoundError as error:
            if step in self.folder.records():
                raise  # It comes from `use`.
            if self.step == "best":  # A better one has just replaced it.
                raise ReplacedError(*error.args) from None
        held = errors.shortened([str(n) for n in self.folder.records()]) or "none"
        message = f"No step {step} among those kept ({held})"
        raise FileNotFoundError(errno.ENOENT, message, str(self.folder.path))

    def _best(self) -> int:
        found = self.folder.records()
        if damaged := [str(step) for step, record in found.items() if not record]:
            errors.warn(
                f"Step {errors.shortened(damaged)} in {self.folder.path} is damaged, so "
                "the best is chosen among the others."
            )
        records = {step: record for step, record in found.items() if record}
        ranking = self.ranking or latest_ranking(records)
        if ranking and (best := ranking._replace(most=1).best(records)):
            return best[0]
        reason = "it was saved without monitor=" if records else "it holds no steps"
        if ranking and records:
            reason = f"no finite step has a value for {ranking.monitor!r}"
        raise ArgumentError(f"{self.folder.path} has no best step: {reason}.")


def _averages_in(file: Reader) -> dict[str, str]:
    """For the key of each weight, that of its moving average."""
    nodes = reachable(file.graph().root)
    found = {
        weight.keys[""]: slot.keys[""]
        for optimizer in nodes
        if isinstance(optimizer, OptimizerNode)
        for (name, weight), slot in optimizer.slots.items()
        if name == keras_names.AVERAGES
        and isinstance(weight, StoredNode)
        and isinstance(slot, StoredNode)
        and weight.keys
    }
    if not found:
        raise CheckpointError(
            f"{file.name} was scored with its optimizer's averaged weights, but was saved "
            "without them. For the weights as they were trained, load that path."
        )
    return found


class _Gone(Exception):
    """A step was deleted after it was listed."""


def _use_newest(
    folder: Folder, use: Use, passed_over: set[int], checks_first: bool
) -> int | None:
    """Uses the newest good step. With `checks_first`, it is checked before a warning names it."""
    while True:
        state, listing = folder.state(), folder.listing()
        try:
            step = _Search(folder, listing, use, checks_first).run(passed_over)
        except _Gone as gone:
            if folder.listing() == listing and folder.state() == state:
                raise gone.args[0] from None
            continue
        if step is not None or folder.state() == state:
            return step


class _Search:
    def __init__(
        self, folder: Folder, listing: Listing, use: Use, checks_first: bool
    ) -> None:
        self._checks_first = checks_first
        self._folder, self._listing, self._use = folder, listing, use
        self._damage: dict[int, str] = {}
        self._not_finite: list[int] = []

    def run(self, passed_over: set[int]) -> int | None:
        for step in reversed(self._listing):
            if self._tried(step, must_be_finite=True):
                passed_over.update(self._damage, self._not_finite)
                return step
        for step in self._not_finite:
            if self._tried(step, must_be_finite=False):
                passed_over.update(self._damage)
                return step
        if self._damage:
            raise CorruptCheckpointError(
                f"Every checkpoint in {self._folder.path} is damaged. To start over, "
                f"move the folder away. {self._reasons()}"
            )
        return None

    def _tried(self, step: int, *, must_be_finite: bool) -> bool:
        try:
            try:
                opened = self._folder.opened(step)
            except FileNotFoundError as error:
                if has_index(self._listing[step]):
                    raise _Gone(error) from None
                return False
            with opened as file:
                if not (record := record_in(file)):
                    return False
                if must_be_finite and not is_finite(with_finiteness(file, record)):
                    self._not_finite.append(step)
                    return False
                if self._damage or self._not_finite:
                    # The warning may be made an error, so it comes before the load.
                    if self._checks_first:
                        file.check(list(file.tensors))
                    instead = " instead" if must_be_finite or self._damage else ""
                    errors.warn(f"Restoring step {step}{instead}. {self._reasons()}")
                self._use(file, record)
        except ReplacedError as error:
            raise _Gone(error) from None
        except CorruptCheckpointError as error:
            self._damage[step] = str(error)
            return False
        return True

    def _reasons(self) -> str:
        reasons = list(self._damage.values())
        if self._not_finite:
            steps = errors.shortened(list(map(str, self._not_finite)))
            reasons.append(f"The weights are not finite in step {steps}.")
        return errors.shortened(reasons, separator=" ")
