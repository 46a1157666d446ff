"""`load_weights` and `load_into_new`: prepare, verify, apply."""

import contextlib
import errno
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ckptstructs import errors, interrupts
from ckptstructs.adapters import workers
from ckptstructs.adapters.keras.classes import is_variable
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.adapters.torch.kinds import is_of_transformers, metadata_of
from ckptstructs.adapters.torch.loading import module_loads
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.checkpoint import building, frozen_weights, memory
from ckptstructs.checkpoint.apply import Loading
from ckptstructs.checkpoint.blanks import Blanks
from ckptstructs.checkpoint.growing import Growth
from ckptstructs.checkpoint.options import Grow, LoadOptions
from ckptstructs.checkpoint.prepare import prepare
from ckptstructs.checkpoint.verify import Verification
from ckptstructs.distributed.teams import ALONE, Rendezvous
from ckptstructs.errors import ArgumentError, LoadReport, ReplacedError
from ckptstructs.formats.bundle import object_graph
from ckptstructs.formats.foreign.arrays import ArraysFile
from ckptstructs.formats.opening import as_step, opened, run_at, using
from ckptstructs.formats.run_choice import Choice, Step
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import dtypes, lookup
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import VariableNode
from ckptstructs.graph.schemes import Scheme
from ckptstructs.live import descriptions
from ckptstructs.live.handlers import DoesNotFitError, handler_for
from ckptstructs.live.leaves import as_numpy, is_dense_array
from ckptstructs.matching.explain import cautions, mismatch_error
from ckptstructs.matching.match import Rename
from ckptstructs.matching.plan import Bases, Plan
from ckptstructs.storage import locations
from ckptstructs.storage.store import retried

if TYPE_CHECKING:
    from ckptstructs.checkpoint.with_layout import Layout

Source = locations.PathLike | Mapping[str, Any]
_Root = TypeVar("_Root")


@memory.collector_paused()
def load_weights(
    root: Any,
    path: Source,
    *,
    step: Step = None,
    layout: "Layout | None" = None,
    subtree: str | None = None,
    rename: Rename | None = None,
    skip: Selector | Iterable[Selector] = (),
    grow: Grow = (),
    allow_missing: bool = False,
    allow_unused: bool = False,
    by_position: bool = False,
    session: Any = None,
    collective: bool = False,
) -> LoadReport:
    """Loads a checkpoint into `root`, having first checked all of it.

    On an error, the root is as it was. The one exception is a load of over 256 MiB in
    which the disk, memory or a torch module's hook fails, and then the error says so.

    It reads the files of `save_weights`, any TensorFlow checkpoint, Keras's `.h5` and
    `.keras` files, safetensors, `.npz`, and the files of `torch.save`.

    A load that leaves some of a compiled model's weights at their start is a warm start:
    the model keeps its learning rate, and a schedule starts at its beginning.

    Args:
        root: What `save_weights` takes. An optimizer that is not built yet gets built. So
            does a model, from one of our checkpoints, and it stays built after an error.
        path: A file, a checkpoint's prefix, or a folder that holds one of these. It may
            be an fsspec URL. Or a dict of arrays, by the paths that `named_weights` gives,
            or a torch `state_dict`.
        step: In a run's folder, a step's number or `"best"`. By default, the step that a
            restore would take: the newest that is intact and, if any is, finite.
        layout: For a torch file and a Keras model, how the one lies in the other: a
            `WeightLayout`, or `"torch"` if the model has the module's paths.
        subtree: The part of the file to load from, such as `"model"`. The file's other
            paths are then relative to it.
        rename: Maps a path in the file, with all under it, to a path in the root. Or
            a function that gives the path in the root for that of each tensor.
        skip: What to leave out on both sides: a path, a compiled pattern that matches
            whole paths, or several of those.
        grow: What may be larger than in the file, named as for `skip`. The old values lead,
            and new ones keep their start. Or a dict from each such part to the path of a
            lookup layer, which keeps its vocabulary, and whose tokens the rows follow.
        allow_missing: Whether the root may have state that the file lacks.
        allow_unused: Whether the file may have weights and arrays that the root lacks.
        by_position: For Keras's own files, whether alike layers that the file does not tell
            apart go by their order, as in Keras's loader.
        session: In graph mode, the session to load into. By default, the default one.
        collective: Whether every process of the job makes this call, so that all check
            before any loads. That is always so if the root is sharded among them.

    Returns:
        A `LoadReport`.

    Raises:
        MismatchError: The file does not fit the root.
        CorruptCheckpointError: The file is damaged.
        CheckpointError: The file's format is unknown, or an argument names nothing.
        FileNotFoundError: There is no checkpoint at `path`.
    """
    with _failing_together(root, collective=collective):
        options = LoadOptions.of(
            rename,
            skip,
            grow,
            subtree=subtree,
            allow_missing=allow_missing,
            allow_unused=allow_unused,
            by_position=by_position,
            session=session,
        )
    return _load(root, path, options, step, layout, collective=collective)


