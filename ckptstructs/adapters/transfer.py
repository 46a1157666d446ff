"""Moves the values of any mix of variables out and in, each through its backend."""

import contextlib
import functools
import importlib
from collections.abc import Sequence
from typing import Any

from ckptstructs.adapters import uses_tensorflow, variables
from ckptstructs.adapters.backend import Action, Backend, Incoming
from ckptstructs.adapters.keras.any_backend import ThroughKeras
from ckptstructs.adapters.spread import Spread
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
            from ckptstructs.adapters.tensorflow import sessions

            self.session = sessions.holding(first_variable, session)
            self.is_eager = self.session is None and sessions.is_eager()
            self._in_session = sessions.InSession(self.session)
        self._found: dict[int, tuple[Backend, Any]] = {}

    def forget(self) -> None:
        """Lets go of the variables that it has served."""
        self._found.clear()

    def _backend_of(self, variable: Any) -> tuple[Backend, Any]:
        """The backend, and what it takes for `variable`: for TensorFlow, its storage."""
        if found := self._found.get(id(variable)):
            return found
        if (raw := variables.storage(variable)) is None:
            adapter = _adapter(variables.backend_name(variable))
            backend = (adapter and adapter.backend_for(variable)) or _THROUGH_KERAS
            found = backend, variable
        elif self.session is None:
            found = _adapter("tensorflow").backend_for(raw), raw
        else:
            found = self._in_session, raw
        self._found[id(variable)] = found
        return found

    def _groups(
        self, held: Sequence[Any]
    ) -> list[tuple[Backend, Sequence[int], Sequence[Any]]]:
        """Each backend, with the positions that it serves and what it takes for them."""
        known = self._found.get
        found = [known(id(v)) or self._backend_of(v) for v in held]
        backends, taken = zip(*found, strict=True) if found else ((), ())
        if len(distinct := dict.fromkeys(backends)) == 1:
            return [(backends[0], range(len(held)), taken)]
        groups: list[tuple[Backend, Sequence[int], Sequence[Any]]] = []
        for backend in distinct:
            positions = [n for n, other in enumerate(backends) if other is backend]
            groups.append((backend, positions, [taken[n] for n in positions]))
        return groups

    def read(self, held: Sequence[Any]) -> list[Array]:
        arrays: dict[int, Array] = {}
        for backend, positions, some in self._groups(held):
            arrays.update(zip(positions, backend.read(some), strict=True))
        return [arrays[index] for index in range(len(held))]

    def receive(self, held: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays: dict[int, Array] = {}
        parts = []
        for backend, positions, some in self._groups(held):
            part = backend.receive(some, [specs[n] for n in positions])
            arrays.update(zip(positions, part.arrays, strict=True))
            parts.append(part.assign)

        def assign() -> None:
            for assign_part in parts:
                assign_part()

        return Incoming([arrays[index] for index in range(len(held))], assign)

    def fills_in_place(self, held: Sequence[Any]) -> bool:
        groups = self._groups(held)
        return any(backend.fills_in_place(some) for backend, _, some in groups)

    def keep(self, held: Sequence[Any]) -> Action:
        undo = contextlib.ExitStack()
        for backend, _, some in self._groups(held):
            undo.callback(backend.keep(some))
        return undo.close

    def copy(self, held: Sequence[Any]) -> Action:
        """As `keep`, but it outlasts training, in which JAX gives its arrays away."""
        whole = [variable for variable in held if not self.spread(variable)]
        put_back = self.keep([variable for variable in held if self.spread(variable)])
        copies = [array.copy() for array in self.read(whole)]
        pairs = zip(whole, copies, strict=True)
        specs = [Spec(variables.dtype_of(v), array.shape) for v, array in pairs]

        def restore() -> None:
            arrays, assign = self.receive(whole, specs)
            for array, copy in zip(arrays, copies, strict=True):
                array[...] = copy
            assign()
            put_back()

        return restore

    def spread(self, variable: Any) -> Spread | None:
        """Its backend, if it lies across processes."""
        backend: Any = self._backend_of(variable)[0]
        return backend if backend.is_spread else None

    def runs_own_code(self, variable: Any) -> bool:
        backend, taken = self._backend_of(variable)
        return backend.runs_own_code(taken)

    def is_read_jointly(self, variable: Any) -> bool:
        backend, taken = self._backend_of(variable)
        return backend.is_read_jointly(taken)


_THROUGH_KERAS = ThroughKeras()
# Each has a function `backend_for`, which gives None for a variable that it cannot serve.
_ADAPTERS = {
    "tensorflow": "tensorflow.eager",
    "jax": "jax.arrays",
    "torch": "torch.tensors",
    "numpy": "python.arrays",
}


@functools.cache
def _adapter(framework: str) -> Any:
    name = _ADAPTERS.get(framework)
    return name and importlib.import_module(f"ckptstructs.adapters.{name}")
