"""Containers for Keras, and checkpoints for Keras, torch and JAX that never lose a weight."""

import importlib
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

import wrapt

from ckptstructs.audit import audit
from ckptstructs.compat import old_names
from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    LoadReport,
    MismatchError,
    WriteError,
)

if TYPE_CHECKING:
    from ckptstructs.adapters.tensorflow.checkpointable import (
        Checkpointable,
        CheckpointableObjectGraph,
        NoDependency,
        list_objects,
    )
    from ckptstructs.audit.findings import Finding
    from ckptstructs.checkpoint.listing import named_layers, named_weights
    from ckptstructs.checkpoint.load import load_into_new, load_weights, object_metadata
    from ckptstructs.checkpoint.save import save_weights
    from ckptstructs.containers.list import List
    from ckptstructs.containers.mapping import Mapping
    from ckptstructs.containers.unique_names import UniqueNameTracker
    from ckptstructs.exchange.average import average_weights
    from ckptstructs.exchange.read import read_weights
    from ckptstructs.formats.dot import dot_graph_from_checkpoint
    from ckptstructs.layouts.layout import WeightLayout
    from ckptstructs.porting.port import port_weights
    from ckptstructs.runs.manager import CheckpointManager
    from ckptstructs.training.callback import TrainingCheckpoint

__version__ = "0.3.0"
__all__ = [
    "ArgumentError",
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
    "WeightLayout",
    "WriteError",
    "audit",
    "average_weights",
    "dot_graph_from_checkpoint",
    "list_objects",
    "load_into_new",
    "load_weights",
    "named_layers",
    "named_weights",
    "object_metadata",
    "port_weights",
    "read_weights",
    "save_weights",
]

_OF_TENSORFLOW = (
    "Checkpointable",
    "CheckpointableObjectGraph",
    "NoDependency",
    "list_objects",
)
# A name is imported when it is first used, so the command never waits for a framework.
_MODULES = {
    "CheckpointManager": "runs.manager",
    "Finding": "audit.findings",
    "List": "containers.list",
    "Mapping": "containers.mapping",
    "TrainingCheckpoint": "training.callback",
    "UniqueNameTracker": "containers.unique_names",
    "WeightLayout": "layouts.layout",
    "port_weights": "porting.port",
    "average_weights": "exchange.average",
    "dot_graph_from_checkpoint": "formats.dot",
    "load_into_new": "checkpoint.load",
    "load_weights": "checkpoint.load",
    "named_layers": "checkpoint.listing",
    "named_weights": "checkpoint.listing",
    "object_metadata": "checkpoint.load",
    "read_weights": "exchange.read",
    "save_weights": "checkpoint.save",
    **dict.fromkeys(_OF_TENSORFLOW, "adapters.tensorflow.checkpointable"),
}

if not PathFinder.find_spec("tensorflow"):  # So that `import *` works without it.
    __all__ = [name for name in __all__ if name not in _OF_TENSORFLOW]

if not TYPE_CHECKING:  # A type checker would take any name for valid.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def _register_containers(keras: object) -> None:
    importlib.import_module("ckptstructs.containers")


old_names.register()
# Keras must know the containers before it loads a file that names them.
wrapt.register_post_import_hook(_register_containers, "keras")
wrapt.register_post_import_hook(_register_containers, "tf_keras")
