"""The last step of a load: putting values that have been checked in place.

Undoing needs the old values, and so memory. That is spent on whatever runs a layer's or a
user's code, which goes first, and on everything if the load is small. The rest of a large
load streams from the file with signals held back, so only the disk or memory can stop it,
or the hooks of a torch module, which must see the loaded values.
"""

import contextlib
import errno
from collections.abc import Callable, Collection, Sequence

from ckptstructs import interrupts
from ckptstructs.adapters.keras.derived import DerivedState
from ckptstructs.adapters.torch.loading import ModuleLoad, restore_requires_grad
from ckptstructs.checkpoint import memory
from ckptstructs.checkpoint.receiving import Batch, Load, as_disk_failure, in_batches
from ckptstructs.checkpoint.verify import Verification
from ckptstructs.errors import CheckpointError, ReplacedError
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import Node
from ckptstructs.live.handlers import DoesNotFitError
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching.plan import Plan

UNDONE_UP_TO_BYTES = 256 << 20


class Loading:
    """Assigns all that a plan pairs and that is not held back, in a safe order."""

    def __init__(
        self,
        file: WeightsFile,
        plan: Plan,
        live: Walk,
        transfer: Transfer,
        held_back: Collection[Node],
        modules: Sequence[ModuleLoad],
        blank: Collection[Node] = (),
    ) -> None:
        """`blank` variables have no values to lose, so they need no check beforehand."""
        self._file, self._plan, self._live, self._transfer = file, plan, live, transfer
        self._held_back = held_back
        changed = {*plan.loads, *plan.states}.difference(held_back)
        self._derived = DerivedState(live, plan.active, changed)
        loads = {}
        for ours, saved in plan.loads.items():
            if ours not in held_back and (spec := saved[0].spec):
                if spec.dtype is not ours.dtype:
                    spec = Spec(ours.dtype, spec.shape)
                variable = live.objects[ours]
                loads[ours] = Load(
                    variable, saved[0].keys[""], spec, transfer.sharded(variable)
                )
        self._blank = [loads.pop(ours) for ours in list(loads) if ours in blank]
        undone, streamed = list(loads.values()), list[Load]()
        later: set[Node] = set()
        if sum(load.spec.size for load in undone) > UNDONE_UP_TO_BYTES:
            inputs = self._derived.inputs()
            inputs.update(
                *(module.variables for module in modules if module.may_not_fit)
            )
            later = {
                ours
                for ours, load in loads.items()
                if not (ours in inputs or transfer.runs_own_code(load.variable))
            }
            undone = [load for ours, load in loads.items() if ours not in later]
            streamed = [load for ours, load in loads.items() if ours in later]
        modules = [module for module in modules if module.changes(held_back)]
        self._modules = [
            m for m in modules if m.may_not_fit or later.isdisjoint(m.variables)
        ]
        self._last_modules = [m for m in modules if m not in self._modules]
        self._undone, self._streamed = (
            self._in_batches(undone),
            self._in_batches(streamed),
        )

    def _in_batches(self, loads: list[Load]) -> list[Batch]:
        """An array that is replaced comes last: filling another may make it right."""
        groups: tuple[list[Load], list[Load]] = [], []
        for load in loads:
            groups[not getattr(load.variable, "is_filled", True)].append(load)
        return [
            b for some in groups for b in in_batches(some, self._file, self._transfer)
        ]

    def memory_for_first_pass(self) -> dict[str, Array]:
        """Arrays, by key, that the caller must fill before `apply`.

        They are those that the second pass would hold at once anyway. So a small load
        reads each byte just once, in no more memory.
        """
        by_key: dict[str, Array] = {}
        for batch in self._streamed[:1] or self._undone:
            batch.offer_memory(by_key)
        return by_key

    def fill_blanks(self) -> None:
        """Reads each byte once, against its checksum, into the memory that keeps it."""
        if self._blank:
            self._file.check_sizes([load.key for load in self._blank])
            self._file.check_whole()
        for batch in self._in_batches(self._blank):
            batch.assign_unchecked()

    def apply(
        self,
        verified: Verification,
        undo: contextlib.ExitStack,
        confirm: Callable[[], object],
        finish: Callable[[], object],
    ) -> None:
        """Loads it all, and adds to `undo` for as long as that can be done.

        `confirm` is the last that can have it undone, and `finish` runs at the very end.
        """
        derived, transfer, edits = self._derived, self._transfer, self._live.edits
        trim = memory.trimmer() if self._streamed else None
        edits.on_undo = undo.callback
        undo.callback(derived.recompute_quietly)
        for module in self._modules:
            undo.callback(module.snapshot())
        for batch in self._undone:
            undo.callback(transfer.snapshot(batch.variables))
            batch.assign()
        if self._live.is_of_a_run:
            restore_requires_grad(
                self._live, self._plan, self._held_back, undo.callback
            )
        verified.plain.apply()
        for node, stored in verified.stored.items():
            if node in self._held_back:
                continue
            state = self._live.states[node]
            undo.callback(state.snapshot(transfer.session))
            try:
                with as_disk_failure(self._file):
                    state.write(stored, transfer.session)
            except DoesNotFitError as error:
                self._plan.mismatched[node] = str(error)
                raise
        for module in self._modules:
            module.run()
        derived.recompute()
        derived.refresh_traces()
        confirm()
        with interrupts.deferred():
            edits.on_undo = None
            undo.pop_all()
            interrupt = self._stream(trim) if trim else None
            self._finish_modules()
            finish()
            derived.note_as_adapted()
        if interrupt:
            raise interrupt

    def _finish_modules(self) -> None:
        try:
            for module in self._last_modules:
                module.run()
        except Exception as error:
            raise _partly_done(self._file, error) from error

    def _stream(self, trim: Callable[[], None]) -> BaseException | None:
        """Returns an interrupt that came without a signal, for raising at the end."""
        pending = self._streamed[::-1]
        # By the number of batches that were left. A second one there is taken as meant.
        interrupted: dict[int, KeyboardInterrupt] = {}
        while pending:
            try:
                pending[-1].assign()
                self._live.edits.flush()
                self._live.release_replaced()
                trim()
                pending.pop()
            except KeyboardInterrupt as error:
                if interrupted.setdefault(len(pending), error) is not error:
                    raise _partly_done(self._file, error) from error
            except Exception as error:
                raise _partly_done(self._file, error) from error
        return next(iter(interrupted.values()), None)


def _partly_done(file: WeightsFile, error: BaseException) -> BaseException:
    """An error of the same kind, which also says what state the root is left in."""
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    message = (
        f"The load of {file.name} is partly done: {cause.rstrip('.')}. The root now "
        "holds a mix of old values and new ones, so load again before you use it."
    )
    if isinstance(error, ReplacedError):
        return OSError(errno.EIO, message)
    if isinstance(error, OSError):
        return OSError(error.errno or errno.EIO, message)
    for kind in (MemoryError, KeyboardInterrupt):
        if isinstance(error, kind):
            return kind(message)
    return CheckpointError(message)
