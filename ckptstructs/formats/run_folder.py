"""A manager's folder. Each step carries its own record, so no list of them can go stale."""

import contextlib
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ckptstructs.errors import CorruptCheckpointError
from ckptstructs.formats.bundle import files, prefixes
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.run_records import RECORD_KEY, SETTINGS_KEY, Record, Settings
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.dtypes import Sort
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location
from ckptstructs.storage.store import is_on_the_web, probing, read_whole

SET_ASIDE = "set-aside"
_STEM = "ckptstructs-"
_STEP = rf"{_STEM}(0|[1-9]\d*)"
_OWN_FILE = re.compile(
    rf"\.?{_STEP}\.(index|data-\d+-of-\d+|ckptstructs-lock|ckptstructs-staging)"
)
_START_NOTE = f".{_STEM}start"
_WEIGHTS = (".h5", ".hdf5", ".keras", ".pt", ".pth", ".ckpt", ".safetensors")
# What Orbax, torch's distributed checkpoints and `transformers` put in a step's folder.
_IN_FOREIGN_STEPS = ("_CHECKPOINT_METADATA", ".distcp", "_model.bin", *_WEIGHTS)

# The names of each step's files, oldest step first.
Listing = dict[int, list[str]]


def step_of(prefix: str) -> int | None:
    match = re.fullmatch(_STEP, Path(prefix).name)
    return int(match[1]) if match else None