def load_into_new(make: Callable[[], _Root], path: Source, **options: Any) -> _Root:
    """Makes a model and loads a checkpoint into it, without initialising what the file has.

    An initializer runs only for a weight that the file does not fill, or that `make` reads,
    as a call on a real batch does. Each byte of the file is read once.

    Args:
        make: Takes no arguments, and returns a new root: a Keras model, built or not and
            compiled or not, a torch module, or anything else that `load_weights` takes.
        path: As for `load_weights`.
        **options: Those of `load_weights`.

    Returns:
        What `make` has returned.
    """
    inspect.signature(load_weights).bind(make, path, **options)
    if handler_for(make) in (LAYERS, MODULES) or not callable(make):
        raise ArgumentError(
            f"make must be a function that makes the model, not a {type(make).__name__}. "
            "For a model that exists, call load_weights."
        )
    step, layout = options.pop("step", None), options.pop("layout", None)
    collective, blanks = options.pop("collective", False), Blanks()
    try:
        with _failing_together({}, collective=collective):
            plain = LoadOptions.of(**options)
            with blanks.putting_off():
                root = make()
        with memory.collector_paused():
            _load(root, path, plain, step, layout, blanks, collective=collective)
    except BaseException:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            blanks.initialise_all()
        raise
    return root


@contextlib.contextmanager
def _failing_together(root: Any, *, collective: bool) -> Iterator[None]:
    """Wraps what comes before a load's first meeting, so that a failure reaches the others."""
    try:
        yield
    except BaseException:
        with workers.rendezvous_of(workers.together(root, collective=collective)):
            raise


def _load(
    root: Any,
    path: Source,
    options: LoadOptions,
    step: Step,
    layout: "Layout | None",
    blanks: Blanks | None = None,
    *,
    collective: bool,
) -> LoadReport:
    """Finds the file, and starts again if it is replaced meanwhile."""
    team = workers.together(root, collective=collective)
    location = "" if isinstance(path, Mapping) else str(path)
    reports: list[LoadReport] = []

    def load(file: WeightsFile, rendezvous: Rendezvous) -> None:
        run = partial(
            load_from, is_of_a_run=False, blanks=blanks, rendezvous=rendezvous
        )
        if layout is None:
            reports.append(run(file, root, options))
            return
        from ckptstructs.checkpoint import with_layout  # Here, since few loads need it.

        reports.append(with_layout.load(file, root, layout, options, run))

    def find_and_load() -> None:
        with workers.rendezvous_of(team) as rendezvous:
            chosen = as_step(step)
            if rendezvous.size > 1 and workers.are_apart(
                rendezvous, root, location, may_share=True
            ):
                rendezvous = ALONE
            if isinstance(path, Mapping):
                return load(_as_file(path, chosen), rendezvous)
            folder = run_at(path) if rendezvous.size > 1 else None
            if not rendezvous.meet(folder is not None, all) or not folder:
                return using(path, chosen, partial(load, rendezvous=rendezvous))
        Choice(folder, chosen).use(
            lambda file, _, rendezvous: load(file, rendezvous), team
        )
        with workers.rendezvous_of(None if reports else team) as rendezvous:
            return (
                None
                if reports
                else using(path, chosen, partial(load, rendezvous=rendezvous))
            )

    retried(find_and_load)
    return reports[0]


