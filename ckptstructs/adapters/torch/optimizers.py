"""The state of a torch optimizer. Importing this does not import torch.

torch pairs slots with parameters by position, takes slots of any shape, and takes the
settings of another algorithm. So the file also has each parameter's path.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ckptstructs.live.handlers import (
    DoesNotFitError,
)
from ckptstructs.live.leaves import (
    Arrays,
)
from ckptstructs.live.states import ObjectState, Stored

_PATHS = "-parameters"
# For each group, the path of each parameter, or None for one that is not in the root.
_Paths = list[list[str | None]]


class OptimizerState(ObjectState):
    def __init__(self, optimizer: Any, get: Any, put: Callable[[Any], object]) -> None:
        super().__init__(get, put)
        self._optimizer = optimizer
        self._paths: _Paths = []

    @property
    def trained(self) -> list[Any]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def locate(self, path_of: Callable[[Any], str | None]) -> None:
        groups = self._optimizer.param_groups
        self._paths = [list(map(path_of, group["params"])) for group in groups]

    def read(self, session: Any) -> Arrays:
        text = json.dumps(self._paths).encode()
        return {**super().read(session), _PATHS: np.array(text, object)}

    def _fitted(self, state: Any, arrays: Stored) -> Any:
        if not _is_usual(state):
            return state
        ours, theirs = self._optimizer.param_groups, state["param_groups"]
        here, there = ([len(g["params"]) for g in groups] for groups in (ours, theirs))
        if here != there:
            raise DoesNotFitError(f"trains {there} tensors in the file, {here} here")
        self._in_our_order(state, arrays)
        for mine, other in zip(ours, theirs, strict=True):
            # Schedulers and later versions of torch add settings, but on one side only.
            added = other.keys() - mine.keys() - {"initial_lr"}
            if added and mine.keys() - other.keys():
                raise DoesNotFitError(
                    "has the settings of another algorithm in the file"
                )
            for parameter, number in zip(mine["params"], other["params"], strict=True):
                for slot in state["state"].get(number, {}).values():
                    if _is_slot_of_another(slot, parameter):
                        raise DoesNotFitError(
                            f"has a slot of {tuple(slot.shape)} in the file for a tensor of "
                            f"{tuple(parameter.shape)}"
                        )
        return state

    def _in_our_order(self, state: Any, arrays: Arrays) -> Any:
        if _is_usual(state) and _PATHS in arrays:
            saved = json.loads(arrays[_PATHS].item())
            for number, (group, ours, theirs) in enumerate(
                zip(state["param_groups"], self._paths, saved, strict=False)
            ):
                order = _order(ours, theirs, number)
                for name in {"params", "param_names"} & group.keys():
                    group[name] = [group[name][position] for position in order]
        return state


def _is_usual(state: Any) -> bool:
    return isinstance(state, dict) and {"state", "param_groups"} <= state.keys()


def _order(ours: list[str | None], theirs: list[str | None], group: int) -> list[int]:
    """The file's position for each of ours. Those with no path keep their order."""
    positions = {path: n for n, path in enumerate(theirs) if path is not None}
    known = [positions.pop(path, None) if path else None for path in ours]
    for path, position in zip(ours, known, strict=True):
        if path and position is None and None not in theirs:
            raise DoesNotFitError(
                f"has a group {group} that did not train {path} in the file"
            )
    others = iter(sorted(set(range(len(theirs))).difference(known)))
    return [next(others) if position is None else position for position in known]


def _is_slot_of_another(slot: Any, parameter: Any) -> bool:
    """Whether a slot's shape does not fit this parameter.

    A factored slot has a size of one on some axes.
    """
    return (
        hasattr(slot, "ndim")
        and slot.ndim == parameter.ndim
        and any(
            n not in (1, size)
            for n, size in zip(slot.shape, parameter.shape, strict=True)
        )
    )
