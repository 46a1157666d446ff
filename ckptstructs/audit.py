"""`audit`: the state in a model that Keras would fail to train, drop, or swap."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ckptstructs.checkpoint import graph
from ckptstructs.checkpoint.walk import Live, Walk
from ckptstructs.frameworks import layers
from ckptstructs.frameworks.kinds import LAYERS, STRUCTURES, Kind, generation_of
from ckptstructs.frameworks.stock_saving import Coverage, is_host, key_of

_NOT_WEIGHTS = (Kind.OPTIMIZER, Kind.METRIC, Kind.SEED_GENERATOR)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One place where Keras would lose something.

    Attributes:
        path: Where it is, such as `blocks/0/heads`.
        problem: What would happen to it.
        remedy: What to change.
    """

    path: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.path}: {self.problem} {self.remedy}"


def audit(root: Any) -> list[Finding]:
    """Lists the state that Keras would not train, would not save, or could swap.

    It changes nothing, and suits a unit test: `assert not audit(model)`. Build the
    model first, so that all its state exists.

    Args:
        root: A model, layer, container or `tf.Module`, or a dict of them.
    """
    findings: dict[Finding, None] = {}
    for host in _hosts(Walk(root).root, set()):
        findings |= dict.fromkeys(_Audit(host).findings())
    return list(findings)


def _hosts(node: Live, seen: set[Live]) -> Iterator[Live]:
    seen.add(node)
    if is_host(node.value) and node.kind not in _NOT_WEIGHTS:
        yield node
    elif node.kind not in _NOT_WEIGHTS:
        for child in node.children.values():
            if child not in seen:
                yield from _hosts(child, seen)


class _Audit:
    def __init__(self, host: Live) -> None:
        self._host = host
        self._coverage = Coverage(host.value)

    def findings(self) -> Iterator[Finding]:
        owners, seen = [self._host], {self._host}
        for owner in owners:
            # Keras answers for what its own classes hold, and we for our containers.
            is_users = owner.kind is not Kind.CONTAINER and not layers.is_stock(
                owner.value
            )
            for attribute, part in owner.children.items():
                is_checked = is_users or attribute in owner.attribute_names
                for chain in _chains([part], seen):
                    finding = (
                        self._loss(owner, attribute, chain) if is_checked else None
                    )
                    if finding:
                        yield finding
                    elif chain[-1].kind in LAYERS:
                        owners.append(chain[-1])
                if is_checked and generation_of(owner.value) == 3:
                    yield from _swappable_dicts(attribute, part)
            if is_users:
                yield from self._sibling_containers(owner)

    def _loss(self, owner: Live, attribute: str, chain: list[Live]) -> Finding | None:
        """`chain` leads from the attribute, through no layer, to a layer or a tensor."""
        end, coverage = chain[-1], self._coverage
        ours, theirs = generation_of(owner.value), generation_of(end.value)
        if ours and theirs and ours != theirs:
            return Finding(
                end.path,
                f"This {type(end.value).__name__} is of Keras {theirs} and its owner of "
                f"Keras {ours}, so it is neither trained nor saved.",
                f"Make {_source(attribute)} with the same Keras as its owner. Containers "
                "follow tf.keras, which TF_USE_LEGACY_KERAS=1 turns to Keras 2.",
            )
        weights = [
            node
            for node in graph.reach(end, [owner], lambda *_: False)
            if isinstance(node, Live) and node.kind is Kind.VARIABLE
        ]
        if end.kind in LAYERS and end.value.built and not weights:
            return None
        is_listed = key_of(end.value) in coverage.listed or (
            bool(weights) and all(key_of(w.value) in coverage.listed for w in weights)
        )
        trains = end.kind in LAYERS or any(w.value.trainable for w in weights)
        faults = []
        if trains and not is_listed:
            faults.append(
                "it would not be trained"
                if ours
                else "trainable_variables leaves it out"
            )
        if coverage.saved is not None and key_of(end.value) not in coverage.saved:
            faults.append("the model's own save_weights would drop it")
        if not faults:
            return None
        culprit, cause, remedy = _diagnose(attribute, chain, is_listed, not ours)
        return Finding(culprit.path, f"{cause}, so {' and '.join(faults)}.", remedy)

    def _sibling_containers(self, owner: Live) -> Iterator[Finding]:
        containers = {
            name: child
            for name, child in owner.children.items()
            if child.kind is Kind.CONTAINER
            and child.parent is owner
            and id(child.value) in self._coverage.by_position
            and len(child.value)
        }
        classes = Counter(type(child.value) for child in containers.values())
        alike = [
            name for name, child in containers.items() if classes[type(child.value)] > 1
        ]
        for name in alike:
            yield Finding(
                containers[name].path,
                "The model's own save_weights stores this container by the order of the "
                "assignments, so reordering those would swap it with its like.",
                f"Keep {' and '.join(map(_source, alike))} in one ckptstructs.Mapping, or "
                "save with ckptstructs.save_weights.",
            )


