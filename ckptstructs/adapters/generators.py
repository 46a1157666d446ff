"""The global random generators of Python, NumPy, Keras and torch."""

import importlib
import random
import sys
from typing import Any

import numpy as np

from ckptstructs.adapters.keras import active

_OF_KERAS = "global_seed_generator"
_ACCELERATORS = ("cuda", "mps", "xpu")


def global_states() -> dict[str, Any]:
    """The generators' states, as plain values and arrays. Reading them draws nothing."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if active.generation() == 3:
        # Keras makes its own at the first use, with a seed from Python's.
        generator = _keras_globals().get_global_attribute(_OF_KERAS)
        states["keras"] = generator and np.array(generator.state.numpy())
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
        for name in _ACCELERATORS:
            module: Any = getattr(torch, name, None)
            if count := _devices_in_use(module):
                states[name] = [module.get_rng_state(n).numpy() for n in range(count)]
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
        for name in filter(states.get, _ACCELERATORS):
            module = getattr(torch, name)
            for device, state in enumerate(states[name][: module.device_count()]):
                module.set_rng_state(torch.tensor(state), device)


def _devices_in_use(module: Any) -> int:
    """Asking for a generator would start its device. MPS does not tell if it has started."""
    is_started = module and getattr(module, "is_initialized", module.is_available)()
    return int(module.device_count()) if is_started else 0


def _keras_globals() -> Any:
    return importlib.import_module("keras.src.backend.common.global_state")
