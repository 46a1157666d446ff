"""Every change to a run's folder.

A step is deleted in one place, `_prune`, and only once it has been read, and newer good
steps have been read that replace it. All else that is in the way is set aside.
"""

import errno
import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from ckptstructs import errors, interrupts
from ckptstructs.checkpoint.save import Capture
from ckptstructs.distributed.teams import Talk
from ckptstructs.errors import ArgumentError, CheckpointError, CorruptCheckpointError
from ckptstructs.formats.bundle import commit
from ckptstructs.formats.bundle.files import data_names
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
from ckptstructs.runs.retention import Retention

# So many of the newest steps are looked at again before an older one is deleted.
_LOOKED_AT_AGAIN = 4


class Keeper:
    """Remembers the records that it has read, so a save need not read them all again.

    Attributes:
        passed_over: The steps that a restore found damaged or not finite.
    """

    def __init__(self, folder: Folder, retention: Retention, advice: str) -> None:
        """`advice` is what to tell a user who saves a step that is not new."""
        self.folder, self.retention, self._advice = folder, retention, advice
        self.passed_over: set[int] = set()
        self._records: dict[int, Record] = {}
        # The state file as this keeper left it. If it differs, so may the records.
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
        self, step: int, captured: Capture, record: Record, talk: Talk, *, replace: bool
    ) -> None:
        """Writes a step, and prunes those that it replaces.

        Every process writes its part. All else is the chief's work.
        """
        faulty: list[str] = []
        record = {**record, **self.retention.as_record()}
        batches = self._noting_record(step, captured, record, faulty, talk)
        prefix, sizes, texts = self.folder.prefix(step), captured.sizes, captured.texts
        write = partial(
            commit.write, prefix, batches, sizes, texts, durable=True, talk=talk
        )
        if talk.is_chief:
            with self.folder.sole_writer():
                self._write(step, record, write, replace=replace)
        else:
            write()
        talk.meet()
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
        talk: Talk,
    ) -> Iterator[Sequence[Tensor]]:
        """The batches. After them comes the record, once it is known what is not finite."""
        suspects = []
        for batch in captured.batches:
            suspects += finiteness.suspects_among(batch, captured.floats)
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

        faulty[:], noted = talk.meet(suspects, judge)
        record.update(noted, finite=not faulty, time=time.time())
        captured.texts[RECORD_KEY] = json.dumps(record).encode()

    def _write(
        self, step: int, record: Record, write: Callable[..., None], *, replace: bool
    ) -> None:
        folder, listing = self.folder, self.folder.listing()
        aside = self.in_the_way(step, listing, replace=replace)
        aside |= self._survey(listing, aside)
        self._set_aside(aside, listing)
        self.passed_over = set()
        write(names=listing.get(step, []))
        try:
            with folder.opened(step) as file:
                self._records[step] = record_in(file) or record
        except (FileNotFoundError, CorruptCheckpointError):
            message = f"Step {step} was deleted or changed as it was saved"
            raise OSError(errno.EIO, message, str(folder.path)) from None
        self._prune(step, listing)

    def rewind(self, step: int) -> None:
        with self.folder.sole_writer():
            listing = self.folder.listing()
            self._state = None
            records = noted_records(self.folder.state(), listing)
            self.folder.write_state(step, listing, records)
            with interrupts.held():
                for later in reversed([s for s in listing if s > step]):
                    self.folder.set_aside(later, listing.pop(later))
                self.folder.write_state(step, listing, records)

    def _read(self, step: int, *, closely: bool = False) -> Record | None:
        """None unless it is a manager's step whose index and files' sizes are right."""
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
        """Reads the records that are new. Returns the steps that prove to be damaged."""
        state, self._state = self._state, None
        present = self.folder.state()
        known = self._records if state == present else noted_records(present, listing)
        store, untidy = self.folder.store, []
        self._records, damaged = {}, set()
        for step, names in list(listing.items()):
            if step in aside:
                continue
            has_scratch = any(name.startswith(".") for name in names)
            if has_index(names):
                if record := known.get(step) or self._read(step):
                    self._records[step] = record
                elif step in self.passed_over:
                    damaged.add(step)
                prefix = self.folder.prefix(step)
                if record and (has_scratch or len(data_names(names, prefix.name)) > 1):
                    untidy.append((prefix, names))
            elif store.is_changing(
                self.folder.prefix(step).name
            ) and not self.folder.is_listed(step):
                # A save or a deletion crashed here, or in a bucket is under way.
                if all(map(store.is_abandoned, names)):
                    commit.remove(self.folder.prefix(step), listing.pop(step))
            else:
                damaged.add(step)
        for prefix, names in store.affordable(untidy):
            commit.tidy(prefix, names)
        return damaged

    def _set_aside(self, steps: Collection[int], listing: Listing) -> None:
        if steps and self._records:
            self.folder.write_state(
                max(self._records), self._whole(listing), self._records
            )
        for step in sorted(steps, reverse=True):
            self.folder.set_aside(step, listing.pop(step))

    def _whole(self, listing: Listing) -> list[int]:
        return [step for step, names in listing.items() if has_index(names)]

    def _prune(self, step: int, listing: Listing) -> None:
        records, retention = self._records, self.retention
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
        staying = sorted({*self._whole(listing), step} - doomed)
        state = self.folder.write_state(
            step, staying, {s: records[s] for s in staying if s in records}
        )
        for other in sorted(doomed):
            commit.remove(self.folder.prefix(other), listing[other])
            del records[other]
        self._state = state
