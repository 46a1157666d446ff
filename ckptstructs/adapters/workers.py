"""The job that this process is part of, and whether a call involves all of it."""

import importlib
import sys
from typing import Any

from ckptstructs.adapters.imported import uses_tensorflow
from ckptstructs.adapters.keras.variables import VARIABLES
from ckptstructs.distributed.teams import ALONE, Talk, Team
from ckptstructs.live.handlers import (
    handler_for,
)
from ckptstructs.live.leaves import (
    ArrayHandler,
)
from ckptstructs.live.walk import Walk

_ENGINES = ("jax", "torch", "tensorflow")


def job() -> Team | None:
    """None for a process on its own. No framework is imported to find that out."""
    for name in filter(sys.modules.get, _ENGINES):
        adapter = importlib.import_module(f"ckptstructs.adapters.{name}.team")
        team: Team | None = adapter.current()
        if team:
            return team
    return None


def together(root: Any, *, collective: bool, by_strategy: bool = False) -> Team | None:
    """The job, if a call on `root` is collective. `by_strategy` counts `tf.distribute`."""
    team = job()
    if collective or not team:
        return team
    live = Walk(root)
    variables = live.objects_of(VARIABLES)
    if by_strategy and uses_tensorflow():
        from ckptstructs.adapters.tensorflow.team import is_under_strategy

        if is_under_strategy(variables):
            return team
    values = (getattr(variable, "_value", None) for variable in live.variables())
    is_sharded = any(
        isinstance(handler := handler_for(value), ArrayHandler)
        and handler.is_sharded(value)
        for value in values
    )
    return team if is_sharded else None


def talk_of(team: Team | None) -> Talk:
    return team.talk() if team else ALONE
