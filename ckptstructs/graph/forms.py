"""Plain data as JSON, as far as it can be read without the program's classes.

In a *description*, null, booleans, integers, finite floats, text and lists are themselves.
Anything else is an object whose `type` says what it is. A *form* is the description of a
structure less its members, for one whose members are nodes of their own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Form = Mapping[str, Any]

DICTS = frozenset({"dict", "OrderedDict", "Counter", "defaultdict", "mappingproxy"})
SEQUENCES = frozenset({"list", "tuple", "deque", "Size"})
# A member that the file does not hold: a function or the like, or one that was skipped.
SETTING: Form = {"type": "setting"}
SKIPPED: Form = {"type": "skipped"}
# The form of a structure whose class, and the types of whose keys, were not recorded.
UNTYPED: Form = {"type": "untyped"}


class Split(NamedTuple):
    """A structure's description, as its form and the description of each member by name."""

    form: Form
    members: dict[str, Any]


def split(description: Any) -> Split | None:
    """A structure's form and members, if those all have names of their own. Otherwise None."""
    if isinstance(description, list):
        description = {"type": "list", "items": description}
    if not isinstance(description, dict):
        return None
    form = dict(description)
    items, attributes = form.pop("items", None), form.get("attributes", {})
    if form["type"] in DICTS:
        names = [_name_of(key) for key, _ in items]
        pairs = list(zip(names, items, strict=True))
        form["keys"] = {name: key for name, (key, _) in pairs if name != key}
        named = [(name, member) for name, (_, member) in pairs]
    elif form["type"] in SEQUENCES:
        named = [(str(position), member) for position, member in enumerate(items)]
    elif "fields" in form:
        named = list(form.pop("fields").items())
    else:
        return None
    members = dict(named) | attributes
    if None in members or len(members) < len(named) + len(attributes):
        return None
    return Split(form | {"attributes": list(attributes)}, members)


def _name_of(key: Any) -> Any:
    """What `str` makes of the key that is described so, or None if that is not known."""
    if not isinstance(key, dict):
        return str(key)
    if key["type"] == "tuple" and not any(isinstance(n, dict) for n in key["items"]):
        return str(tuple(key["items"]))
    return key.get("name") or key.get("text")
