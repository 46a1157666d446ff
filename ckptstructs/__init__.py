"""Containers and checkpoints for Keras models that never lose a weight silently."""

from ckptstructs.containers.list import List
from ckptstructs.containers.mapping import Mapping
from ckptstructs.containers.unique_names import UniqueNameTracker
from ckptstructs.errors import CheckpointWarning
from ckptstructs.frameworks.checkpointable import (
    Checkpointable,
    CheckpointableObjectGraph,
    NoDependency,
    list_objects,
    object_metadata,
)

__all__ = [
    "CheckpointWarning",
    "Checkpointable",
    "CheckpointableObjectGraph",
    "List",
    "Mapping",
    "NoDependency",
    "UniqueNameTracker",
    "list_objects",
    "object_metadata",
]
