"""What a layer's own code adds to Keras's files, saved and restored through that code."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ckptstructs.adapters.imported import KERAS_PACKAGES
from ckptstructs.adapters.keras.classes import (
    is_variable,
)
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.live.descriptions import NOTHING
from ckptstructs.live.handlers import (
    DoesNotFitError,
)
from ckptstructs.live.leaves import (
    Action,
    as_numpy,
)
from ckptstructs.live.states import ObjectState, Stored

OWN_VARIABLES, ASSETS = "own_variables", "assets"


def states_of(owner: Any) -> dict[str, "_Hooked"]:
    """The states that the user's own save hooks add to a layer, metric or optimizer."""
    has_variables, has_assets = _own_hooks(type(owner))
    found: dict[str, _Hooked] = {}
    if has_variables:
        found[OWN_VARIABLES] = OwnVariables(owner)
    if has_assets:
        found[ASSETS] = Assets(owner)
    return found


def loads_itself(owner: Any) -> bool:
    """Whether Keras's file may hold more for it than its variables as they are."""
    saves_assets = getattr(type(owner), "save_assets", None)
    is_base = getattr(saves_assets, "__qualname__", "Layer.").startswith("Layer.")
    return any(_own_hooks(type(owner))) or not is_base


def store_if_possible(owner: Any, store: dict[str, Any]) -> None:
    # A fresh layer may have nothing to save yet. What it leaves out counts as missing.
    with contextlib.suppress(Exception):
        owner.save_own_variables(store)


def objection_to_assets(owner: Any, names: Iterable[str]) -> str | None:
    if not hasattr(owner, "load_assets"):
        return "cannot be loaded: its layer has no load_assets"
    for name in names:
        parts = PurePosixPath(name).parts
        if not parts or name.startswith("/") or ".." in parts or "\0" in name:
            return (
                f"has an asset named {name!r} in the file, which would leave its folder"
            )
    return None


def load_assets(owner: Any, files: Iterable[tuple[str, bytes]]) -> None:
    """Hands a layer a folder with these contents, under these paths."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        owner.load_assets(folder)


def _is_stock(method: Any) -> bool:
    return method is None or method.__module__.startswith(KERAS_PACKAGES)


def _find_own_hooks(cls: type) -> tuple[bool, bool]:
    def is_own(*names: str) -> bool:
        return not all(_is_stock(getattr(cls, name, None)) for name in names)

    return (
        is_own("save_own_variables", "load_own_variables"),
        is_own("save_assets"),
    )


_own_hooks: Callable[[type], tuple[bool, bool]] = functools.cache(_find_own_hooks)


class _Hooked(ObjectState):
    def __init__(self, owner: Any) -> None:
        super().__init__(self._collect, self._restore)
        self.owner = owner

    def _collect(self) -> Any:
        raise NotImplementedError

    def _restore(self, state: Any) -> None:
        raise NotImplementedError

    def adds_something(self) -> bool:
        return True

    def snapshot(self, session: Any) -> Action:
        attributes, restore = dict(vars(self.owner)), super().snapshot(session)

        def restore_all() -> None:
            # The hook may be what failed, and a fresh layer may have had nothing to save.
            with contextlib.suppress(Exception):
                restore()
            vars(self.owner).clear()
            vars(self.owner).update(attributes)

        return restore_all


class OwnVariables(_Hooked):
    """What `save_own_variables` stores besides variables.

    Variables are saved as they are, since Keras's own hooks merge LoRA into its base. So
    for each of those only a reference is kept, and what the hook does to them is undone.
    """

    reads_variables = True

    def _variables(self) -> list[Any]:
        listed = getattr(self.owner, "variables", [])
        return list(listed() if callable(listed) else listed)

    def _stock_store(self) -> dict[str, Any]:
        hooks = (
            vars(cls).get("save_own_variables") for cls in type(self.owner).__mro__
        )
        store: dict[str, Any] = {}
        if stock := next((hook for hook in hooks if hook and _is_stock(hook)), None):
            stock(self.owner, store)
        return store

    def _collect(self) -> dict[str, tuple[str, Any]]:
        store: dict[str, Any] = {}
        self.owner.save_own_variables(store)
        stock = self._stock_store()
        positions = {id(v): position for position, v in enumerate(self._variables())}
        found: dict[str, tuple[str, Any]] = {}
        for key, value in store.items():
            if key in stock and (value is stock[key] or _equal(value, stock[key])):
                found[key] = ("stock", None)
            elif is_variable(value) and id(value) in positions:
                found[key] = ("variable", positions[id(value)])
            else:
                found[key] = ("extra", _as_keras_stores_it(value))
        return found

    def adds_something(self) -> bool:
        found = self.live_value()
        return found is NOTHING or any(sort == "extra" for sort, _ in found.values())

    def _restore(self, state: dict[str, tuple[str, Any]]) -> None:
        variables, stock = self._variables(), self._stock_store()
        # The layer's variables may differ from the file's, if LoRA was enabled since.
        store = stock if any(sort == "stock" for sort, _ in state.values()) else {}
        for key, (sort, value) in state.items():
            if sort != "stock":
                store[key] = variables[value] if sort == "variable" else value
        store = {key: _as_keras_stores_it(value) for key, value in store.items()}
        put_back = transfer_for(variables).snapshot(variables)
        try:
            self.owner.load_own_variables(store)
        finally:
            put_back()


def _as_keras_stores_it(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return np.array(value.encode() if isinstance(value, str) else value, object)
    found = as_numpy(value)
    return np.array(value if found is None else found)


def _equal(*values: Any) -> bool:
    one, other = map(_as_keras_stores_it, values)
    return bool(
        (one.dtype, one.shape, one.tobytes())
        == (other.dtype, other.shape, other.tobytes())
    )


class Assets(_Hooked):
    """The files that `save_assets` writes, by their paths in its folder."""

    def _collect(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self.owner.save_assets(folder)
            files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
            return {
                file.relative_to(folder).as_posix(): file.read_bytes() for file in files
            }

    def _decoded(self, arrays: Stored) -> Any:
        state = super()._decoded(arrays)
        if not isinstance(state, dict):
            raise DoesNotFitError("is other state in the file than assets")
        if reason := objection_to_assets(self.owner, map(str, state)):
            raise DoesNotFitError(reason)
        return state

    def _restore(self, state: dict[str, bytes]) -> None:
        if state == self.live_value():
            return  # Nothing that was traced with them goes stale.
        load_assets(self.owner, state.items())
