"""Keras 3 variables through their public methods, which any backend has."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptstructs.adapters.backend import Action, Backend, Incoming
from ckptstructs.adapters.variables import dtype_of, has_own_assign
from ckptstructs.graph.dtypes import Array, Spec


class ThroughKeras(Backend):
    """Copies each value once more than a backend's own adapter does."""

    def read(self, variables: Sequence[Any]) -> list[Array]:
        # A backend may hold another type than the variable has, as JAX does for 64 bits.
        return [np.asarray(v.numpy(), dtype_of(v).numpy) for v in variables]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [spec.empty() for spec in specs]
        return Incoming(arrays, partial(_assign, variables, arrays))

    def keep(self, variables: Sequence[Any]) -> Action:
        return partial(_assign, variables, [np.array(v.numpy()) for v in variables])

    def runs_own_code(self, variable: Any) -> bool:
        return has_own_assign(variable)


def _assign(variables: Sequence[Any], arrays: Sequence[Array]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
