"""TensorFlow's eager variables. Old and new values change places without a copy."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from ckptstructs.adapters.keras.variables import has_own_assign, replicas
from ckptstructs.adapters.tensorflow import arrays, ops
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.live.leaves import (
    Action,
    Backend,
    Incoming,
)


class _Plain(Backend):
    """Variables of the one usual class, which bare ops can serve."""

    def _values(self, raws: Sequence[Any]) -> list[Any]:
        return ops.read_variables(raws)

    def _assign(self, raws: Sequence[Any], tensors: Sequence[Any]) -> None:
        ops.assign(raws, tensors)

    def read(self, variables: Sequence[Any]) -> list[Array]:
        with ops.eagerly():
            return list(map(arrays.as_array, self._values(variables)))

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        with _on_cpu():
            blanks = arrays.Blanks(specs)

        def assign() -> None:
            with _on_cpu():
                tensors = blanks.tensors()
            with ops.eagerly():
                self._assign(variables, tensors)

        return Incoming(blanks.arrays, assign)

    def snapshot(self, variables: Sequence[Any]) -> Action:
        with ops.eagerly():
            values = ops.read_variables(variables)
        if not ops.has_only_cpus():
            with _on_cpu():
                values = list(map(tf.identity, values))
        return partial(ops.assign, variables, values)


class _Subclassed(_Plain):
    """Distributed variables, and any others with methods of their own."""

    def _values(self, raws: Sequence[Any]) -> list[Any]:
        return [
            (raw if self.is_read_jointly(raw) else replicas(raw)[0]).read_value()
            for raw in raws
        ]

    def _assign(self, raws: Sequence[Any], tensors: Sequence[Any]) -> None:
        for raw, tensor in zip(raws, tensors, strict=True):
            raw.assign(tensor)

    def snapshot(self, variables: Sequence[Any]) -> Action:
        # Each replica is kept apart: reading them as one would be a collective. And
        # they go back past any code of a subclass, which may be what failed.
        parts = [part for raw in variables for part in replicas(raw)]
        restore = super().snapshot(
            [p for p in parts if isinstance(p, ResourceVariable)]
        )
        others = [part for part in parts if not isinstance(part, ResourceVariable)]
        values = self._values(others)

        def restore_all() -> None:
            restore()
            self._assign(others, values)

        return restore_all

    def runs_own_code(self, variable: Any) -> bool:
        return has_own_assign(variable)

    def is_read_jointly(self, variable: Any) -> bool:
        return bool(
            variable.synchronization == tf.VariableSynchronization.ON_READ
            and variable.aggregation != tf.VariableAggregation.NONE
        )


_PLAIN, _SUBCLASSED = _Plain(), _Subclassed()


def backend_for(variable: Any) -> Backend | None:
    if type(variable) is ResourceVariable:
        return _PLAIN
    return _SUBCLASSED if isinstance(variable, tf.Variable) else None


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    # The default device may be another task's, whose memory is not ours to fill.
    with ops.eagerly(), tf.device(ops.own_cpu()):
        yield
