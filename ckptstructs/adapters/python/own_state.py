"""The state that a user's own methods add to a layer or a module."""

from typing import Any

from ckptstructs.adapters.imported import FRAMEWORKS
from ckptstructs.graph.nodes import Node, free_name
from ckptstructs.live.states import METHODS, ObjectState
from ckptstructs.live.walk import Walk


def add_own_state(walk: Walk, node: Node, owner: Any) -> None:
    cls = type(owner)
    for names in METHODS:
        get, put = (getattr(cls, name, None) for name in names)
        # A `state_dict` that a framework has too only gives the variables again.
        is_stock = any(
            names[0] in vars(base) and base.__module__.startswith(FRAMEWORKS)
            for base in cls.__mro__
        )
        if callable(get) and callable(put) and not is_stock:
            state = ObjectState(*(getattr(owner, name) for name in names))
            walk.attach(node, free_name(node.children, "own_state"), state)
            return