@memory.collector_paused()
def load_from(
    file: WeightsFile,
    root: Any,
    options: LoadOptions,
    *,
    blanks: Blanks | None = None,
    is_of_a_run: bool = True,
    held_back: str | None = None,
    may_separate: bool = False,
    unavailable: Collection[str] = (),
    rendezvous: Rendezvous = ALONE,
) -> LoadReport:
    """Does what `load_weights` does, from a file that is open.

    `blanks` knows which variables of a new root have no values yet.
    `unavailable` are the arguments that the caller's user cannot pass, nor be told to.
    What is under the path `held_back` is checked like the rest, but keeps its values.
    With `may_separate`, the caller sees to states that are otherwise loaded only together.
    """
    allow_missing, allow_unused = options.allow_missing, options.allow_unused
    rendezvous.meet(file.fingerprint, partial(_require_one_version, file))
    job = workers.job()
    rank, size = (job.rank, job.size) if job else (0, 1)
    savers, differing = file.as_process(rank, size)
    undo = contextlib.ExitStack()
    try:
        live, saved, match, transfer, built = prepare(
            file, root, options, undo, blanks, is_of_a_run=is_of_a_run
        )
        if may_separate:
            live.inseparable.clear()
        growth = Growth(options.grow, file, live, transfer)

        def other_bases(bases: Bases) -> list[VariableNode]:
            if blanks and bases:
                blanks.initialise(live, bases)
            return frozen_weights.differing(bases, live, transfer, rendezvous)

        plan = Plan(
            match,
            is_old_file=not saved.version,
            may_start_warm=not is_of_a_run,
            find_other_bases=other_bases,
            find_grown=growth.find,
        )
        file = growth.as_grown(plan)
        live.raise_refusals(plan.active, "load")
        fits = partial(
            plan.fits, allow_missing=allow_missing, allow_unused=allow_unused
        )
        misfit = partial(
            mismatch_error,
            file.name,
            plan,
            allow_missing,
            allow_unused,
            unavailable,
            saved.is_from_an_older_release,
            saved.scheme is Scheme.PATHS
            and any(map(is_of_transformers, live.objects_of(MODULES))),
        )
        modules = module_loads(live, plan, allow_missing)
        if not fits():
            raise misfit()

        only_checked = plan.only_under(held_back) if held_back else set()
        verified = Verification(file, plan, live, transfer, only_checked, modules)
        verified.choose_arrays_to_fill()
        whole = plan.loads.keys() - growth.placements.keys()
        blank = blanks.initialise_all_but(live, whole) if blanks else set()
        loading = Loading(file, plan, live, transfer, only_checked, modules, blank)
        verified.check_bytes(loading.memory_for_first_pass(), but=blank)
        verified.check_values()
        verified.check_other_processes(differing, savers, size)
        if (plan.mismatched or plan.missing_within) and not fits():
            raise misfit()
        for message in cautions(file.name, plan, unavailable, saved.has_loose_slots):
            errors.warn(message)
        verified.warn()
        if blanks:
            blanks.hand_over(live, blank)
            loading.fill_blanks()
        rendezvous.meet()

        def confirm() -> None:
            if any(module.may_not_fit for module in modules) and not fits():
                raise misfit()
            rendezvous.meet()  # So that a failure in one process is undone in all.

        try:
            finish = building.slot_starter(built, live, plan, transfer, blank)
            loading.apply(verified, undo, confirm, finish)
        except DoesNotFitError:  # Only a layer's own code could tell.
            raise misfit() from None
    except BaseException:
        with interrupts.deferred():
            undo.close()
        raise
    rendezvous.meet()
    return plan.report(failed=False, removed=verified.plain.removed)


def _require_one_version(file: WeightsFile, fingerprints: list[int]) -> None:
    if len(set(fingerprints)) > 1:
        message = "The processes do not all see the same checkpoint"
        raise ReplacedError(errno.ENOENT, message, file.name)


def object_metadata(path: locations.PathLike) -> Any:
    """Returns a checkpoint's `CheckpointableObjectGraph`, without loading any weight.

    That class is TensorFlow's own, so this needs TensorFlow.

    Args:
        path: A checkpoint, in any form that `load_weights` takes.
    """
    from ckptstructs.adapters.tensorflow import checkpointable

    with opened(path) as file:
        return object_graph.read(file, checkpointable.CheckpointableObjectGraph)


def _as_file(source: Mapping[str, Any], step: Step) -> WeightsFile:
    if step is not None:
        raise ArgumentError("step is for a run's folder, and not for a dict of arrays.")
    lookup.check_paths(source, "A dict of arrays")
    metadata = metadata_of(source)
    values = {
        path: {"": _copy(path, value)}
        if metadata is None or is_dense_array(value)
        else descriptions.encode(value)
        for path, value in source.items()
    }
    return ArraysFile(values, metadata)


def _copy(path: str, value: Any) -> Array:
    """The value may be a view of a variable that this very load changes."""
    found = (
        transfer_for([value]).read([value])[0]
        if is_variable(value)
        else as_numpy(value)
    )
    try:
        array = np.array(value if found is None else found, order="C")
    except ValueError as error:
        raise ValueError(f"The value for {path!r} is not an array: {error}") from None
    if not dtypes.of_array(array).is_number:
        raise TypeError(
            f"The value for {path!r} is not an array of numbers, but a "
            f"{type(value).__name__}. Pass a flat dict, as named_weights gives."
        )
    return array
