"""The variables of torch. Optimizers hold the very tensors, so a load fills those."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ckptstructs.adapters.backend import Action, Backend, Incoming
from ckptstructs.adapters.held import HeldArray, dtype_name, is_distributed_tensor
from ckptstructs.adapters.python.arrays import replace
from ckptstructs.adapters.spread import Share, Spread
from ckptstructs.adapters.variables import dtype_of, has_own_assign
from ckptstructs.errors import CheckpointError
from ckptstructs.graph import dtypes, regions
from ckptstructs.graph.dtypes import Array, DType, Shape, Spec
from ckptstructs.graph.regions import Region

# NumPy and torch do not share the other floats, so those cross as integers.
_SHARED_FLOATS = (torch.float16, torch.float32, torch.float64)
_INTEGERS = {1: torch.int8, 2: torch.int16}


class _Torch(Backend):
    def read(self, variables: Sequence[Any]) -> list[Array]:
        return [_as_array(v._value.detach().cpu(), dtype_of(v)) for v in variables]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        in_place: dict[int, Any] = {}  # By address: tied variables would race.
        staged, arrays = [], []
        for variable, spec in zip(variables, specs, strict=True):
            own = target = variable._value.detach()
            if not (
                own.is_cpu
                and own.is_contiguous()
                and not has_own_assign(variable)
                and in_place.setdefault(own.data_ptr(), own) is own
            ):
                target = torch.empty(spec.shape, dtype=own.dtype, device="cpu")
                staged.append((variable, target))
            arrays.append(_as_array(target, spec.dtype))

        def assign() -> None:
            for tensor in in_place.values():
                # So that autograd refuses a backward pass that saw the old values.
                torch.autograd.graph.increment_version(tensor)
            for variable, value in staged:
                if has_own_assign(variable):
                    variable.assign(value)
                else:
                    variable._value.detach().copy_(value)

        return Incoming(arrays, assign)

    def keep(self, variables: Sequence[Any]) -> Action:
        tensors = (variable._value.detach() for variable in variables)
        copies = [t.clone() if t.is_cpu else t.cpu() for t in tensors]

        def restore() -> None:
            for variable, copy in zip(variables, copies, strict=True):
                variable._value.detach().copy_(copy)

        return restore

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        return any(variable._value.is_cpu for variable in variables)

    def runs_own_code(self, variable: Any) -> bool:
        return has_own_assign(variable)


class _Replaced(_Torch):
    """A tensor in a root's structure may share memory with a model, so it is not filled."""

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [spec.empty() for spec in specs]

        def assign() -> None:
            for variable, array in zip(variables, arrays, strict=True):
                variable._value = from_numpy(array, variable._value)

        return Incoming(arrays, assign)

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        return False

    def keep(self, variables: Sequence[Any]) -> Action:
        tensors = [variable._value for variable in variables]
        devices = [tensor.device for tensor in tensors]
        tensors = [tensor.cpu() for tensor in tensors]
        return lambda: replace(variables, list(map(torch.Tensor.to, tensors, devices)))


class _Distributed(Spread):
    """A `DTensor`. Its local part is filled in place."""

    def share(self, variable: Any) -> Share:
        tensor = variable._value
        return _share(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))

    def read_regions(self, variable: Any, wanted: Sequence[Region]) -> list[Array]:
        return _TORCH.read([HeldArray(variable._value._local_tensor) for _ in wanted])

    def receive_share(self, variable: Any) -> Incoming:
        shapes = map(regions.shape_of, self.share(variable))
        specs = [Spec(dtype_of(variable), shape) for shape in shapes]
        return _TORCH.receive(
            [HeldArray(variable._value._local_tensor) for _ in specs], specs
        )


@functools.lru_cache(maxsize=1024)
def _share(mesh: Any, placements: tuple[Any, ...], shape: Shape) -> Share:
    """Each axis of the mesh cuts what the earlier ones left, as `torch.chunk` does."""
    if (coordinates := mesh.get_coordinate()) is None:
        return {}
    region, holders = list(regions.whole(shape)), []
    for size, at, placement in zip(mesh.shape, coordinates, placements, strict=True):
        holders.append(slice(None) if placement.is_replicate() else at)
        if type(placement).__name__ == "Shard":
            start, end = region[placement.dim]
            step = -((start - end) // size)
            region[placement.dim] = (
                min(start + at * step, end),
                min(start + (at + 1) * step, end),
            )
        elif not placement.is_replicate():
            raise CheckpointError(
                f"A DTensor must be sharded or replicated, not {placement!r}."
            )
    if 0 in regions.shape_of(tuple(region)) and 0 not in shape:
        return {}
    return {tuple(region): tuple(sorted(mesh.mesh[tuple(holders)].flatten().tolist()))}


_TORCH, _REPLACED, _DISTRIBUTED = _Torch(), _Replaced(), _Distributed()


def backend_for(variable: Any) -> Backend | None:
    if is_distributed_tensor(variable._value):
        return _DISTRIBUTED
    if type(variable) is HeldArray:
        return _REPLACED if variable.place else _TORCH
    value = variable._value
    is_usual = (
        type(value) in (torch.nn.Parameter, torch.Tensor)
        and value.dtype is getattr(torch, variable._dtype, None)
        and not value.is_meta
    )
    return _TORCH if is_usual else None


def to_numpy(tensor: Any) -> Array:
    if is_distributed_tensor(tensor):
        raise CheckpointError("a DTensor cannot be saved as part of an object's state")
    return _as_array(
        tensor.detach().cpu().resolve_conj(), dtypes.named(dtype_name(tensor))
    )


def from_numpy(array: Array, like: Any) -> Any:
    """Makes a torch tensor. On the device of `like`, if that is a tensor."""
    dtype = getattr(torch, array.dtype.name)
    if dtype.is_floating_point and dtype not in _SHARED_FLOATS:
        array = array.view(f"i{array.itemsize}")
    tensor = torch.from_numpy(array).view(dtype)
    return tensor.to(like.device) if isinstance(like, torch.Tensor) else tensor


def _as_array(tensor: Any, dtype: DType) -> Array:
    """A view of a tensor on the CPU."""
    if tensor.is_floating_point() and tensor.dtype not in _SHARED_FLOATS:
        tensor = tensor.view(_INTEGERS[dtype.width])
    array: Array = tensor.numpy()
    return array if array.dtype == dtype.numpy else array.view(dtype.numpy)
