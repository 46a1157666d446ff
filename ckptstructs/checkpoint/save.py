"""`save_weights`, in two halves: capturing the values, and writing them."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ckptstructs import threads
from ckptstructs.checkpoint import collector, frozen_weights
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import commit, location
from ckptstructs.formats.bundle.encode import Encoding
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.frameworks.backend import Arrays
from ckptstructs.frameworks.keras import active, frozen
from ckptstructs.frameworks.kinds import LAYERS, Kind
from ckptstructs.frameworks.python.snapshot import UnsavableError
from ckptstructs.frameworks.transfer import Transfer
from ckptstructs.frameworks.walk import Walk
from ckptstructs.graph import dtypes, lookup, traversal
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.matching.explain import HOW_TO_BUILD


@collector.paused()
def save_weights(
    root: Any,
    path: location.PathLike,
    *,
    skip: Selector | Iterable[Selector] = (),
    skip_frozen: bool = False,
    fsync: bool = True,
    session: Any = None,
) -> str:
    """Saves all state that is reachable from `root`, as a TensorFlow checkpoint.

    At every instant, `path` holds the whole old checkpoint or the whole new one.

    Args:
        root: A model, layer, container or module, or a dict that holds those and any
            other state of a run. A compiled model's optimizer is saved with it.
        path: The prefix of the files to write. Missing folders are made.
        skip: What to leave out: a path such as `"optimizer"`, a compiled pattern that
            matches whole paths, or several of those.
        skip_frozen: Whether to leave out the weights that training cannot change. The
            file then loads only where the root has those same weights.
        fsync: Whether to wait until the files would survive a power cut.
        session: In graph mode, the session to read from. By default, the default one.

    Returns:
        The prefix, to pass to `load_weights`.

    Raises:
        CheckpointError: The root is not built, or holds state that cannot be saved.
        OSError: The files cannot be written. The old checkpoint is kept.
    """
    prefix = location.prefix_to_write(path)
    captured = capture(root, skip, session, skip_frozen=skip_frozen)
    commit.write(
        prefix, captured.batches, captured.sizes, captured.texts, durable=fsync
    )
    return str(prefix)


@dataclasses.dataclass
class Capture:
    """A checkpoint to be written once, before its variables next change.

    Attributes:
        batches: The tensors. Each batch is read from the variables when it is reached.
        sizes: About how large each tensor is.
        trained: If asked for, the paths of the trainable weights, by their keys.
    """

    batches: Iterable[Sequence[Tensor]]
    sizes: list[int]
    texts: dict[str, bytes]
    trained: dict[str, str]


@collector.paused()
def capture(
    root: Any,
    skip: Selector | Iterable[Selector] = (),
    session: Any = None,
    *,
    skip_frozen: bool = False,
    list_trained: bool = False,
) -> Capture:
    live = Walk(root)
    skipped = _skipped(live.root, skip)
    nodes = traversal.reach(live.root, skipped)
    live.refuse_unsavable(nodes, "save")
    transfer = Transfer(live.first_variable(nodes), session)
    _refuse_if_unbuilt(live, nodes)
    live.locate_variables(lambda node: None if node in skipped else node.path)
    states, unread = _read_states(live, nodes, transfer.session)
    live.refuse_unsavable(unread, "save")
    live.warn_of_unsavable(nodes, "save")
    if unread:
        nodes = traversal.reach(live.root, skipped | unread)
    left_out = frozen_weights.left_out(nodes, live, transfer) if skip_frozen else {}
    encoding = Encoding(nodes, active.generation_in_use(), left_out)

    def read(some: list[VariableNode]) -> list[Tensor]:
        arrays = transfer.read([live.objects[node] for node in some])
        pairs = zip(some, arrays, strict=True)
        return [Tensor(encoding.keys[node], node.dtype, array) for node, array in pairs]

    jointly: list[VariableNode] = []
    later: list[VariableNode] = []
    for node in encoding.keys:
        if isinstance(node, VariableNode):
            is_joint = transfer.is_read_jointly(live.objects[node])
            (jointly if is_joint else later).append(node)
    at_once = read(jointly) + [
        Tensor(key + suffix, dtypes.of_array(array), array)
        for node, key in encoding.keys.items()
        for suffix, array in states.get(node, {}).items()
    ]
    sizes = [node.size for node in later]

    def batches() -> Iterator[list[Tensor]]:
        yield at_once
        yield from (read(later[part]) for part in threads.batches(sizes))
        traversal.dismantle(live.nodes)

    weights = set(frozen.trained(live)) if list_trained else ()
    trained = {key: n.path for n, key in encoding.keys.items() if n in weights}
    all_sizes = sizes + [tensor.array.nbytes for tensor in at_once]
    return Capture(batches(), all_sizes, encoding.texts(), trained)


def _read_states(
    live: Walk, nodes: list[Node], session: Any
) -> tuple[dict[Node, Arrays], set[Node]]:
    """The arrays of each state, and the states that cannot be read."""
    found, unread = {}, set()
    for node in filter(live.states.__contains__, nodes):
        try:
            found[node] = live.states[node].read(session)
        except (MemoryError, OSError):
            raise
        except Exception as error:  # A user's own method can raise anything.
            is_error = node in live.must_be_read
            if is_error and not isinstance(error, UnsavableError):
                raise
            live.report(node, str(error) or repr(error), is_error=is_error)
            unread.add(node)
    return found, unread


def _skipped(root: Node, skip: Selector | Iterable[Selector]) -> set[Node]:
    found = set()
    for path in lookup.expand(lookup.as_selectors(skip), root):
        if (node := lookup.find(root, path)) is None:
            raise lookup.no_such_path("skip", path, "the root", root)
        found.add(node)
    return found


def _refuse_if_unbuilt(live: Walk, nodes: list[Node]) -> None:
    """A checkpoint of an unbuilt model would look like a backup, and hold no weight."""
    is_plain = live.kind(live.root) in (Kind.DICT, Kind.SEQUENCE)
    for top in live.root.children.values() if is_plain else [live.root]:
        if live.kind(top) in LAYERS and not live.objects[top].built and top in nodes:
            # Neither a model that is only called through its parts nor one with a
            # spare layer ever counts as built, so look for a layer that has weights.
            inner = [n for n in traversal.reach(top)[1:] if live.kind(n) is Kind.LAYER]
            if not any(map(traversal.holds_required_state, inner or [top])):
                raise CheckpointError(
                    f"Cannot save {top.shown}: it is not built. {HOW_TO_BUILD}"
                )
    if not traversal.tensors_among(nodes):
        raise CheckpointError("There is nothing to save: the root holds no state.")
