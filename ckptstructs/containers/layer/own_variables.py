"""Stores variables and tables by name in the group that Keras gives a layer."""

import importlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptstructs import errors
from ckptstructs.adapters.keras.classes import (
    is_variable,
)
from ckptstructs.formats.bundle import serialized
from ckptstructs.formats.entry_names import entry_name
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import DType

State = dict[tuple[str, ...], Any]


# A JSON list of all keys. It shows that a group is ours, and what Keras would pass over.
_CONTENTS = "contents"


def has_contents(store: Any) -> bool:
    return _CONTENTS in set(store.keys())


def save(state: State, contents: list[str], store: Any) -> None:
    store[_CONTENTS] = np.frombuffer(json.dumps(sorted(contents)).encode(), "uint8")
    for path, tensor in _tensors(state):
        if dtype := _type_to_encode(tensor):
            encoded = serialized.encode(np.asarray(tensor.numpy(), dtype.numpy), dtype)
            store[entry_name(*path)] = np.frombuffer(encoded, "uint8")
        else:
            store[entry_name(*path)] = np.asarray(tensor.numpy())


def load(state: State, contents: list[str], store: Any) -> None:
    """Loads all that fits before it raises, which is what `skip_mismatch` expects."""
    unused = set(store.keys()) - {_CONTENTS}
    problems = []

    def read(path: tuple[str, ...], like: Any) -> Any:
        name = entry_name(*path)
        if name not in unused:
            raise ValueError("it is not in the file")
        unused.remove(name)
        value = np.asarray(store[name])
        if dtype := _type_to_encode(like):
            return serialized.decode(value.tobytes(), dtype)
        return value

    for path, stored in state.items():
        try:
            if is_variable(stored):
                stored.assign(read(path, stored))
            else:
                tensors = _table_tensors(path, stored).items()
                contained = {name: read((*path, name), like) for name, like in tensors}
                _tables().restore_table(stored, contained)
        except ValueError as error:
            problems.append(f"cannot load {'/'.join(path)!r}: {error}")
    if unused:
        problems.append(
            f"the file also holds {', '.join(sorted(unused))}: "
            "add those entries, or call the model to create their variables"
        )
    if problems:
        raise ValueError("; ".join(problems))
    saved = json.loads(np.asarray(store[_CONTENTS]).tobytes())
    if extra := sorted(set(saved) - set(contents)):
        errors.warn(
            f"The file has entries that this container lacks, and they were not loaded: "
            f"{errors.shortened([repr(key) for key in extra])}."
        )


def _tensors(state: State) -> Iterator[tuple[tuple[str, ...], Any]]:
    for path, stored in state.items():
        if is_variable(stored):
            yield path, stored
        else:
            for name, tensor in _table_tensors(path, stored).items():
                yield (*path, name), tensor


def _table_tensors(path: tuple[str, ...], stored: Any) -> dict[str, Any]:
    if not _tables().is_mutable_table(stored):
        where = f" at {'/'.join(path)!r}" if path else ""
        raise ValueError(
            f"Keras's files cannot hold the state of the {type(stored).__name__}"
            f"{where} in this container. Save it with tf.train.Checkpoint."
        )
    return dict(_tables().table_tensors(stored))


def _tables() -> Any:
    """TensorFlow's adapter, which is needed only once one of its objects is held."""
    return importlib.import_module("ckptstructs.adapters.tensorflow.trackables")


def _type_to_encode(tensor: Any) -> DType | None:
    """The variable's type, if its value must be stored as bytes.

    Not every Keras can write these types to HDF5.
    """
    name = getattr(tensor.dtype, "name", tensor.dtype)
    return dtypes.named(name) if name in ("string", "bfloat16") else None
