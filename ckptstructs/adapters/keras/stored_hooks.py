"""Hands a layer that loads itself what Keras's own file has for it."""

from collections.abc import Sequence
from typing import Any

from ckptstructs.adapters.keras import hooks, vocabularies
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.live.handlers import (
    DoesNotFitError,
)
from ckptstructs.live.leaves import (
    Action,
    Arrays,
)
from ckptstructs.live.states import State, Stored

_VARIABLES, _ASSETS = "/vars/", "/assets/"


class StoredByHooks(State):
    reads_variables = True

    def __init__(self, owner: Any, parts: Sequence[State], has_assets: bool) -> None:
        """`parts` are the states in which our own files keep the same."""
        super().__init__(owner)
        self._parts, self._has_assets = parts, has_assets

    def read(self, session: Any) -> Arrays:
        return {}

    def objection(self, arrays: Stored, session: Any) -> str | None:
        names = _under(_ASSETS, arrays)
        if names and session is not None:
            return "has assets in the file, which cannot be loaded in graph mode"
        lookup = vocabularies.lookup_in(self.owner)
        # Keras passes over the file's if the constructor was given one.
        if names and lookup is not None and lookup.input_vocabulary is not None:
            there = vocabularies.in_file(arrays, lookup)
            if there and there.listed != vocabularies.of_lookup(lookup).listed:
                return "has other tokens in the file than its constructor was given"
        return hooks.objection_to_assets(self.owner, names) if names else None

    def caution(self, arrays: Stored, session: Any) -> str | None:
        if self._has_assets and not _under(_ASSETS, arrays):
            return "has assets that are not in the file, and they keep their values"
        return None

    def snapshot(self, session: Any) -> Action:
        variables = list(self.owner.variables)
        undoing = [part.snapshot(session) for part in self._parts]
        undoing.append(transfer_for(variables, session).snapshot(variables))
        return lambda: [undo() for undo in undoing]

    def write(self, arrays: Arrays, session: Any) -> None:
        store = {name: arrays[_VARIABLES + name] for name in _under(_VARIABLES, arrays)}
        self.owner.load_own_variables(store)
        if names := _under(_ASSETS, arrays):
            files = ((name, arrays[_ASSETS + name].tobytes()) for name in names)
            sizes = [part.fixed_size() for part in self._parts]
            hooks.load_assets(self.owner, files)
            for part, size in zip(self._parts, sizes, strict=True):
                if size and (loaded := part.fixed_size()) != size:
                    raise DoesNotFitError(
                        f"has {loaded} tokens in the file, {size} here"
                    )


def _under(prefix: str, arrays: Arrays) -> list[str]:
    return [name.removeprefix(prefix) for name in arrays if name.startswith(prefix)]
