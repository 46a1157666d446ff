"""A manager's folder. Each checkpoint carries its own record, so no index can go stale."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from ckptstructs.checkpoint.save import Capture
from ckptstructs.errors import CorruptCheckpointError
from ckptstructs.formats.bundle import commit, location, protos
from ckptstructs.formats.opening import opened
from ckptstructs.storage import disk, locks

# JSON: the `metrics` that the step was saved with, and the callback's `progress`.
RECORD_KEY = "_CKPTSTRUCTS_RECORD"
_STEM = "ckptstructs-"
_OWN_FILE = re.compile(
    rf"\.?{_STEM}(0|[1-9]\d*)\.(index|data-\d+-of-\d+|ckptstructs-lock|ckptstructs-staging)"
)

Record = dict[str, Any]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def prefix(self, step: int) -> Path:
        return self.path / f"{_STEM}{step}"

    def _steps_with_files(self) -> set[int]:
        names = os.listdir(self.path) if self.path.exists() else []
        return {int(match[1]) for name in names if (match := _OWN_FILE.fullmatch(name))}

    def records(self) -> dict[int, Record | None]:
        """Each committed step, oldest first, with its record, or None if that is damaged."""
        found: dict[int, Record | None] = {}
        for step in sorted(self._steps_with_files()):
            prefix = self.prefix(step)
            if not location.index_of(prefix).exists():
                # Data with no index is a crashed save, unless it was once committed.
                if (
                    location.has_lost_its_index(prefix)
                    and f'"{prefix.name}"' in self._state()
                ):
                    found[step] = None
                continue
            try:
                with opened(prefix) as file:
                    if RECORD_KEY in file.tensors:  # Otherwise it is not a manager's.
                        found[step] = json.loads(file.read_text(RECORD_KEY))
            except CorruptCheckpointError:
                found[step] = None
            except FileNotFoundError:
                pass  # Another process has just deleted it.
        return found

    def _state(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return (self.path / location.STATE_FILE).read_text(errors="replace")
        return ""

    def verify(self, step: int) -> None:
        with opened(self.prefix(step)) as file:
            file.check(list(file.tensors))

    def is_intact(self, step: int) -> bool:
        try:
            self.verify(step)
        except CorruptCheckpointError:
            return False
        return True

    def foreign_checkpoints(self) -> list[str]:
        return sorted(file.name for file in self.path.glob("*.index"))

    @contextlib.contextmanager
    def sole_writer(self) -> Iterator[None]:
        disk.make_folder(self.path, durable=True)
        with locks.sole_writer(self.path / f".{_STEM}lock"):
            yield

    def write(self, step: int, capture: Capture, record: Record) -> None:
        capture.texts[RECORD_KEY] = json.dumps(record).encode()
        capture.write(self.prefix(step), fsync=True)

    def keep_only(self, kept: list[int], among: set[int]) -> None:
        """Points TensorFlow at the newest step, and then deletes the other `among`."""
        names = [self.prefix(step).name for step in kept]
        state = protos.State(
            model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
        )
        staged = self.path / f".{_STEM}state"
        staged.write_text(text_format.MessageToString(state))
        disk.flush_path(staged, self.path)
        os.replace(staged, self.path / location.STATE_FILE)
        disk.flush_path(self.path, self.path)
        for step in self._steps_with_files():
            prefix = self.prefix(step)
            if step in kept:
                commit.tidy(prefix)
            elif step in among or not location.index_of(prefix).exists():
                commit.remove(prefix)
