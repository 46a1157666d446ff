"""The second pass of a load: putting values that have been checked in place.

Undoing needs the old values, and so memory. That is spent on whatever runs a layer's or a
user's code, which goes first, and on everything if the load is small. The rest of a large
load streams from the file with signals held back, so only the disk or memory can stop it.
"""

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptstructs import errors, interrupts, threads
from ckptstructs.checkpoint import check, heap
from ckptstructs.errors import CheckpointError, CorruptCheckpointError
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.frameworks.keras.derived import DerivedState
from ckptstructs.frameworks.spread import Spread
from ckptstructs.frameworks.transfer import Transfer
from ckptstructs.frameworks.walk import Walk
from ckptstructs.graph import regions
from ckptstructs.graph.dtypes import DType, Spec
from ckptstructs.graph.nodes import VariableNode
from ckptstructs.matching.plan import Plan

UNDONE_UP_TO_BYTES = 256 << 20


class _Load(NamedTuple):
    variable: object
    key: str
    spec: Spec  # The stored shape, in the variable's type.
    size: int  # What it counts for in a batch.
    spread: Spread | None


def apply(
    file: WeightsFile,
    plan: Plan,
    live: Walk,
    transfer: Transfer,
    finish: Callable[[], object],
) -> None:
    """Loads all that `plan` pairs. `finish` runs once nothing can be undone any more."""
    derived = DerivedState(live, plan.active, plan.loads.keys())
    loads = {
        ours: _load_of(
            live.objects[ours], saved[0].keys[""], _in_type(spec, ours.dtype), transfer
        )
        for ours, saved in plan.loads.items()
        if isinstance(ours, VariableNode) and (spec := saved[0].spec)
    }
    first = list(loads.values())
    rest: list[_Load] = []
    if sum(load.spec.size for load in first) > UNDONE_UP_TO_BYTES:
        inputs, first = derived.inputs(), []
        for ours, load in loads.items():
            is_risky = ours in inputs or transfer.runs_own_code(load.variable)
            (first if is_risky else rest).append(load)

    undo = contextlib.ExitStack()
    try:
        undo.callback(derived.recompute_quietly)
        for batch in _batches(first):
            undo.callback(transfer.keep([load.variable for load in batch]))
            _assign(file, batch, transfer)
        for node, state in live.states.items():
            if node in plan.loads:
                undo.callback(state.keep(transfer.session))
                with _as_disk_failure(file):
                    state.write(
                        check.StoredArrays(file, plan.loads[node][0]), transfer.session
                    )
        derived.recompute()
        trim = heap.trimmer()
        with interrupts.held():
            undo.pop_all()
            interrupt = _stream(file, rest, transfer, trim)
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


def _in_type(spec: Spec, dtype: DType) -> Spec:
    return spec if spec.dtype is dtype else Spec(dtype, spec.shape)


def _load_of(variable: object, key: str, spec: Spec, transfer: Transfer) -> _Load:
    if not (spread := transfer.spread(variable)):
        return _Load(variable, key, spec, spec.size, None)
    size = sum(map(regions.count, spread.share(variable))) * spec.dtype.width
    # More than its share, so that a batch's memory falls as processes are added.
    return _Load(variable, key, spec, min(spec.size, 4 * size), spread)


def _batches(loads: list[_Load]) -> list[list[_Load]]:
    return [loads[part] for part in threads.batches([load.size for load in loads])]


def _assign(file: WeightsFile, batch: list[_Load], transfer: Transfer) -> None:
    if whole := [load for load in batch if not load.spread]:
        _assign_whole(file, whole, transfer)
    wanted, assigns = [], []
    with _as_disk_failure(file):
        for variable, key, spec, _, spread in batch:
            if not spread:
                continue
            held, (arrays, assign) = (
                list(spread.share(variable)),
                spread.receive_share(variable),
            )
            assigns.append(assign)
            if file.tensors[key].dtype is spec.dtype:
                wanted += [(key, *both) for both in zip(held, arrays, strict=True)]
            else:
                for array, stored in zip(
                    arrays, check.read_regions(file, key, held), strict=True
                ):
                    array[...] = check.cast(stored, spec.dtype.numpy)
        file.read_regions(wanted)
    for assign in assigns:
        assign()


def _assign_whole(file: WeightsFile, batch: list[_Load], transfer: Transfer) -> None:
    variables, _, specs, _, _ = zip(*batch, strict=True)
    arrays, assign = transfer.receive(variables, specs)
    as_stored = {}
    with _as_disk_failure(file):
        for index, (_, key, spec, _, _) in enumerate(batch):
            if file.tensors[key].dtype is spec.dtype:
                as_stored[index] = key
            else:
                arrays[index][...] = check.cast(file.read(key), spec.dtype.numpy)
        file.read_into(list(as_stored.values()), [arrays[n] for n in as_stored])
    assign()


@contextlib.contextmanager
def _as_disk_failure(file: WeightsFile) -> Iterator[None]:
    """The first pass found these bytes right, so this says nothing sure of the file."""
    try:
        yield
    except CorruptCheckpointError as error:
        message = f"A second read of {file.name} gave other bytes than the first"
        raise OSError(errno.EIO, message) from error


def _stream(
    file: WeightsFile, loads: list[_Load], transfer: Transfer, trim: Callable[[], None]
) -> BaseException | None:
    """Returns an interrupt that came without a signal, for raising at the end."""
    pending = _batches(loads)[::-1]
    # By the number of batches that were left. A second one there is taken as meant.
    interrupted: dict[int, KeyboardInterrupt] = {}
    while pending:
        try:
            _assign(file, pending[-1], transfer)
            trim()
            pending.pop()
        except KeyboardInterrupt as error:
            if interrupted.setdefault(len(pending), error) is not error:
                raise _partly_done(file, error) from error
        except Exception as error:
            raise _partly_done(file, error) from error
    return next(iter(interrupted.values()), None)


def _partly_done(file: WeightsFile, error: BaseException) -> BaseException:
    """The same kind of error, with the state that it leaves the root in."""
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    message = (
        f"The load of {file.name} is partly done: {cause.rstrip('.')}. The root now "
        "holds some old values and some new ones, so load again before you use it."
    )
    if isinstance(error, OSError):
        return OSError(error.errno or errno.EIO, message)
    for kind in (MemoryError, KeyboardInterrupt):
        if isinstance(error, kind):
            return kind(message)
    return CheckpointError(message)