def record_in(file: Reader) -> Record | None:
    """A step's record, or None for a checkpoint that no manager wrote."""
    if RECORD_KEY not in file.tensors:
        return None
    try:
        record: Record = json.loads(file.read_text(RECORD_KEY))
        record["shards"] = file.shards
        record["metrics"] = {name: float(n) for name, n in record["metrics"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise file.damaged(f"{RECORD_KEY} cannot be parsed") from None
    return record


def settings_in(file: WeightsFile) -> Settings | None:
    """What made a step, or None if it does not say, as none did before version 3."""
    if SETTINGS_KEY not in file.tensors:
        return None
    try:
        return dict(json.loads(file.read_text(SETTINGS_KEY)))
    except (ValueError, TypeError, RecursionError):
        raise file.damaged(f"{SETTINGS_KEY} cannot be parsed") from None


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
    def __init__(self, path: Location) -> None:
        self.path = path
        self.store = locations.store_of(self.prefix(0))
        self._listed: tuple[set[str], Listing] = set(), {}

    def prefix(self, step: int) -> Location:
        return self.path / f"{_STEM}{step}"

    def listing(self) -> Listing:
        """A step whose files are those of the last call has the very same list."""
        names, (earlier, found) = set(self._names()), self._listed
        found = found.copy()
        for match in filter(None, map(_OWN_FILE.fullmatch, names ^ earlier)):
            step = int(match[1])
            if held := sorted({match[0]}.symmetric_difference(found.pop(step, ()))):
                found[step] = held
        self._listed = names, {step: found[step] for step in sorted(found)}
        return self._listed[1].copy()

    def _names(self) -> list[str]:
        if not is_on_the_web(self.path):
            return self.store.names()
        # A web server lists nothing, but the state file names the steps.
        steps = re.findall(rf'"{_STEP}"', self.state().decode(errors="replace"))
        return [files.index_name(f"{_STEM}{step}") for step in steps]

    def newest(self) -> int | None:
        """The newest step that is committed, whatever is in it."""
        listing = self.listing()
        return next((s for s in reversed(listing) if has_index(listing[s])), None)

    def foreign_checkpoints(self) -> list[str]:
        """The names of the files and folders of weights that are no steps of ours."""
        return [
            name
            for name in self.store.names()
            if not name.startswith(".")
            and (name.endswith((".index", *_WEIGHTS)) or self._is_foreign_step(name))
        ]

    def _is_foreign_step(self, name: str) -> bool:
        inside = locations.names_in(self.path / name) if name[-1].isdecimal() else []
        is_a_run = any(map(_OWN_FILE.fullmatch, inside))
        return not is_a_run and any(n.endswith(_IN_FOREIGN_STEPS) for n in inside)

    def has_foreign_state(self) -> bool:
        """Whether a file that is not ours has the name of the state file."""
        state = self.state()
        return bool(state) and _STEM.encode() not in state

    def start_note(self) -> dict[str, Any]:
        """What a `fit` noted as it began, if it has saved no step since."""
        try:
            return dict(json.loads(read_whole(self.store, _START_NOTE)))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}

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
                raise prefixes.lost_index_error(prefix) from None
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
        with probing(self.path):
            return read_whole(self.store, prefixes.STATE_FILE)
        return b""

    def is_listed(self, step: int) -> bool:
        return f'"{_STEM}{step}"'.encode() in self.state()

    @contextlib.contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Locks the folder against other writers. The methods below are for use inside this."""
        self.store.make(durable=True)
        with self.store.sole_writer(f".{_STEM}lock"):
            yield

    def write_state(
        self, newest: int, steps: Iterable[int], records: Mapping[int, Record]
    ) -> bytes:
        """Points TensorFlow, and `load_weights`, at `newest`. Returns the new state."""
        lines = [f'model_checkpoint_path: "{_STEM}{newest}"']
        lines += [f'all_model_checkpoint_paths: "{_STEM}{step}"' for step in steps]
        if copied := self.store.worth_copying(partial(json.dumps, records)):
            lines.append(f"# Records {copied}")
        state = "\n".join([*lines, f"# Revision {secrets.token_hex(8)}\n"]).encode()
        self._replace(prefixes.STATE_FILE, state)
        return state

    def write_start_note(self, note: dict[str, Any]) -> None:
        self._replace(_START_NOTE, json.dumps(note).encode())

    def delete_start_note(self) -> None:
        self.store.delete(_START_NOTE)

    def _replace(self, name: str, content: bytes) -> None:
        with self.store.changing(name), self.store.draft(name, durable=True) as draft:
            draft.publish(name, content)

    def set_aside(self, step: int, names: list[str]) -> Location:
        """Moves a step's files to a folder of their own. Returns their new prefix.

        The index goes last. After a crash half way, the step looks damaged and is set
        aside again, which takes the rest to the same folder.
        """
        name = self.prefix(step).name
        moved = sorted(n for n in names if not n.startswith("."))
        for count in itertools.count(1):
            folder = f"{SET_ASIDE}/{step}" + (f"-{count}" if count > 1 else "")
            there = locations.store_of(self.path / folder / name).names()
            if not has_index(there) and set(there).isdisjoint(moved):
                break
        with self.store.changing(name):
            self.store.move(moved, folder)
        return self.path / folder / name

    def set_all_aside(self) -> bool:
        """Moves every checkpoint to a folder of its own, which is then that run's folder.

        The state file goes last, so after a crash the rest follows to the same folder.
        Returns whether there was any.
        """
        self.delete_start_note()
        names, foreign = self.store.names(), self.foreign_checkpoints()
        stems = {name.removesuffix(".index") for name in foreign}
        moved = [
            name
            for name in names
            if not name.startswith(".")
            and (
                _OWN_FILE.fullmatch(name)
                or name in foreign
                or re.sub(rf"({files.DATA_SUFFIX}|\.meta)$", "", name) in stems
            )
        ]
        has_state = self.store.has(prefixes.STATE_FILE)
        moved += [prefixes.STATE_FILE] * has_state
        for count in itertools.count(1) if moved else ():
            there = locations.names_in(self.path / SET_ASIDE / f"run-{count}")
            if not there or (has_state and set(there).isdisjoint(moved)):
                self.store.move(moved, f"{SET_ASIDE}/run-{count}")
                break
        return bool(moved)
