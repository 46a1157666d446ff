"""A container that chooses the keys itself."""

from collections.abc import KeysView
from typing import Any

from ckptstructs.containers.base import Container, Entry
from ckptstructs.containers.layer.autograph import untraced
from ckptstructs.containers.layer.configs import register
from ckptstructs.containers.mapping import checked_key


@register
@untraced
class UniqueNameTracker(Container[Any]):
    """Trains and saves the values given to `track`, under names made unique.

    Names depend on the order of the calls, so keep that order from run to run.
    """

    def __init__(self) -> None:
        super().__init__()

    def track(self, value: Entry, base_name: str) -> Entry:
        """Adds `value` under the first free name of `x`, `x_1`, `x_2`, ...

        Args:
            value: Anything that a `List` takes.
            base_name: The `x` in those names.

        Returns:
            `value`.
        """
        name = base_name = checked_key(base_name)
        # Where the search for each base name left off, which keeps this O(1).
        suffixes = self.__dict__.setdefault("_suffixes", {})
        suffix = suffixes.get(base_name, 0)
        while name in self._entries.by_key:
            suffix += 1
            name = f"{base_name}_{suffix}"
        self._add([(name, value)])
        suffixes[base_name] = suffix
        return value

    def keys(self) -> KeysView[str]:
        """Returns the names that were handed out, in order."""
        return self._in_use().by_key.keys()

    def __getitem__(self, name: str) -> Any:
        return self._in_use().by_key[name]

    def __iter__(self) -> Any:
        return iter(self.keys())
