"""Every change to a run's folder.

A step is deleted in one place, `_prune`, and only once it has been read, and newer good
steps have been read that replace it. All else that is in the way is set aside.
"""

import contextlib
import dataclasses
import errno
import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from ckptstructs import errors, interrupts
from ckptstructs.checkpoint.save import Capture
from ckptstructs.distributed.teams import Rendezvous
from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    WriteError,
)
from ckptstructs.formats.bundle import commit
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.run_folder import (
    Folder,
    Listing,
    has_index,
    noted_records,
    record_in,
    with_finiteness,
)
from ckptstructs.formats.run_records import RECORD_KEY, Record, is_finite
from ckptstructs.runs import finiteness
from ckptstructs.runs.retention import DEFAULT_KEEP, Keep, Retention
from ckptstructs.storage.store import cause_of

# So many of the newest steps are looked at again before an older one is deleted.
_LOOKED_AT_AGAIN = 4


class StepWriter:
    """Remembers the records that it has read, so a save need not read them all again.

    Attributes:
        passed_over: The steps that a restore found damaged or not finite.
        finite_at_start: What `finiteness.finite_arrays` gave as the run began.
    """

    def __init__(self, folder: Folder, retention: Retention, advice: str) -> None:
        """`advice` is what to tell a user who saves a step that is not new."""
        self.folder, self.retention, self._advice = folder, retention, advice
        self.passed_over: set[int] = set()
        self.has_start_note = False
        self.finite_at_start: dict[str, Any] = {}
        self._records: dict[int, Record] = {}
        # The steps that have an index. Those that need no tidying have their very list.
        self._whole: Listing = {}
        # The state file as this writer left it. If it differs, so may the records.
        self._state: bytes | None = None

    def in_the_way(self, step: int, listing: Listing, *, replace: bool) -> set[int]:
        """The steps that saving `step` sets aside. Raises if a good one is not older."""
        found = set()
        for other in [s for s in listing if s >= step or s in self.passed_over][::-1]:
            try:
                with self.folder.opened(other) as file:
                    record = record_in(file)
                    record = record and with_finiteness(file, record)
            except CorruptCheckpointError:
                found.add(other)
                continue
            except FileNotFoundError:
                if has_index(listing[other]):
                    raise
                continue
            if record is None:  # It is not a manager's.
                if other == step:
                    found.add(other)
            elif replace and other == step and other not in self.passed_over:
                continue
            elif self._gives_way(other, record, step, listing):
                found.add(other)
            elif other >= step:
                raise ArgumentError(
                    f"Cannot save step {step}: {self.folder.path} already holds step "
                    f"{other}. {self._advice}"
                )
        return found

    def _gives_way(
        self, other: int, record: Record, step: int, listing: Listing
    ) -> bool:
        if not is_finite(record):
            older = (self._read(s, closely=True) for s in reversed(listing) if s < step)
            if other in self.passed_over or any(r and is_finite(r) for r in older):
                return True
        return not self.folder.is_intact(other)

    def write(
        self,
        step: int,
        captured: Capture,
        record: Record,
        rendezvous: Rendezvous,
        *,
        replace: bool,
    ) -> None:
        """Writes a step, and prunes those that it replaces.

        Every process writes its part. All else is the chief's work.
        """
        faulty: list[str] = []
        record = record.copy()
        batches = self._noting_record(step, captured, record, faulty, rendezvous)
        prefix, sizes, texts = self.folder.prefix(step), captured.sizes, captured.texts
        write = partial(
            commit.write,
            prefix,
            batches,
            sizes,
            texts,
            durable=True,
            rendezvous=rendezvous,
        )
        if rendezvous.is_chief:
            with self.folder.sole_writer():
                self._write(step, record, write, replace=replace)
        else:
            write()
        rendezvous.meet()
        if faulty:
            errors.warn(
                f"Step {step} is saved, but {errors.shortened(faulty)} hold NaN or "
                "infinity. It replaces no finite step, and a resume prefers one of those."
            )

    def _noting_record(
        self,
        step: int,
        captured: Capture,
        record: Record,
        faulty: list[str],
        rendezvous: Rendezvous,
    ) -> Iterator[Sequence[Tensor]]:
        """The batches. After them comes the record, once it is known what is not finite."""
        suspects: list[finiteness.Suspect] = []
        for batch in captured.batches:
            suspects += finiteness.suspects_among(
                batch, captured.floats, self.finite_at_start
            )
            yield batch
            del batch

        def judge(everyones: list[Any]) -> Any:
            finite = [s for s, r in self._records.items() if s <= step and is_finite(r)]
            if not finite:
                return finiteness.judge(everyones, captured.floats, {}, None)
            earlier, opened = (
                self._records[max(finite)],
                partial(self.folder.opened, max(finite)),
            )
            return finiteness.judge(everyones, captured.floats, earlier, opened)

        faulty[:], noted = rendezvous.meet(suspects, judge)
        record.update(noted, finite=not faulty, time=time.time())
        captured.texts[RECORD_KEY] = json.dumps(record).encode()

    def _write(
        self, step: int, record: Record, write: Callable[..., None], *, replace: bool
    ) -> None:
        folder, listing = self.folder, self.folder.listing()
        aside = self.in_the_way(step, listing, replace=replace)
        aside |= self._survey(listing, aside)
        retention = dataclasses.replace(self.retention, keep=self._keep())
        record.update(retention.as_record())
        aside |= self._read_records(retention)
        with self._having_set_aside(aside):
            self._set_aside(aside, listing)
            self.passed_over = set()
            write(names=listing.get(step, []))
        try:
            with folder.opened(step) as file:
                self._records[step] = record_in(file) or record
        except (FileNotFoundError, CorruptCheckpointError):
            message = f"Step {step} was deleted or changed as it was saved"
            raise OSError(errno.EIO, message, str(folder.path)) from None
        try:
            self._prune(step, listing, retention)
        except OSError as error:
            if not has_index(folder.listing().get(step, ())):
                raise
            errors.warn(
                f"Step {step} is saved, but the older steps that it replaces may still "
                f"be there, and TensorFlow may take one for the newest. {cause_of(error)}."
            )

    @contextlib.contextmanager
    def _having_set_aside(self, steps: Collection[int]) -> Iterator[None]:
        """Wraps work that moves these steps, so that its errors do not say 'nothing changed'."""
        try:
            yield
        except WriteError as error:
            if not (moved := sorted(set(steps).difference(self.folder.listing()))):
                raise
            listed = errors.shortened(list(map(str, moved)))
            message = f"{cause_of(error)}. Step {listed} has been moved to set-aside."
            raise WriteError(error.errno, message) from error

    def rewind(self, step: int) -> None:
        with self.folder.sole_writer():
            listing = self.folder.listing()
            self._state = None
            records = noted_records(self.folder.state(), listing)
            later = [other for other in listing if other > step]
            with self._having_set_aside(later):
                self.folder.write_state(step, listing, records)
                with interrupts.deferred():
                    for other in reversed(later):
                        self.folder.set_aside(other, listing.pop(other))
                    self.folder.write_state(step, listing, records)

    def start_afresh(self) -> bool:
        """Sets aside whatever the folder holds. Returns whether it held anything."""
        if not self.folder.store.names():
            return False
        with self.folder.sole_writer(), interrupts.deferred():
            self._state = None
            self.passed_over.clear()
            return self.folder.set_all_aside()

    def note_start(self, note: dict[str, Any]) -> None:
        with self.folder.sole_writer():
            self.folder.write_start_note(note)

    def _read(self, step: int, *, closely: bool = False) -> Record | None:
        """A step's record, if it is a manager's, and its index and its files' sizes are right."""
        try:
            with self.folder.opened(step) as file:
                file.check_sizes(list(file.tensors))
                record = record_in(file)
                if not (record and closely) or "finite" in record:
                    return record
                known = self._records.get(step, {})
                return known if "finite" in known else with_finiteness(file, record)
        except CorruptCheckpointError:
            self.passed_over.add(step)
        except (OSError, CheckpointError):
            pass  # That says nothing about the step, which is left alone.
        return None

    def _survey(self, listing: Listing, aside: Collection[int]) -> set[int]:
        """Looks at the steps whose files are new. Returns those that have lost their index."""
        state, self._state = self._state, None
        if (present := self.folder.state()) != state:
            self._records, self._whole = noted_records(present, listing), {}
        for step in {
            *aside,
            *(self._whole.keys() | self._records.keys()) - listing.keys(),
        }:
            self._forget(step)
        store, untidy, damaged = self.folder.store, [], set()
        known = self._whole.get
        for step in [
            s for s, n in listing.items() if known(s) is not n and s not in aside
        ]:
            names = listing[step]
            if has_index(names):
                self._whole[step] = names
                if _is_untidy(names) and (self._records.get(step) or self._read(step)):
                    untidy.append((self.folder.prefix(step), names))
                    self._whole[step] = names.copy()
                continue
            self._forget(step)
            prefix = self.folder.prefix(step)
            if not store.is_changing(prefix.name) or self.folder.is_listed(step):
                damaged.add(step)
            # A save or a deletion crashed here, or in a bucket is under way.
            elif all(map(store.is_abandoned, names)):
                # On Windows, another program may still hold a file.
                with contextlib.suppress(PermissionError):
                    commit.remove(prefix, listing.pop(step))
        for prefix, names in store.affordable(untidy):
            commit.tidy(prefix, names)
        return damaged

    def _forget(self, step: int) -> None:
        self._whole.pop(step, None)
        self._records.pop(step, None)

    def _keep(self) -> Keep:
        """How many steps to keep. An error in reading that must not become a default."""
        if self.retention.keep is not ...:
            return self.retention.keep
        for step in sorted(self._whole, reverse=True):
            record = self._records.get(step)
            with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
                if record is None:
                    with self.folder.opened(step) as file:
                        record = record_in(file)
            if record:
                # Before version 3 it was not recorded.
                keep: Keep = record.get("keep", max(DEFAULT_KEEP, len(self._whole)))
                return keep
        return max(DEFAULT_KEEP, len(self._whole))

    def _read_records(self, retention: Retention) -> set[int]:
        """Reads all that are new or, if no step can be deleted, just the newest few.

        Returns the steps that prove to be damaged.
        """
        may_delete = (
            isinstance(retention.keep, int) and len(self._whole) >= retention.keep
        )
        steps = self._whole.keys() - self._records.keys() if may_delete else self._whole
        count, finite, damaged = len(self._records), 0, set()
        for step in sorted(steps, reverse=True):
            if record := self._records.get(step) or self._read(step):
                self._records[step] = record
                finite += is_finite(record)
            elif step in self.passed_over:
                damaged.add(step)
                self._forget(step)
            if finite >= _LOOKED_AT_AGAIN and not may_delete:
                break
        if len(self._records) > count:
            self._records = {
                step: self._records[step] for step in sorted(self._records)
            }
        return damaged

    def _set_aside(self, steps: Collection[int], listing: Listing) -> None:
        if steps and self._records:
            whole = [step for step, names in listing.items() if has_index(names)]
            self.folder.write_state(max(self._records), whole, self._records)
        for step in sorted(steps, reverse=True):
            self.folder.set_aside(step, listing.pop(step))

    def _prune(self, step: int, listing: Listing, retention: Retention) -> None:
        records = self._records
        looked_at = {step}
        while doomed := records.keys() - retention.kept(records):
            newest = [s for s in records if is_finite(records[s])][-_LOOKED_AT_AGAIN:]
            unsure = {*doomed, *newest, *retention.best(records)} - looked_at
            looked_at |= unsure
            if not unsure:
                break
            for other in unsure:
                if record := self._read(other, closely=True):
                    records[other] = record
                else:
                    del records[other]
        staying = (
            {s: r for s, r in records.items() if s not in doomed} if doomed else records
        )
        steps = sorted({*self._whole, step} - doomed)
        state = self.folder.write_state(step, steps, staying)
        for other in sorted(doomed):
            commit.remove(self.folder.prefix(other), listing[other])
            self._forget(other)
        if self.has_start_note:
            self.folder.delete_start_note()
        self._state, self.has_start_note = state, False


def _is_untidy(names: Sequence[str]) -> bool:
    """Whether a crashed save has left scratch files, or the data of a second version."""
    counts = {name.rpartition("-of-")[2] for name in names if ".data-" in name}
    return len(counts) > 1 or any(name.startswith(".") for name in names)
