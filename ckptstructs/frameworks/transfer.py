"""Moves the values of any mix of variables out and in, each through its backend."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from ckptstructs.frameworks import uses_tensorflow, variables
from ckptstructs.frameworks.backend import Action, Backend, Incoming
from ckptstructs.frameworks.keras import active
from ckptstructs.frameworks.keras.any_backend import ThroughKeras
from ckptstructs.graph.dtypes import Array, Spec


class Transfer:
    """Serves one save or load.

    Attributes:
        session: The session that holds the values, or None if they are eager.
        is_eager: Whether TensorFlow, if it is in use, runs ops at once.
    """

    def __init__(self, first_variable: Any, session: Any) -> None:
        """`first_variable`, if there is one, tells whether the values are in a graph."""
        self.session, self.is_eager = None, True
        if uses_tensorflow():
            from ckptstructs.frameworks.tensorflow import sessions

            self.session = sessions.holding(first_variable, session)
            self.is_eager = self.session is None and sessions.is_eager()
            self._in_session = sessions.InSession(self.session)
        self._found: dict[int, Backend] = {}

    def _backend_of(self, variable: Any) -> Backend:
        if not (backend := self._found.get(id(variable))):
            is_tensorflows = variables.storage(variable) is not None
            if is_tensorflows and self.session is not None:
                backend = self._in_session
            else:
                adapter = _adapter("tensorflow" if is_tensorflows else active.backend())
                backend = (adapter and adapter.backend_for(variable)) or _THROUGH_KERAS
            self._found[id(variable)] = backend
        return backend

    def _groups(self, held: Sequence[Any]) -> Iterator[tuple[Backend, list[int]]]:
        groups: dict[Backend, list[int]] = {}
        for index, variable in enumerate(held):
            groups.setdefault(self._backend_of(variable), []).append(index)
        return iter(groups.items())

    def read(self, held: Sequence[Any]) -> list[Array]:
        arrays: dict[int, Array] = {}
        for backend, group in self._groups(held):
            arrays.update(
                zip(group, backend.read([held[n] for n in group]), strict=True)
            )
        return [arrays[index] for index in range(len(held))]

    def receive(self, held: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays: dict[int, Array] = {}
        parts = []
        for backend, group in self._groups(held):
            part = backend.receive([held[n] for n in group], [specs[n] for n in group])
            arrays.update(zip(group, part.arrays, strict=True))
            parts.append(part.assign)

        def assign() -> None:
            for assign_part in parts:
                assign_part()

        return Incoming([arrays[index] for index in range(len(held))], assign)

    def keep(self, held: Sequence[Any]) -> Action:
        undo = contextlib.ExitStack()
        for backend, group in self._groups(held):
            undo.callback(backend.keep([held[n] for n in group]))
        return undo.close

    def runs_own_code(self, variable: Any) -> bool:
        return self._backend_of(variable).runs_own_code(variable)

    def is_read_jointly(self, variable: Any) -> bool:
        return self._backend_of(variable).is_read_jointly(variable)


_THROUGH_KERAS = ThroughKeras()
# Each has a function `backend_for`, which gives None for a variable that it cannot serve.
_ADAPTERS = {"tensorflow": "tensorflow.eager", "jax": "jax", "torch": "torch"}


@functools.cache
def _adapter(keras_backend: str) -> Any:
    name = _ADAPTERS.get(keras_backend)
    return name and importlib.import_module(f"ckptstructs.frameworks.{name}")