def _chains(chain: list[Live], seen: set[Live]) -> Iterator[list[Live]]:
    node = chain[-1]
    if node in seen or node.kind in _NOT_WEIGHTS:
        return
    seen.add(node)
    if node.is_tensor or node.kind in LAYERS:
        yield chain
        return
    for child in node.children.values():
        yield from _chains([*chain, child], seen)


def _diagnose(
    attribute: str, chain: list[Live], is_listed: bool, in_module: bool
) -> tuple[Live, str, str]:
    """The node to blame, the cause and the remedy."""
    top, end, source = chain[0], chain[-1], _source(attribute)
    plain_cure = f"Make {source} a {_container_for(top)}"
    if any(node.kind in STRUCTURES for node in chain[1:]):
        plain_cure += ", and each list or dict inside it a List or Mapping too"
    foreign = next((n for n in chain if n.kind is Kind.TRACKABLE), None)
    if foreign is None and end.kind is Kind.VARIABLE and not generation_of(end.value):
        foreign = end
    if foreign is top and top.kind is Kind.VARIABLE:
        cure = f"Make {source} with self.add_weight(...), or hold it in a ckptstructs.List."
        return top, "Keras 3 does not see a raw tf.Variable", cure
    if foreign:
        name = (
            "raw tf.Variable"
            if foreign.is_tensor and not foreign.state
            else type(foreign.value).__name__
        )
        cure = f"Hold it in a container: {source} = ckptstructs.List([...])."
        return (
            foreign,
            f"Keras does not see this {name}",
            cure if foreign is top else plain_cure + ".",
        )
    if is_listed and attribute.startswith("_"):
        cause = f"Keras 3 takes the name {attribute} for its own"
        return top, cause, f"Rename {source}, or save with ckptstructs.save_weights."
    if in_module:
        cure = f"Hold it in a container: {source} = ckptstructs.List([...])."
        cause = "A tf.Module does not look inside Keras 3's layers and variables"
        return top, cause, cure if top is end else plain_cure + "."
    if top is end:
        cure = f"Hold it in a container: {source} = ckptstructs.List([...])."
        return top, "Keras has lost track of this", cure
    holder = chain[-2]
    kind = "dict" if isinstance(holder.value, dict) else type(holder.value).__name__
    kind = "list" if isinstance(holder.value, list) else kind
    return (
        holder,
        f"Keras does not follow what was put in this {kind}",
        plain_cure + ".",
    )


def _swappable_dicts(attribute: str, part: Live) -> Iterator[Finding]:
    """Keras 3 numbers a dict's values by class, and forgets the keys."""
    found = [part]
    for node in found:
        if node.kind not in STRUCTURES:
            continue
        found += [child for child in node.children.values() if child not in found]
        classes = Counter(
            child.kind if child.kind is not Kind.LAYER else type(child.value)
            for child in set(node.children.values())
            if _may_get_weights(child)
        )
        if node.kind is Kind.DICT and max(classes.values(), default=0) > 1:
            inside = "" if node is part else ", and the dicts inside it too"
            yield Finding(
                node.path,
                "The model's own save_weights stores this dict by position, so another "
                "key order would load weights into the wrong entries.",
                f"Make {_source(attribute)} a {_container_for(part)}{inside}.",
            )


def _may_get_weights(node: Live) -> bool:
    if node.kind is Kind.VARIABLE:
        return generation_of(node.value) == 3
    if node.kind in LAYERS and not node.value.built:
        return True
    return node.kind in (*LAYERS, *STRUCTURES) and graph.holds_required_state(node)


def _container_for(node: Live) -> str:
    is_keyed = node.kind in (Kind.DICT, Kind.RECORD)
    return "ckptstructs.Mapping" if is_keyed else "ckptstructs.List"


def _source(attribute: str) -> str:
    return (
        f"self.{attribute}"
        if attribute.isidentifier()
        else f"the attribute {attribute!r}"
    )
