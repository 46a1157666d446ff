"""Which parts of a Keras optimizer's state a load takes."""

from collections.abc import Callable, Iterator, Sequence

from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import (
    LayerNode,
    LeafNode,
    Node,
    OptimizerNode,
    StoredNode,
    VariableNode,
)
from ckptstructs.graph.roles import OPTIONAL
from ckptstructs.graph.traversal import leaves_among, reachable
from ckptstructs.matching.pairing import Known

_SAME_STATE = {"AdamW": "Adam"}
_RATE, _COUNT = "learning_rate", "iterations"


def judge(
    ours: OptimizerNode, theirs: Node, match: Known, is_old_file: bool
) -> tuple[str | None, list[Node], dict[StoredNode, float]]:
    """Judges a pair of optimizers.

    Returns why they do not fit, the nodes that need no counterpart, and the saved
    hyperparameters that are plain numbers here, with those numbers.
    """
    if not isinstance(theirs, OptimizerNode):
        theirs = OptimizerNode(theirs.children)  # An old file may not show it.
    here = ours.algorithm or ""
    there = theirs.algorithm or here
    for name in (there, here) if is_old_file and theirs.is_built else ():
        if name not in keras_names.RESUMABLE:
            resumable = ", ".join(keras_names.RESUMABLE)
            return (
                f"cannot resume {name} from an old checkpoint, only {resumable}",
                [],
                {},
            )
    if _SAME_STATE.get(here, here) != _SAME_STATE.get(there, there):
        return f"is {there} in the file, {here} here", [], {}
    idle = [
        slot
        for (_, variable), slot in theirs.slots.items()
        if slot not in match.partners
        and any(
            getattr(n, "is_frozen", False) for n in match.partners.get(variable, ())
        )
    ]
    if not theirs.is_built or not theirs.children:
        # A legacy optimizer makes even its step count only at its first step.
        own = leaves_among([*ours.children.values(), *theirs.children.values()])
        idle += [leaf for leaf in own if leaf not in match.partners]
    if is_old_file and here == "SGD" and ours.hyperparameters.get("momentum") == 0:
        # Keras 2 saved these slots with or without momentum.
        idle += [
            slot for (name, _), slot in theirs.slots.items() if name == "momentums"
        ]
        idle += theirs.children.get("momentums", Node()).children.values()
    expected = {
        stored: value
        for name, value in ours.hyperparameters.items()
        if isinstance(stored := theirs.children.get(name), StoredNode)
        and stored.role in OPTIONAL
        and name not in ours.children
    }
    return None, idle, expected


def not_loaded(
    active: Sequence[Node], match: Known, is_at_its_start: Callable[[Node], bool] | None
) -> Iterator[Node]:
    """Yields the nodes, of either side, that a load leaves out of its optimizers.

    With `is_at_its_start`, a model that keeps some of its weights makes a warm start. It
    keeps its learning rate, and under a schedule its count of steps too. Slots belong to
    a count of steps, and so are loaded only with that.
    """
    warm: set[Node] = set()
    for model in active if is_at_its_start else ():
        optimizer = (
            model.children.get("optimizer") if isinstance(model, LayerNode) else None
        )
        if optimizer in match.partners and optimizer and is_at_its_start:
            weights = reachable(model, (), lambda node: False)
            if any(isinstance(n, VariableNode) and is_at_its_start(n) for n in weights):
                warm.update(
                    n for n in reachable(optimizer) if isinstance(n, OptimizerNode)
                )
    has_schedule = any(not isinstance(n.children.get(_RATE), LeafNode) for n in warm)
    for ours in active:
        if not isinstance(ours, OptimizerNode):
            continue
        for node in (ours, *match.partners.get(ours, ())):
            slots = list(getattr(node, "slots", {}).values())
            if ours in warm and has_schedule:
                yield from (node, *reachable(node), *slots)
            elif ours in warm and _RATE in node.children:
                yield from reachable(node.children[_RATE])
            if ours.children.get(_COUNT) in match.skipped:
                yield from slots
