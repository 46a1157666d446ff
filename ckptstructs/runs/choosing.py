"""Finds the step to restore, while a trainer may be deleting steps."""

import errno
from collections.abc import Callable

from ckptstructs import errors
from ckptstructs.errors import CorruptCheckpointError, ReplacedError
from ckptstructs.formats.run_folder import (
    Folder,
    Listing,
    has_index,
    record_in,
    with_finiteness,
)
from ckptstructs.formats.run_records import Record, is_finite
from ckptstructs.formats.weights_file import WeightsFile

# Does something with an open step, and changes nothing if that proves to be damaged.
Use = Callable[[WeightsFile, Record], object]


class _Gone(Exception):
    """A step was deleted after it was listed."""


def use_step(folder: Folder, step: int, use: Use) -> int:
    try:
        with folder.opened(step) as file:
            if record := record_in(file):
                use(file, record)
                return step
    except FileNotFoundError:
        if step in folder.records():
            raise  # It comes from `use`.
    held = errors.shortened([str(other) for other in folder.records()]) or "none"
    message = f"No step {step} among those kept ({held})"
    raise FileNotFoundError(errno.ENOENT, message, str(folder.path))


def use_newest(
    folder: Folder, use: Use, passed_over: set[int], *, checks_first: bool
) -> int | None:
    """The newest that is intact and, if any is, finite. The others join `passed_over`.

    With `checks_first`, a warning names a step only once all of it is known to be intact.
    """
    while True:
        state, listing = folder.state(), folder.listing()
        try:
            step = _Search(folder, listing, use, checks_first).run(passed_over)
        except _Gone as gone:
            if folder.listing() == listing and folder.state() == state:
                raise gone.args[0] from None
            continue
        if step is not None:
            return step
        if folder.state() == state:
            break
    if foreign := folder.foreign_checkpoints():
        if folder.records():  # A trainer has just saved its first step.
            return use_newest(folder, use, passed_over, checks_first=checks_first)
        errors.warn(
            f"Starting over: {errors.shortened(foreign)} in {folder.path} did not come "
            "from this manager. To load one, use load_weights."
        )
    return None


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
