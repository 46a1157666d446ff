"""Gets the values of a batch of variables from a file into their backends."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptstructs import threads
from ckptstructs.checkpoint import memory
from ckptstructs.errors import CorruptCheckpointError
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import casts, regions
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.regions import Region
from ckptstructs.live.leaves import Incoming
from ckptstructs.live.sharded import ShardedBackend
from ckptstructs.live.transfer import Transfer


class Load(NamedTuple):
    variable: object
    key: str
    spec: Spec  # The stored shape, in the variable's type.
    backend: ShardedBackend | None


class Batch:
    """Variables that get their values together, in a bounded amount of memory."""

    def __init__(
        self, loads: list[Load], file: WeightsFile, transfer: Transfer
    ) -> None:
        self.variables = [load.variable for load in loads]
        self._file, self._transfer = file, transfer
        self._whole = [load for load in loads if not load.backend]
        self._sharded = [(load, load.backend) for load in loads if load.backend]
        # The memory that the first pass reads into, and what that leaves unfilled.
        self._early: tuple[Incoming, list[tuple[Load, Array]]] | None = None

    def offer_memory(self, by_key: dict[str, Array]) -> None:
        """Adds arrays for the first pass to fill, unless that would change a variable."""
        variables = [load.variable for load in self._whole]
        if self._transfer.fills_in_place(variables):
            return
        incoming, stored, rest = self._receive(), self._file.tensors, []
        for load, array in zip(self._whole, incoming.arrays, strict=True):
            if stored[load.key].dtype is load.spec.dtype and load.key not in by_key:
                by_key[load.key] = array
            else:
                rest.append((load, array))
        self._early = incoming, rest

    def assign(self) -> None:
        """After a failure, it can be called again."""
        with as_disk_failure(self._file):
            self.assign_unchecked()

    def assign_unchecked(self) -> None:
        """Assigns bytes that no first pass has read. Damage leaves some variables filled."""
        self._assign_whole()
        self._assign_shares()

    def _receive(self) -> Incoming:
        variables = [load.variable for load in self._whole]
        incoming = self._transfer.receive(
            variables, [load.spec for load in self._whole]
        )
        memory.prefer_huge_pages(incoming.arrays)
        return incoming

    def _assign_whole(self) -> None:
        file, early, self._early = self._file, self._early, None
        if early:
            incoming, unfilled = early
        else:
            incoming = self._receive()
            unfilled = list(zip(self._whole, incoming.arrays, strict=True))
        keys, arrays = [], []
        for (_, key, spec, _), array in unfilled:
            if file.tensors[key].dtype is spec.dtype:
                keys.append(key)
                arrays.append(array)
            else:
                array[...] = casts.cast(file.read(key), spec.dtype.numpy)
        file.read_into(keys, arrays)
        incoming.assign()

    def _assign_shares(self) -> None:
        file, wanted, assigns = self._file, [], []
        for (variable, key, spec, _), backend in self._sharded:
            shards = list(backend.share(variable))
            arrays, assign = backend.receive_share(variable)
            assigns.append(assign)
            if file.tensors[key].dtype is spec.dtype:
                wanted += [(key, *both) for both in zip(shards, arrays, strict=True)]
                continue
            stored = read_regions(file, key, shards)
            for array, values in zip(arrays, stored, strict=True):
                array[...] = casts.cast(values, spec.dtype.numpy)
        file.read_regions(wanted)
        for assign in assigns:
            assign()


def read_regions(
    file: WeightsFile, key: str, shards: Sequence[Region] | None
) -> list[Array]:
    """Reads regions of a tensor, in the stored type. None stands for the whole tensor."""
    if shards is None:
        return [file.read(key)]
    dtype = file.tensors[key].dtype
    wanted = [(key, r, Spec(dtype, regions.shape_of(r)).empty()) for r in shards]
    file.read_regions(wanted)
    return [array for _, _, array in wanted]


def in_batches(loads: list[Load], file: WeightsFile, transfer: Transfer) -> list[Batch]:
    parts = threads.batches(list(map(_size_in_a_batch, loads)))
    return [Batch(loads[part], file, transfer) for part in parts]


def _size_in_a_batch(load: Load) -> int:
    variable, _, spec, backend = load
    if not backend:
        return spec.size
    size = sum(map(regions.count, backend.share(variable))) * spec.dtype.width
    # More than its share, so that a batch's memory falls as processes are added.
    return min(spec.size, 4 * size)


@contextlib.contextmanager
def as_disk_failure(file: WeightsFile) -> Iterator[None]:
    """Raises damage in the second pass as an OSError.

    The first pass found these bytes right, so it says nothing sure of the file.
    """
    try:
        yield
    except CorruptCheckpointError as error:
        message = f"A second read of {file.name} gave other bytes than the first"
        raise OSError(errno.EIO, message) from error
