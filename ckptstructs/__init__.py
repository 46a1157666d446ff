"""Containers and checkpoints for Keras models that never lose a weight silently."""

from ckptstructs import old_names, startup  # noqa: F401
from ckptstructs.audit import audit
from ckptstructs.audit.findings import Finding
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
from ckptstructs.formats.dot import dot_graph_from_checkpoint
from ckptstructs.frameworks.tensorflow.checkpointable import (
    Checkpointable,
    CheckpointableObjectGraph,
    NoDependency,
    list_objects,
)
from ckptstructs.training.callback import TrainingCheckpoint
from ckptstructs.training.manager import CheckpointManager

old_names.register()

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "CheckpointWarning",
    "Checkpointable",
    "CheckpointableObjectGraph",
    "CorruptCheckpointError",
    "Finding",
    "List",
    "LoadReport",
    "Mapping",
    "MismatchError",
    "NoDependency",
    "TrainingCheckpoint",
    "UniqueNameTracker",
    "audit",
    "dot_graph_from_checkpoint",
    "list_objects",
    "load_weights",
    "object_metadata",
    "save_weights",
]
