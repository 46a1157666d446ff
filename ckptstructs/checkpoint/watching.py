"""What a save looks out for: writes from another thread, and floats that may turn NaN."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.keras import frozen
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.errors import CheckpointError, shortened
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Sort
from ckptstructs.graph.nodes import DataNode, FoldedNode, Node, VariableNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import reachable
from ckptstructs.live.leaves import Arrays
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk

_FLOATS = (Sort.FLOAT, Sort.COMPLEX)


class Writes:
    """Notes how the root stands now, so that a save can tell that it has changed.

    torch counts the writes to a tensor, JAX replaces an array, and an optimizer counts its
    steps. Nothing shows a bare write to a NumPy array or to a `tf.Variable`.
    """

    def __init__(self, live: Walk, nodes: list[Node], transfer: Transfer) -> None:
        self._live, self._transfer = live, transfer
        self._variables = [node for node in nodes if type(node) is VariableNode]
        self._written = transfer.watch([live.objects[n] for n in self._variables])
        saved = set(nodes) if live.holders or live.of(OPTIMIZERS) else set()
        counts = (node.children.get("iterations") for node in live.of(OPTIMIZERS))
        self._counts = [n for n in counts if isinstance(n, VariableNode) and n in saved]
        self._steps = self._read_steps()
        # The places in the root that hold arrays, with what each holds.
        self._places = [
            (node, holder, key, member)
            for above, holder in live.holders.items()
            if above in saved and holder.handler.is_mutable(holder.value)
            for (key, member), node in zip(
                holder.seen, above.members.values(), strict=False
            )
            if node in saved and live.scan(member).arrays
        ]

    def _read_steps(self) -> list[bytes]:
        arrays = self._transfer.read(
            [self._live.objects[node] for node in self._counts]
        )
        return [array.tobytes() for array in arrays]

    def _changed(self) -> list[Node]:
        found: list[Node] = [self._variables[n] for n in self._written()]
        holders = {holder for _, holder, _, _ in self._places}
        now = {holder: dict(holder.handler.members(holder.value)) for holder in holders}
        found += [
            n for n, holder, key, was in self._places if now[holder].get(key) is not was
        ]
        if found:  # Training on JAX may have taken the counts away too.
            return found
        steps = zip(self._counts, self._steps, self._read_steps(), strict=True)
        return [node for node, before, after in steps if before != after]

    @contextlib.contextmanager
    def refused(self) -> Iterator[None]:
        """Raises at its end if the root has changed. That may be why a read has failed."""
        try:
            yield
        except Exception as error:
            self.raise_if_changed(error)
            raise
        self.raise_if_changed()

    def raise_if_changed(self, cause: Exception | None = None) -> None:
        if changed := [node.path for node in self._changed()]:
            raise CheckpointError(
                f"Nothing was saved: {shortened(changed, 3)} changed during the save, which "
                "would have mixed two steps. Save from the thread that trains. A "
                "CheckpointManager's save(wait=False) returns as soon as it has a copy."
            ) from cause


class Floats(NamedTuple):
    """The tensors that should be finite, each as its path by its key.

    Attributes:
        weights: The trainable weights of layers and modules.
        arrays: The float arrays in the root's own structures, but for those in a deque.
        lengths: How many items each list has that holds such arrays, or may, by its path.
    """

    weights: dict[str, str]
    arrays: dict[str, str]
    lengths: dict[str, int]


def float_arrays(live: Walk) -> list[VariableNode]:
    """The float arrays in the root's own structures, but for those of Flax's metrics."""
    metrics = [
        n for n in live.holders if is_instance(live.objects[n], "flax.nnx", "Metric")
    ]
    scores = {inner for metric in metrics for inner in reachable(metric)}
    return [
        node
        for node in live.nodes
        if isinstance(node, VariableNode)
        and isinstance(node.parent, DataNode)
        and (node.role is Role.ARRAY or live.objects[node].trainable)
        and node.dtype.sort in _FLOATS
        and node not in scores
    ]


def floats_in(
    live: Walk, keys: Iterable[tuple[Node, str]], at_hand: Mapping[Node, Arrays]
) -> Floats:
    found, trained = Floats({}, {}, {}), set(frozen.trained(live))
    arrays = set(float_arrays(live))
    for node, key in keys:
        if node in trained:
            found.weights[key] = node.path
        elif node in arrays:
            found.arrays[key] = node.path
        elif isinstance(node, FoldedNode) and node.has_arrays and not node.resizes:
            for suffix, array in at_hand[node].items():
                if dtypes.of_array(array).sort in _FLOATS:
                    found.arrays[key + suffix] = (node.path + suffix).strip("/")
    for node in live.slots:
        is_list = isinstance(node, DataNode) and isinstance(live.objects[node], list)
        if is_list and (
            node.role is Role.PLACEHOLDER or getattr(node, "has_arrays", False)
        ):
            found.lengths[node.path] = len(live.objects[node])
    return found
