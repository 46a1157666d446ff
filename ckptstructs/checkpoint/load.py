"""`load_weights`: match, judge, read and check, and only then assign."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from ckptstructs.checkpoint import assignment, graph, location, reader
from ckptstructs.checkpoint.complaints import mismatch_error
from ckptstructs.checkpoint.decode import Decoded, object_graph
from ckptstructs.checkpoint.match import Match
from ckptstructs.checkpoint.saved import Saved, settle_paths
from ckptstructs.checkpoint.verdict import Verdict
from ckptstructs.checkpoint.walk import Live, Walk, refuse_unsavable, session_for
from ckptstructs.errors import LoadReport
from ckptstructs.frameworks import layers, optimizers, variables
from ckptstructs.frameworks.kinds import Kind


def load_weights(
    root: Any,
    path: location.PathLike,
    *,
    subtree: str | None = None,
    rename: Mapping[str, str] | None = None,
    skip: str | Iterable[str] = (),
    allow_missing: bool = False,
    allow_unused: bool = False,
    session: Any = None,
) -> LoadReport:
    """Loads a checkpoint into `root`: all of it or, on any error, none of it.

    It reads the files of `save_weights`, and the object-based checkpoints of
    TensorFlow 1.x and Keras 2.

    Args:
        root: A built model, layer, container, `tf.Module` or other trackable, or a
            dict of them. An optimizer that is not built yet gets built.
        path: A checkpoint's prefix or one of its files, a folder with a `checkpoint`
            file, or a SavedModel folder.
        subtree: The part of the file to load from, such as `"model"`. The file's other
            paths are then relative to it.
        rename: Maps a path in the file, with all under it, to a path in the root.
        skip: A path, or several, to leave out on both sides.
        allow_missing: Whether the root may have weights that the file lacks.
        allow_unused: Whether the file may have weights that the root lacks.
        session: In graph mode, the session to load into. By default, the default one.

    Returns:
        A `LoadReport`.

    Raises:
        MismatchError: The file does not fit the root.
        CorruptCheckpointError: The file is damaged.
        CheckpointError: The file has another format, or an argument names nothing.
        FileNotFoundError: There is no checkpoint at `path`.
    """
    skip = graph.as_paths(skip, "skip")
    rename = dict(rename or {})
    graph.as_paths([*rename, *rename.values()], "rename")

    with reader.opened(path) as file:
        live = Walk(root)
        decoded = Decoded(file, [node.value for node in live.of_kind(Kind.LAYER)])
        saved = _subtree(decoded.root, subtree)

        def judge(walk: Walk, rename: Mapping[str, str], skip: list[str]) -> Verdict:
            match = Match(walk, saved, decoded.generation, rename, skip)
            return Verdict(match, file.dtypes)

        # Paths to slots mean nothing until the optimizers are built.
        unbuilt = [n for n in live.of_kind(Kind.OPTIMIZER) if not n.is_built]
        first = judge(live, *_outside(unbuilt, rename, skip))
        builds = _optimizers_to_build(first)
        verdict = first
        if unbuilt:
            verdict = judge(Walk(root, _built_copies(builds)), rename, skip)
        refuse_unsavable(verdict.active, "load")
        session = session_for(verdict.active, session)
        if (
            verdict.mismatched
            or verdict.rivals
            or verdict.unbuilt
            or (verdict.missing and not allow_missing)
            or (verdict.unused and not allow_unused)
            or not _loads_more_than_an_optimizer(verdict)
        ):
            raise mismatch_error(file.prefix, verdict, allow_missing, allow_unused)
        values = file.read(assignment.keys_to_read(verdict))

    verdict.mismatched |= assignment.objections(verdict, values, session)
    if verdict.mismatched:
        raise mismatch_error(file.prefix, verdict, allow_missing, allow_unused)
    assignment.warn_of_differences(verdict, values)

    if builds:
        del verdict, first  # They hold the trial slots, which are as large as the real.
        for optimizer, trained in builds:
            optimizers.build(optimizer, trained)
            if session:
                new = map(variables.storage, optimizers.all_variables(optimizer))
                session.run([variable.initializer for variable in new])
        verdict = judge(Walk(root), rename, skip)
    for model in live.models():
        layers.sync_state(model)
    assignment.assign(verdict, values, session)
    return verdict.report(failed=False)


def object_metadata(path: location.PathLike) -> Any:
    """Returns a checkpoint's `CheckpointableObjectGraph`, without loading any weight.

    Args:
        path: A checkpoint, in any form that `load_weights` takes.
    """
    with reader.opened(path) as file:
        return object_graph(file)


def _subtree(root: Saved, subtree: str | None) -> Saved:
    if subtree is None:
        return root
    [path] = graph.as_paths([subtree], "subtree")
    node = graph.find(root, path, disk_names=True)
    if node is None:
        raise graph.no_such_path("subtree", path, "the file", root)
    settle_paths(node)
    return cast(Saved, node)


def _outside(
    nodes: list[Live], rename: dict[str, str], skip: list[str]
) -> tuple[dict[str, str], list[str]]:
    inside = tuple(f"{node.path}/" for node in nodes)
    return (
        {old: new for old, new in rename.items() if not new.startswith(inside)},
        [path for path in skip if not path.startswith(inside)],
    )


def _loads_more_than_an_optimizer(verdict: Verdict) -> bool:
    """Any two compiled models share a step count, which alone is no match."""
    root = verdict.match.live.root
    if not any(node.kind is Kind.OPTIMIZER for node in verdict.active):
        return bool(verdict.loads)
    return any(node in verdict.loads for node in graph.required_tensors(root))


def _optimizers_to_build(verdict: Verdict) -> list[tuple[Any, list[Any]]]:
    """Each unbuilt optimizer that the file has state for, with what it will train."""
    match, builds = verdict.match, []
    models = [model for model in match.live.models() if model.built]
    for node in verdict.active:
        if node.kind is not Kind.OPTIMIZER or node.is_built:
            continue
        theirs = next((t for t in match.partners.get(node, ()) if t.is_built), None)
        if theirs is None:
            continue
        owner = next(
            (m for m in models if getattr(m, "optimizer", None) is node.value), None
        )
        trained = (
            owner.trainable_variables if owner else _trained_by(theirs, verdict, models)
        )
        if trained:
            builds.append((node.value, list(trained)))
    return builds


def _trained_by(theirs: Saved, verdict: Verdict, models: list[Any]) -> list[Any]:
    """The variables that have slots in the file, and any trainable ones that are new."""
    had_slots = {variable for _, variable in theirs.slots or {}}
    # Without slots, or with some that could not be tied, there is no telling.
    all_of_them = not had_slots or any(c.children for c in theirs.children.values())
    chosen = {}
    for node in verdict.match.live.of_kind(Kind.VARIABLE):
        saved = verdict.loads.get(node, ())
        if had_slots.intersection(saved) or (
            node.value.trainable and (all_of_them or not saved)
        ):
            chosen[variables.identity(node.value)] = node.value
    # In the models' own order, which `optimizer.apply(gradients)` relies on.
    listed = {variables.identity(v): v for m in models for v in m.trainable_variables}
    ordered = {identity: v for identity, v in listed.items() if identity in chosen}
    return [*ordered.values(), *(v for key, v in chosen.items() if key not in ordered)]


def _built_copies(builds: list[tuple[Any, list[Any]]]) -> dict[int, Any]:
    """A failed load must leave an optimizer unbuilt, so its slots are tried on a copy."""
    copies = {}
    for optimizer, trained in builds:
        copies[id(optimizer)] = optimizers.trial_copy(optimizer)
        optimizers.build(copies[id(optimizer)], trained)
    return copies
