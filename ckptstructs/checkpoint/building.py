"""Builds the optimizers that a file has state for, as late as a load can."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptstructs.adapters import variables
from ckptstructs.adapters.backend import Action
from ckptstructs.adapters.keras import feature_space, optimizers
from ckptstructs.adapters.kinds import Kind
from ckptstructs.adapters.transfer import Transfer
from ckptstructs.adapters.walk import Walk
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import Node, OptimizerNode
from ckptstructs.graph.traversal import reach
from ckptstructs.matching.match import Match, Rename
from ckptstructs.matching.plan import Plan

# Each optimizer, with the variables that it will train.
Builds = list[tuple[Any, list[Any]]]


def unbuilt_optimizers(nodes: list[Node]) -> list[OptimizerNode]:
    return [node for node in _optimizers_among(nodes) if not node.is_built]


def _optimizers_among(nodes: list[Node]) -> list[OptimizerNode]:
    return [node for node in nodes if isinstance(node, OptimizerNode)]


def arguments_outside(
    nodes: list[OptimizerNode], rename: Rename, skip: Sequence[Selector]
) -> tuple[Rename, list[Selector]]:
    """Paths to slots mean nothing until the optimizers in `nodes` are built."""
    inside = tuple(f"{node.path}/" for node in nodes)
    if isinstance(rename, Mapping):
        rename = {old: new for old, new in rename.items() if not new.startswith(inside)}
    return rename, [
        s for s in skip if not (isinstance(s, str) and s.startswith(inside))
    ]


def build_feature_spaces(live: Walk) -> bool:
    """Returns whether that made any variable."""
    layers = live.objects_of(Kind.LAYER)
    spaces = [layer for layer in layers if feature_space.is_class_of_one(type(layer))]
    return sum(map(feature_space.build_preprocessors, spaces)) > 0


def needed(live: Walk, plan: Plan) -> Builds:
    """Each unbuilt optimizer that the file has state for, with what it will train."""
    match, builds = plan.match, []
    models = [model for model in live.models() if model.built]
    for node in unbuilt_optimizers(plan.active):
        partners = match.partners.get(node, [])
        theirs = next(
            (t for t in partners if t not in unbuilt_optimizers(partners)), None
        )
        if theirs is None:
            continue
        optimizer = live.objects[node]
        owner = next(
            (m for m in models if getattr(m, "optimizer", None) is optimizer), None
        )
        if owner is None:
            trained = _trained_by(optimizer, theirs, live, match, models)
        elif not (trained := owner.trainable_variables):
            # Frozen as a whole since it was compiled, as a GAN's discriminator is.
            slotted = _with_slots(theirs, live, match)
            trained = [v for v in owner.weights if variables.identity(v) in slotted]
        if trained:
            builds.append((optimizer, list(trained)))
    return builds


def _with_slots(theirs: Node, live: Walk, match: Match) -> set[Any]:
    """The identities of the variables that an optimizer, or one inside it, has slots for."""
    return {
        variables.identity(live.objects[ours])
        for optimizer in _optimizers_among(reach(theirs))
        for _, variable in optimizer.slots
        for ours in match.partners.get(variable, ())
    }


def _tells_what_it_trained(theirs: Node) -> bool:
    """Whether a saved optimizer shows which variables it trained.

    One without slots does not, and nor does one whose slots could not be tied.
    """
    if inner := _optimizers_among(reach(theirs)[1:]):
        return all(map(_tells_what_it_trained, inner))
    lists = [child.children for child in theirs.children.values()]
    has_slots = isinstance(theirs, OptimizerNode) and bool(theirs.slots)
    return has_slots and not any(name.isdigit() for names in lists for name in names)


def _trained_by(
    optimizer: Any, theirs: Node, live: Walk, match: Match, models: list[Any]
) -> list[Any]:
    """The variables that have slots in the file, and any trainable ones that are new."""
    slotted, is_known = _with_slots(theirs, live, match), _tells_what_it_trained(theirs)
    # Moving averages overwrite their variables, so those must not be guessed at.
    takes_new = not optimizers.keeps_averages(optimizer)
    chosen = {}
    for node in live.of_kind(Kind.VARIABLE):
        variable, is_new = live.objects[node], node not in match.partners
        identity = variables.identity(variable)
        if identity in slotted or (
            variable.trainable and (not is_known or (is_new and takes_new))
        ):
            chosen[identity] = variable
    # In the models' own order, which `optimizer.apply(gradients)` relies on.
    listed = {variables.identity(v): v for m in models for v in m.trainable_variables}
    ordered = {identity: v for identity, v in listed.items() if identity in chosen}
    return [*ordered.values(), *(v for key, v in chosen.items() if key not in ordered)]


def built_copies(builds: Builds) -> dict[int, Any]:
    """Builds a copy of each of these optimizers.

    A failed load must leave an optimizer unbuilt, so its slots are tried on a copy.
    """
    copies = {}
    for optimizer, trained in builds:
        copies[id(optimizer)] = optimizers.trial_copy(optimizer)
        optimizers.build(copies[id(optimizer)], trained)
    return copies


def build(builds: Builds, session: Any) -> None:
    for optimizer, trained in builds:
        optimizers.build(optimizer, trained)
        if session:
            optimizers.initialize(optimizer, session)


def slot_starter(builds: Builds, live: Walk, plan: Plan, transfer: Transfer) -> Action:
    """Returns what starts each slot that copies its weight, if the file lacks the slot.

    Call this before the load, while such slots still equal their weights, and the result
    after it. Left as they are, they would pull the weights back to their old values.
    """
    built = {id(optimizer) for optimizer, _ in builds}
    pairs: list[tuple[Any, Any]] = []
    eager = [] if transfer.session else live.of_kind(Kind.OPTIMIZER)
    for node in _optimizers_among(eager):
        by_name: dict[str, list[tuple[Node, Node]]] = {}
        for (name, variable), slot in node.slots.items():
            by_name.setdefault(name, []).append((variable, slot))
        for name, slots in by_name.items():
            # Keras starts an average at step 0 only. Left at zero, it would shrink its weight.
            is_average = name == optimizers.AVERAGES and id(live.objects[node]) in built
            stale = [
                (live.objects[variable], live.objects[slot])
                for variable, slot in slots
                if slot not in plan.loads and (is_average or variable in plan.loads)
            ]
            if stale and (is_average or _are_copies(slots, live, transfer)):
                pairs += stale
    return lambda: [
        slot.assign(v * 1 if transfer.spread(v) else v.numpy()) for v, slot in pairs
    ]


def _are_copies(slots: list[tuple[Node, Node]], live: Walk, transfer: Transfer) -> bool:
    """Whether these slots start as copies of their weights.

    A weight that is all zeros does not tell, since most slots start at zero.
    """
    for pair in slots:
        weights, copies = (_held_here(live.objects[node], transfer) for node in pair)
        for weight, slot in zip(weights, copies, strict=False):
            if weight.any():
                return bool(weight.shape == slot.shape and (weight == slot).all())
    return False


def _held_here(variable: Any, transfer: Transfer) -> list[Any]:
    if spread := transfer.spread(variable):
        return spread.read_regions(variable, list(spread.share(variable)))
    return transfer.read([variable])
