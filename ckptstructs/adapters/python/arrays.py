"""Arrays in a root's structures, and their conversion to and from NumPy's."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptstructs.adapters import held, uses_tensorflow
from ckptstructs.adapters.backend import Action, Backend, Incoming
from ckptstructs.adapters.kinds import Kind, kind_of
from ckptstructs.graph.dtypes import Array, Spec


class _NumPy(Backend):
    """A load puts new arrays in place of the old, which others may share."""

    def read(self, variables: Sequence[Any]) -> list[Array]:
        return [variable._value for variable in variables]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [spec.empty() for spec in specs]
        return Incoming(arrays, partial(replace, variables, arrays))

    def keep(self, variables: Sequence[Any]) -> Action:
        return partial(replace, variables, self.read(variables))


_NUMPY = _NumPy()


def backend_for(variable: Any) -> Backend | None:
    return _NUMPY if type(variable) is held.HeldArray else None


def replace(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def is_array(value: Any) -> bool:
    """Whether `to_numpy` takes it, and it is no variable."""
    if framework := held.framework_of(value):
        return framework != "torch" or held.is_plain_array(value)
    return uses_tensorflow() and isinstance(value, sys.modules["tensorflow"].Tensor)


def to_numpy(value: Any) -> tuple[str, Array] | None:
    """Which framework a dense array is of, and its values. None for anything else."""
    framework = held.framework_of(value)
    if framework == "numpy":
        return framework, value
    if framework == "torch" and held.is_plain_array(value):
        from ckptstructs.adapters.torch import tensors

        return framework, tensors.to_numpy(value)
    if framework == "jax":
        from ckptstructs.adapters.jax import arrays as jax

        return jax.to_numpy(value)
    if uses_tensorflow() and isinstance(value, sys.modules["tensorflow"].Tensor):
        from ckptstructs.adapters.tensorflow.arrays import as_array

        return "tensorflow", as_array(value)
    if kind_of(value) is Kind.VARIABLE:
        return "numpy", np.asarray(value.numpy())
    return None


def from_numpy(framework: str, array: Array, like: Any) -> Any:
    """Undoes `to_numpy`. If `like` is such an array too, on the same devices as that."""
    if framework == "numpy":
        return array
    if framework == "torch":
        from ckptstructs.adapters.torch import tensors

        return tensors.from_numpy(array, like)
    if framework == "tensorflow":
        from ckptstructs.adapters.tensorflow.arrays import as_constant

        return as_constant(array)
    from ckptstructs.adapters.jax import arrays as jax

    return jax.from_numpy(framework, array, like)
