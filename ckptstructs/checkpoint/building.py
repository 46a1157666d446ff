"""What a load builds: models, optimizers, and the first values of slots that it lacks."""

from collections.abc import Collection, Iterator
from typing import Any

from ckptstructs.adapters.keras import build_configs, optimizers, variables
from ckptstructs.adapters.keras.layer_nodes import LAYERS, models_in
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.graph import keras_names
from ckptstructs.graph.nodes import Node, OptimizerNode
from ckptstructs.graph.traversal import ancestors, reachable
from ckptstructs.live.leaves import Action
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching.match import Match
from ckptstructs.matching.plan import Plan


def _optimizers_among(nodes: list[Node]) -> list[OptimizerNode]:
    return [node for node in nodes if isinstance(node, OptimizerNode)]


def build_model(live: Walk, match: Match, tried: dict[int, Iterator[None]]) -> bool:
    """Makes one attempt to build what the file has weights for. False if none is left.

    `tried` keeps the attempts that remain for each layer, by its id.
    """
    for unbuilt in Plan(match).unbuilt:
        for node in reversed([unbuilt, *ancestors(unbuilt)]):
            layer, partners = live.objects[node], match.partners.get(node, [Node()])
            if (config := partners[0].facts.get("build")) and live.handler(
                node
            ) is LAYERS:
                left = tried.setdefault(
                    id(layer), build_configs.attempts(layer, config)
                )
                for _ in left:
                    return True
    return False


def needed(
    live: Walk, match: Match, unbuilt: list[Node]
) -> Iterator[tuple[Any, list[Any]]]:
    """Each of these optimizers that the file has state for, with what it will train."""
    models = [model for model in models_in(live) if model.built]
    active = set(reachable(live.root, match.skipped))
    for node in filter(active.__contains__, unbuilt):
        partners = match.partners.get(node, [])
        theirs = next((t for t in partners if getattr(t, "is_built", True)), None)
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
            yield optimizer, trained


def _with_slots(theirs: Node, live: Walk, match: Match) -> set[Any]:
    """The identities of the variables that an optimizer, or one inside it, has slots for."""
    return {
        variables.identity(live.objects[ours])
        for optimizer in _optimizers_among(reachable(theirs))
        for _, variable in optimizer.slots
        for ours in match.partners.get(variable, ())
    }


def _tells_what_it_trained(theirs: Node) -> bool:
    """Whether a saved optimizer shows which variables it trained.

    One without slots does not, and nor does one whose slots could not be tied.
    """
    if inner := _optimizers_among(reachable(theirs)[1:]):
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
    for node in live.of(variables.VARIABLES):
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


def slot_starter(
    optimizers_built: list[Any],
    live: Walk,
    plan: Plan,
    transfer: Transfer,
    blank: Collection[Node],
) -> Action:
    """Returns what starts each slot that copies its weight, if the file lacks the slot.

    Call this before the load, while such slots still equal their weights, and the result
    after it. Left as they are, they would pull the weights back to their old values.
    """
    built = set(map(id, optimizers_built))
    pairs: list[tuple[Any, Any]] = []
    eager = [] if transfer.session else live.of(OPTIMIZERS)
    for node in _optimizers_among(eager):
        by_name: dict[str, list[tuple[Node, Node]]] = {}
        for (name, variable), slot in node.slots.items():
            by_name.setdefault(name, []).append((variable, slot))
        for name, slots in by_name.items():
            # Keras starts an average at step 0 only. Left at zero, it would shrink its weight.
            is_average = (
                name == keras_names.AVERAGES and id(live.objects[node]) in built
            )
            stale = [
                (live.objects[variable], live.objects[slot])
                for variable, slot in slots
                if slot not in plan.loads and (is_average or variable in plan.loads)
            ]
            # To copy a weight reads it, and so one that is still blank has no copy.
            known = [both for both in slots if not any(n in blank for n in both)]
            if stale and (is_average or _are_copies(known, live, transfer)):
                pairs += stale
    return lambda: [
        slot.assign(v * 1 if transfer.sharded(v) else v.numpy()) for v, slot in pairs
    ]


def _are_copies(slots: list[tuple[Node, Node]], live: Walk, transfer: Transfer) -> bool:
    """Whether these slots start as copies of their weights.

    A weight that is all zeros does not tell, since most slots start at zero.
    """
    for pair in slots:
        weights, copies = (transfer.local_shards(live.objects[node]) for node in pair)
        for weight, slot in zip(weights, copies, strict=False):
            if weight.any():
                return bool(weight.shape == slot.shape and (weight == slot).all())
    return False
