"""The device that a tensor is saved from, and that it comes back to."""

import functools
import importlib
from typing import Any


def is_in_a_job() -> bool:
    distributed = importlib.import_module("torch.distributed")
    is_on = distributed.is_available() and distributed.is_initialized()
    return bool(is_on and distributed.get_world_size() > 1)


def name_of(device: Any) -> str:
    """The device to record for a tensor. In a job it has no number, as each process has one."""
    return str(device.type if is_in_a_job() else device)


def named(name: Any) -> str:
    """The device of this name, or another of its type, or else the CPU."""
    kind = str(name).partition(":")[0]
    choices = [kind] if is_in_a_job() else [str(name), kind]
    return next(filter(_is_present, choices), "cpu")


@functools.lru_cache(maxsize=64)
def _is_present(name: str) -> bool:
    torch = importlib.import_module("torch")
    try:
        return not torch.empty(0, device=name).is_meta
    except (RuntimeError, AssertionError, ImportError):  # Each backend has its own.
        return False
