"""`load_weights`: open, walk, plan, check, apply."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from ckptstructs import errors
from ckptstructs.adapters import older_files, workers
from ckptstructs.adapters.keras import frozen, layers
from ckptstructs.adapters.kinds import Kind, kind_of
from ckptstructs.adapters.python import arrays
from ckptstructs.adapters.python.states import Refilled
from ckptstructs.adapters.transfer import Transfer
from ckptstructs.adapters.walk import Walk
from ckptstructs.checkpoint import building, check, collector, frozen_weights
from ckptstructs.checkpoint.apply import Loading
from ckptstructs.distributed.teams import ALONE, Talk
from ckptstructs.errors import LoadReport
from ckptstructs.formats.bundle import object_graph
from ckptstructs.formats.foreign.arrays import ArraysFile
from ckptstructs.formats.opening import opened, retried
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes, lookup, traversal
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import Node
from ckptstructs.matching.explain import cautions, mismatch_error
from ckptstructs.matching.foreign import MATCHES
from ckptstructs.matching.match import Rename
from ckptstructs.matching.plan import Plan
from ckptstructs.storage import places

Source = places.PathLike | Mapping[str, Any]


@collector.paused()
def load_weights(
    root: Any,
    path: Source,
    *,
    subtree: str | None = None,
    rename: Rename | None = None,
    skip: Selector | Iterable[Selector] = (),
    allow_missing: bool = False,
    allow_unused: bool = False,
    session: Any = None,
    collective: bool = False,
) -> LoadReport:
    """Loads a checkpoint into `root`, having first checked all of it.

    On an error, the root is as it was. The one exception is a load of over 256 MiB in
    which the disk or memory fails half way, and then the error says so.

    It reads the files of `save_weights`, any TensorFlow checkpoint, Keras's `.h5` and
    `.keras` files, and safetensors.

    Args:
        root: What `save_weights` takes, with its layers built. An optimizer that is
            not built yet gets built.
        path: A file, a checkpoint's prefix, or a folder that holds one of these. It may
            be an fsspec URL. Or a dict of arrays, by the paths that `named_weights` gives.
        subtree: The part of the file to load from, such as `"model"`. The file's other
            paths are then relative to it.
        rename: Maps a path in the file, with all under it, to a path in the root. Or
            a function that gives the path in the root for that of each tensor.
        skip: What to leave out on both sides: a path, a compiled pattern that matches
            whole paths, or several of those.
        allow_missing: Whether the root may have weights that the file lacks.
        allow_unused: Whether the file may have weights that the root lacks.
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
    team = workers.together(root, collective=collective)
    skip = lookup.as_selectors(skip)

    def load() -> LoadReport:
        with workers.talk_of(team) as talk, _opened(path) as file:
            return load_from(
                file,
                root,
                subtree=subtree,
                rename=rename,
                skip=skip,
                allow_missing=allow_missing,
                allow_unused=allow_unused,
                session=session,
                talk=talk,
            )

    return retried(load)


@collector.paused()
def load_from(
    file: WeightsFile,
    root: Any,
    *,
    subtree: str | None = None,
    rename: Rename | None = None,
    skip: Selector | Iterable[Selector] = (),
    allow_missing: bool = False,
    allow_unused: bool = False,
    session: Any = None,
    unavailable: Collection[str] = (),
    talk: Talk = ALONE,
) -> LoadReport:
    """Does what `load_weights` does, from a file that is open.

    `unavailable` are the arguments that the caller's user cannot pass, nor be told to.
    """
    skip = lookup.as_selectors(skip)
    if not callable(rename) or isinstance(rename, Mapping):
        rename = dict(rename or {})
        lookup.check_paths([*rename, *rename.values()], "rename")

    talk.meet(file.fingerprint, partial(check.one_version, file))
    job = workers.job()
    savers, differing = file.as_process(*((job.rank, job.size) if job else (0, 1)))
    lists_in_parts: set[int] = set()
    walk = partial(Walk, root, loading=True, lists_in_parts=lists_in_parts)
    live = walk()
    saved = _graph_of(file, live, subtree)
    live, plan, builds = _plan_with_optimizers(walk, live, saved, rename, skip)
    while found := _lists_saved_in_parts(live, plan):
        lists_in_parts.update(found)
        live, plan, builds = _plan_with_optimizers(walk, walk(), saved, rename, skip)
    live.refuse_unsavable(plan.active, "load")
    transfer = Transfer(live.first_variable(plan.active), session)
    plan.note_other_bases(frozen_weights.differing(plan.bases, live, transfer, talk))
    loading = None
    if fits := plan.fits(allow_missing=allow_missing, allow_unused=allow_unused):
        # Building an optimizer makes new variables, and so needs a new plan.
        loading = None if builds else Loading(file, plan, live, transfer)
        check.checksums(
            file,
            plan,
            live,
            transfer,
            loading.memory_for_first_pass() if loading else {},
        )
        plan.mismatched |= check.objections(file, plan, live, transfer.session)
    if plan.mismatched or not fits:
        raise mismatch_error(file.name, plan, allow_missing, allow_unused, unavailable)
    for message in cautions(file.name, plan, unavailable):
        errors.warn(message)
    check.warn_of_differences(file, plan, live, transfer)
    check.warn_of_other_processes(file, plan, differing, savers, job.size if job else 1)
    talk.meet()

    if not loading:
        del live
        transfer.forget()
        gc.collect(0)  # Frees the trial slots, which are as large as the real ones.
        building.build(builds, transfer.session)
        live = walk()
        other_bases = {node.path for node in plan.other_bases}
        plan = _plan(live, saved, rename, skip)
        plan.note_other_bases([n for n in plan.bases if n.path in other_bases])
        loading = Loading(file, plan, live, transfer)
    loading.apply(building.slot_starter(builds, live, plan, transfer))
    talk.meet()
    report = plan.report(failed=False)
    traversal.dismantle([*live.nodes, *plan.saved_nodes])
    return report


