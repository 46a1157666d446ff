"""Builds the optimizers that a file has state for, as late as a load can."""

from typing import Any

from ckptstructs.checkpoint.saved import Saved
from ckptstructs.checkpoint.verdict import Verdict
from ckptstructs.checkpoint.walk import Live
from ckptstructs.frameworks import optimizers, variables
from ckptstructs.frameworks.kinds import Kind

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
        trained = (
            owner.trainable_variables if owner else _trained_by(theirs, verdict, models)
        )
        if trained:
            builds.append((node.value, list(trained)))
    return builds


def _trained_by(theirs: Saved, verdict: Verdict, models: list[Any]) -> list[Any]:
    """The variables that have slots in the file, and any trainable ones that are new."""
    had_slots = {variable for _, variable in theirs.slots or {}}
    # Without slots, or with some that could not be tied, there is no telling.
    all_of_them = not had_slots or any(c.children for c in theirs.children.values())
    chosen = {}
    for node in verdict.match.live.of_kind(Kind.VARIABLE):
        saved = verdict.loads.get(node, ())
        if had_slots.intersection(saved) or (
            node.value.trainable and (all_of_them or not saved)
        ):
            chosen[variables.identity(node.value)] = node.value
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
