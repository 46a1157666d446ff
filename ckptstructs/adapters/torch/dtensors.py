"""Which block of a `DTensor` this process holds, and moving that out and in."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckptstructs.adapters.keras.variables import dtype_of
from ckptstructs.errors import CheckpointError
from ckptstructs.graph import regions
from ckptstructs.graph.dtypes import Array, Shape, Spec
from ckptstructs.graph.regions import Region
from ckptstructs.live.leaves import (
    ArrayLeaf,
    Backend,
    Incoming,
)
from ckptstructs.live.sharded import ShardedBackend, Share


class Distributed(ShardedBackend):
    """A `DTensor`. Its local part is filled in place."""

    def __init__(self, local: Backend) -> None:
        self._local = local

    def watch(self, variables: Sequence[Any]) -> Callable[[], list[int]]:
        return self._local.watch(variables)

    def share(self, variable: Any) -> Share:
        tensor = variable._value
        if tensor.is_meta:
            raise CheckpointError(
                "A DTensor on the meta device has no memory to load into. Call to_empty first."
            )
        share = _share(
            tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape)
        )
        if tensor.numel() and any(
            regions.shape_of(r) != tensor._local_tensor.shape for r in share
        ):
            raise CheckpointError(
                f"A DTensor's local part is not the block that {tensor.placements} make."
            )
        return share

    def knows_all_holders(self, variable: Any) -> bool:
        mesh = variable._value.device_mesh
        return bool(mesh.size() == torch.distributed.get_world_size())

    def read_regions(self, variable: Any, wanted: Sequence[Region]) -> list[Array]:
        arrays = self._local.read(
            [ArrayLeaf(variable._value._local_tensor) for _ in wanted]
        )
        return [
            a.reshape(regions.shape_of(r)) for a, r in zip(arrays, wanted, strict=True)
        ]

    def receive_share(self, variable: Any) -> Incoming:
        shapes = map(regions.shape_of, self.share(variable))
        specs = [Spec(dtype_of(variable), shape) for shape in shapes]
        if not variable._value.numel():
            return Incoming([spec.empty() for spec in specs], list)
        return self._local.receive(
            [ArrayLeaf(variable._value._local_tensor) for _ in specs], specs
        )


@functools.lru_cache(maxsize=1024)
def _share(mesh: Any, placements: tuple[Any, ...], shape: Shape) -> Share:
    """The region of a `DTensor` that one process holds.

    Each axis of the mesh cuts what the earlier ones left, as `torch.chunk` does.
    """
    if (coordinates := mesh.get_coordinate()) is None:
        return {}
    if 0 in shape:
        return {regions.whole(shape): tuple(sorted(mesh.mesh.flatten().tolist()))}
    region = list(regions.whole(shape))
    axes = list(zip(mesh.shape, coordinates, placements, strict=True))
    holders = tuple(slice(None) if p.is_replicate() else at for _, at, p in axes)
    # With tensor parallelism, FSDP's axis comes first in the mesh, and yet cuts last.
    for size, at, placement in sorted(axes, key=lambda axis: _stride(axis[2]) > 1):
        if placement.is_replicate():
            continue
        _require_blocks(placement, axes)
        start, end = region[placement.dim]
        step = -((start - end) // size)
        region[placement.dim] = (
            min(start + at * step, end),
            min(start + (at + 1) * step, end),
        )
    if 0 in regions.shape_of(tuple(region)):
        return {}
    return {tuple(region): tuple(sorted(mesh.mesh[holders].flatten().tolist()))}


def _stride(placement: Any) -> int:
    return int(getattr(placement, "split_factor", 1))


def _require_blocks(placement: Any, axes: list[tuple[int, int, Any]]) -> None:
    """Raises unless each process holds one block of the tensor."""
    if hasattr(placement, "dim"):
        cuts = (
            n
            for n, _, p in axes
            if _stride(p) == 1 and getattr(p, "dim", None) == placement.dim
        )
        if _stride(placement) in (1, math.prod(cuts)):
            return
    raise CheckpointError(
        f"A DTensor must be sharded in blocks or replicated, not {placement!r}."
    )


def sharded_like(like: Any, spec: Spec) -> Any:
    """An array of another shape is sharded along the axes that it has in common with `like`."""
    dtype = getattr(torch, spec.dtype.name)
    if spec.shape == like.shape:
        return torch.empty_like(like.detach(), dtype=dtype)
    if len(spec.shape) != like.ndim:
        return None
    made = importlib.import_module("torch.distributed.tensor")
    placements = [
        p
        if p.is_shard() and spec.shape[p.dim] == like.shape[p.dim]
        else made.Replicate()
        for p in like.placements
    ]
    return made.empty(
        spec.shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements
    )
