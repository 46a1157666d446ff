"""Adds to a walk the torch optimizers that modules hold, and what any optimizer trains.

Neither torch nor Keras lists these. Importing this does not import torch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ckptstructs.adapters import accounting, anatomy, held
from ckptstructs.adapters.keras import layers
from ckptstructs.adapters.kinds import Kind, kind_of
from ckptstructs.adapters.python import states
from ckptstructs.adapters.torch.optimizers import OptimizerState
from ckptstructs.graph.nodes import MAX_DEPTH, Node

if TYPE_CHECKING:
    from ckptstructs.adapters.walk import Walk

_SEARCHED = (Kind.SEQUENCE, Kind.DICT, Kind.RECORD)
# A structure of just these is passed over at once: a replay buffer may have millions.
_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})


def add_what_modules_hold(walk: Walk) -> None:
    if not (optim := sys.modules.get("torch.optim")):
        return
    trainers = (optim.Optimizer, optim.lr_scheduler.LRScheduler)
    _add_attributes(walk, lambda value: isinstance(value, trainers))
    for node, state in list(walk.states.items()):
        if isinstance(state, OptimizerState):
            _add_what_it_trains(walk, node, state)


def _add_what_it_trains(walk: Walk, node: Node, state: OptimizerState) -> None:
    def strays() -> set[int]:
        return {id(tensor) for tensor in state.trained if not walk.node_of(tensor)}

    if wanted := strays():
        _add_attributes(walk, lambda v: id(v) in wanted and held.is_plain_array(v))
    if (count := len(strays())) and (above := node.parent):
        name = accounting.free_name(above.children, f"{node.name}_params")
        reason = f"{node.shown} trains {count} tensors that are not in the root"
        walk.report(walk.attach(above, name, object()), reason)


def _add_attributes(walk: Walk, is_wanted: Callable[[Any], bool]) -> None:
    """Adds those that are wanted, and what is wanted in the structures among them."""
    for node in walk.of_kind(Kind.TORCH_MODULE) + walk.of_kind(Kind.LAYER):
        owner = walk.objects[node]
        if node in walk.by_position:
            owner = owner.module
        elif walk.kind(node) is Kind.LAYER and _is_keras_own(owner):
            continue
        for way in _ways(vars(owner).items(), is_wanted):
            holder = node
            for name, value in way:
                holder = _add(walk, holder, name, value, is_wanted(value))
    walk.visit_new_nodes()


def _ways(
    named: Iterable[tuple[str, Any]],
    is_wanted: Callable[[Any], bool],
    outer: tuple[int, ...] = (),
) -> Iterator[anatomy.Parts]:
    """For each wanted value, the names and the structures that lead to it."""
    for name, value in named:
        if is_wanted(value):
            yield [(name, value)]
        elif (
            (kind := kind_of(value)) in _SEARCHED
            and not _PLAIN.issuperset(map(type, anatomy.members_of(value, kind)))
            and id(value) not in outer
            and len(outer) < MAX_DEPTH
        ):
            members = anatomy.items(value, kind)
            for way in _ways(members, is_wanted, (*outer, id(value))):
                yield [(name, value), *way]


def _is_keras_own(layer: Any) -> bool:
    traits = layers.traits(type(layer))
    return traits.is_stock and not traits.is_model


def _add(walk: Walk, node: Node, name: str, value: Any, is_state: bool) -> Node:
    if name not in node.children:
        if not is_state:
            walk.attach(node, name, value)
        elif held.is_plain_array(value):
            walk.attach(node, name, held.HeldArray(value, name))
        else:
            walk.attach(node, name, states.of_object(value) or value, key=value)
        node.excuse(name, with_warning=True)
    return node.children[name]
