"""The settings of torch's optimizers and schedulers. Importing this does not import torch.

Their `state_dict` has the settings beside the state, so a load puts old settings back.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptstructs.adapters import settings
from ckptstructs.adapters.imported import is_instance

# These say how to compute a step, and often follow from the device.
_OF_THE_DEVICE = {"foreach", "fused", "capturable", "differentiable"}
# Where a scheduler has got to.
_POSITION = {
    *("last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"),
    *("optimizer", "verbose", "_step_count"),
}
POSITION = "last_epoch"


class _FirstSight(NamedTuple):
    made_with: dict[str, Any]
    # An optimizer's groups less their parameters, or a scheduler's `state_dict`.
    values: Any


_FIRST: weakref.WeakKeyDictionary[Any, _FirstSight] = weakref.WeakKeyDictionary()


def is_scheduler(value: Any) -> bool:
    return is_instance(value, "torch.optim", "lr_scheduler.LRScheduler")


def is_optimizer(value: Any) -> bool:
    """Whether a value is a torch optimizer, or another library's wrapper around one."""
    has_methods = all(
        hasattr(type(value), n) for n in ("state_dict", "load_state_dict")
    )
    return has_methods and isinstance(getattr(value, "param_groups", None), list)


def made_with(trainer: Any) -> dict[str, Any]:
    """A trainer's settings when first seen, less those that training may have changed by then."""
    return _first_sight(trainer).made_with


def present(trainer: Any) -> dict[str, Any]:
    if is_scheduler(trainer):
        return {**_of_scheduler(trainer), POSITION: _position(trainer)}
    groups = {str(n): _plain(group) for n, group in enumerate(_groups(trainer))}
    return {**_defaults(trainer), "groups": groups}


def _first_sight(trainer: Any) -> _FirstSight:
    with contextlib.suppress(KeyError, TypeError):  # A wrapper may have no hash.
        return _FIRST[trainer]
    if is_scheduler(trainer):
        sight = _FirstSight(_of_scheduler(trainer), trainer.state_dict())
    else:
        sight = _FirstSight(_of_optimizer(trainer), _groups(trainer))
    with contextlib.suppress(TypeError):
        _FIRST[trainer] = sight
    return sight


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    """A rate may be a tensor, which a scheduler changes in place."""
    return [
        {
            name: value.clone() if is_instance(value, "torch", "Tensor") else value
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
        for group in optimizer.param_groups
    ]


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        str(name): settings.plain(value)
        for name, value in values.items()
        if name not in _OF_THE_DEVICE
    }


def _defaults(optimizer: Any) -> dict[str, Any]:
    defaults = getattr(optimizer, "defaults", None) or {}
    return {"class": type(optimizer).__name__, **_plain(defaults)}


def _of_optimizer(optimizer: Any) -> dict[str, Any]:
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    has_trained = any(getattr(optimizer, "state", {}).values()) or any(
        tensor.grad is not None for tensor in tensors
    )
    found, groups = _defaults(optimizer), {}
    for number, group in enumerate(_groups(optimizer)):
        known = {} if has_trained else dict(group)
        if "initial_lr" in group:  # A scheduler has noted it.
            known["lr"] = group["initial_lr"]
        groups[str(number)] = _plain(known)
    return {**found, "groups": groups}


def _of_scheduler(scheduler: Any) -> dict[str, Any]:
    found = settings.of_object(scheduler)
    if type(scheduler).__module__.startswith("torch."):
        # These keep some settings under other names, and no state but their position.
        own = {n: v for n, v in vars(scheduler).items() if n[0] != "_"}
        found |= _plain({n: v for n, v in own.items() if n not in _POSITION})
        phases = vars(scheduler).get("_schedule_phases", ())
        found["phases"] = [phase["end_step"] for phase in phases]
    elif _position(scheduler) <= 0:  # So none of its numbers is a count of steps yet.
        own = {n: v for n, v in vars(scheduler).items() if settings.is_steady_number(v)}
        found = _plain({n: v for n, v in own.items() if n not in _POSITION}) | found
    return found


def _position(scheduler: Any) -> int:
    """A chain of schedulers keeps none of its own."""
    if not hasattr(scheduler, POSITION):
        return max(map(_position, getattr(scheduler, "_schedulers", ())), default=0)
    return int(scheduler.last_epoch)


def put_new_settings_back(
    optimizer: Any,
    schedulers: Mapping[Any, int | None],
    is_unchanged: Callable[[int, str], bool],
) -> None:
    """After a load, goes on with the settings that these were made with.

    `schedulers` are its own, each with the position to go on from. A setting that
    `is_unchanged`, by its group and name, keeps what training had made of it.
    """
    stepped = {}
    for scheduler, position in schedulers.items():
        first = dict(_first_sight(scheduler).values)
        if is_instance(scheduler, "torch.optim", "lr_scheduler.ReduceLROnPlateau"):
            first |= {n: v for n, v in scheduler.state_dict().items() if n in _POSITION}
        else:
            stepped[scheduler] = position or _position(scheduler)
        scheduler.load_state_dict(first)
    pairs = zip(optimizer.param_groups, _first_sight(optimizer).values, strict=False)
    for number, (group, first) in enumerate(pairs):
        for name, value in first.items():
            if stepped or not is_unchanged(number, name):
                is_tensor = is_instance(value, "torch", "Tensor")
                group[name] = value.clone() if is_tensor else value
    # Most schedulers work from the last rate, so each is run up to where the old one was.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`optimizer.step")
        for position in range(1, max(stepped.values(), default=0) + 1):
            for scheduler, end in stepped.items():
                if _position(scheduler) < position <= end:
                    scheduler.step()
