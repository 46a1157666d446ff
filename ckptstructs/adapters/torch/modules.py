"""The handler of torch's modules. This does not import torch.

A module's dense parameters and buffers are variables, which a load fills in place. Whatever
else its `state_dict` has is its *extras*. `loading.py` hands both to `load_state_dict`.
"""

import inspect
import sys
from collections.abc import Hashable
from typing import Any

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.python.objects import add_own_state
from ckptstructs.adapters.torch import kinds
from ckptstructs.adapters.torch.handlers import TENSORS
from ckptstructs.graph import torch_names
from ckptstructs.graph.nodes import Node, free_name
from ckptstructs.live.descriptions import NOTHING
from ckptstructs.live.handlers import Handler, Parts, tracked_parts
from ckptstructs.live.leaves import Action, ArrayLeaf, Arrays
from ckptstructs.live.states import ObjectState
from ckptstructs.live.walk import Walk

_REGISTRIES = ("_modules", "_parameters", "_buffers")


def dense_tensors(module: Any) -> dict[str, Any]:
    """A module's own parameters and buffers that a load can fill in place."""
    # A buffer that is not persistent is left out on purpose, as torch does.
    left_out = module._non_persistent_buffers_set
    return {
        name: tensor
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if TENSORS.claims(tensor)
        and name not in left_out
        and TENSORS.is_numbers(tensor)
    }


def registered(module: Any) -> dict[str, Any]:
    """The modules and dense tensors that torch keeps apart from other attributes."""
    parameter = sys.modules["torch"].nn.Parameter
    # A Keras layer lets its user replace these dicts with others, which hold anything.
    held = (
        *module._modules.items(),
        *module._parameters.items(),
        *module._buffers.items(),
    )
    return {name: part for name, part in held if not TENSORS.claims(part)} | {
        name: tensor if type(tensor) is parameter else ArrayLeaf(tensor)
        for name, tensor in dense_tensors(module).items()
    }


def if_taken(method: Any, **options: Any) -> dict[str, Any]:
    """The options that a method takes, of those given. An override need not take torch's own."""
    taken = inspect.signature(method).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in taken.values())
    return {
        name: value for name, value in options.items() if takes_any or name in taken
    }


class Extras(ObjectState):
    """A module's extras, by their keys below it. A load only takes them in here."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(lambda: values, lambda _: None)
        self.loaded: Any = NOTHING

    def write(self, arrays: Arrays, session: Any) -> None:
        self.loaded = self._incoming

    def snapshot(self, session: Any) -> Action:
        return lambda: None


class Tree:
    """An outermost module, with all that it has registered.

    Attributes:
        owners: Each module that is no wrapper, by every prefix that stands for it.
        prefixes: By its id, the prefixes of its keys in `state_dict`.
        metadata_keys: By its id, its keys in that dict's `_metadata`.
    """

    def __init__(self, top: Any) -> None:
        self.top = top
        self.owners: dict[str, Any] = {}
        self.prefixes: dict[int, list[str]] = {}
        self.metadata_keys: dict[int, list[str]] = {}
        # This comes first: its hooks may change the parameters, as those of FSDP do.
        self.state = top.state_dict(**if_taken(top.state_dict, keep_vars=True))
        self._index(top, "", "", "")

    def _index(self, module: Any, real: str, keyed: str, bare: str) -> None:
        if edge := kinds.wrapping_edge(module):
            keyed += "" if edge == torch_names.CHECKPOINTED else f"{edge}."
            self._index(module._modules[edge], f"{real}{edge}.", keyed, bare)
            return
        self.owners |= dict.fromkeys((bare, real, keyed), module)
        self.prefixes.setdefault(id(module), []).append(keyed)
        self.metadata_keys.setdefault(id(module), []).append(real[:-1])
        for name, child in module._modules.items():
            if child is not None:
                self._index(child, *(f"{p}{name}." for p in (real, keyed, bare)))

    def modules(self) -> list[Any]:
        return list({id(module): module for module in self.owners.values()}.values())

    def locate(self, key: str, among: Any) -> tuple[Any, str]:
        """The innermost module that has this key and whose id is `among`, and the rest."""
        end = len(key)
        while (end := key.rfind(".", 0, end)) >= 0:
            if id(owner := self.owners.get(key[: end + 1])) in among:
                return owner, key[end + 1 :]
        return self.owners[""], key

    def extras(self, among: Any) -> dict[int, dict[str, Any]]:
        """The nodes of modules' extra state, by the id of the module."""
        dense = {id(module): dense_tensors(module) for module in self.modules()}
        views: set[Hashable] = set()
        found: dict[int, dict[str, Any]] = {}
        for key, value in self.state.items():
            owner, rest = self.locate(key, dense)
            if (own := dense[id(owner)].get(rest)) is value:
                continue
            views = views or {
                _view_of(t) for some in dense.values() for t in some.values()
            }
            # A hook may give a tensor a new key, or the key of another.
            view = _view_of(value)
            if view is None or not (
                view in views if own is None else view == _view_of(own)
            ):
                owner, rest = self.locate(key, among)
                found.setdefault(id(owner), {})[rest] = value
        return found


