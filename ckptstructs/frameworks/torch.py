"""Keras variables on torch. Optimizers hold the very tensors, so a load fills those."""

from collections.abc import Sequence
from typing import Any

import torch

from ckptstructs.frameworks.backend import Action, Backend, Incoming
from ckptstructs.frameworks.variables import dtype_of, has_own_assign
from ckptstructs.graph.dtypes import Array, DType, Spec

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
        copies = [v._value.detach().to("cpu", copy=True) for v in variables]

        def restore() -> None:
            for variable, copy in zip(variables, copies, strict=True):
                variable._value.detach().copy_(copy)

        return restore

    def runs_own_code(self, variable: Any) -> bool:
        return has_own_assign(variable)


_TORCH = _Torch()


def backend_for(variable: Any) -> Backend | None:
    value = variable._value
    is_usual = (
        type(value) in (torch.nn.Parameter, torch.Tensor)
        and value.dtype is getattr(torch, variable._dtype, None)
        and not value.is_meta
    )
    return _TORCH if is_usual else None


def _as_array(tensor: Any, dtype: DType) -> Array:
    """A view of a tensor on the CPU."""
    if tensor.is_floating_point() and tensor.dtype not in _SHARED_FLOATS:
        tensor = tensor.view(_INTEGERS[dtype.width])
    array: Array = tensor.numpy()
    return array if array.dtype == dtype.numpy else array.view(dtype.numpy)
