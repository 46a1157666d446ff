"""The global random generators of Python, NumPy, Keras and torch."""

import importlib
import random
import sys
from typing import Any

import numpy as np

from ckptstructs.adapters.keras import active

_OF_KERAS = "global_seed_generator"


def global_states() -> dict[str, Any]:
    """As plain values and NumPy arrays. Reading them draws from none."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if active.generation() == 3:
        # Keras makes its own at the first use, with a seed from Python's.
        generator = _keras_globals().get_global_attribute(_OF_KERAS)
        states["keras"] = generator and np.array(generator.state.numpy())
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            states["cuda"] = [state.numpy() for state in torch.cuda.get_rng_state_all()]
    return states


def set_global_states(states: dict[str, Any]) -> None:
    if active.generation() == 3 and states.get("keras") is not None:
        seeds = importlib.import_module("keras.src.random.seed_generator")
        seeds.global_seed_generator().state.assign(states["keras"])
    elif active.generation() == 3 and "keras" in states:
        _keras_globals().set_global_attribute(_OF_KERAS, None)
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if (torch := sys.modules.get("torch")) and "torch" in states:
        torch.set_rng_state(torch.tensor(states["torch"]))
        for device, state in enumerate(
            states.get("cuda", [])[: torch.cuda.device_count()]
        ):
            torch.cuda.set_rng_state(torch.tensor(state), device)


def _keras_globals() -> Any:
    return importlib.import_module("keras.src.backend.common.global_state")
