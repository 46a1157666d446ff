"""The variables of torch. Optimizers hold the very tensors, so a load fills those."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckptstructs.adapters.keras.variables import dtype_of, has_own_assign
from ckptstructs.adapters.torch.handlers import is_distributed_tensor
from ckptstructs.errors import CheckpointError
from ckptstructs.graph import dtypes, regions
from ckptstructs.graph.dtypes import Array, DType, Shape, Spec
from ckptstructs.graph.regions import Region
from ckptstructs.live.leaves import (
    Action,
    ArrayLeaf,
    Backend,
    Incoming,
    dtype_name,
    is_only_holder,
)
from ckptstructs.live.sharded import ShardedBackend, Share

# NumPy and torch do not share the other floats, so those cross as integers.
_SHARED_FLOATS = (torch.float16, torch.float32, torch.float64)
_INTEGERS = {1: torch.int8, 2: torch.int16}


def _watch(variables: Sequence[Any]) -> Callable[[], list[int]]:
    """torch counts the writes to each tensor, but for one made in inference mode."""
    tensors = [variable._value for variable in variables]
    counted = [
        (n, t, t._version) for n, t in enumerate(tensors) if not t.is_inference()
    ]
    return lambda: [n for n, tensor, version in counted if tensor._version != version]


class _Torch(Backend):
    watch = staticmethod(_watch)

    def read(self, variables: Sequence[Any]) -> list[Array]:
        return [_as_array(_on_host(v._value), dtype_of(v)) for v in variables]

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
    """Gives a place a new tensor, unless its own has come to hold the values by now."""

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [spec.empty() for spec in specs]

        def assign() -> None:
            for variable, array in zip(variables, arrays, strict=True):
                if array.tobytes() != to_numpy(variable._value).tobytes():
                    variable._value = from_numpy(array, variable._value)

        return Incoming(arrays, assign)

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        return False

    def keep(self, variables: Sequence[Any]) -> Action:
        return list  # Its structure is given the old tensor back.


class _Distributed(ShardedBackend):
    """A `DTensor`. Its local part is filled in place."""

    watch = staticmethod(_watch)

    def share(self, variable: Any) -> Share:
        tensor = variable._value
        return _share(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))

    def read_regions(self, variable: Any, wanted: Sequence[Region]) -> list[Array]:
        return _TORCH.read([ArrayLeaf(variable._value._local_tensor) for _ in wanted])

    def receive_share(self, variable: Any) -> Incoming:
        shapes = map(regions.shape_of, self.share(variable))
        specs = [Spec(dtype_of(variable), shape) for shape in shapes]
        return _TORCH.receive(
            [ArrayLeaf(variable._value._local_tensor) for _ in specs], specs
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
    if type(variable) is ArrayLeaf:
        return _TORCH if variable.is_filled else _REPLACED
    value = variable._value
    is_usual = (
        type(value) in (torch.nn.Parameter, torch.Tensor)
        and value.dtype is getattr(torch, variable._dtype, None)
        and not value.is_meta
    )
    return _TORCH if is_usual else None


def _on_host(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    return (
        tensor.resolve_conj().resolve_neg()
        if tensor.is_conj() or tensor.is_neg()
        else tensor
    )


def to_numpy(tensor: Any) -> Array:
    return _as_array(_on_host(tensor), dtypes.named(dtype_name(tensor)))


_VIEW_OF_NOTHING_ELSE = torch.zeros(1, device="cpu")[:]


def can_fill(tensor: Any) -> bool:
    """Whether it may be written to, and is all of some memory that no other data is in."""
    if tensor.grad_fn or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.device.type not in ("lazy", "xla") and (
        tensor.untyped_storage().nbytes() != tensor.nbytes
        or (0 in tensor.stride() and tensor.numel() > 1)
    ):
        return False
    probe = _VIEW_OF_NOTHING_ELSE
    return tensor._base is None or (
        tensor._base._use_count() <= probe._base._use_count()
        and is_only_holder(tensor, probe, "_base")
    )


def from_numpy(array: Array, like: Any, sort: str = "torch") -> Any:
    """Makes a torch tensor. On the device of `like`, if that is a tensor."""
    dtype = getattr(torch, array.dtype.name)
    if dtype.is_floating_point and dtype not in _SHARED_FLOATS:
        array = array.view(f"i{array.itemsize}")
    tensor = torch.from_numpy(array).view(dtype).detach()
    tensor = tensor.to(like.device) if isinstance(like, torch.Tensor) else tensor
    if sort.endswith("parameter"):
        return torch.nn.Parameter(tensor, requires_grad="frozen" not in sort)
    return tensor.requires_grad_(sort.endswith("trained"))


def _as_array(tensor: Any, dtype: DType) -> Array:
    """A view of a tensor on the CPU."""
    if tensor.is_floating_point() and tensor.dtype not in _SHARED_FLOATS:
        tensor = tensor.view(_INTEGERS[dtype.width])
    array: Array = tensor.numpy()
    return array if array.dtype == dtype.numpy else array.view(dtype.numpy)
