"""What ckptstructs raises and warns with."""

import sys
import warnings
from types import FrameType


class CheckpointWarning(UserWarning):
    """The category of every warning that ckptstructs gives."""


def warn(message: str) -> None:
    """Gives a `CheckpointWarning` that points at the user's own line."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("ckptstructs."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)
