"""TensorFlow's eager variables. Old and new values change places without a copy."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from ckptstructs.frameworks.backend import Action, Backend, Incoming
from ckptstructs.frameworks.tensorflow import arrays, ops
from ckptstructs.frameworks.variables import has_own_assign, replicas, storage
from ckptstructs.graph.dtypes import Array, Spec


class _Eager(Backend):
    def read(self, variables: Sequence[Any]) -> list[Array]:
        with ops.eagerly():
            return list(map(arrays.as_array, _values(list(map(storage, variables)))))

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        with _on_cpu():
            blanks = arrays.Blanks(specs)

        def assign() -> None:
            with _on_cpu():
                tensors = blanks.tensors()
            _assign(list(map(storage, variables)), tensors)

        return Incoming(blanks.arrays, assign)

    def keep(self, variables: Sequence[Any]) -> Action:
        raws = list(map(storage, variables))
        # Each replica is kept apart: reading them as one would be a collective.
        parts = [raw for raw in raws if type(raw) is ResourceVariable]
        parts += [
            p for r in raws if type(r) is not ResourceVariable for p in replicas(r)
        ]
        with ops.eagerly():
            values = _values(parts)
        with _on_cpu():
            values = [
                v if "CPU:" in v.backing_device else tf.identity(v) for v in values
            ]

        def restore() -> None:
            # Past any code of a subclass, which may be what failed.
            for part, value in zip(parts, values, strict=True):
                if isinstance(part, ResourceVariable):
                    ops.assign([part], [value])
                else:
                    _assign([part], [value])

        return restore

    def runs_own_code(self, variable: Any) -> bool:
        raw = storage(variable)
        return type(raw) is not ResourceVariable and has_own_assign(raw)

    def is_read_jointly(self, variable: Any) -> bool:
        raw = storage(variable)
        return type(raw) is not ResourceVariable and _is_combined_on_read(raw)


_EAGER = _Eager()


def backend_for(variable: Any) -> Backend | None:
    return None if storage(variable) is None else _EAGER


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    with ops.eagerly(), tf.device("CPU:0"):
        yield


def _values(raws: Sequence[Any]) -> list[Any]:
    plain = iter(ops.read_variables([r for r in raws if type(r) is ResourceVariable]))
    return [
        next(plain)
        if type(raw) is ResourceVariable
        else (raw if _is_combined_on_read(raw) else replicas(raw)[0]).read_value()
        for raw in raws
    ]


def _is_combined_on_read(raw: Any) -> bool:
    return bool(
        raw.synchronization == tf.VariableSynchronization.ON_READ
        and raw.aggregation != tf.VariableAggregation.NONE
    )


def _assign(raws: Sequence[Any], tensors: Sequence[Any]) -> None:
    plain, values = [], []
    with ops.eagerly():
        for raw, tensor in zip(raws, tensors, strict=True):
            if type(raw) is ResourceVariable:
                plain.append(raw)
                values.append(tensor)
            else:
                raw.assign(tensor)
        ops.assign(plain, values)
