"""Keeps the modules that released pickles and `.keras` files name importable."""

import importlib
import sys
import types
from typing import Any

_VIEW = "adapters.tensorflow.views.TrackableView"
_CHECKPOINTABLE = {
    name: f"adapters.tensorflow.checkpointable.{name}"
    for name in ("Checkpointable", "NoDependency", "list_objects")
}
# For each module that has moved, where its names are now.
_MOVED = {
    "checkpoint.dot": {
        "dot_graph_from_checkpoint": "formats.dot.dot_graph_from_checkpoint"
    },
    "findings": {"Finding": "audit.findings.Finding"},
    "frameworks": {},
    "frameworks.checkpointable": _CHECKPOINTABLE,
    "frameworks.configs": {"Variable": "containers.layer.configs.Variable"},
    "frameworks.keras3": {},
    "frameworks.keras3.proxies": {"Proxy": "containers.layer.keras3.proxies.Proxy"},
    "frameworks.stand_ins": {"StandIn": _VIEW},
    "frameworks.tensorflow": {},
    "frameworks.tensorflow.checkpointable": _CHECKPOINTABLE,
    "frameworks.tensorflow.views": {"TrackableView": _VIEW},
    "training.manager": {"CheckpointManager": "runs.manager.CheckpointManager"},
}


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        moved = _MOVED[self.__name__.removeprefix("ckptstructs.")]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = moved[name].rpartition(".")
        return getattr(importlib.import_module(f"ckptstructs.{module}"), new_name)


def register() -> None:
    for old in _MOVED:
        sys.modules[f"ckptstructs.{old}"] = _MovedModule(f"ckptstructs.{old}")
