"""What this process remembers of each model's last `fit` in each folder."""

import dataclasses
import weakref
from typing import Any

from ckptstructs.formats.run_folder import Folder
from ckptstructs.storage import locations
from ckptstructs.training.position import History


@dataclasses.dataclass
class EarlierFit:
    """One `fit`, which keeps this up to date as it goes.

    Attributes:
        number: How many fits of the run came before it.
        first_step: The folder's newest step when it began, if it did not resume.
        last_step: The same when it ended. None if it has raised.
        made_with: The settings that its optimizers started with.
        last_seen: Their settings as training last left them.
        is_amid_others: Whether it went on from a step of a later `fit` of another process.
    """

    number: int
    history: History
    first_step: int | None = None
    last_step: int | None = None
    build_config: Any = None
    made_with: dict[str, Any] = dataclasses.field(default_factory=dict)
    last_seen: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_amid_others: bool = False

    def next_number(self, newest: int | None) -> int | None:
        """The number of a `fit` that goes on from the model as it is. None if it must load.

        It loads after a failure, or if someone else has changed the folder.
        """
        if self.last_step is not None:
            return self.number + 1 if newest == self.last_step else None
        return self.number if self.number and newest == self.first_step else None


_FITS: weakref.WeakKeyDictionary[Any, dict[str, EarlierFit]] = (
    weakref.WeakKeyDictionary()
)


def last(model: Any, folder: Folder) -> EarlierFit | None:
    return _FITS.get(model, {}).get(locations.identity(folder.path))


def note(model: Any, folder: Folder, fit: EarlierFit) -> None:
    _FITS.setdefault(model, {})[locations.identity(folder.path)] = fit
