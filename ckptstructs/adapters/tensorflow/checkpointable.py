"""The parts of `tf.contrib.checkpoint` that TensorFlow still has, but hides."""

from typing import Any

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.trackable import data_structures

from ckptstructs.adapters.keras.classes import (
    generation_of,
)
from ckptstructs.adapters.tensorflow import views
from ckptstructs.adapters.tensorflow.handlers import EXEMPT
from ckptstructs.adapters.tensorflow.trackables import AutoTrackable

CheckpointableObjectGraph: Any = TrackableObjectGraph
"""The protocol buffer in which a checkpoint describes its objects."""


class NoDependency(data_structures.NoDependency):  # type: ignore[misc]
    """Marks a value so that assigning it to an attribute does not track it.

    The attribute holds the value itself, not this wrapper. It works on a
    `Checkpointable`, a `tf.Module` and a Keras 2 layer. Containers refuse it.
    """


class Checkpointable(AutoTrackable):  # type: ignore[misc]
    """A base class that checkpoints whatever is assigned to its attributes."""

    def __setattr__(self, name: str, value: Any) -> None:
        # TensorFlow would keep tracking an earlier value, if the new one is not tracked.
        if name in self.__dict__ and not name.startswith("_self_"):
            if self.__dict__[name] is value:
                return
            self._delete_tracking(name)
        exempt = self.__dict__.setdefault(EXEMPT, set())
        exempt.discard(name)
        super().__setattr__(name, value)
        if isinstance(value, data_structures.NoDependency):
            exempt.add(name)
        elif generation_of(value) == 3:
            self._track_trackable(views.trackable_for(value), name, overwrite=True)


def list_objects(root: Any) -> list[Any]:
    """Lists `root` and every object that a checkpoint of it would cover, each once."""
    found = checkpoint.list_objects(views.trackable_for(root))
    return [o.original if isinstance(o, views.TrackableView) else o for o in found]
