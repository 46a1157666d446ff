"""The handlers of torch's tensors, modules and optimizers. This does not import torch."""

import importlib
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.python.objects import Unsavable
from ckptstructs.adapters.python.own_state import add_own_state
from ckptstructs.adapters.python.structures import SEQUENCES
from ckptstructs.adapters.torch.optimizers import OptimizerState
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.forms import Form
from ckptstructs.graph.nodes import MAX_DEPTH, LayerNode, Node, free_name
from ckptstructs.live.descriptions import Decoder
from ckptstructs.live.handlers import (
    OTHER_ARRAYS,
    WEIGHTS,
    Content,
    Handler,
    Parts,
    UnsavableError,
    handler_for,
    tracked_parts,
)
from ckptstructs.live.leaves import Action, ArrayHandler, ArrayLeaf, Backend
from ckptstructs.live.slots import Members
from ckptstructs.live.states import (
    ObjectState,
    State,
    Stateful,
    state_node,
)
from ckptstructs.live.structures import SCALAR_TYPES, Structure
from ckptstructs.live.walk import Walk

_REGISTRIES = ("_modules", "_parameters", "_buffers")


def _adapter() -> Any:
    return importlib.import_module("ckptstructs.adapters.torch.tensors")


def is_distributed_tensor(value: Any) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _is_trained(tensor: Any) -> bool:
    """Whether an optimizer may hold it, so that it must stay the very object that it is."""
    return bool(tensor.requires_grad and tensor.is_leaf)


class _Tensors(ArrayHandler):
    tags: tuple[str, ...] = ("torch",)

    def claims(self, value: Any) -> bool:
        return is_instance(value, "torch", "Tensor")

    def is_dense(self, array: Any) -> bool:
        torch = importlib.import_module("torch")
        is_usual = type(array) in (torch.Tensor, torch.nn.Parameter)
        return (
            (is_usual or is_distributed_tensor(array))
            and array.layout is torch.strided
            and not (array.is_meta or array.is_quantized or array.is_nested)
            and super().is_dense(array)
        )

    def is_sharded(self, array: Any) -> bool:
        places = enumerate(array.placements) if is_distributed_tensor(array) else ()
        return any(
            array.device_mesh.size(n) > 1 for n, p in places if not p.is_replicate()
        )

    def sort(self, array: Any) -> str:
        return "torch trained" if _is_trained(array) else "torch"

    def to_numpy(self, array: Any) -> tuple[str, Array]:
        if not self.is_dense(array) or is_distributed_tensor(array):
            raise UnsavableError(
                f"this {type(array).__name__} is no plain, dense tensor"
            )
        return self.sort(array), _adapter().to_numpy(array)

    def from_numpy(self, sort: str, values: Array, like: Any) -> Any:
        return _adapter().from_numpy(values, like, sort)

    def backend(self, leaf: ArrayLeaf) -> Backend:
        found: Backend = _adapter().backend_for(leaf)
        return found

    def memory(self, array: Any) -> Hashable:
        local = array._local_tensor if is_distributed_tensor(array) else array
        try:
            return local.device, local.untyped_storage().data_ptr() or id(array)
        except RuntimeError:  # A lazy or an XLA tensor has no memory to point at.
            return id(array)

    def can_fill(self, array: Any) -> bool:
        return is_distributed_tensor(array) or bool(_adapter().can_fill(array))

    def keep(self, array: Any) -> Action:
        return partial(self.fill, array, array.detach().to("cpu", copy=True))

    def fill(self, array: Any, values: Any) -> None:
        array.detach().copy_(values.detach())

    def _must_stay(self, tensor: Any) -> bool:
        return self.is_tracked or _is_trained(tensor)

    def content(self, value: Any, scan: Any) -> Content:
        if self._must_stay(value) or is_distributed_tensor(value):
            return Content(WEIGHTS if self.is_tracked else OTHER_ARRAYS, is_plain=False)
        if not self.is_dense(value):
            return Content(OTHER_ARRAYS, is_plain=False)
        return super().content(value, scan)

    def identity(self, value: Any, slot: Any) -> Hashable:
        return id(value) if slot is None or self._must_stay(value) else None

    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        if not self.is_dense(value):
            reason = (
                f"this {type(value).__name__} is not built, or is not a dense tensor"
            )
            return state_node(walk, Unsavable(reason))
        if slot and not self._must_stay(value):
            return super().node(walk, value, slot)
        node = ArrayLeaf(value).node(walk)
        node.form = {"type": "array", "of": self.sort(value)} if slot else None
        return node


class _Parameters(_Tensors):
    is_tracked = True
    tags = ()

    def claims(self, value: Any) -> bool:
        return any(cls.__name__ == "Parameter" for cls in type(value).__mro__) and (
            super().claims(value)
        )

    def sort(self, array: Any) -> str:
        return "torch parameter" if array.requires_grad else "torch frozen parameter"


