"""Which gradients a torch optimizer has yet to apply. This does not import torch.

A tensor does not show whether a step has used it. So a manager has each optimizer in its
root tell it, through a hook. A gradient that it knows nothing of counts as not yet applied.
"""

import importlib
import weakref
from collections.abc import Iterable
from typing import Any

from ckptstructs.adapters.torch import kinds


class Steps:
    """What has been seen of one optimizer.

    Attributes:
        groups_at_first: How many groups of parameters it had when it was first seen.
    """

    def __init__(self, optimizer: Any) -> None:
        self.groups_at_first = len(optimizer.param_groups)
        # By the id of its parameter, each gradient that was used, with its count of writes.
        self._used: dict[int, tuple[weakref.ref[Any], int]] = {}

    def note_step(self, optimizer: Any, *_: Any) -> None:
        self.note_as_used(
            p for group in optimizer.param_groups for p in group["params"]
        )

    def note_as_used(self, parameters: Iterable[Any]) -> None:
        self._used = {
            id(parameter): (weakref.ref(gradient), _writes(gradient))
            for parameter in parameters
            if (gradient := parameter.grad) is not None
        }

    def pending(self, parameters: dict[Any, Any]) -> dict[Any, Any]:
        """The tensors' gradients, by key. One that is used up is None, and comes back as zeros.

        An optimizer passes over a parameter with no gradient, but not over one with zeros.
        """
        found: dict[Any, Any] = {}
        for key, parameter in parameters.items():
            if (gradient := parameter.grad) is None:
                continue
            used, writes = self._used.get(id(parameter), (lambda: None, 0))
            is_used = used() is gradient and writes == _writes(gradient)
            if not kinds.is_strided(gradient):
                found |= {} if is_used else {key: gradient}
            elif is_used or not (kinds.is_distributed(gradient) or gradient.any()):
                found[key] = None
            else:
                found[key] = gradient
        return found

    def put(self, pending: dict[Any, Any]) -> None:
        """Takes what `pending` gives by parameter, with False for no gradient."""
        torch = importlib.import_module("torch")
        for parameter, gradient in pending.items():
            if gradient is None:
                gradient = torch.zeros_like(parameter)
            parameter.grad = None if gradient is False else gradient.to(parameter.dtype)
        self.note_as_used(p for p, gradient in pending.items() if gradient is None)


def _writes(tensor: Any) -> int:
    # FSDP adds to the local part of a gradient.
    return int(tensor._version + getattr(tensor, "_local_tensor", tensor)._version)


_SEEN: weakref.WeakKeyDictionary[Any, Steps] = weakref.WeakKeyDictionary()


def steps_of(optimizer: Any) -> Steps:
    """Watches `optimizer` from the first call on. Some wrappers take no hooks."""
    if not hasattr(optimizer, "_optimizer_step_post_hooks"):
        return Steps(optimizer)
    if optimizer not in _SEEN:
        steps = _SEEN[optimizer] = Steps(optimizer)
        untraced = importlib.import_module("torch").compiler.disable
        optimizer.register_step_post_hook(untraced(steps.note_step))
    return _SEEN[optimizer]
