"""Moves the values of any mix of variables out and in, each through its backend."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Spec
from ckptstructs.live.handlers import handler_for
from ckptstructs.live.leaves import Action, Backend, Incoming, Variables
from ckptstructs.live.sharded import ShardedBackend


class Transfer:
    """Serves one save or load.

    Attributes:
        session: The session that holds the values, or None if they are eager.
    """

    def __init__(self, session: Any = None) -> None:
        self.session = session
        self._found: dict[int, tuple[Backend, Any]] = {}

    def _backend_of(self, variable: Any) -> tuple[Backend, Any]:
        """The backend, and what it takes for `variable`: for TensorFlow, its storage."""
        if not (found := self._found.get(id(variable))):
            handler = cast(Variables, handler_for(variable))
            found = self._found[id(variable)] = handler.backend(variable, self.session)
        return found

    def _groups(
        self, variables: Sequence[Any]
    ) -> list[tuple[Backend, Sequence[int], Sequence[Any]]]:
        """Each backend, with the positions that it serves and what it takes for them."""
        known = self._found.get
        found = [known(id(v)) or self._backend_of(v) for v in variables]
        backends, taken = zip(*found, strict=True) if found else ((), ())
        if len(distinct := dict.fromkeys(backends)) == 1:
            return [(backends[0], range(len(variables)), taken)]
        groups: list[tuple[Backend, Sequence[int], Sequence[Any]]] = []
        for backend in distinct:
            positions = [n for n, other in enumerate(backends) if other == backend]
            groups.append((backend, positions, [taken[n] for n in positions]))
        return groups

    def read(self, variables: Sequence[Any]) -> list[Array]:
        arrays: dict[int, Array] = {}
        for backend, positions, some in self._groups(variables):
            arrays.update(zip(positions, backend.read(some), strict=True))
        return [arrays[index] for index in range(len(variables))]

    def local_shards(self, variable: Any) -> list[Array]:
        """The parts of a variable that this process holds."""
        if backend := self.sharded(variable):
            return backend.read_regions(variable, list(backend.share(variable)))
        return self.read([variable])

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays: dict[int, Array] = {}
        parts = []
        for backend, positions, some in self._groups(variables):
            part = backend.receive(some, [specs[n] for n in positions])
            arrays.update(zip(positions, part.arrays, strict=True))
            parts.append(part.assign)

        def assign() -> None:
            for assign_part in parts:
                assign_part()

        return Incoming([arrays[index] for index in range(len(variables))], assign)

    def watch(self, variables: Sequence[Any]) -> Callable[[], list[int]]:
        """Returns what lists the positions of those that are seen to have changed since."""
        groups = [
            (at, backend.watch(some)) for backend, at, some in self._groups(variables)
        ]
        return lambda: [at[n] for at, changed in groups for n in changed()]

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        groups = self._groups(variables)
        return any(backend.fills_in_place(some) for backend, _, some in groups)

    def snapshot(self, variables: Sequence[Any]) -> Action:
        undo = contextlib.ExitStack()
        for backend, _, some in self._groups(variables):
            undo.callback(backend.snapshot(some))
        return undo.close

    def copy(self, variables: Sequence[Any]) -> Action:
        """Returns what puts the present values back, even after JAX has given its arrays away."""
        whole = [variable for variable in variables if not self.sharded(variable)]
        put_back = self.snapshot(
            [variable for variable in variables if self.sharded(variable)]
        )
        copies = [array.copy() for array in self.read(whole)]
        specs = [Spec(dtypes.of_array(array), array.shape) for array in copies]

        def restore() -> None:
            arrays, assign = self.receive(whole, specs)
            for array, copy in zip(arrays, copies, strict=True):
                array[...] = copy
            assign()
            put_back()

        return restore

    def sharded(self, variable: Any) -> ShardedBackend | None:
        """A variable's backend, if it lies across processes."""
        backend: Any = self._backend_of(variable)[0]
        return backend if backend.is_sharded else None

    def actual_dtype(self, variable: Any) -> DType | None:
        backend, taken = self._backend_of(variable)
        return backend.actual_dtype(taken)

    def runs_own_code(self, variable: Any) -> bool:
        backend, taken = self._backend_of(variable)
        return backend.runs_own_code(taken)

    def is_read_jointly(self, variable: Any) -> bool:
        backend, taken = self._backend_of(variable)
        return backend.is_read_jointly(taken)