def _view_of(value: Any) -> Hashable:
    """A key that is equal for a tensor and what `detach` gives."""
    if not (
        TENSORS.claims(value)
        and TENSORS.is_numbers(value)
        and TENSORS.has_values(value)
    ):
        return None
    local = value._local_tensor if kinds.is_distributed(value) else value
    place = TENSORS.memory(local), local.storage_offset(), local.stride()
    return *place, local.shape, local.dtype


class Forest:
    """All the modules of one walk.

    Attributes:
        trees: Those that no other has registered, by their ids.
        nodes: The node of each module, by the same.
        extras: The node of its extras, by the same.
    """

    def __init__(self) -> None:
        self.trees: dict[int, Tree] = {}
        self.nodes: dict[int, Node] = {}
        self.extras: dict[int, Node] = {}
        self._known: set[int] = set()

    def enter(self, node: Node, module: Any) -> Any:
        """Call it before you look inside `module`. Returns that without its wrappers."""
        inner = kinds.unwrapped(module)
        self.nodes[id(inner)], node.is_torch_module = node, True
        if id(inner) not in self._known:
            tree = Tree(module)
            self._known.update(tree.prefixes)
            for owner in tree.prefixes:
                self.trees.pop(owner, None)
            self.trees[id(inner)] = tree
        return inner


def forest_of(walk: Walk) -> Forest:
    found: Forest = walk.notes.get(Forest) or walk.notes.setdefault(Forest, Forest())
    return found


def depends_on_mode(module: Any) -> bool:
    """Whether `train` and `eval` may rewrite its parameters, as when they fold an adapter in."""
    stock = sys.modules["torch"].nn.Module.train
    has_own = any(parameter is not None for parameter in module._parameters.values())
    return has_own and type(module).train is not stock


class _Modules(Handler):
    is_tracked = True

    def claims(self, value: Any) -> bool:
        return is_instance(value, "torch", "nn.Module")

    def identity(self, value: Any, slot: Any) -> Hashable:
        return id(kinds.unwrapped(value))

    def parts(self, value: Any) -> Parts:
        module = kinds.unwrapped(value)
        # torch does not look into a plain list or dict, but what is there still counts.
        return list(registered(module).items()) + [
            (name, part)
            for name, part in vars(module).items()
            if name not in _REGISTRIES and not _is_index(module, name, part)
        ]

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        module = forest_of(walk).enter(node, value)
        walk.attach_all(node, tracked_parts(module))
        add_own_state(walk, node, module)

    def finish(self, walk: Walk) -> None:
        forest = forest_of(walk)
        for tree in forest.trees.values():
            for owner, values in tree.extras(forest.nodes).items():
                if owner not in forest.extras:
                    node = forest.nodes[owner]
                    name = free_name(node.children, torch_names.EXTRAS)
                    forest.extras[owner] = walk.attach(node, name, Extras(values))
            for module in () if walk.is_loading else tree.modules():
                if own := forest.nodes.get(id(module)):
                    own.facts = _facts(tree, module)


def _facts(tree: Tree, module: Any) -> dict[str, Any]:
    facts = {"training": module.training} if depends_on_mode(module) else {}
    key = tree.metadata_keys[id(module)][0]
    if metadata := getattr(tree.state, "_metadata", {}).get(key):
        is_usual = metadata == {"version": module._version}
        facts["metadata"] = metadata if is_usual else kinds.as_json(metadata)
    return facts


def _is_index(module: Any, name: str, part: Any) -> bool:
    """Whether it is a private list of a module's parameters, as an RNN keeps.

    That would give them other paths than their own.
    """
    if not (name[:1] == "_" and type(part) is list and part):
        return False
    return set(map(id, module.parameters())).issuperset(map(id, part))


MODULES = _Modules()
