"""Has torch's modules finish a load with their own `load_state_dict`.

It is given the tensors that have just been filled in place, so it copies none of them, and
its hooks see the loaded values. A *taker* is a module with code that sees the incoming keys,
and so may upgrade old ones, move values or resize a buffer. It is given copies, and also what
has no counterpart, as the file has it.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from ckptstructs.adapters.torch.handlers import TENSORS
from ckptstructs.adapters.torch.modules import (
    Extras,
    Tree,
    dense_tensors,
    depends_on_mode,
    forest_of,
    if_taken,
)
from ckptstructs.graph import forms, paths, torch_names
from ckptstructs.graph.nodes import (
    LeafNode,
    LeftOutNode,
    Node,
    StoredNode,
    VariableNode,
)
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import ancestors
from ckptstructs.live import descriptions
from ckptstructs.live.descriptions import NOTHING
from ckptstructs.live.handlers import DoesNotFitError, UnsavableError
from ckptstructs.live.leaves import Action, ArrayLeaf
from ckptstructs.live.states import Stored
from ckptstructs.live.walk import Walk
from ckptstructs.matching.plan import Plan

# A module's id, and a key below that module.
Key = tuple[int, str]


def _takes_other_keys(module: Any) -> bool:
    """Whether it has code that sees the incoming keys before torch does."""
    stock, cls = sys.modules["torch"].nn.Module, type(module)
    # The hooks of FSDP and activation checkpointing only get the module ready.
    hooks = (getattr(h, "hook", h) for h in module._load_state_dict_pre_hooks.values())
    return any(
        getattr(cls, name) is not getattr(stock, name)
        for name in ("_load_from_state_dict", "load_state_dict", "set_extra_state")
    ) or any(
        not getattr(hook, "__module__", "").startswith("torch.distributed.")
        for hook in hooks
    )


def _has_own_code(module: Any) -> bool:
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or _takes_other_keys(module)


def _is_resized(ours: Node, theirs: StoredNode, plan: Plan) -> bool:
    return ours in plan.mismatched and theirs.shape not in (
        None,
        getattr(ours, "shape", None),
    )


def _bare(prefix: str) -> str:
    return ".".join(
        name for name in prefix.split(".") if name not in torch_names.WRAPPERS
    )


def _copier(extras: dict[str, Any]) -> Callable[[], Any]:
    try:
        return partial(descriptions.copier(extras), extras)
    except UnsavableError:  # They are skipped, or come from a `state_dict`.
        return lambda: extras


class ModuleLoad:
    """One load into one outermost module. Making it may hand leaves of the plan over to it.

    Attributes:
        variables: The nodes of its variables.
        may_not_fit: Whether only `load_state_dict` can tell that the file fits.
    """

    def __init__(
        self, tree: Tree, live: Walk, plan: Plan, active: set[Node], allow_missing: bool
    ) -> None:
        self._tree, self._live, self._plan = tree, live, plan
        self._forest = forest_of(live)
        self._modules_and_skipped = {
            id(module): (module, node)
            for module in tree.modules()
            if (node := self._forest.nodes.get(id(module)))
        }
        self._modules = {
            key: both
            for key, both in self._modules_and_skipped.items()
            if both[1] in active
        }
        self.node = self._forest.nodes[id(tree.owners[""])]
        self.variables = {
            child
            for _, node in self._modules.values()
            for child in node.children.values()
            if isinstance(child, VariableNode)
        }
        extras = self._forest.extras
        self._extras = {
            owner: extras[owner] for owner in self._modules if owner in extras
        }
        self._ours: dict[Key, Node] = {}
        self._theirs: dict[Key, Node] = {}
        self._given: dict[Key, Any] = {}
        self._has_run = False
        self._was_on_meta = any(t.is_meta for t in tree.top.parameters())
        self._takers = tuple(
            prefix
            for prefix, module in tree.owners.items()
            if _takes_other_keys(module) or id(module) in self._extras
        )
        self._find_leftovers(allow_missing)
        self.may_not_fit = bool(self._ours or self._theirs) or any(
            set(plan.states[node][0].members) != set(live.states[node].live_value())
            for node in self._extras.values()
            if node in plan.states
        )

    def _find_leftovers(self, allow_missing: bool) -> None:
        plan, tree, takers = self._plan, self._tree, self._takers
        lacking, leftovers = {*plan.missing, *plan.beyond_format}, []
        for owner, (_, node) in self._modules.items() if takers else ():
            prefix, extras = tree.prefixes[owner][0], self._extras.get(owner)
            # In a `state_dict`, such a key has what the module's hooks make of its tensor.
            made = (
                self._live.states[extras].live_value()
                if extras in lacking and self._is_a_dict()
                else ()
            )
            for name, child in (
                node.children.items() if prefix.startswith(takers) else ()
            ):
                saved = (
                    plan.loads.get(child) if isinstance(child, VariableNode) else None
                )
                if saved and (name in made or _is_resized(child, saved[0], plan)):
                    self._ours[owner, name], self._theirs[owner, name] = child, saved[0]
                elif child in lacking and (child in self.variables or child is extras):
                    self._ours[owner, name] = child
            for partner in plan.match.partners.get(node, ()):
                for key, leaf in self._unpaired(partner, prefix):
                    inner, rest = tree.locate(key, self._modules)
                    if (tree.prefixes[id(inner)][0] + rest).startswith(takers):
                        self._theirs[id(inner), rest] = leaf
                        leftovers.append(
                            leaf
                        )  # A shared module's come under several keys.
        is_short = not set(plan.missing).isdisjoint(self._ours.values())
        if not self._theirs and (allow_missing or not is_short):
            self._ours = {}
        if self._ours or self._theirs:
            plan.hand_over(
                {
                    *self._ours.values(),
                    *self._leaves([*self._theirs.values(), *leftovers]),
                }
            )

    def _partner(self, node: Node) -> Node:
        return self._plan.match.partners.get(node, [Node()])[0]

    def _is_a_dict(self) -> bool:
        """Whether the file has a `state_dict` for the module, and not the module itself."""
        is_data = self._partner(self.node).form not in (None, forms.UNTYPED)
        return is_data or self._plan.match.scheme is not Scheme.OBJECTS

    def _unpaired(self, saved: Node, prefix: str) -> Iterator[tuple[str, Node]]:
        """The values that the file has under a module and no live node answers to, by key."""
        match, pending = self._plan.match, [(saved, prefix)]
        seen = {saved}
        for above, start in pending:
            for name, node in above.children.items():
                if (
                    node in match.partners
                    or node in match.skipped
                    or node in match.renamed
                ):
                    continue
                is_data = node.form is not None and node.form != forms.UNTYPED
                is_state = node.role is Role.OBJECT and name != torch_names.EXTRAS
                if (
                    isinstance(node, LeftOutNode)
                    or is_state
                    or node.form == forms.SKIPPED
                ):
                    continue
                if isinstance(node, LeafNode) or is_data:
                    yield start + name, node
                elif node not in seen:
                    seen.add(node)
                    pending.append((node, f"{start}{name}."))

    def _leaves(self, nodes: Iterable[Node]) -> list[Node]:
        return [leaf for node in nodes for leaf in self._plan.leaves_under(node)]

    def changes(self, held_back: Collection[Node]) -> bool:
        plan = self._plan
        loaded = (
            n for n in (*self.variables, *self._extras.values()) if n not in held_back
        )
        return self.node not in held_back and (
            self.may_not_fit or any(n in plan.loads or n in plan.states for n in loaded)
        )

    def objections(
        self, stored: Callable[[Node], Stored]
    ) -> Iterator[tuple[Node, str]]:
        """Reads the leftovers, and yields what does not fit."""
        for module, node in self._modules.values():
            was = self._partner(node).facts.get("training", module.training)
            is_loaded = any(
                child in self._plan.loads for child in node.children.values()
            )
            if was != module.training and is_loaded and depends_on_mode(module):
                mode = "train" if was else "eval"
                yield (
                    node,
                    (
                        f"was saved in {mode} mode, and its own train() may rewrite its weights. "
                        f"Call {mode}() on it first"
                    ),
                )
        yield from self._renamed_in_vain()
        try:
            for key, leaf in self._theirs.items():
                self._read(key, stored(leaf))
        except DoesNotFitError as error:
            yield self.node, str(error)

    def _renamed_in_vain(self) -> Iterator[tuple[Node, str]]:
        """A tensor that is not itself in the `state_dict` gets its values from the extras."""
        plan = self._plan
        if plan.match.renamed and any(n in plan.states for n in self._extras.values()):
            shown = set(map(id, self._tree.state.values()))
            renamed = plan.match.renamed - {self.node, *ancestors(self.node)}
            for node in self.variables:
                is_hidden = id(self._live.objects[node]._value) not in shown
                if is_hidden and not renamed.isdisjoint([node, *ancestors(node)]):
                    yield (
                        node,
                        "cannot be renamed, since its module's own code loads it",
                    )

    def _under_takers(self) -> Iterator[tuple[Key, Node, Any]]:
        for owner, (module, node) in self._modules_and_skipped.items():
            if self._tree.prefixes[owner][0].startswith(self._takers):
                for name, tensor in dense_tensors(module).items():
                    if TENSORS.has_values(tensor):
                        yield (owner, name), node.children[name], tensor

    def _read(self, key: Key, stored: Stored) -> None:
        owner, name = key
        extras = self._extras.get(owner)
        own = self._live.states[extras].live_value() if extras else {}
        if "" in stored and stored.node.role is not Role.VALUE:
            self._given[key] = TENSORS.from_numpy("torch", stored[""], None)
        elif stored.node.role is Role.OBJECT:
            above = name.removesuffix(stored.node.name)
            values = stored.decoder.of_node(stored.node, own)
            self._given |= {(owner, above + n): value for n, value in values.items()}
        elif (
            value := stored.decoder.of_node(stored.node, own.get(name, NOTHING))
        ) is not NOTHING:
            self._given[key] = value

    def snapshot(self) -> Action:
        """Returns what undoes `run`. It must come after the variables' own undoing."""
        extras = {
            o: _copier(self._live.states[n].live_value())
            for o, n in self._extras.items()
        }
        registries = [
            (registry, dict(registry))
            for module, _ in self._modules.values()
            for registry in (module._parameters, module._buffers)
            if isinstance(registry, dict)  # Those of TorchScript cannot change.
        ]
        left_over = (
            getattr(self._live.objects[n], "_value", None) for n in self._ours.values()
        )
        tensors = [
            (t, t.detach().clone())
            for t in left_over
            if t is not None and TENSORS.has_values(t)
        ]

        def undo() -> None:
            if not self._has_run:
                return
            for registry, before in registries:
                registry.update(before)
            for tensor, values in tensors:
                if tensor.shape == values.shape:
                    tensor.detach().copy_(values)
                else:
                    tensor.data = values
            given = {(o, n): v for o, copy in extras.items() for n, v in copy().items()}
            # This may be what failed, and the first error is the one to report.
            with contextlib.suppress(Exception):
                self._call(self._state(given, ()))

        return undo

    def run(self) -> None:
        """Raises DoesNotFitError, or adds to what the plan has missing or unused."""
        given, dropped = dict(self._given), set(self._ours)
        for owner, node in self._extras.items():
            state = self._live.states[node]
            assert isinstance(state, Extras)
            if state.loaded is not NOTHING or node in self._ours.values():
                dropped.update((owner, name) for name in state.live_value())
            if state.loaded is not NOTHING:
                given |= {(owner, name): value for name, value in state.loaded.items()}
        if given or dropped or any(map(_has_own_code, self._tree.top.modules())):
            self._run_with(given, dropped)
        for name, buffer in self._tree.top.named_buffers() if self._was_on_meta else ():
            if buffer.is_meta and not self._live.node_of(buffer):
                raise self._misfit(
                    f"has the buffer {name} on the meta device, and no checkpoint holds one "
                    "that is not persistent. Give it its values first"
                )

    def _run_with(self, given: dict[Key, Any], dropped: set[Key]) -> None:
        state = self._state(given, dropped)
        self._give_versions(state)
        # A taker's code cannot tell these from loaded ones, and may convert them too.
        unloaded = [
            TENSORS.snapshot(tensor)
            for key, node, tensor in self._under_takers()
            if node not in self._plan.loads and key not in self._ours
        ]
        for key, value in state.items():
            if (
                key.startswith(self._takers)
                and TENSORS.claims(value)
                and TENSORS.is_numbers(value)
                and TENSORS.has_values(value)
            ):
                state[key] = value.clone()
        self._has_run = True
        try:
            result = self._call(state)
        except Exception as error:
            if not self.may_not_fit or isinstance(error, MemoryError):
                raise
            self._take_back(dropped, given)
            reason = " ".join(str(error).split())
            raise self._misfit(
                f"is refused by its own load_state_dict ({reason})"
            ) from error
        finally:
            for put_back in unloaded:
                put_back()
        if self.may_not_fit:
            # An override may return nothing, and then no key counts as taken.
            missing = (
                self._keys(result.missing_keys) if result else dropped - given.keys()
            )
            unexpected = (
                self._keys(result.unexpected_keys) if result else given.keys() - dropped
            )
            self._note(missing & dropped, unexpected & given.keys())

    def _keys(self, keys: list[str]) -> set[Key]:
        found = (self._tree.locate(key, self._modules) for key in keys)
        return {(id(owner), rest) for owner, rest in found}

    def _take_back(self, missing: Collection[Key], unexpected: Collection[Key]) -> None:
        def among(
            keys: Collection[Key], side: dict[Key, Node], other: dict[Key, Node]
        ) -> list[Node]:
            owners = {owner for owner, _ in keys}
            return self._leaves(
                node
                for key, node in side.items()
                if key not in other
                and (key in keys or (node.role is Role.OBJECT and key[0] in owners))
            )

        ours, theirs = self._ours, self._theirs
        self._plan.take_back(
            among(missing, ours, theirs), among(unexpected, theirs, ours)
        )

    def _note(self, missing: set[Key], unexpected: set[Key]) -> None:
        plan = self._plan
        self._take_back(missing, unexpected)
        for owner, name in sorted(missing | unexpected):
            if (node := self._extras.get(owner)) and node in plan.states:
                if (owner, name) in missing:
                    plan.missing_within.append(f"{node.path}/{paths.escape(name)}")
                elif (owner, name) not in self._given:
                    raise self._misfit(
                        f"has no place for the file's {node.path}/{name}"
                    )

    def _misfit(self, reason: str) -> DoesNotFitError:
        self._plan.mismatched[self.node] = reason
        return DoesNotFitError(reason)

    def _state(self, given: dict[Key, Any], dropped: Collection[Key]) -> Any:
        """The module's own `state_dict`, with other values for some keys."""
        state, prefixes = self._tree.top.state_dict(), self._tree.prefixes
        for owner, name in dropped:
            for prefix in prefixes[owner]:
                state.pop(prefix + name, None)
        for (owner, name), value in given.items():
            state.update((prefix + name, value) for prefix in prefixes[owner])
        return state

    def _give_versions(self, state: Any) -> None:
        """A file that has no versions is taken for today's, wherever all its keys fit."""
        upgraded = {owner for owner, _ in (*self._ours, *self._theirs)}
        top = self._partner(self.node)
        listed = {_bare(k): v for k, v in (top.form or {}).get("metadata", {}).items()}
        for owner, (_, node) in (
            self._modules.items() if hasattr(state, "_metadata") else ()
        ):
            keys = self._tree.metadata_keys[owner]
            unknown: Any = {} if owner in upgraded else None
            saved = self._partner(node).facts.get(
                "metadata", listed.get(_bare(keys[0]), unknown)
            )
            for key in () if saved is None else keys:
                state._metadata[key] = dict(saved)

    def _call(self, state: Any) -> Any:
        load = self._tree.top.load_state_dict
        return load(state, **if_taken(load, strict=False))


def module_loads(live: Walk, plan: Plan, allow_missing: bool) -> list[ModuleLoad]:
    trees = forest_of(live).trees.values()
    active = set(plan.active if trees else ())
    return [ModuleLoad(tree, live, plan, active, allow_missing) for tree in trees]


def restore_requires_grad(
    live: Walk,
    plan: Plan,
    held_back: Collection[Node],
    on_undo: Callable[[Action], object],
) -> None:
    """Freezes and thaws torch's tensors as they were when a step was saved."""
    partners = [(ours, saved[0]) for ours, saved in plan.loads.items()]
    for ours, theirs in (*partners, *plan.bases.items()):
        was, leaf = theirs.facts.get("requires_grad"), live.objects[ours]
        if was is None or ours in held_back or type(leaf) is not ArrayLeaf or leaf.slot:
            continue
        if leaf.trainable != was and leaf.array.is_leaf:
            on_undo(partial(leaf.array.requires_grad_, leaf.trainable))
            leaf.array.requires_grad_(bool(was))
