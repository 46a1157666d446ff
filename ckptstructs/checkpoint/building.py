"""Builds the optimizers that a file has state for, as late as a load can."""

from typing import Any, cast

from ckptstructs.formats.bundle.saved import Saved
from ckptstructs.frameworks import variables
from ckptstructs.frameworks.keras import optimizers
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.walk import Live
from ckptstructs.graph import nodes as graph
from ckptstructs.graph.nodes import Node
from ckptstructs.matching.verdict import Verdict

# Each optimizer, with the variables that it will train.
Builds = list[tuple[Any, list[Any]]]


def arguments_outside(
    nodes: list[Live], rename: dict[str, str], skip: list[str]
) -> tuple[dict[str, str], list[str]]:
    """Paths to slots mean nothing until the optimizers in `nodes` are built."""
    inside = tuple(f"{node.path}/" for node in nodes)
    return (
        {old: new for old, new in rename.items() if not new.startswith(inside)},
        [path for path in skip if not path.startswith(inside)],
    )


def plan(verdict: Verdict) -> Builds:
    """Each unbuilt optimizer that the file has state for, with what it will train."""
    match, builds = verdict.match, []
    models = [model for model in match.live.models() if model.built]
    for node in verdict.active:
        if node.kind is not Kind.OPTIMIZER or node.is_built:
            continue
        theirs = next((t for t in match.partners.get(node, ()) if t.is_built), None)
        if theirs is None:
            continue
        owner = next(
            (m for m in models if getattr(m, "optimizer", None) is node.value), None
        )
        if owner is None:
            trained = _trained_by(node.value, theirs, verdict, models)
        elif not (trained := owner.trainable_variables):
            # Frozen as a whole since it was compiled, as a GAN's discriminator is.
            slotted = _with_slots(theirs, verdict)
            trained = [v for v in owner.weights if variables.identity(v) in slotted]
        if trained:
            builds.append((node.value, list(trained)))
    return builds


def _with_slots(theirs: Saved, verdict: Verdict) -> set[Any]:
    """The identities of the variables that an optimizer, or one inside it, has slots for."""
    return {
        variables.identity(ours.value)
        for optimizer in graph.reach(theirs)
        for _, variable in optimizer.slots or {}
        for ours in verdict.match.partners.get(variable, ())
    }


def _tells_what_it_trained(theirs: Node) -> bool:
    """One without slots does not, and nor does one whose slots could not be tied."""
    inner = [node for node in graph.reach(theirs)[1:] if node.slots is not None]
    if inner:
        return all(map(_tells_what_it_trained, inner))
    lists = [child.children for child in theirs.children.values()]
    return bool(theirs.slots) and not any(n.isdigit() for names in lists for n in names)


def _trained_by(
    optimizer: Any, theirs: Saved, verdict: Verdict, models: list[Any]
) -> list[Any]:
    """The variables that have slots in the file, and any trainable ones that are new."""
    slotted, is_known = _with_slots(theirs, verdict), _tells_what_it_trained(theirs)
    # Moving averages overwrite their variables, so those must not be guessed at.
    takes_new = not optimizers.keeps_averages(optimizer)
    chosen = {}
    for node in verdict.match.live.of_kind(Kind.VARIABLE):
        identity, is_new = (
            variables.identity(node.value),
            node not in verdict.match.partners,
        )
        if identity in slotted or (
            node.value.trainable and (not is_known or (is_new and takes_new))
        ):
            chosen[identity] = node.value
    # In the models' own order, which `optimizer.apply(gradients)` relies on.
    listed = {variables.identity(v): v for m in models for v in m.trainable_variables}
    ordered = {identity: v for identity, v in listed.items() if identity in chosen}
    return [*ordered.values(), *(v for key, v in chosen.items() if key not in ordered)]


def built_copies(builds: Builds) -> dict[int, Any]:
    """A failed load must leave an optimizer unbuilt, so its slots are tried on a copy."""
    copies = {}
    for optimizer, trained in builds:
        copies[id(optimizer)] = optimizers.trial_copy(optimizer)
        optimizers.build(copies[id(optimizer)], trained)
    return copies


def build(builds: Builds, session: Any) -> None:
    for optimizer, trained in builds:
        optimizers.build(optimizer, trained)
        if session:
            new = map(variables.storage, optimizers.all_variables(optimizer))
            session.run([variable.initializer for variable in new])


def start_missing_averages(builds: Builds, verdict: Verdict) -> None:
    """Keras starts an average at step 0 only. Left at zero, it would shrink its weight."""
    built = {id(optimizer) for optimizer, _ in builds}
    for node in verdict.match.live.of_kind(Kind.OPTIMIZER):
        slots = node.slots or {} if id(node.value) in built else {}
        for (name, variable), slot in cast(dict[Any, Live], slots).items():
            if name == optimizers.AVERAGES and slot not in verdict.loads:
                slot.value.assign(variable.value.numpy())
