"""The state of torch's optimizers and schedulers. Importing this does not import torch.

torch pairs slots with parameters by position, takes slots of any shape, and takes the
state of another class. So the file also has the class, and each parameter's path.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptstructs.adapters.torch import kinds
from ckptstructs.adapters.torch.gradients import Steps
from ckptstructs.adapters.torch.handlers import TENSORS
from ckptstructs.graph import regions
from ckptstructs.live.descriptions import NOTHING
from ckptstructs.live.handlers import DoesNotFitError
from ckptstructs.live.leaves import Action, Arrays
from ckptstructs.live.states import ObjectState, Stored
from ckptstructs.matching.growth import Placement

_CLASS, _PATHS = "-class", "-parameters"
_GRADIENTS = "gradients"
# The tensors of each group.
_Groups = list[list[Any]]


class ClassedState(ObjectState):
    """The `state_dict` of an object, which only one of the same class may take."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner.state_dict, owner.load_state_dict)
        self.owner = owner

    def read(self, session: Any) -> Arrays:
        name = np.array(_class_of(self.owner).encode(), object)
        return {**super().read(session), _CLASS: name}

    def objection(self, arrays: Stored, session: Any) -> str | None:
        here = _class_of(self.owner)
        if _CLASS in arrays and (there := arrays[_CLASS].item().decode()) != here:
            return f"is another algorithm: {there} in the file, {here} here"
        return super().objection(arrays, session)


def _class_of(owner: Any) -> str:
    """The name of an object's class, with those of the schedulers that it chains."""
    inner = ", ".join(map(_class_of, getattr(owner, "_schedulers", ())))
    return type(owner).__name__ + (f"({inner})" if inner else "")


