"""The second pass of a load: putting values that have been checked in place.

Undoing needs the old values, and so memory. That is spent on whatever runs a layer's or a
user's code, which goes first, and on everything if the load is small. The rest of a large
load streams from the file with signals held back, so only the disk or memory can stop it.
"""

import contextlib
import errno
from collections.abc import Callable

from ckptstructs import errors, interrupts
from ckptstructs.adapters.keras.derived import DerivedState
from ckptstructs.adapters.transfer import Transfer
from ckptstructs.adapters.walk import Walk
from ckptstructs.checkpoint import check, heap
from ckptstructs.checkpoint.receiving import Load, as_disk_failure, in_batches
from ckptstructs.errors import CheckpointError, ReplacedError
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import VariableNode
from ckptstructs.matching.plan import Plan

UNDONE_UP_TO_BYTES = 256 << 20


class Loading:
    """All that a plan pairs, in the order in which it will be loaded."""

    def __init__(
        self, file: WeightsFile, plan: Plan, live: Walk, transfer: Transfer
    ) -> None:
        self._file, self._transfer = file, transfer
        self._derived = DerivedState(live, plan.active, plan.loads.keys())
        self._states = [
            (state, check.StoredArrays(file, plan.loads[node][0]))
            for node, state in live.states.items()
            if node in plan.loads
        ]
        loads = {}
        for ours, saved in plan.loads.items():
            if isinstance(ours, VariableNode) and (spec := saved[0].spec):
                if spec.dtype is not ours.dtype:
                    spec = Spec(ours.dtype, spec.shape)
                variable = live.objects[ours]
                spread = transfer.spread(variable)
                loads[ours] = Load(variable, saved[0].keys[""], spec, spread)
        undone, streamed = list(loads.values()), list[Load]()
        if sum(load.spec.size for load in undone) > UNDONE_UP_TO_BYTES:
            inputs, undone = self._derived.inputs(), []
            for ours, load in loads.items():
                is_risky = ours in inputs or transfer.runs_own_code(load.variable)
                (undone if is_risky else streamed).append(load)
        self._undone = in_batches(undone, file, transfer)
        self._streamed = in_batches(streamed, file, transfer)

    def memory_for_first_pass(self) -> dict[str, Array]:
        """Arrays, by key, that the caller must fill before `apply`.

        They are those that the second pass would hold at once anyway. So a small load
        reads each byte just once, in no more memory.
        """
        by_key: dict[str, Array] = {}
        for batch in self._streamed[:1] or self._undone:
            batch.offer_memory(by_key)
        return by_key

    def apply(self, finish: Callable[[], object]) -> None:
        """Loads it all. `finish` runs once nothing can be undone any more."""
        derived, transfer = self._derived, self._transfer
        trim = heap.trimmer() if self._streamed else None
        undo = contextlib.ExitStack()
        try:
            undo.callback(derived.recompute_quietly)
            for batch in self._undone:
                undo.callback(transfer.keep(batch.variables))
                batch.assign()
            for state, arrays in self._states:
                undo.callback(state.keep(transfer.session))
                with as_disk_failure(self._file):
                    state.write(arrays, transfer.session)
            derived.recompute()
            with interrupts.held():
                undo.pop_all()
                interrupt = self._stream(trim) if trim else None
                finish()
                derived.note_as_adapted()
                stale = derived.refresh_traces() if transfer.is_eager else []
        except BaseException:
            with interrupts.held():
                undo.close()
            raise
        if interrupt:
            raise interrupt
        if stale:
            errors.warn(
                f"The load is complete, but a tf.data pipeline, a tf.function or an outer "
                f"model traced {errors.shortened(stale)} before it, and goes on using the "
                "old vocabulary or statistics. Make those again, or load first."
            )

    def _stream(self, trim: Callable[[], None]) -> BaseException | None:
        """Returns an interrupt that came without a signal, for raising at the end."""
        pending = self._streamed[::-1]
        # By the number of batches that were left. A second one there is taken as meant.
        interrupted: dict[int, KeyboardInterrupt] = {}
        while pending:
            try:
                pending[-1].assign()
                trim()
                pending.pop()
            except KeyboardInterrupt as error:
                if interrupted.setdefault(len(pending), error) is not error:
                    raise _partly_done(self._file, error) from error
            except Exception as error:
                raise _partly_done(self._file, error) from error
        return next(iter(interrupted.values()), None)


def _partly_done(file: WeightsFile, error: BaseException) -> BaseException:
    """The same kind of error, with the state that it leaves the root in."""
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
