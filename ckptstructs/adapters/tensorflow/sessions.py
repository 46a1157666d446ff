"""Graph mode: variables whose values are in a session. Nothing here grows the graph."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ckptstructs.adapters.keras import active
from ckptstructs.adapters.keras.variables import dtype_of, storage
from ckptstructs.adapters.tensorflow.arrays import as_array, as_fed
from ckptstructs.errors import CheckpointError
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.live.leaves import (
    Action,
    Backend,
    Incoming,
)

is_eager = tf.executing_eagerly


def holding(variable: Any, given: Any) -> Any:
    """The session that holds `variable` and its like, or None if they are eager."""
    if tf.inside_function():
        raise CheckpointError("Save and load outside tf.function, between its calls.")
    if is_eager() if variable is None else not _is_in_graph(variable):
        return None
    if given is None and active.generation() == 2 and not is_eager():
        # This is the default session if there is one, with Keras's variables ready.
        return tf.compat.v1.keras.backend.get_session()
    session = given or tf.compat.v1.get_default_session()
    if session is None:
        raise CheckpointError(
            "These variables belong to a tf.Graph. Make this call inside "
            "`with tf.compat.v1.Session():`. save_weights and load_weights also take one, "
            "as session=."
        )
    return session


def _is_in_graph(variable: Any) -> bool:
    return bool(getattr(storage(variable), "_in_graph_mode", False))


def evaluate(tensors: Any, session: Any) -> Any:
    """The arrays of a structure of tensors, eagerly if `session` is None."""
    try:
        values = tensors if session is None else session.run(tensors)
    except tf.errors.FailedPreconditionError as error:
        raise CheckpointError(
            "Some variables or tables have no value in this session. Run their "
            "initializers first."
        ) from error
    return tf.nest.map_structure(as_array, values)


@dataclasses.dataclass(frozen=True)
class InSession(Backend):
    _session: Any

    def read(self, variables: Sequence[Any]) -> list[Array]:
        return list(evaluate(list(variables), self._session))

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = [spec.empty() for spec in specs]
        return Incoming(arrays, partial(self._assign, variables, arrays))

    def snapshot(self, variables: Sequence[Any]) -> Action:
        """Returns what puts back the variables that have a value now.

        A load may be what gives a variable its first value.
        """
        checks = {
            index: check
            for index, variable in enumerate(variables)
            if (check := getattr(variable, "_is_initialized_op", None)) is not None
        }
        ready = [
            variables[n] for n, is_set in self._session.run(checks).items() if is_set
        ]
        return partial(self._assign, ready, self.read(ready))

    def _assign(self, variables: Sequence[Any], arrays: Sequence[Array]) -> None:
        """Feeds each variable's own initializer."""
        for batch in _without_shared_feeds(variables, arrays):
            feeds = {op.inputs[1]: array for op, array in batch}
            self._session.run([op for op, _ in batch], feeds)


def _without_shared_feeds(
    variables: Sequence[Any], arrays: Sequence[Array]
) -> Iterator[list[tuple[Any, Array]]]:
    """Splits the variables into groups that can be fed together.

    Variables that were made from one tensor cannot be fed in one run.
    """
    batch: dict[str, tuple[Any, Array]] = {}
    for variable, array in zip(variables, arrays, strict=True):
        op = variable.initializer
        if op.inputs[1].name in batch:
            yield list(batch.values())
            batch = {}
        batch[op.inputs[1].name] = (op, as_fed(array, dtype_of(variable)))
    yield list(batch.values())