class OptimizerState(ClassedState):
    """An optimizer's slots and settings.

    Attributes:
        steps: Set in a run. Its gradients are then state too, and its groups may change.
        could_train: In a run, the tensors in the root that no optimizer has.
        orphans: Those of them whose gradients are saved with this one.
        grown: Where the old values of each tensor that has grown go, by its id.
        keeps_rates: Whether a load is a warm start, which leaves each group its rate.
    """

    steps: Steps | None = None
    could_train: Sequence[Any] = ()
    orphans: Sequence[Any] = ()
    grown: Mapping[int, Placement] = {}
    keeps_rates = False

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._get = self._with_gradients
        self._path_of: dict[int, str | None] = {}
        self._groups: _Groups = []
        self._gradients: dict[Any, Any] | None = None

    def _present_groups(self) -> _Groups:
        return [group["params"] for group in self.owner.param_groups]

    @property
    def trained(self) -> list[Any]:
        return [tensor for group in self._present_groups() for tensor in group]

    def locate(self, path_of: Callable[[Any], str | None]) -> None:
        self._path_of = {id(t): path_of(t) for t in (*self.trained, *self.could_train)}

    def _by_path(self, tensors: Sequence[Any]) -> dict[Any, Any]:
        return {path: t for t in tensors if (path := self._path_of.get(id(t)))}

    def _with_gradients(self) -> Any:
        state = self.owner.state_dict()
        if self.steps and _is_usual(state):
            tensors = dict(enumerate(self.trained)) | self._by_path(self.orphans)
            return {**state, _GRADIENTS: self.steps.pending(tensors)}
        return state

    def live_value(self) -> Any:
        try:
            return self.owner.state_dict()
        except Exception:  # One that is shared out among processes may not tell.
            return NOTHING

    def _paths(self, groups: _Groups) -> list[list[str | None]]:
        """The path of each tensor in each group, or None if it is not in the root."""
        return [[self._path_of.get(id(tensor)) for tensor in group] for group in groups]

    def read(self, session: Any) -> Arrays:
        text = json.dumps(self._paths(self._present_groups())).encode()
        return {**super().read(session), _PATHS: np.array(text, object)}

    def _decoded(self, arrays: Stored) -> Any:
        members, self._groups = arrays.node.members, self._present_groups()
        if not _is_usual(dict(members)):
            return super()._decoded(arrays)
        present = self.live_value()
        like = dict(present) if isinstance(present, dict) else {}
        theirs = arrays.decoder.of_node(
            members["param_groups"], like.get("param_groups")
        )
        saved = json.loads(arrays[_PATHS].item()) if _PATHS in arrays else []
        self._groups = self._groups_as_in(saved)
        self._check_groups(theirs)
        for own, group in zip(self.owner.param_groups, theirs, strict=False):
            if self.keeps_rates and "lr" in own:
                group["lr"] = own["lr"]
                group.pop("initial_lr", None)
        paths = zip(theirs, self._paths(self._groups), saved, strict=False)
        for number, (group, ours, others) in enumerate(paths):
            order = _order(ours, others, number)
            for name in {"params", "param_names"} & group.keys():
                group[name] = [group[name][position] for position in order]
        by_number = {
            number: tensor
            for group, held in zip(theirs, self._groups, strict=True)
            for number, tensor in zip(group["params"], held, strict=True)
        }
        # A slot goes where its parameter lies, but the count of steps stays where it was.
        like["state"] = {
            n: defaultdict(partial(by_number.get, n), step=None) for n in by_number
        }
        # What is in no group in the file has its gradient under its path.
        tensors = self._by_path([*self.orphans, *self.trained]) | by_number
        state = arrays.decoder.of_node(arrays.node, like | {_GRADIENTS: tensors})
        state["param_groups"], pending = theirs, state.pop(_GRADIENTS, None)
        for number, tensor in by_number.items():
            slots = state["state"].get(number, {})
            if id(tensor) in self.grown and not kinds.is_distributed(tensor):
                slots.update(self._grown_slots(slots, tensor))
            _check_slots(slots, tensor)
        if self.steps and pending is not None:
            self._gradients = {t: pending.get(key, False) for key, t in tensors.items()}
        return state

    def _grown_slots(self, slots: dict[str, Any], tensor: Any) -> dict[str, Any]:
        """A grown tensor's slots, whose new rows start as torch's optimizers start them."""
        group = next(
            g for g in self.owner.param_groups if id(tensor) in map(id, g["params"])
        )
        starts = {
            "sum": group.get("initial_accumulator_value"),
            "step_size": group.get("lr"),
        }
        found = {}
        for name, slot in slots.items():
            has_rows = TENSORS.claims(slot) and slot.ndim
            if has_rows and (
                placement := self.grown[id(tensor)].of_slot(tuple(slot.shape))
            ):
                old = TENSORS.to_numpy(slot)[1]
                new = np.full(placement.shape, starts.get(name) or 0, old.dtype)
                placement.put(old, new, regions.whole(new.shape))
                found[name] = TENSORS.from_numpy("torch", new, slot)
        return found

    def _groups_as_in(self, saved: list[list[str | None]]) -> _Groups:
        """The groups to load into. In a run, they are those that the loop had by that step."""
        ours = self._present_groups()
        if not self.steps or len(saved) < self.steps.groups_at_first:
            return ours
        free = self._by_path(self.could_train)
        added = [[free[p] for p in paths if p in free] for paths in saved[len(ours) :]]
        return ours[: len(saved)] + added

    def _check_groups(self, theirs: list[Any]) -> None:
        here, there = list(map(len, self._groups)), [len(g["params"]) for g in theirs]
        if here != there:
            raise DoesNotFitError(f"trains {there} tensors in the file, {here} here")
        for mine, other in zip(self.owner.param_groups, theirs, strict=False):
            # Schedulers and later versions of torch add settings, but on one side only.
            added = other.keys() - mine.keys() - {"initial_lr"}
            if added and mine.keys() - other.keys():
                raise DoesNotFitError(
                    "has the settings of another algorithm in the file"
                )

    def write(self, arrays: Arrays, session: Any) -> None:
        groups = self.owner.param_groups
        del groups[len(self._groups) :]
        is_named = bool(groups) and "param_names" in groups[0]
        for number, tensors in list(enumerate(self._groups))[len(groups) :]:
            names = self._incoming["param_groups"][number].get("param_names")
            given = list(zip(names, tensors, strict=True)) if is_named else tensors
            self.owner.add_param_group({"params": given})
        super().write(arrays, session)
        if self.steps and self._gradients is not None:
            self.steps.put(self._gradients)

    def snapshot(self, session: Any) -> Action:
        groups, stock = (
            list(self.owner.param_groups),
            sys.modules["torch"].optim.Optimizer,
        )
        gradients = [(tensor, tensor.grad) for tensor in self._gradients or ()]
        if type(self.owner).load_state_dict is stock.load_state_dict:
            # That replaces the slots and writes into none, so they need no copy.
            put_back: Action = partial(self._put, self.owner.state_dict())
        else:
            put_back = super().snapshot(session)

        def undo() -> None:
            if len(self.owner.param_groups) != len(groups):
                self.owner.param_groups[:] = groups
            put_back()
            for tensor, gradient in gradients:
                tensor.grad = gradient

        return undo


def _is_usual(state: Any) -> bool:
    return isinstance(state, dict) and {"state", "param_groups"} <= state.keys()


def _order(ours: list[str | None], theirs: list[str | None], group: int) -> list[int]:
    """The file's position for each of ours. Those with no path keep their order."""
    positions = {path: n for n, path in enumerate(theirs) if path is not None}
    known = [positions.pop(path, None) if path else None for path in ours]
    for path, position in zip(ours, known, strict=True):
        if path and position is None and None not in theirs:
            raise DoesNotFitError(
                f"has a group {group} that did not train {path} in the file"
            )
    others = iter(sorted(set(range(len(theirs))).difference(known)))
    return [next(others) if position is None else position for position in known]


def _check_slots(slots: Any, parameter: Any) -> None:
    """Raises for the slot of another parameter. A factored one has a size of one on some axes."""
    for slot in () if kinds.is_lazy(parameter) else slots.values():
        if getattr(slot, "ndim", None) == parameter.ndim and any(
            n not in (1, size)
            for n, size in zip(slot.shape, parameter.shape, strict=True)
        ):
            raise DoesNotFitError(
                f"has a slot of {tuple(slot.shape)} in the file for a tensor of "
                f"{tuple(parameter.shape)}"
            )
