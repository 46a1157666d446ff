"""The settings that optax's `inject_hyperparams` keeps in its state. This does not import JAX.

They are arrays like any others there, so a load puts old settings back.
"""

import contextlib
import sys
from typing import Any

import numpy as np

from ckptstructs.adapters import settings

SETTINGS = "hyperparams"


def is_optimizer(value: Any) -> bool:
    is_of_optax = type(value).__module__.startswith("optax.")
    return is_of_optax and SETTINGS in getattr(value, "_fields", ())


def present(state: Any) -> dict[str, Any]:
    """A state's settings, less those that a schedule computes."""
    scheduled = getattr(state, f"{SETTINGS}_states", ())
    values = {
        n: _number(v) for n, v in getattr(state, SETTINGS).items() if n not in scheduled
    }
    known = {name: value for name, value in values.items() if value is not None}
    return {**known, "class": "inject_hyperparams"}


def made_with(state: Any) -> dict[str, Any]:
    """The settings that it began with. Once it has taken a step, a loop may have changed them."""
    found = present(state)
    return found if _number(state.count) == 0 else {"class": found["class"]}


def _number(value: Any) -> Any:
    # NNX has it in a variable. It may also be a placeholder, or have been donated.
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        [array] = sys.modules["jax"].tree_util.tree_leaves(value)
        if (values := np.asarray(array)).dtype != object and not values.ndim:
            return settings.plain(values[()])
    return None
