"""The checksums by which a file that leaves frozen weights out knows its base."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ckptstructs import threads
from ckptstructs.adapters import workers
from ckptstructs.adapters.keras import frozen
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.distributed.teams import Rendezvous
from ckptstructs.formats.bundle.wire import crc
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import dtypes, regions
from ckptstructs.graph.dtypes import Shape, Spec
from ckptstructs.graph.nodes import LeftOutNode, Node, VariableNode
from ckptstructs.graph.traversal import reachable
from ckptstructs.live.sharded import ShardedBackend
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk


def left_out(
    nodes: list[Node], live: Walk, transfer: Transfer, rendezvous: Rendezvous
) -> dict[Node, LeftOutNode]:
    """What a file notes of each frozen weight among `nodes`."""
    fixed = frozen.unchanging(live)
    weights = [
        n
        for n in nodes
        if n in fixed and isinstance(n, VariableNode) and n.dtype.is_number
    ]
    return dict(zip(weights, _noted(weights, live, transfer, rendezvous), strict=True))


class Base:
    """The weights that a run began with. A step may leave out only what still equals them."""

    def __init__(self) -> None:
        # By path, a checksum of what this process holds of each weight.
        self._at_start: dict[str, int] = {}
        self._of_last_step: dict[str, tuple[Spec | None, int]] | None = None
        self._of_older_step: set[tuple[Spec | None, int]] | None = None

    def note_start(self, live: Walk, *, only_new: bool = False) -> None:
        """Takes the present values for the first. A weight that has none yet is passed over."""
        weights = [
            node
            for node in live.nodes
            if isinstance(node, VariableNode)
            and node.dtype.is_number
            and not (only_new and node.path in self._at_start)
        ]
        for weight in weights:
            with contextlib.suppress(Exception):  # Each framework has its own for that.
                transfer = transfer_for([live.objects[weight]])
                self._at_start[weight.path] = _own_checksum(weight, live, transfer)

    def follow(self, step: WeightsFile | None) -> None:
        """Goes by a step that another process, or another `fit`, has saved."""
        found = reachable(step.graph().root) if step else []
        nodes = [node for node in found if isinstance(node, LeftOutNode)]
        # Not by path, since that may have names that Keras made up.
        self._of_older_step = {(node.spec, node.checksum) for node in nodes}

    def unchanged(
        self,
        found: Mapping[Node, LeftOutNode],
        live: Walk,
        transfer: Transfer,
        rendezvous: Rendezvous,
    ) -> dict[Node, LeftOutNode]:
        """The frozen weights that the run has never changed, in any process."""

        def is_same(node: Node, noted: LeftOutNode) -> bool:
            if self._of_last_step is not None:
                return self._of_last_step.get(node.path) == (noted.spec, noted.checksum)
            if self._of_older_step is not None:
                return (noted.spec, noted.checksum) in self._of_older_step
            own = noted.checksum
            if transfer.sharded(live.objects[node]):
                own = _own_checksum(cast(VariableNode, node), live, transfer)
            return self._at_start.get(node.path) == own

        verdicts = rendezvous.meet(
            [is_same(*pair) for pair in found.items()], _unanimous
        )
        same = dict(itertools.compress(found.items(), verdicts))
        self._of_last_step = {n.path: (o.spec, o.checksum) for n, o in same.items()}
        return same


def _unanimous(everyones: Sequence[Sequence[bool]]) -> list[bool]:
    return list(map(all, zip(*everyones, strict=True)))


def _own_checksum(node: VariableNode, live: Walk, transfer: Transfer) -> int:
    variable, job = live.objects[node], workers.job()
    if job and transfer.sharded(variable):
        return _own_part(node, variable, transfer, job.rank)
    return crc(dtypes.bytes_of(transfer.read([variable])[0]).data)


def differing(
    bases: Mapping[VariableNode, LeftOutNode],
    live: Walk,
    transfer: Transfer,
    rendezvous: Rendezvous,
) -> list[VariableNode]:
    """The live weights that are not the ones that the file left out."""
    alike = [
        n
        for n, noted in bases.items()
        if noted.spec and noted.spec.dtype is n.dtype and n.dtype.is_number
    ]
    same = {
        node
        for node, found in zip(
            alike, _noted(alike, live, transfer, rendezvous), strict=True
        )
        if (found.spec, found.checksum) == (bases[node].spec, bases[node].checksum)
    }
    return [node for node in bases if node not in same]


def _noted(
    weights: list[VariableNode], live: Walk, transfer: Transfer, rendezvous: Rendezvous
) -> list[LeftOutNode]:
    sharded = [
        n for n in weights if rendezvous.size > 1 and transfer.sharded(live.objects[n])
    ]
    found: dict[Node, LeftOutNode] = {}
    if sharded:
        parts = [
            _own_part(node, live.objects[node], transfer, rendezvous.rank)
            for node in sharded
        ]
        for node, checksum in zip(
            sharded, rendezvous.meet(parts, _combined), strict=True
        ):
            spec = Spec(node.dtype, cast(Shape, node.shape))
            found[node] = LeftOutNode(spec, checksum ^ _of_zeros(spec))
    whole = [node for node in weights if node not in found]
    for batch in threads.batches([weight.size for weight in whole]):
        arrays = transfer.read([live.objects[weight] for weight in whole[batch]])
        for weight, array in zip(whole[batch], arrays, strict=True):
            spec = Spec(weight.dtype, array.shape)
            found[weight] = LeftOutNode(spec, crc(dtypes.bytes_of(array).data))
    return [found[weight] for weight in weights]


def _own_part(node: VariableNode, variable: Any, transfer: Transfer, rank: int) -> int:
    """This process's part of a sharded weight's checksum.

    A CRC is linear. So that of a whole follows from those of its parts, each among zeros.
    """
    backend = cast(ShardedBackend, transfer.sharded(variable))
    spec = Spec(node.dtype, cast(Shape, node.shape))
    share = backend.share(variable)
    shards = [region for region, holders in share.items() if holders[0] == rank]
    if not shards:
        return 0
    array = backend.joined(variable, shards, regions.whole(spec.shape))
    return crc(dtypes.bytes_of(array).data) ^ _of_zeros(spec)


def _combined(everyones: list[list[int]]) -> list[int]:
    return [
        functools.reduce(operator.xor, parts) for parts in zip(*everyones, strict=True)
    ]


@functools.lru_cache
def _of_zeros(spec: Spec) -> int:
    return crc(bytes(spec.size))