class _Sizes(type(SEQUENCES)):  # type: ignore[misc]
    def __init__(self) -> None:
        self.tags = ("Size",)

    def claims(self, value: Any) -> bool:
        return is_instance(value, "torch", "Size")

    def form(self, value: Any) -> dict[str, Any]:
        return {"type": "Size"}

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        return importlib.import_module("torch").Size(size for _, size in items)


def registered(module: Any) -> dict[str, Any]:
    """The parameters, buffers and modules that torch keeps apart from other attributes."""
    attributes = vars(module)
    found = {**attributes["_modules"], **attributes["_parameters"]}
    for name, parameter in attributes["_parameters"].items():
        if is_distributed_tensor(parameter):  # Its class is not `Parameter`.
            found[name] = ArrayLeaf(parameter)
    for name, buffer in attributes["_buffers"].items():
        # One that is not persistent is left out on purpose, as torch does.
        is_persistent = name not in attributes["_non_persistent_buffers_set"]
        if is_persistent and buffer is not None and TENSORS.is_dense(buffer):
            found[name] = ArrayLeaf(buffer)
    return found


def is_module(attributes: dict[str, Any]) -> bool:
    return (
        "_non_persistent_buffers_set" in attributes and "_forward_hooks" in attributes
    )


class _Modules(Handler):
    is_tracked = True

    def claims(self, value: Any) -> bool:
        return is_instance(value, "torch", "nn.Module")

    def parts(self, value: Any) -> Parts:
        # torch does not look into a plain list or dict, but what is there still counts.
        return list(registered(value).items()) + [
            (name, part)
            for name, part in vars(value).items()
            if name not in _REGISTRIES and not _is_index(value, name, part)
        ]

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        walk.attach_all(node, tracked_parts(value))
        add_own_state(walk, node, value)
        above = node.parent
        # The `state_dict` of a module covers those that it has registered.
        owner: Any = walk.objects[above] if above else None
        owner = (
            getattr(owner, "module", owner) if isinstance(above, LayerNode) else owner
        )
        if not (handler_for(owner) is self and owner._modules.get(node.name) is value):
            add_extra_state(walk, node, value)


def _is_index(module: Any, name: str, part: Any) -> bool:
    """Whether it is a private list of a module's parameters, as DDP keeps.

    That would give them shorter paths than their own.
    """
    if not (name[:1] == "_" and type(part) is list and part):
        return False
    return set(map(id, module.parameters())).issuperset(map(id, part))


def add_extra_state(walk: Walk, node: Node, module: Any) -> None:
    """Adds what `state_dict` holds besides plain parameters and buffers, if anything."""

    def extras() -> dict[str, Any]:
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        return {
            name: value
            for name, value in module.state_dict(keep_vars=True).items()
            if not (id(value) in own and (TENSORS.is_dense(value) or _is_lazy(value)))
        }

    def put(state: dict[str, Any]) -> None:
        whole = module.state_dict()
        whole.update(state)
        module.load_state_dict(whole)

    if extras():
        name = free_name(node.children, "own_variables")
        walk.attach(node, name, ObjectState(extras, put))


def _is_lazy(tensor: Any) -> bool:
    return type(tensor).__name__.startswith("Uninitialized")


class _Trainers(Stateful):
    """Handles optimizers and schedulers, which are state in a module too."""

    is_tracked = True

    def claims(self, value: Any) -> bool:
        trainers = ("Optimizer", "lr_scheduler.LRScheduler")
        return is_instance(value, "torch.optim", *trainers) or _is_optimizer(value)

    def content(self, value: Any, scan: Any) -> Content:
        return Content(is_plain=False)

    def state(self, value: Any) -> State:
        if _is_optimizer(value):
            return OptimizerState(value, value.state_dict, value.load_state_dict)
        return ObjectState(value.state_dict, value.load_state_dict)

    def finish(self, walk: Walk) -> None:
        for node in list(walk.of(self)):
            if isinstance(state := walk.states[node], OptimizerState):
                _add_what_it_trains(walk, node, state)


def _is_optimizer(value: Any) -> bool:
    """Also true of the wrappers that other libraries put around one."""
    has_methods = all(
        hasattr(type(value), n) for n in ("state_dict", "load_state_dict")
    )
    return has_methods and isinstance(getattr(value, "param_groups", None), list)


def _add_what_it_trains(walk: Walk, node: Node, state: OptimizerState) -> None:
    """Adds the bare tensors among a module's attributes, which nothing else lists."""

    def strays() -> set[int]:
        return {id(tensor) for tensor in state.trained if not walk.node_of(tensor)}

    owners = [n for n in walk.nodes if isinstance(n, LayerNode)] + walk.of(MODULES)
    for owner in owners if (wanted := strays()) else ():
        held = vars(walk.objects[owner])
        wrapped = (
            held.get("_modules", {}).get("module") if type(owner) is LayerNode else None
        )
        for way in _ways(
            list((held | vars(wrapped or walk.objects[owner])).items()), wanted
        ):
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


TENSORS, PARAMETERS, MODULES, SIZES = _Tensors(), _Parameters(), _Modules(), _Sizes()
HANDLERS = (_Trainers(), TENSORS, PARAMETERS, MODULES)
