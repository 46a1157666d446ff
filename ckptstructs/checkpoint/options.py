"""What a user can ask of a load, beside the file and the root."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.matching.match import Rename

Grow = Selector | Iterable[Selector] | Mapping[Selector, str | None]
# For each part that may have grown, the path of any lookup layer that its rows follow.
GrowthRules = Mapping[Selector, str | None]


class LoadOptions(NamedTuple):
    """Arguments of `load_weights`, each in one form. `of` takes them in any."""

    rename: Rename
    skip: Sequence[Selector]
    grow: GrowthRules
    subtree: str | None = None
    allow_missing: bool = False
    allow_unused: bool = False
    by_position: bool = False
    session: Any = None

    @classmethod
    def of(
        cls,
        rename: Rename | None = None,
        skip: Selector | Iterable[Selector] = (),
        grow: Grow = (),
        **others: Any,
    ) -> "LoadOptions":
        if not callable(rename) or isinstance(rename, Mapping):
            rename = dict(rename or {})
            lookup.check_paths([*rename, *rename.values()], "rename")
        rules = dict.fromkeys(lookup.as_selectors(grow, "grow"))
        if isinstance(grow, Mapping):
            rules |= grow
            lookup.check_paths([p for p in rules.values() if p is not None], "grow")
        return cls(rename, lookup.as_selectors(skip), rules, **others)
