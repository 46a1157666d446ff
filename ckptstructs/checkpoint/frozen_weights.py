"""The checksums by which a file that leaves frozen weights out knows its base."""

from collections.abc import Iterator, Mapping

from ckptstructs import threads
from ckptstructs.formats.bundle.wire import crc
from ckptstructs.frameworks.keras import frozen
from ckptstructs.frameworks.transfer import Transfer
from ckptstructs.frameworks.walk import Walk
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Spec
from ckptstructs.graph.nodes import LeftOutNode, Node, VariableNode


def left_out(
    nodes: list[Node], live: Walk, transfer: Transfer
) -> dict[Node, LeftOutNode]:
    """What a file notes of each frozen weight among `nodes`."""
    fixed = frozen.unchanging(live)
    weights = [
        n
        for n in nodes
        if n in fixed and isinstance(n, VariableNode) and n.dtype.is_number
    ]
    return dict(zip(weights, _noted(weights, live, transfer), strict=True))


def differing(
    bases: Mapping[VariableNode, LeftOutNode], live: Walk, transfer: Transfer
) -> list[VariableNode]:
    """The live weights that are not the ones that the file left out."""
    alike = [
        n
        for n, noted in bases.items()
        if noted.spec and noted.spec.dtype is n.dtype and n.dtype.is_number
    ]
    same = {
        node
        for node, found in zip(alike, _noted(alike, live, transfer), strict=True)
        if (found.spec, found.checksum) == (bases[node].spec, bases[node].checksum)
    }
    return [node for node in bases if node not in same]


def _noted(
    weights: list[VariableNode], live: Walk, transfer: Transfer
) -> Iterator[LeftOutNode]:
    for batch in threads.batches([weight.size for weight in weights]):
        arrays = transfer.read([live.objects[weight] for weight in weights[batch]])
        for weight, array in zip(weights[batch], arrays, strict=True):
            yield LeftOutNode(
                Spec(weight.dtype, array.shape), crc(dtypes.bytes_of(array).data)
            )
