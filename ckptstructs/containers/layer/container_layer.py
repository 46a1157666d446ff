"""The side of a container that faces Keras and TensorFlow."""

from collections.abc import Iterable
from typing import Any, TypeVar

from ckptstructs.adapters.keras.classes import (
    Entries,
    HasEntries,
    is_layer,
    is_variable,
)
from ckptstructs.containers.layer import configs, own_variables
from ckptstructs.containers.layer.autograph import untraced
from ckptstructs.containers.layer.uncalled import UncalledLayer
from ckptstructs.containers.layer.wrapper import keras_saves, wrapper_for
from ckptstructs.formats.bundle.keys import edge_name
from ckptstructs.formats.entry_names import entry_name
from ckptstructs.live.handlers import (
    may_hold_state,
)

_Self = TypeVar("_Self", bound="ContainerLayer")


@untraced
class ContainerLayer(UncalledLayer, HasEntries):
    """Stores entries under string keys, and shows them to both frameworks."""

    def __init__(self) -> None:
        super().__init__()
        self.__dict__["_entries"] = Entries()

    def _add(self, items: Iterable[tuple[str, Any]]) -> None:
        """Checks entries, and then adopts all of them or none."""
        raise NotImplementedError

    def _adopt(self, key: str, entry: Any) -> None:
        name = entry_name(key)
        member = entry
        if not is_variable(entry) and not keras_saves(entry):
            member = wrapper_for(entry, f"{self.name}_{name}")
        self._entries.by_key[key] = entry
        self._entries.in_order.append(entry)
        # Keras saves a layer's attributes by name, and this is how it finds the key.
        self.__dict__[name] = member
        self._enlist(name, member)
        self._show_to_tensorflow(edge_name(key), entry)

    def _in_use(self) -> Entries:
        """The entries, noting whether training or a trace now relies on them."""
        entries = self._entries
        if not entries.captured and self._is_being_captured():
            entries.captured = True
        return entries

    def _note_use(self, *, training: bool = False) -> None:
        if "_entries" in self.__dict__:
            self._in_use().captured |= training

    def _contents(self) -> list[str]:
        return list(self._entries.by_key)

    def _own_state(self) -> own_variables.State:
        first_keys: dict[int, str] = {}
        for key, entry in sorted(self._entries.by_key.items()):
            if is_variable(entry):
                first_keys.setdefault(id(entry), key)
        return {(key,): self._entries.by_key[key] for key in first_keys.values()}

    @property
    def layers(self) -> list[Any]:
        """The entries that are layers or containers, each once, in order."""
        entries = self._entries.in_order
        return list({id(e): e for e in entries if is_layer(e)}.values())

    def __setattr__(self, name: str, value: Any) -> None:
        if "_entries" in self.__dict__ and not self._is_framework_attribute(name):
            # Keras 2's SavedModel loader sets each entry under its own key.
            if name in self._entries.by_key and self._entries.by_key[name] is value:
                return
            if may_hold_state(value):
                raise TypeError(
                    f"Cannot set the attribute {name!r}: a {type(self).__name__} "
                    "saves its entries and nothing else. Add the value as an entry."
                )
        super().__setattr__(name, value)

    @classmethod
    def _empty(cls: type[_Self]) -> _Self:
        """Makes an empty container of this class, without its constructor.

        A subclass may take other arguments, or fill itself, in `__init__`.
        """
        container: _Self = cls.__new__(cls)
        ContainerLayer.__init__(container)
        return container

    def __reduce__(self) -> tuple[Any, ...]:
        # Keras 3 would copy through a .keras file, and unshare the entries.
        return self._empty, (), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        entries = self._entries.by_key
        # Keras 3 marks these as not trainable, and only their container knows better.
        frozen = (
            [] if self.trainable else filter(self._trains_when_thawed, entries.values())
        )
        return {
            "name": self.name,
            "trainable": self.trainable,
            "items": list(entries.items()),
            "frozen": [e for e in frozen if is_variable(e)],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._rename(state["name"])
        for variable in state.get("frozen", ()):
            if not variable.trainable:
                variable.trainable = True
        self._add(state["items"])
        if not state["trainable"]:
            self._freeze_all_but_layers()

    def _freeze_all_but_layers(self) -> None:
        """Restores a frozen container, whose layers come with their own flags."""
        self._trainable = False
        for key, entry in self._entries.by_key.items():
            if not is_layer(entry):
                self._freeze(self.__dict__[entry_name(key)])

    def get_config(self) -> dict[str, Any]:
        entries = [
            {"key": key, "value": configs.serialize(key, entry, self)}
            for key, entry in self._entries.by_key.items()
        ]
        return {"name": self.name, "trainable": self.trainable, "entries": entries}

    @classmethod
    def from_config(cls: type[_Self], config: dict[str, Any]) -> _Self:
        with cls._sharing_objects():
            items = [
                (entry["key"], configs.deserialize(entry["value"]))
                for entry in config["entries"]
            ]
        container = cls._empty()
        container.__setstate__({**config, "items": items})
        return container
