"""The checksums by which a file that leaves frozen weights out knows its base."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, cast

from ckptstructs import threads
from ckptstructs.adapters.keras import frozen
from ckptstructs.distributed.teams import Talk
from ckptstructs.formats.bundle.wire import crc
from ckptstructs.graph import dtypes, regions
from ckptstructs.graph.dtypes import Shape, Spec
from ckptstructs.graph.nodes import LeftOutNode, Node, VariableNode
from ckptstructs.live.sharded import ShardedBackend
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk


def left_out(
    nodes: list[Node], live: Walk, transfer: Transfer, talk: Talk
) -> dict[Node, LeftOutNode]:
    """What a file notes of each frozen weight among `nodes`."""
    fixed = frozen.unchanging(live)
    weights = [
        n
        for n in nodes
        if n in fixed and isinstance(n, VariableNode) and n.dtype.is_number
    ]
    return dict(zip(weights, _noted(weights, live, transfer, talk), strict=True))


def differing(
    bases: Mapping[VariableNode, LeftOutNode],
    live: Walk,
    transfer: Transfer,
    talk: Talk,
) -> list[VariableNode]:
    """The live weights that are not the ones that the file left out."""
    alike = [
        n
        for n, noted in bases.items()
        if noted.spec and noted.spec.dtype is n.dtype and n.dtype.is_number
    ]
    same = {
        node
        for node, found in zip(alike, _noted(alike, live, transfer, talk), strict=True)
        if (found.spec, found.checksum) == (bases[node].spec, bases[node].checksum)
    }
    return [node for node in bases if node not in same]


def _noted(
    weights: list[VariableNode], live: Walk, transfer: Transfer, talk: Talk
) -> list[LeftOutNode]:
    spread = [n for n in weights if talk.size > 1 and transfer.sharded(live.objects[n])]
    found: dict[Node, LeftOutNode] = {}
    if spread:
        parts = [_own_part(node, live.objects[node], transfer, talk) for node in spread]
        for node, checksum in zip(spread, talk.meet(parts, _combined), strict=True):
            spec = Spec(node.dtype, cast(Shape, node.shape))
            found[node] = LeftOutNode(spec, checksum ^ _of_zeros(spec))
    whole = [node for node in weights if node not in found]
    for batch in threads.batches([weight.size for weight in whole]):
        arrays = transfer.read([live.objects[weight] for weight in whole[batch]])
        for weight, array in zip(whole[batch], arrays, strict=True):
            spec = Spec(weight.dtype, array.shape)
            found[weight] = LeftOutNode(spec, crc(dtypes.bytes_of(array).data))
    return [found[weight] for weight in weights]


def _own_part(node: VariableNode, variable: Any, transfer: Transfer, talk: Talk) -> int:
    """This process's part of a sharded weight's checksum.

    A CRC is linear. So that of a whole follows from those of its parts, each among zeros.
    """
    backend = cast(ShardedBackend, transfer.sharded(variable))
    spec = Spec(node.dtype, cast(Shape, node.shape))
    share = backend.share(variable)
    held = [region for region, holders in share.items() if holders[0] == talk.rank]
    if not held:
        return 0
    array = backend.joined(variable, held, regions.whole(spec.shape))
    return crc(dtypes.bytes_of(array).data) ^ _of_zeros(spec)


def _combined(everyones: list[list[int]]) -> list[int]:
    return [
        functools.reduce(operator.xor, parts) for parts in zip(*everyones, strict=True)
    ]


@functools.lru_cache
def _of_zeros(spec: Spec) -> int:
    return crc(bytes(spec.size))
