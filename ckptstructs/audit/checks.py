"""`audit`: the state in a model that Keras would fail to train, drop, or swap."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ckptstructs.audit import findings
from ckptstructs.audit.findings import Finding
from ckptstructs.frameworks.keras import layers
from ckptstructs.frameworks.keras.stock_saving import Coverage, is_host, key_of
from ckptstructs.frameworks.kinds import LAYERS, STRUCTURES, Kind, generation_of
from ckptstructs.frameworks.walk import Live, Walk
from ckptstructs.graph import nodes as graph

_NOT_WEIGHTS = (Kind.OPTIMIZER, Kind.METRIC, Kind.SEED_GENERATOR)


def audit(root: Any) -> list[Finding]:
    """Lists the state that Keras would not train, would not save, or could swap.

    It changes nothing, and suits a unit test: `assert not audit(model)`. Build the
    model first, so that all its state exists.

    Args:
        root: A model, layer, container or `tf.Module`, or a dict of them.
    """
    hosts = _hosts(Walk(root).root, set())
    return list({finding: None for host in hosts for finding in _Audit(host).run()})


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

    def run(self) -> Iterator[Finding]:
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
            return findings.other_keras(attribute, owner, end)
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
            faults.append(findings.UNTRAINED if ours else findings.UNLISTED)
        if coverage.saved is not None and key_of(end.value) not in coverage.saved:
            faults.append(findings.UNSAVED)
        return findings.lost(attribute, chain, faults) if faults else None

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
            yield findings.swappable_container(containers[name], alike)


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


def _swappable_dicts(attribute: str, part: Live) -> Iterator[Finding]:
    """Keras 3 numbers a dict's values by class, and forgets the keys."""
    found = [part] if part.kind in STRUCTURES else []
    for node in found:
        inner = dict.fromkeys(node.children.values())
        found += [c for c in inner if c.kind in STRUCTURES and c not in found]
        classes = Counter(
            type(child.value)
            if child.kind in (Kind.LAYER, Kind.OPTIMIZER)
            else child.kind
            for child in inner
            if _may_get_weights(child)
        )
        if node.kind is Kind.DICT and max(classes.values(), default=0) > 1:
            yield findings.swappable_dict(attribute, part, node)


def _may_get_weights(node: Live) -> bool:
    if node.kind in (Kind.VARIABLE, Kind.OPTIMIZER):
        return generation_of(node.value) == 3
    if node.kind in LAYERS and not node.value.built:
        return True
    return node.kind in (*LAYERS, *STRUCTURES) and graph.holds_required_state(node)
