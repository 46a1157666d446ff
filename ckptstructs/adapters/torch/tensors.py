"""The variables of torch. Optimizers hold the very tensors, so a load fills those."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ckptstructs.adapters.keras.variables import dtype_of, has_own_assign
from ckptstructs.adapters.torch import devices, kinds
from ckptstructs.adapters.torch.dtensors import Distributed
from ckptstructs.errors import CheckpointError
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Spec
from ckptstructs.live.leaves import (
    Action,
    ArrayLeaf,
    Backend,
    Incoming,
    dtype_name,
    is_only_holder,
)

# NumPy and torch do not share the other floats, so those cross as integers.
_SHARED_FLOATS = (torch.float16, torch.float32, torch.float64)
_PLAIN = (torch.nn.Parameter, torch.Tensor)
_SAMPLED_VALUES = 16


def _watch(variables: Sequence[Any]) -> Callable[[], list[int]]:
    tensors = [variable._value for variable in variables]
    is_alone = threading.active_count() == 1

    def signs(tensor: Any) -> tuple[int, bytes]:
        # A fused optimizer's writes are not counted, nor are those in inference mode.
        count = 0 if tensor.is_inference() else tensor._version
        return count, b"" if is_alone else _sample(tensor)

    before = list(map(signs, tensors))
    return lambda: [n for n, tensor in enumerate(tensors) if signs(tensor) != before[n]]


def _sample(tensor: Any) -> bytes:
    """A few of its values, evenly spaced."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    step = tensor.numel() // _SAMPLED_VALUES + 1
    if not (tensor.numel() and tensor.is_contiguous()):
        return b""
    if tensor.is_cpu and type(tensor) in _PLAIN:  # NumPy slices several times as fast.
        values = np.asarray(_Memory(tensor, tensor.itemsize))
        return values.reshape(-1)[::step].tobytes()
    if tensor.device.type in ("lazy", "xla"):
        return b""
    return to_numpy(tensor.detach().view(-1)[::step]).tobytes()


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
                and not (own.is_conj() or own.is_neg())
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

    def snapshot(self, variables: Sequence[Any]) -> Action:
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
                old = variable._value
                if old.is_meta or array.tobytes() != to_numpy(old).tobytes():
                    where = str((variable.stored.form or {}).get("of")).partition(
                        " on "
                    )[2]
                    variable._value = from_numpy(
                        array, old, f"torch on {where or 'cpu'}"
                    )

        return Incoming(arrays, assign)

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        return False

    def snapshot(self, variables: Sequence[Any]) -> Action:
        return list  # Its structure is given the old tensor back.


class _Unallocated(Backend):
    """Gives a lazy tensor, or one on the meta device, its memory. It stays the same object."""

    def read(self, variables: Sequence[Any]) -> list[Array]:
        raise CheckpointError(
            "A lazy tensor, or one on the meta device, has no values yet."
        )

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        made = [
            torch.empty(spec.shape, dtype=variable._value.dtype, device="cpu")
            for variable, spec in zip(variables, specs, strict=True)
        ]

        def assign() -> None:
            for variable, values in zip(variables, made, strict=True):
                tensor = variable._value
                saved_on = devices.named(variable.stored.facts.get("device", "cpu"))
                if kinds.is_lazy(tensor):
                    tensor.materialize((0,))
                _become(
                    tensor, values.to(saved_on if tensor.is_meta else tensor.device)
                )

        arrays = [_as_array(t, spec.dtype) for t, spec in zip(made, specs, strict=True)]
        return Incoming(arrays, assign)

    def snapshot(self, variables: Sequence[Any]) -> Action:
        kept = [
            (
                v._value,
                type(v._value),
                (0,) if v._shape is None else v._shape,
                v._value.device,
            )
            for v in variables
        ]

        def restore() -> None:
            for tensor, cls, shape, device in kept:
                if not kinds.is_lazy(tensor):
                    _become(
                        tensor, torch.empty(shape, dtype=tensor.dtype, device=device)
                    )
                    tensor.__class__ = cls

        return restore

    def runs_own_code(self, variable: Any) -> bool:
        return True  # So that it comes first: an optimizer's slots follow its device.


def _become(tensor: Any, values: Any) -> None:
    if tensor.device == values.device:
        tensor.data = values
    else:  # `swap_tensors` refuses those of an RNN, which has weak references to them.
        torch._C._swap_tensor_impl(
            tensor, values.detach().requires_grad_(tensor.requires_grad)
        )


_TORCH, _REPLACED, _UNALLOCATED = _Torch(), _Replaced(), _Unallocated()
_DISTRIBUTED = Distributed(_TORCH)


def backend_for(variable: Any) -> Backend | None:
    if kinds.is_distributed(variable._value):
        return _DISTRIBUTED
    if type(variable) is ArrayLeaf:
        if not variable.is_filled:
            return _REPLACED
        return _TORCH if variable.handler.has_values(variable.array) else _UNALLOCATED
    value = variable._value
    is_usual = (
        type(value) in _PLAIN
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


def can_fill(tensor: Any, is_view_meant: bool) -> bool:
    """Whether it may be written to, and is all of some memory that no other data is in."""
    if tensor.grad_fn or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return False
    if is_view_meant and 0 not in tensor.stride():
        return True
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


def overlap(one: Any, other: Any) -> bool:
    """Whether the spans of two tensors in one storage meet."""
    spans = []
    for tensor in (one, other):
        tensor = getattr(tensor, "_local_tensor", tensor)
        last = sum(
            (n - 1) * step
            for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        first = tensor.storage_offset()
        spans.append((first * tensor.itemsize, (first + last + 1) * tensor.itemsize))
    return bool(spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1])


def from_numpy(array: Array, like: Any, sort: str = "torch") -> Any:
    """Makes a tensor on the device of `like`, or else on the one that it was saved from."""
    dtype, (use, _, saved_on) = getattr(torch, array.dtype.name), sort.partition(" on ")
    if dtype.is_floating_point and dtype not in _SHARED_FLOATS:
        array = array.view(f"i{array.itemsize}")
    tensor = torch.from_numpy(array).view(dtype).detach()
    if isinstance(like, torch.Tensor) and not like.is_meta:
        tensor = tensor.to(like.device)
    elif saved_on:
        tensor = tensor.to(devices.named(saved_on))
    if use.endswith("parameter"):
        return torch.nn.Parameter(tensor, requires_grad="frozen" not in use)
    return tensor.requires_grad_(use.endswith("trained"))


class _Memory:
    """Shows NumPy a tensor's memory. `Tensor.numpy` would forbid ever resizing that."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Any, width: int) -> None:
        self.tensor = tensor
        strides = (
            None
            if tensor.is_contiguous()
            else tuple(n * width for n in tensor.stride())
        )
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": strides,
            "typestr": f"|V{width}",
            "version": 3,
        }


def _as_array(tensor: Any, dtype: DType) -> Array:
    """A view of a tensor on the CPU."""
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype.numpy)
    return np.asarray(_Memory(tensor, tensor.itemsize)).view(dtype.numpy)
