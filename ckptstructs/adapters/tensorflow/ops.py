"""Eager ops without their Python wrappers, which cost more than small tensors do."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core, execute
from tensorflow.python.framework import ops

EagerTensor: Any = ops.EagerTensor
eagerly = context.eager_mode

# These only buy speed. If a TensorFlow lacks one, its public functions serve.
HAS_SHORTCUTS = all(
    hasattr(owner, name)
    for owner, *names in (
        (pywrap_tfe, "TFE_Py_Execute"),
        (execute, "execute"),
        (core, "_NotOkStatusException", "_status_to_exception"),
        (EagerTensor, "_numpy", "_numpy_internal", "_datatype_enum"),
        (tf.float32, "_type_enum"),
    )
    for name in names
)
# One op's cost per variable grows with their number.
_READS_PER_OP = 128


def own_cpu() -> str:
    return f"{context.context().host_address_space()}/device:CPU:0"


def has_only_cpus() -> bool:
    devices = context.context().list_logical_devices()
    return all(device.device_type == "CPU" for device in devices)


def read_variables(raws: Sequence[Any]) -> list[Any]:
    """The values of `ResourceVariable`s, in few ops: each takes those of one device."""
    if not HAS_SHORTCUTS:
        return [
            tf.raw_ops.ReadVariableOp(resource=r.handle, dtype=r.dtype) for r in raws
        ]
    values = []
    by_device = itertools.groupby(raws, operator.attrgetter("_handle.device"))
    is_one_device = len(context.context().list_logical_devices()) == 1
    for alike in [raws] if is_one_device else (list(group) for _, group in by_device):
        for start in range(0, len(alike), _READS_PER_OP):
            some = alike[start : start + _READS_PER_OP]
            values += execute.execute(
                b"_ReadVariablesOp",
                len(some),
                [raw._handle for raw in some],
                ("N", len(some), "dtypes", [raw._dtype._type_enum for raw in some]),
                context.context(),
            )
    return values


def assign(raws: Sequence[Any], values: Sequence[Any]) -> None:
    """Hands each `ResourceVariable` its `EagerTensor`. No op does several at once."""
    if not HAS_SHORTCUTS:
        for raw, value in zip(raws, values, strict=True):
            tf.raw_ops.AssignVariableOp(resource=raw.handle, value=value)
        return
    eager = context.context()
    run = functools.partial(
        pywrap_tfe.TFE_Py_Execute, eager._handle, eager.device_name, b"AssignVariableOp"
    )
    try:
        for raw, value in zip(raws, values, strict=True):
            run([raw._handle, value], ("dtype", value._datatype_enum()), 0)
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None
