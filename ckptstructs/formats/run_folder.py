"""A manager's folder. Each step carries its own record, so no list of them can go stale."""

import contextlib
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ckptstructs.errors import ArgumentError, CorruptCheckpointError
from ckptstructs.formats.bundle import files, location
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.run_records import RECORD_KEY, Record
from ckptstructs.graph.dtypes import Sort
from ckptstructs.storage import places
from ckptstructs.storage.places import Place
from ckptstructs.storage.store import is_on_the_web, read_whole

SET_ASIDE = "set-aside"
_STEM = "ckptstructs-"
_STEP = rf"{_STEM}(0|[1-9]\d*)"
_OWN_FILE = re.compile(
    rf"\.?{_STEP}\.(index|data-\d+-of-\d+|ckptstructs-lock|ckptstructs-staging)"
)

# The names of each step's files, oldest step first.
Listing = dict[int, list[str]]


def step_of(prefix: str) -> int | None:
    match = re.fullmatch(_STEP, Path(prefix).name)
    return int(match[1]) if match else None


def record_in(file: Reader) -> Record | None:
    """None for a checkpoint that no manager wrote."""
    if RECORD_KEY not in file.tensors:
        return None
    try:
        record: Record = json.loads(file.read_text(RECORD_KEY))
        record["shards"] = file.shards
        record["metrics"] = {name: float(n) for name, n in record["metrics"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise file.damaged(f"{RECORD_KEY} cannot be parsed") from None
    return record


def noted_records(state: bytes, listing: Listing) -> dict[int, Record]:
    """The copies in a bucket's state file, which spare some requests for each step.

    One counts only while the data that it was read from is there.
    """
    line = re.search(rb"^# Records (.*)$", state, re.MULTILINE)
    try:
        noted = {
            int(step): r for step, r in json.loads(line[1] if line else "{}").items()
        }
        return {
            step: noted[step]
            for step, names in listing.items()
            if step in noted
            and has_index(names)
            and noted[step]["shards"] in files.data_names(names, f"{_STEM}{step}")
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def with_finiteness(file: Reader, record: Record) -> Record:
    """The record, with whether the step's weights were finite.

    Version 1 did not record it. There, a NaN in any tensor but a scalar counts.
    """
    if "finite" in record:
        return record
    floats = [
        k for k, s in file.tensors.items() if s.dtype.sort is Sort.FLOAT and s.shape
    ]
    arrays = map(file.read, file.in_turn(floats))
    return {**record, "finite": not any((array != array).any() for array in arrays)}


def has_index(names: Iterable[str]) -> bool:
    return any(name.endswith(".index") for name in names)


class Folder:
    def __init__(self, path: Place) -> None:
        self.path = path
        self.store = places.store_of(self.prefix(0))
        if is_on_the_web(path):  # It would look empty, and the run start over.
            raise ArgumentError(
                f"{path} cannot be listed, as a run's folder must be. load_weights can "
                "read its newest step."
            )

    def prefix(self, step: int) -> Place:
        return self.path / f"{_STEM}{step}"

    def listing(self) -> Listing:
        found: Listing = {}
        for match in filter(None, map(_OWN_FILE.fullmatch, self.store.names())):
            found.setdefault(int(match[1]), []).append(match[0])
        return dict(sorted(found.items()))

    def foreign_checkpoints(self) -> list[str]:
        return [name for name in self.store.names() if name.endswith(".index")]

    def opened(self, step: int) -> contextlib.closing[Reader]:
        """Raises FileNotFoundError if the step is not committed yet, or is deleted."""
        prefix = self.prefix(step)
        with contextlib.suppress(FileNotFoundError):
            return contextlib.closing(Reader(prefix))
        # The state file lists a step only between its commit and its deletion.
        was_listed = self.is_listed(step)
        try:
            return contextlib.closing(Reader(prefix))
        except FileNotFoundError:
            has_data = was_listed and files.data_names(self.store.names(), prefix.name)
            if has_data and self.is_listed(step):
                raise location.lost_index_error(prefix) from None
            raise

    def records(self) -> dict[int, Record | None]:
        """Each committed step, oldest first, with its record, or None if that is damaged."""
        while True:
            state, listing, found = self.state(), self.listing(), {}
            noted = noted_records(state, listing)
            for step in listing:
                if step in noted:
                    found[step] = noted[step]
                    continue
                try:
                    with self.opened(step) as file:
                        if record := record_in(file):
                            found[step] = record
                except CorruptCheckpointError:
                    found[step] = {}
                except FileNotFoundError:
                    pass
            # A trainer may have replaced every step that was listed.
            if found or self.state() == state:
                return {step: record or None for step, record in found.items()}

    def is_intact(self, step: int) -> bool:
        try:
            with self.opened(step) as file:
                for key in file.in_turn(list(file.tensors)):
                    file.check([key])
        except CorruptCheckpointError:
            return False
        return True

    def state(self) -> bytes:
        """The content of the state file, which differs after every change of the folder."""
        try:
            return read_whole(self.store, location.STATE_FILE)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def is_listed(self, step: int) -> bool:
        return f'"{_STEM}{step}"'.encode() in self.state()

    @contextlib.contextmanager
    def sole_writer(self) -> Iterator[None]:
        """All that follows is for use inside this."""
        self.store.make(durable=True)
        with self.store.sole_writer(f".{_STEM}lock"):
            yield

    def write_state(
        self, newest: int, steps: Iterable[int], records: Mapping[int, Record]
    ) -> bytes:
        """Points TensorFlow, and `load_weights`, at `newest`. Returns the new state."""
        lines = [f'model_checkpoint_path: "{_STEM}{newest}"']
        lines += [f'all_model_checkpoint_paths: "{_STEM}{step}"' for step in steps]
        if copied := self.store.worth_copying(json.dumps(records)):
            lines.append(f"# Records {copied}")
        state = "\n".join([*lines, f"# Revision {secrets.token_hex(8)}\n"]).encode()
        name = location.STATE_FILE
        with self.store.changing(name), self.store.draft(name, durable=True) as draft:
            draft.publish(name, state)
        return state

    def set_aside(self, step: int, names: list[str]) -> Place:
        """Moves a step's files to a folder of their own. Returns their new prefix.

        The index goes last. After a crash half way, the step looks damaged and is set
        aside again, which takes the rest to the same folder.
        """
        name = self.prefix(step).name
        moved = sorted(n for n in names if not n.startswith("."))
        for count in itertools.count(1):
            folder = f"{SET_ASIDE}/{step}" + (f"-{count}" if count > 1 else "")
            there = places.store_of(self.path / folder / name).names()
            if not has_index(there) and set(there).isdisjoint(moved):
                break
        with self.store.changing(name):
            self.store.move(moved, folder)
        return self.path / folder / name
