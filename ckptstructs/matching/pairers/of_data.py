"""Whether two nodes of one name are a pair, and whether it is loaded in one piece."""

import enum

from ckptstructs.graph import forms
from ckptstructs.graph.nodes import (
    DataNode,
    LeafNode,
    Node,
    OptimizerNode,
    StoredNode,
    VariableNode,
    form_of,
)
from ckptstructs.graph.roles import Role


class Way(enum.Enum):
    WHOLE = enum.auto()
    BY_MEMBERS = enum.auto()


_WHOLE, _BY_MEMBERS = Way


def way_to_load(ours: Node, theirs: Node, has_named_members: bool) -> Way | None:
    """How two nodes are loaded.

    None if they are no pair. `skip` or `rename` may name something inside either.
    """
    is_stored = isinstance(theirs, StoredNode)
    if type(ours) is VariableNode:
        return (
            _WHOLE if isinstance(theirs, StoredNode) and not theirs.describe else None
        )
    if theirs.form in (forms.SETTING, forms.SKIPPED) or ours.form == forms.SETTING:
        return None
    if isinstance(ours, DataNode):
        return _for_data(ours, theirs, has_named_members)
    if isinstance(ours, LeafNode):
        is_tree = theirs.form is not None and ours.role is Role.OBJECT
        return (
            _WHOLE
            if (is_stored or is_tree) and theirs.role is not Role.PLACEHOLDER
            else None
        )
    # A model that was compiled but never trained has no state for one that was.
    is_untrained = isinstance(theirs, OptimizerNode) and not theirs.is_built
    if is_untrained and ours.role is Role.COMPILED and getattr(ours, "slots", None):
        return None
    return None if is_stored else _BY_MEMBERS


def _for_data(ours: DataNode, theirs: Node, has_named_members: bool) -> Way | None:
    is_folded, is_stored = isinstance(ours, LeafNode), isinstance(theirs, StoredNode)
    if not (is_stored or theirs.form):  # A layer, or what another writer has.
        return _BY_MEMBERS if not is_folded or ours.members else None
    if is_folded and not (has_named_members and ours.members):
        return _WHOLE
    is_keyed = _is_keyed(ours)
    if has_named_members or not ours.is_plain:
        return (
            _BY_MEMBERS
            if form_of(theirs) and (not is_stored or theirs.members)
            else (_WHOLE if ours.is_plain and not ours.members else None)
        )
    if is_stored:
        # The root's own keys, and those of arrays, must each be found.
        if is_keyed and (ours.has_arrays or not (ours.depth or ours.resizes)):
            return _BY_MEMBERS if theirs.members else None
        return _WHOLE
    if theirs.form != forms.UNTYPED and is_keyed != _is_keyed(theirs):
        return _WHOLE
    return (
        _BY_MEMBERS
        if is_keyed or ours.members.keys() == theirs.members.keys()
        else _WHOLE
    )


def _is_keyed(node: Node) -> bool:
    return not (node.form and node.form["type"] in forms.SEQUENCES)
