"""The backend of variables that lie across several processes: sharded, or replicated."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.graph import dtypes, regions
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.regions import Region
from ckptstructs.live.leaves import Action, Backend, Incoming

# The regions that this process holds, each with the ranks of all that hold it.
Share = dict[Region, tuple[int, ...]]


class ShardedBackend(Backend):
    """Reads and writes arrays that lie across processes. It never waits for one."""

    is_sharded = True

    @abc.abstractmethod
    def share(self, variable: Any) -> Share: ...

    @abc.abstractmethod
    def read_regions(self, variable: Any, wanted: Sequence[Region]) -> list[Array]:
        """Reads some regions of this process's share of a variable."""

    @abc.abstractmethod
    def receive_share(self, variable: Any) -> Incoming:
        """An array for each region of its share."""

    def knows_all_holders(self, variable: Any) -> bool:
        """Whether its mesh has all processes. If not, the others may have copies."""
        return True

    def is_whole_here(self, variable: Any) -> bool:
        shards = sum(map(regions.count, self.share(variable)))
        return shards == math.prod(variable._shape)

    def joined(self, variable: Any, shards: Sequence[Region], box: Region) -> Array:
        """Reads regions into an array for `box`, which is zero elsewhere."""
        if list(shards) == [box]:
            return self.read_regions(variable, shards)[0]
        array = np.zeros(regions.shape_of(box), dtypes.named(variable._dtype).numpy)
        for region, part in zip(
            shards, self.read_regions(variable, shards), strict=True
        ):
            array[regions.index(region, box)] = part
        return array

    def read(self, variables: Sequence[Any]) -> list[Array]:
        if not all(map(self.is_whole_here, variables)):
            raise CheckpointError("No process can read a sharded variable whole.")
        return [
            self.joined(v, list(self.share(v)), regions.whole(v._shape))
            for v in variables
        ]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [spec.empty() for spec in specs]

        def assign() -> None:
            for variable, array in zip(variables, arrays, strict=True):
                whole = regions.whole(array.shape)
                parts = [array[regions.index(r, whole)] for r in self.share(variable)]
                self._put(variable, parts)

        return Incoming(arrays, assign)

    def snapshot(self, variables: Sequence[Any]) -> Action:
        copies = [
            (v, [part.copy() for part in self.read_regions(v, list(self.share(v)))])
            for v in variables
        ]

        def restore() -> None:
            for variable, parts in copies:
                self._put(variable, parts)

        return restore

    def _put(self, variable: Any, parts: Sequence[Array]) -> None:
        targets, assign = self.receive_share(variable)
        for target, part in zip(targets, parts, strict=True):
            target[...] = part
        assign()
