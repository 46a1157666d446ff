"""Containers and checkpoints for Keras models that never lose a weight silently."""

from ckptstructs.checkpoint.load import load_weights, object_metadata
from ckptstructs.checkpoint.save import save_weights
from ckptstructs.containers.list import List
from ckptstructs.containers.mapping import Mapping
from ckptstructs.containers.unique_names import UniqueNameTracker
from ckptstructs.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    LoadReport,
    MismatchError,
)
from ckptstructs.frameworks.checkpointable import (
    Checkpointable,
    CheckpointableObjectGraph,
    NoDependency,
    list_objects,
)
from ckptstructs.training.callback import TrainingCheckpoint
from ckptstructs.training.manager import CheckpointManager

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "CheckpointWarning",
    "Checkpointable",
    "CheckpointableObjectGraph",
    "CorruptCheckpointError",
    "List",
    "LoadReport",
    "Mapping",
    "MismatchError",
    "NoDependency",
    "TrainingCheckpoint",
    "UniqueNameTracker",
    "list_objects",
    "load_weights",
    "object_metadata",
    "save_weights",
]
