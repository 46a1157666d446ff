"""What a torch module holds, by its own names. Importing this does not import torch."""

from typing import Any

from ckptstructs.adapters import held
from ckptstructs.adapters.held import HeldArray


def registered(module: Any) -> dict[str, Any]:
    """The parameters, buffers and modules that torch keeps apart from other attributes."""
    attributes = vars(module)
    found = {**attributes["_modules"], **attributes["_parameters"]}
    for name, parameter in attributes["_parameters"].items():
        if held.is_distributed_tensor(parameter):  # Its class is not `Parameter`.
            found[name] = HeldArray(parameter, name)
    for name, buffer in attributes["_buffers"].items():
        # One that is not persistent is left out on purpose, as torch does.
        is_persistent = name not in attributes["_non_persistent_buffers_set"]
        if is_persistent and held.is_plain_array(buffer):
            found[name] = HeldArray(buffer, name)
    return found


def is_module(attributes: dict[str, Any]) -> bool:
    return (
        "_non_persistent_buffers_set" in attributes and "_forward_hooks" in attributes
    )
