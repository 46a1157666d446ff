"""The job that this process is part of, and whether a call involves all of it."""

import importlib
import itertools
import sys
from typing import Any

from ckptstructs.adapters.imported import uses_tensorflow
from ckptstructs.adapters.keras.variables import VARIABLES
from ckptstructs.distributed.teams import ALONE, Rendezvous, Team
from ckptstructs.errors import ArgumentError
from ckptstructs.live.leaves import array_handler
from ckptstructs.live.plain import arrays_in
from ckptstructs.live.walk import Walk

_ENGINES = ("jax", "torch", "tensorflow")


def job() -> Team | None:
    """The team of this job, or None for a process on its own. It imports no framework."""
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
    return (
        team if (by_strategy and is_under_strategy(live)) or _is_sharded(live) else None
    )


def is_under_strategy(live: Walk) -> bool:
    if not uses_tensorflow():
        return False
    adapter = importlib.import_module("ckptstructs.adapters.tensorflow.team")
    return bool(adapter.is_under_strategy(live.objects_of(VARIABLES)))


def _is_sharded(live: Walk) -> bool:
    values = itertools.chain(
        (getattr(variable, "_value", None) for variable in live.variables()),
        (state.live_value() for state in live.states.values()),
    )
    return any(array_handler(array).is_sharded(array) for array in arrays_in(values))


def are_apart(
    rendezvous: Rendezvous, root: Any, location: str, *, may_share: bool = False
) -> bool:
    """Whether the processes name different paths, and share no sharded state.

    Each then makes the call on its own. Unless they `may_share`, no two may name the same.
    """
    count = rendezvous.meet(location, lambda named: len(set(named)))
    if count == 1 or rendezvous.meet(_is_sharded(Walk(root)), any):
        return False
    if count < rendezvous.size and not may_share:
        raise ArgumentError(
            f"The {rendezvous.size} processes name {count} different paths, "
            f"and this one {location}. Give all the same path, or each its own."
        )
    return True


def rendezvous_of(team: Team | None) -> Rendezvous:
    return team.rendezvous() if team else ALONE
