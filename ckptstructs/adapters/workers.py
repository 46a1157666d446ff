"""The job that this process is part of, and whether a call involves all of it."""

import importlib
import sys
from typing import Any

from ckptstructs.adapters import held, uses_tensorflow
from ckptstructs.adapters.kinds import Kind
from ckptstructs.adapters.walk import Walk
from ckptstructs.distributed.teams import ALONE, Talk, Team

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
    variables = live.objects_of(Kind.VARIABLE)
    if by_strategy and uses_tensorflow():
        from ckptstructs.adapters.tensorflow.team import is_under_strategy

        if is_under_strategy(variables):
            return team
    values = (
        getattr(v, "_value", None) for v in variables + live.objects_of(Kind.ARRAY)
    )
    return team if any(map(held.is_sharded, values)) else None


def talk_of(team: Team | None) -> Talk:
    return team.talk() if team else ALONE
