"""What ckptstructs raises, warns with and reports."""

import dataclasses
import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class LoadReport:
    """What a load did, or would have done, as paths like `heads/depth/kernel`.

    Attributes:
        loaded: Restored from the file. Empty if the load failed.
        missing: In the root, but not in the file.
        unused: In the file, but not in the root.
        mismatched: On both sides, but of another shape, type or layout.
        ignored: Left out by `skip`, or by a rule: optimizer state when the root has
            no optimizer, for one.
        removed: Keys that went from the root's plain dicts, which take the file's whole.
        grown: Those of the loaded weights that `grow` has given just some of their values.
    """

    loaded: Sequence[str] = ()
    missing: Sequence[str] = ()
    unused: Sequence[str] = ()
    mismatched: Sequence[str] = ()
    ignored: Sequence[str] = ()
    removed: Sequence[str] = ()
    grown: Sequence[str] = ()

    def __repr__(self) -> str:
        counts = (f"{len(paths)} {name}" for name, paths in self.__dict__.items())
        return f"<LoadReport: {', '.join(counts)}>"


class CheckpointError(Exception):
    """A checkpoint cannot be saved or loaded. The message says what to do."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's files are damaged or incomplete."""


class MismatchError(CheckpointError, ValueError):
    """A checkpoint does not fit the model, and nothing was loaded.

    Attributes:
        report: The `LoadReport`, with every path that the message leaves out.
    """

    def __init__(self, message: str, report: LoadReport) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report)


class ArgumentError(CheckpointError, ValueError):
    """An argument names something that is not there, or cannot be used."""


class WriteError(CheckpointError, OSError):
    """The file system refused a checkpoint's files."""


class ReplacedError(FileNotFoundError):
    """A writer took a checkpoint away before all of it was read. Another try may do."""


class CheckpointWarning(UserWarning):
    """The category of every warning that ckptstructs gives."""


def warn(message: str) -> None:
    """Gives a `CheckpointWarning` that points at the user's own line."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("ckptstructs.", "contextlib")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def shortened(items: Sequence[str], most: int = 6, separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + more
