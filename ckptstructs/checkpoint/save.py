"""`save_weights`, in two halves: capturing the values, and writing them."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import tensorflow as tf

from ckptstructs.checkpoint import collector
from ckptstructs.checkpoint.access import refuse_unsavable, session_for
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import commit, location
from ckptstructs.formats.bundle.encode import Encoding
from ckptstructs.frameworks import variables
from ckptstructs.frameworks.keras import layers
from ckptstructs.frameworks.kinds import LAYERS, Kind
from ckptstructs.frameworks.walk import Live, Walk
from ckptstructs.graph import nodes as graph
from ckptstructs.matching.explain import HOW_TO_BUILD


def save_weights(
    root: Any,
    path: location.PathLike,
    *,
    skip: str | Iterable[str] = (),
    fsync: bool = True,
    session: Any = None,
) -> str:
    """Saves all state that is reachable from `root`, as a TensorFlow checkpoint.

    At every instant, `path` holds the whole old checkpoint or the whole new one.

    Args:
        root: A model, layer, container, `tf.Module` or other trackable, or a dict of
            them. A compiled model's optimizer is saved with it.
        path: The prefix of the files to write. Missing folders are made.
        skip: A path, or several, to leave out, such as `"optimizer"`.
        fsync: Whether to wait until the files would survive a power cut.
        session: In graph mode, the session to read from. By default, the default one.

    Returns:
        The prefix, to pass to `load_weights`.

    Raises:
        CheckpointError: The root is not built, or holds state that cannot be saved.
        OSError: The files cannot be written. The old checkpoint is kept.
    """
    prefix = location.prefix_to_write(path)
    capture(root, skip, session).write(prefix, fsync=fsync)
    return str(prefix)


@dataclasses.dataclass
class Capture:
    """A checkpoint in memory. Its tensors may share memory with the variables."""

    tensors: dict[str, Any]
    texts: dict[str, bytes]

    def write(self, prefix: Path, *, fsync: bool) -> None:
        commit.write(prefix, self.tensors, self.texts, fsync=fsync)


@collector.paused()
def capture(root: Any, skip: str | Iterable[str] = (), session: Any = None) -> Capture:
    walk = Walk(root)
    skipped = set()
    for path in graph.as_paths(skip, "skip"):
        if (node := graph.find(walk.root, path)) is None:
            raise graph.no_such_path("skip", path, "the root", walk.root)
        skipped.add(node)
    nodes = cast(list[Live], graph.reach(walk.root, skipped))
    refuse_unsavable(nodes, "save")
    session = session_for(nodes, session)
    _refuse_if_unbuilt(walk.root, nodes)
    for model in walk.models():
        layers.sync_state(model)

    encoding = Encoding(nodes)
    plain = {key: node.value for node, key in encoding.keys.items() if not node.state}
    try:
        values = variables.read(list(plain.values()), session)
        tensors = dict(zip(plain, values, strict=True))
        for node, key in encoding.keys.items():
            if node.state:
                arrays = node.state.read(session)
                tensors.update({key + suffix: a for suffix, a in arrays.items()})
    except tf.errors.FailedPreconditionError as error:
        raise CheckpointError(
            "Some variables or tables have no value in this session. Run their "
            "initializers before saving."
        ) from error
    return Capture(tensors, encoding.texts())


def _refuse_if_unbuilt(root: Live, nodes: list[Live]) -> None:
    """A checkpoint of an unbuilt model would look like a backup, and hold no weight."""
    is_plain = root.kind in (Kind.DICT, Kind.SEQUENCE)
    for top in root.children.values() if is_plain else [root]:
        if top.kind in LAYERS and not top.value.built and top in nodes:
            # Neither a model that is only called through its parts nor one with a
            # spare layer ever counts as built, so look for a layer that has weights.
            inner = cast(list[Live], graph.reach(top)[1:])
            inner = [node for node in inner if node.kind is Kind.LAYER] or [top]
            if not any(map(graph.holds_required_state, inner)):
                raise CheckpointError(
                    f"Cannot save {top.shown}: it is not built. {HOW_TO_BUILD}"
                )
    if not any(node.is_tensor for node in nodes):
        raise CheckpointError("There is nothing to save: the root holds no state.")
