"""Hidden layers that speak for the entries that Keras does not see into."""

import weakref
from typing import Any

from ckptstructs.adapters.keras import active
from ckptstructs.adapters.keras.classes import (
    is_layer,
    is_module,
    is_optimizer,
    is_variable,
)
from ckptstructs.adapters.tensorflow.handlers import TRACKABLES, has_own_tensors
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.containers.layer import own_variables
from ckptstructs.containers.layer.uncalled import UncalledLayer
from ckptstructs.formats.entry_names import entry_name
from ckptstructs.live.handlers import (
    handler_for,
    search,
)
from ckptstructs.live.structures import Structure


def is_member(value: Any) -> bool:
    """Whether `value` is state in itself, rather than something to look inside."""
    handler = handler_for(value)
    return (
        has_own_tensors(value)
        if handler is TRACKABLES
        else not isinstance(handler, Structure)
    )


def keras_saves(member: Any) -> bool:
    """Whether Keras's savers take `member` in, once it is an attribute of a layer."""
    return is_layer(member) or (
        is_optimizer(member) and hasattr(member, "save_own_variables")
    )


class _LastLook:
    """What a wrapper last found in its entry. Not a dict, which Keras would save."""

    def __init__(self, entry: Any) -> None:
        self.entry = entry
        self.members: dict[tuple[str, ...], Any] = {}
        self.in_progress = False


class WrapperLayer(UncalledLayer):
    """Lists and saves what is inside a `tf.Module`, a metric or another trackable."""

    def __init__(self, entry: Any, label: str) -> None:
        super().__init__(name=label)
        self.__dict__["_last_look"] = _LastLook(entry)
        if is_module(entry):
            # A `tf.Module` host searches `vars()`, which cannot look again.
            self.__dict__["_module"] = entry

    def _look_again(self) -> None:
        """Modules create their variables lazily, and tell nobody."""
        last_look = self.__dict__.get("_last_look")
        if last_look is None or last_look.in_progress:
            return
        last_look.in_progress = True
        try:
            found = dict(search(last_look.entry, is_member))
            for path, member in last_look.members.items():
                if found.get(path) is not member:
                    self._delist(entry_name(*path), member)
            for path, member in found.items():
                if last_look.members.get(path) is not member:
                    self._enlist_member(entry_name(*path), member)
            last_look.members = found
        finally:
            last_look.in_progress = False

    def _enlist_member(self, name: str, member: Any) -> None:
        self._enlist(name, member)
        # Keras 2 also saves metrics by position, unless it has met them by name.
        if keras_saves(member) or active.generation() == 2:
            self.__dict__[name] = member

    def _contents(self) -> list[str]:
        self._look_again()
        return ["", *("/".join(path) for path in self._last_look.members if path)]

    def _own_state(self) -> own_variables.State:
        self._look_again()
        state = {}
        for path, member in self._last_look.members.items():
            if keras_saves(member):
                continue
            if is_optimizer(member):
                numbered = enumerate(member.variables())
                state.update({(*path, str(n)): variable for n, variable in numbered})
            else:
                inside = search(member, _is_stored)
                state.update({path + tail: stored for tail, stored in inside})
        return state

    def __dir__(self) -> list[str]:
        self._look_again()
        return super().__dir__()


def _is_stored(value: Any) -> bool:
    return is_variable(value) or (handler_for(value) is TRACKABLES and is_member(value))


def _kept_fresh(name: str) -> property:
    def read(wrapper: WrapperLayer) -> Any:
        if name not in vars(wrapper):
            raise AttributeError(name)
        wrapper._look_again()
        return vars(wrapper)[name]

    return property(read, lambda wrapper, value: vars(wrapper).update({name: value}))


# A host reads these lists directly, so reading is the only moment to look again.
for _name in WrapperLayer.TRACKING_LISTS:
    setattr(WrapperLayer, _name, _kept_fresh(_name))

# A wrapper keeps its entry alive, so the entry's id is not reused while it is listed.
_WRAPPERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def wrapper_for(entry: Any, label: str) -> Any:
    """The one wrapper of `entry`, so that a shared entry is counted and saved once."""
    wrapper = _WRAPPERS.get(id(entry))
    if wrapper is None:
        is_torchs = handler_for(entry) is MODULES
        cls = active.module().layers.TorchModuleWrapper if is_torchs else WrapperLayer
        wrapper = _WRAPPERS[id(entry)] = cls(entry, label)
    return wrapper
