"""TensorFlow's object tracking and tracing, none of which has a public API."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

Trackable: Any = tf.__internal__.tracking.Trackable
AutoTrackable: Any = tf.__internal__.tracking.AutoTrackable


def dependencies(trackable: Any, *, plain: bool) -> dict[str, Any]:
    """What `tf.train.Checkpoint` would follow, or with `plain` just what is tracked."""
    cls = Trackable if plain else type(trackable)
    return dict(cls._trackable_children(trackable))


def forget_dependencies(trackable: Any) -> None:
    """Drops what was tracked so far, and stops attributes from being tracked."""
    vars(trackable).update(
        _self_setattr_tracking=False,
        _self_unconditional_checkpoint_dependencies=[],
        _self_unconditional_dependency_names={},
        _self_unconditional_deferred_dependencies={},
        _self_update_uid=-1,
        _self_name_based_restores=set(),
        _self_saveable_object_factories={},
    )


def has_own_tensors(trackable: Any) -> bool:
    """Whether `trackable` has state besides its dependencies, as a table does."""
    return (
        type(trackable)._serialize_to_tensors is not Trackable._serialize_to_tensors
        or isinstance(trackable, tf.train.experimental.PythonState)
        or bool(trackable._gather_saveables_for_checkpoint())
    )


def is_mutable_table(value: Any) -> bool:
    tables = tf.lookup.experimental
    return isinstance(value, tables.MutableHashTable | tables.DenseHashTable)


def table_tensors(table: Any) -> dict[str, Any]:
    """The contents of a mutable table, under the names that it restores them from."""
    return dict(table._serialize_to_tensors())


def restore_table(table: Any, tensors: dict[str, Any]) -> Any:
    """Replaces the contents of a mutable table. Returns the op, in graph mode."""
    return table._restore_from_tensors(tensors)


def in_function_or_tape() -> bool:
    """Whether a `tf.function` is being traced, or a gradient tape is recording."""
    if not tf.inside_function():
        return bool(record.could_possibly_record())
    graph = tf.compat.v1.get_default_graph()
    while graph.outer_graph.building_function:
        graph = graph.outer_graph
    # Keras infers shapes in throwaway graphs, which have no signature.
    return graph.structured_input_signature is not None


TensorSpec = tf.TensorSpec


def trace(call: Any, *specs: Any, **named: Any) -> None:
    # Through a lambda, since `tf.function` would read the signature of a partial.
    tf.function(lambda *a, **k: call(*a, **k)).get_concrete_function(*specs, **named)
