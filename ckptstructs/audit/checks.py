"""The checks of `audit`, each of which asks what Keras's own code would do."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ckptstructs.adapters.keras import layers
from ckptstructs.adapters.keras.classes import (
    generation_of,
)
from ckptstructs.adapters.keras.layer_nodes import CONTAINERS, LAYERS, METRICS, SEEDS
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.keras.stock_saving import Coverage, is_host, key_of
from ckptstructs.adapters.keras.variables import VARIABLES
from ckptstructs.adapters.python.structures import DICTS
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.audit import findings
from ckptstructs.audit.findings import Finding, Part
from ckptstructs.graph.nodes import (
    LeafNode,
    Node,
    OptimizerNode,
    StackNode,
    VariableNode,
)
from ckptstructs.graph.traversal import holds_weights, is_firm, reachable
from ckptstructs.live.handlers import Handler
from ckptstructs.live.states import Stateful
from ckptstructs.live.structures import Structure
from ckptstructs.live.walk import Walk

_LAYERS = (LAYERS, CONTAINERS)


def _holds_no_weights(handler: Handler) -> bool:
    return handler in (OPTIMIZERS, METRICS, SEEDS) or isinstance(handler, Stateful)


def findings_in(root: Any) -> list[Finding]:
    walk = Walk(root).finish()
    hosts = _hosts(walk, walk.root, set())
    return list({found: None for host in hosts for found in _Audit(walk, host).run()})


def _hosts(walk: Walk, node: Node, seen: set[Node]) -> Iterator[Node]:
    seen.add(node)
    if _holds_no_weights(walk.handler(node)):
        return
    if is_host(walk.objects[node]):
        yield node
        return
    for child in node.children.values():
        if child not in seen:
            yield from _hosts(walk, child, seen)


class _Audit:
    def __init__(self, walk: Walk, host: Node) -> None:
        self._objects, self._handler, self._host = walk.objects, walk.handler, host
        self._coverage = Coverage(walk.objects[host])

    def _part(self, node: Node) -> Part:
        return Part(node.path, self._objects[node], self._handler(node))

    def run(self) -> Iterator[Finding]:
        owners, seen = [self._host], {self._host}
        for owner in owners:
            value = self._objects[owner]
            # Keras answers for what its own classes hold, and we for our containers.
            is_users = not (
                self._handler(owner) is CONTAINERS or layers.is_stock(value)
            )
            added = owner.attribute_names if isinstance(owner, StackNode) else ()
            for attribute, part in owner.children.items():
                # `compile` puts the user's loss on Keras's own models too.
                is_checked = is_users or attribute in added or attribute == "loss"
                if isinstance(part, OptimizerNode):
                    yield from self._schedule(part)
                for chain in self._chains([part], seen):
                    if is_checked and (finding := self._loss(owner, attribute, chain)):
                        yield finding
                    elif self._handler(chain[-1]) in _LAYERS:
                        owners.append(chain[-1])
                if is_checked and generation_of(value) == 3:
                    yield from self._swappable_dicts(attribute, part)
            if is_users:
                yield from self._sibling_containers(owner)

    def _schedule(self, optimizer: Node) -> Iterator[Finding]:
        schedule = optimizer.children.get("learning_rate")
        if schedule and isinstance(self._handler(schedule), Structure):
            yield findings.unsaved_schedule(self._part(schedule))

    def _chains(self, chain: list[Node], seen: set[Node]) -> Iterator[list[Node]]:
        """Each way from an attribute, through no layer, to a layer or a tensor."""
        node = chain[-1]
        if node in seen or _holds_no_weights(self._handler(node)):
            return
        seen.add(node)
        if isinstance(node, LeafNode) or self._handler(node) in (*_LAYERS, MODULES):
            yield chain
            return
        for child in node.children.values():
            yield from self._chains([*chain, child], seen)

    def _loss(self, owner: Node, attribute: str, chain: list[Node]) -> Finding | None:
        end, coverage = self._part(chain[-1]), self._coverage
        ours, theirs = generation_of(self._objects[owner]), generation_of(end.value)
        if ours and theirs and ours != theirs:
            return findings.other_keras(attribute, self._part(owner), end)
        weights = [
            self._objects[node]
            for node in reachable(chain[-1], [owner], is_firm)
            if isinstance(node, VariableNode)
        ]
        if end.handler in _LAYERS and end.value.built and not weights:
            return None
        if end.handler is MODULES and not weights:
            return None
        is_listed = key_of(end.value) in coverage.listed or (
            bool(weights)
            and all(key_of(weight) in coverage.listed for weight in weights)
        )
        trains = end.handler in _LAYERS or any(weight.trainable for weight in weights)
        faults = []
        if trains and not is_listed:
            faults.append(findings.UNTRAINED if ours else findings.UNLISTED)
        if coverage.saved is not None and key_of(end.value) not in coverage.saved:
            faults.append(findings.UNSAVED)
        parts = list(map(self._part, chain))
        return findings.lost(attribute, parts, faults) if faults else None

    def _sibling_containers(self, owner: Node) -> Iterator[Finding]:
        containers = {
            name: self._part(child)
            for name, child in owner.children.items()
            if self._handler(child) is CONTAINERS
            and child.parent is owner
            and id(self._objects[child]) in self._coverage.by_position
            and child.children
        }
        classes = Counter(type(part.value) for part in containers.values())
        alike = [n for n, part in containers.items() if classes[type(part.value)] > 1]
        for name in alike:
            yield findings.swappable_container(containers[name], alike)

    def _swappable_dicts(self, attribute: str, top: Node) -> Iterator[Finding]:
        """Finds the dicts whose entries Keras's own files could swap.

        Keras 3 numbers a dict's values by class, and forgets the keys.
        """
        handler = self._handler
        found = [top] if isinstance(handler(top), Structure) else []
        for node in found:
            inner = dict.fromkeys(node.children.values())
            found += [
                c for c in inner if isinstance(handler(c), Structure) and c not in found
            ]
            classes = Counter(
                type(self._objects[child])
                if handler(child) in (LAYERS, OPTIMIZERS)
                else handler(child)
                for child in inner
                if self._may_get_weights(child)
            )
            if handler(node) is DICTS and max(classes.values(), default=0) > 1:
                chain = [top] if node is top else [top, node]
                yield findings.swappable_dict(attribute, list(map(self._part, chain)))

    def _may_get_weights(self, node: Node) -> bool:
        _, value, handler = self._part(node)
        if handler in (VARIABLES, OPTIMIZERS):
            return generation_of(value) == 3
        if handler in _LAYERS and not value.built:
            return True
        return (handler in _LAYERS or isinstance(handler, Structure)) and holds_weights(
            node
        )
