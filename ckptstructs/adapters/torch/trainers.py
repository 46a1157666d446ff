"""The handler of what trains torch's modules. This does not import torch."""

from collections.abc import Iterator
from typing import Any

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.torch import gradients, kinds
from ckptstructs.adapters.torch.handlers import TENSORS
from ckptstructs.adapters.torch.modules import MODULES, forest_of
from ckptstructs.adapters.torch.optimizers import ClassedState, OptimizerState
from ckptstructs.adapters.torch.settings import is_optimizer, is_scheduler
from ckptstructs.graph.nodes import MAX_DEPTH, LayerNode, Node, free_name
from ckptstructs.live.handlers import Content, Parts, handler_for
from ckptstructs.live.leaves import ArrayLeaf
from ckptstructs.live.states import ObjectState, State, Stateful, methods_of
from ckptstructs.live.structures import SCALAR_TYPES, Structure
from ckptstructs.live.walk import Walk

_CLASSES = ("optim.Optimizer", "amp.GradScaler", "Generator")


class _Trainers(Stateful):
    """Handles optimizers, schedulers, scalers and generators, which are state in a module too."""

    is_tracked = True

    def claims(self, value: Any) -> bool:
        is_stock = is_instance(value, "torch", *_CLASSES)
        return is_stock or is_scheduler(value) or is_optimizer(value)

    def content(self, value: Any, scan: Any) -> Content:
        return Content(is_plain=False)

    def state(self, value: Any) -> State:
        if is_optimizer(value):
            return OptimizerState(value)
        methods = methods_of(value)
        assert methods
        return ClassedState(value) if is_scheduler(value) else ObjectState(*methods)

    def complete(self, walk: Walk) -> None:
        for optimizer in _optimizers(walk).values() if walk.is_of_a_run else ():
            optimizer.steps = gradients.steps_of(optimizer.owner)

    def finish(self, walk: Walk) -> None:
        optimizers = _optimizers(walk)
        for node, state in optimizers.items():
            _add_what_it_trains(walk, node, state)
        if walk.is_of_a_run and optimizers:
            _give_the_untrained(walk, list(optimizers.values()))
        for node in walk.of(self):
            if is_scheduler(walk.objects[node]):
                _tie_to_its_optimizer(walk, node, optimizers)


def _optimizers(walk: Walk) -> dict[Node, OptimizerState]:
    states = ((node, walk.states[node]) for node in walk.of(TRAINERS))
    return {n: state for n, state in states if isinstance(state, OptimizerState)}


def _give_the_untrained(walk: Walk, optimizers: list[OptimizerState]) -> None:
    """Any optimizer may yet gain them. Until then, the first keeps their gradients."""
    trained = {id(tensor) for state in optimizers for tensor in state.trained}
    held: list[tuple[Any, Any]] = [
        (v, getattr(v, "_value", None)) for v in walk.variables()
    ]
    held = [(v, t) for v, t in held if TENSORS.claims(t) and id(t) not in trained]
    for state in optimizers:
        state.could_train = [tensor for _, tensor in held]
    # Keras's own optimizers leave a used gradient on each of its variables.
    optimizers[0].orphans = [
        t for v, t in held if type(v) is ArrayLeaf and not v.slot and t.is_leaf
    ]


def _tie_to_its_optimizer(
    walk: Walk, node: Node, optimizers: dict[Node, OptimizerState]
) -> None:
    """The rate is in the optimizer, and most schedulers only ever multiply it."""
    if (own := getattr(walk.objects[node], "optimizer", None)) is None:
        return
    # A wrapper shows the groups of the optimizer inside it.
    found = [
        n for n, s in optimizers.items() if s.owner.param_groups is own.param_groups
    ]
    walk.inseparable += [(node, other) for other in found]
    is_there_as_a_dict = not found and any(
        isinstance(value, dict) and "param_groups" in value
        for value in walk.objects.values()
    )
    if not (found or is_there_as_a_dict):
        walk.refuse(
            node,
            "the rate that it sets is in its optimizer, so put that in the root too",
        )


def _add_what_it_trains(walk: Walk, node: Node, state: OptimizerState) -> None:
    """Adds the bare tensors among a module's attributes, which nothing else lists."""

    # A parameter that is not dense has no node, and is among its module's extras.
    listed = {
        id(v) for tree in forest_of(walk).trees.values() for v in tree.state.values()
    }

    def strays() -> set[int]:
        return {id(t) for t in state.trained if not walk.node_of(t)} - listed

    owners = [n for n in walk.nodes if isinstance(n, LayerNode)] + walk.of(MODULES)
    for owner in owners if (wanted := strays()) else ():
        held = vars(own := walk.objects[owner])
        if isinstance(owner, LayerNode):
            own = held.get("_modules", {}).get("module", own)
        own = kinds.unwrapped(own) if MODULES.claims(own) else own
        for way in _ways(list((held | vars(own)).items()), wanted):
            holder = owner
            for name, value in way:
                holder = holder.children.get(name) or walk.attach(holder, name, value)
                walk.visit_new_nodes()
    if (count := len(strays())) and (above := node.parent):
        name = free_name(above.children, f"{node.name}_params")
        reason = f"{node.shown} trains {count} tensors that are not in the root"
        walk.refuse(walk.attach(above, name, object()), reason)
        walk.visit_new_nodes()


def _ways(
    named: Parts, wanted: set[int], outer: tuple[int, ...] = ()
) -> Iterator[Parts]:
    """For each wanted tensor, the names and the structures that lead to it."""
    for name, value in named:
        handler = handler_for(value)
        if id(value) in wanted:
            yield [(name, value)]
        elif (
            isinstance(handler, Structure)
            and not SCALAR_TYPES.issuperset(map(type, handler.values(value)))
            and id(value) not in outer
            and len(outer) < MAX_DEPTH
        ):
            for way in _ways(handler.parts(value), wanted, (*outer, id(value))):
                yield [(name, value), *way]


TRAINERS = _Trainers()