def object_metadata(path: places.PathLike) -> Any:
    """Returns a checkpoint's `CheckpointableObjectGraph`, without loading any weight.

    That class is TensorFlow's own, so this needs TensorFlow.

    Args:
        path: A checkpoint, in any form that `load_weights` takes.
    """
    from ckptstructs.adapters.tensorflow import checkpointable

    with opened(path) as file:
        return object_graph.read(file, checkpointable.CheckpointableObjectGraph)


def _graph_of(file: WeightsFile, live: Walk, subtree: str | None) -> FileGraph:
    classes = {type(layer).__name__ for layer in live.objects_of(Kind.LAYER)}
    known = {*classes, *layers.built_in_names()} if classes else ()
    return file.graph(known).within(subtree)


def _opened(source: Source) -> AbstractContextManager[WeightsFile]:
    if not isinstance(source, Mapping):
        return opened(source)
    lookup.check_paths(source, "A dict of arrays")
    return contextlib.nullcontext(
        ArraysFile({p: _copy(p, v) for p, v in source.items()})
    )


def _copy(path: str, value: Any) -> Array:
    """The value may be a view of a variable that this very load changes."""
    if kind_of(value) is Kind.VARIABLE:
        value = Transfer(value, None).read([value])[0]
    found = arrays.to_numpy(value)
    try:
        array = np.array(found[1] if found else value, order="C")
    except ValueError as error:
        raise ValueError(f"The value for {path!r} is not an array: {error}") from None
    if not dtypes.of_array(array).is_number:
        raise TypeError(
            f"The value for {path!r} is not an array of numbers, but a "
            f"{type(value).__name__}. Pass a flat dict, as named_weights gives."
        )
    return array


def _plan(
    live: Walk,
    saved: FileGraph,
    rename: Rename,
    skip: Sequence[Selector],
    *,
    is_final: bool = True,
) -> Plan:
    older_files.adapt(live, saved)
    if live.of_kind(Kind.OPTIMIZER):
        frozen.mark_untrained(live)
    paths = lookup.expand(skip, live.root, saved.root, must_match=is_final)
    match = MATCHES[saved.scheme](live.root, saved.root, rename, paths)
    match.has_loose_slots |= saved.has_loose_slots
    live.locate_variables(match.path_when_saved)
    return Plan(match, is_old_file=not saved.version)


def _lists_saved_in_parts(live: Walk, plan: Plan) -> list[int]:
    """The ids of lists that were saved member by member, as those of sharded arrays are."""
    found, match = [], plan.match
    for node, state in live.states.items():
        if isinstance(state, Refilled) and node not in match.partners:
            theirs: list[Node | None] = [match.saved] if node is live.root else []
            if node.parent:
                above = match.partners.get(node.parent, [])
                theirs = [other.children.get(node.name) for other in above]
            if any(n and "0" in n.children for n in theirs):
                found.append(id(state.structure))
    return found


def _plan_with_optimizers(
    walk: Callable[..., Walk],
    live: Walk,
    saved: FileGraph,
    rename: Rename,
    skip: Sequence[Selector],
) -> tuple[Walk, Plan, building.Builds]:
    """Plans as if the optimizers that the file has state for were built already."""
    unbuilt = building.unbuilt_optimizers(live.of_kind(Kind.OPTIMIZER))
    outside = building.arguments_outside(unbuilt, rename, skip)
    plan = _plan(live, saved, *outside, is_final=not unbuilt)
    if plan.unbuilt and building.build_feature_spaces(live):
        return _plan_with_optimizers(walk, walk(), saved, rename, skip)
    if not unbuilt:
        return live, plan, []
    builds = building.needed(live, plan)
    live = walk(building.built_copies(builds))
    return live, _plan(live, saved, rename, skip), builds
