"""`load_weights`: match, judge, read and check, and only then assign."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from ckptstructs.checkpoint import assignment, building, collector
from ckptstructs.checkpoint.access import refuse_unsavable, session_for
from ckptstructs.errors import LoadReport
from ckptstructs.formats.bundle import location, reader
from ckptstructs.formats.bundle.decode import Decoded, object_graph
from ckptstructs.formats.bundle.saved import Saved, settle_paths
from ckptstructs.frameworks.keras import layers
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.walk import Walk
from ckptstructs.graph import nodes as graph
from ckptstructs.matching.explain import mismatch_error
from ckptstructs.matching.match import Match
from ckptstructs.matching.verdict import Verdict


@collector.paused()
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

    with reader.opened(path) as file, file.reading_ahead() as read:
        live = Walk(root)
        decoded = Decoded(file, [node.value for node in live.of_kind(Kind.LAYER)])
        saved = _subtree(decoded.root, subtree)

        def judge(walk: Walk, rename: Mapping[str, str], skip: list[str]) -> Verdict:
            match = Match(walk, saved, decoded.generation, rename, skip)
            return Verdict(match, file.dtypes)

        unbuilt = [n for n in live.of_kind(Kind.OPTIMIZER) if not n.is_built]
        verdict = judge(live, *building.arguments_outside(unbuilt, rename, skip))
        builds = building.plan(verdict)
        if unbuilt:
            verdict = judge(Walk(root, building.built_copies(builds)), rename, skip)
        refuse_unsavable(verdict.active, "load")
        session = session_for(verdict.active, session)
        if (
            verdict.mismatched
            or verdict.ambiguous
            or verdict.unbuilt
            or (verdict.missing and not allow_missing)
            or (verdict.unused and not allow_unused)
            or not verdict.loads_a_weight
        ):
            raise mismatch_error(file.prefix, verdict, allow_missing, allow_unused)
        values = read(assignment.keys_to_read(verdict))

    verdict.mismatched |= assignment.objections(verdict, values, session)
    if verdict.mismatched:
        raise mismatch_error(file.prefix, verdict, allow_missing, allow_unused)
    assignment.warn_of_differences(verdict, values)

    if builds:
        verdict.match.live.release()  # The trial slots are as large as the real ones.
        building.build(builds, session)
        verdict = judge(Walk(root), rename, skip)
    for model in live.models():
        layers.sync_state(model)
    assignment.assign(verdict, values, session)
    if session is None:
        building.start_missing_averages(builds, verdict)
    report = verdict.report(failed=False)
    graph.dismantle([*verdict.match.live.nodes, *decoded.nodes])
    return report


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
