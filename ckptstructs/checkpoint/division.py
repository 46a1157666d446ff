"""Which process writes what, in a collective save.

An engine says who holds each part of a sharded array. Of all else each process has a copy,
and only checksums tell whether the copies are the same. What is the same is written once, by
whichever of its holders has the least to write. What differs is written by each.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ckptstructs import threads
from ckptstructs.distributed.teams import Rendezvous
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import strings
from ckptstructs.formats.bundle.wire import crc
from ckptstructs.graph import dtypes, regions
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import LeafNode, Node, VariableNode
from ckptstructs.graph.regions import Region
from ckptstructs.live.leaves import Arrays
from ckptstructs.live.sharded import ShardedBackend, Share
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk

# Neighbouring shards below this size make one slice. That keeps the index small.
_JOINED_BELOW_BYTES = 4 << 20


@dataclasses.dataclass
class Division:
    """The part of a checkpoint that this process writes.

    Attributes:
        whole: The nodes that it writes.
        slices: The slices that it writes, each as the regions that make it up.
        differing: The nodes whose values are not the same in all processes.
    """

    whole: set[Node] = dataclasses.field(default_factory=set)
    slices: list[tuple[VariableNode, list[Region]]] = dataclasses.field(
        default_factory=list
    )
    differing: set[Node] = dataclasses.field(default_factory=set)


def divide(
    keys: Mapping[LeafNode, str],
    at_hand: Mapping[Node, Arrays],
    live: Walk,
    transfer: Transfer,
    rendezvous: Rendezvous,
) -> Division:
    """Agrees with the other processes on what each one writes.

    `at_hand` has the values that have been read already.
    """
    nodes = sorted(keys, key=keys.__getitem__)
    variables = [n for n in nodes if isinstance(n, VariableNode) and n not in at_hand]
    sharded = {n: how for n in variables if (how := transfer.sharded(live.objects[n]))}
    copies = [node for node in variables if node not in sharded]
    sums = {node: _checksum(arrays.items()) for node, arrays in at_hand.items()}
    for batch in threads.batches([node.size for node in copies]):
        arrays = transfer.read([live.objects[node] for node in copies[batch]])
        sums.update(
            zip(copies[batch], (_checksum([("", a)]) for a in arrays), strict=True)
        )
    outline = crc(repr([(keys[n], n in sharded) for n in nodes]).encode())
    numbers = rendezvous.meet([outline, [sums.get(n) for n in nodes]], _compare)
    found = Division(differing={nodes[number] for number in numbers})
    shares = _shares(sharded, keys, live, rendezvous)
    found.whole = found.differing | {n for n in at_hand if rendezvous.is_chief}
    everyone, loads = tuple(range(rendezvous.size)), dict[tuple[int, ...], list[int]]()

    def is_mine(holders: tuple[int, ...], size: int) -> bool:
        """Whether this process writes a value. All holders ask in one order, and so agree."""
        load = loads.setdefault(holders, [0] * len(holders))
        lightest = load.index(min(load))
        load[lightest] += size
        return holders[lightest] == rendezvous.rank

    for node in sorted(variables, key=lambda node: -node.size):
        if node in sharded:
            for holders, shards in _slices_in(shares[node], node.dtype.width):
                if is_mine(holders, sum(map(regions.count, shards)) * node.dtype.width):
                    found.slices.append((node, shards))
        elif node not in found.differing and is_mine(everyone, node.size):
            found.whole.add(node)
    return found


def _shares(
    sharded: Mapping[VariableNode, ShardedBackend],
    keys: Mapping[LeafNode, str],
    live: Walk,
    rendezvous: Rendezvous,
) -> dict[Node, Share]:
    """What this process holds of each sharded variable, and who else does."""
    shares: dict[Node, Share] = {
        n: how.share(live.objects[n]) for n, how in sharded.items()
    }
    unsure = [
        n for n, how in sharded.items() if not how.knows_all_holders(live.objects[n])
    ]
    own = {}
    for node in unsure:
        for region in shares[node]:
            [part] = sharded[node].read_regions(live.objects[node], [region])
            own[f"{region} of {keys[node]}"] = node.path, _checksum([("", part)])
    holders = rendezvous.meet(own, _holders) if sharded else {}
    for node in unsure:
        shares[node] = {r: tuple(holders[f"{r} of {keys[node]}"]) for r in shares[node]}
    return shares


def _holders(everyones: list[Any]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for rank, parts in enumerate(everyones):
        for part, (path, checksum) in parts.items():
            found.setdefault(part, []).append(rank)
            if checksum != everyones[first := found[part][0]][part][1]:
                raise CheckpointError(
                    f"Processes {first} and {rank} have {path} on meshes of their own, with "
                    "other values. If those are different tensors, give each its own path."
                )
    return found


def _checksum(named: Iterable[tuple[str, Array]]) -> int:
    total = 0
    for name, array in named:
        total = crc(ascii((name, array.dtype, array.shape)).encode(), total)
        if array.dtype.hasobject:
            total = crc(strings.encode(dtypes.STRING, array.ravel().tolist())[0], total)
        else:
            total = crc(dtypes.bytes_of(array).data, total)
    return total


def _compare(everyones: list[Any]) -> list[int]:
    outlines, sums = zip(*everyones, strict=True)
    for rank, outline in enumerate(outlines):
        if outline != outlines[0]:
            raise CheckpointError(
                f"The root of process {rank} has other paths than that of process 0. In a "
                "collective save all must have the same. Skip what only some have."
            )
    columns = enumerate(zip(*sums, strict=True))
    return [n for n, column in columns if len(set(column)) > 1]


def _slices_in(
    share: Mapping[Region, tuple[int, ...]], width: int
) -> Iterable[tuple[tuple[int, ...], list[Region]]]:
    by_holders: dict[tuple[int, ...], list[Region]] = {}
    for region, holders in share.items():
        by_holders.setdefault(holders, []).append(region)
    for holders, shards in by_holders.items():
        is_box = sum(map(regions.count, shards)) == regions.count(
            regions.around(shards)
        )
        if is_box and regions.count(shards[0]) * width < _JOINED_BELOW_BYTES:
            yield holders, shards
        else:
            yield from ((holders, [region]) for region in shards)
