"""The one walk over live objects, which saving, loading and auditing share."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ckptstructs import errors
from ckptstructs.adapters import accounting, anatomy, held, variables
from ckptstructs.adapters.backend import State
from ckptstructs.adapters.held import HeldArray
from ckptstructs.adapters.keras import optimizer_nodes
from ckptstructs.adapters.keras.layer_nodes import (
    add_hooks,
    node_for,
    tie_up_layers,
    visit_layer,
)
from ckptstructs.adapters.kinds import Kind, is_config, kind_of
from ckptstructs.adapters.python import holders
from ckptstructs.adapters.python.root import add_plain_state, as_root
from ckptstructs.adapters.torch import modules, training
from ckptstructs.errors import CheckpointError, shortened
from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StateNode,
    VariableNode,
    check_count,
)

# What format version 1 did not look at.
_NEW_KINDS = (Kind.TORCH_MODULE, Kind.PARAMETER, Kind.ARRAY)
# These have no parts, but for optimizers, which are visited last.
_NOT_VISITED = (VariableNode, StateNode, OptimizerNode)
BESIDE, USERS_STATE = "_fit", "state"


@dataclasses.dataclass
class Beside:
    """A root, and further roots that go under its edge `BESIDE`. Its own paths stay."""

    root: Any
    parts: dict[str, Any]


def check_root(root: Any) -> None:
    if not (holders.is_structure(root) or anatomy.may_hold_state(as_root(root))):
        raise TypeError(
            "The root must be a model, layer, container, module or other object with "
            f"state, or a dict of them, not a {type(root).__name__}."
        )


class Walk:
    """The graph of all state that is reachable from a root.

    Attributes:
        nodes: Every node, nearest first.
        objects: The live object that each node stands for.
        states: The `State` of each `StateNode`.
        must_be_read: The states that a save fails for if they cannot be read. For the
            others it warns, since earlier releases saved without them.
        new_edges: For each node, the edges that format version 1 did not have.
        by_position: For each wrapped torch module, its edges in format version 1.
    """

    def __init__(
        self,
        root: Any,
        substitutes: dict[int, Any] | None = None,
        *,
        loading: bool = False,
        lists_in_parts: Collection[int] = (),
    ) -> None:
        """`substitutes` gives, by id, optimizers to look at in place of the real ones.

        `lists_in_parts` has the ids of lists that a file holds member by member.
        """
        self.is_loading, self.lists_in_parts = loading, lists_in_parts
        parts = {}
        if isinstance(root, Beside):
            root, parts = root.root, root.parts
        check_root(root)
        self.nodes: list[Node] = []
        self.objects: dict[Node, Any] = {}
        self.states: dict[Node, State] = {}
        self.must_be_read: set[Node] = set()
        self.new_edges: dict[Node, list[str]] = {}
        self.by_position: dict[Node, dict[str, Node]] = {}
        self._refusals: dict[Node, str] = {}
        self._warnings: dict[Node, str] = {}
        self._by_id: dict[int, Node] = {}
        self._alive: list[Any] = []  # So that no id in use is given to another object.
        self._by_kind: dict[Kind, list[Node]] = defaultdict(list)
        self._unvisited: deque[Node] = deque()
        self.root = self.reach(as_root(root, self), None, "")
        self.must_be_read.add(self.root)
        self.visit_new_nodes()
        add_plain_state(self, self.root)
        self.visit_new_nodes()
        if parts:
            self._add_beside(parts)
        accounting.add_what_is_left(self)
        training.add_what_modules_hold(self)
        tie_up_layers(self)
        optimizer_nodes.visit_all(self, substitutes or {})

    def _add_beside(self, parts: dict[str, Any]) -> None:
        holder = self.attach(self.root, BESIDE, object())
        # A load that does not ask for any of it passes it over without a word.
        self.root.excuse(BESIDE, with_warning=self.is_loading)
        for name, part in parts.items():
            node = self.attach(holder, name, as_root(part, self))
            holder.excuse(name, with_warning=name == USERS_STATE)
            self.visit_new_nodes()
            add_plain_state(self, node)
            self.visit_new_nodes()

    # What a walk has found.

    def kind(self, node: Node) -> Kind:
        return kind_of(self.objects[node])

    def of_kind(self, kind: Kind, start: int = 0) -> list[Node]:
        return self._by_kind[kind][start:]

    def objects_of(self, kind: Kind) -> list[Any]:
        return [self.objects[node] for node in self._by_kind[kind]]

    def node_of(self, value: Any) -> Node | None:
        found = self._by_id.get(id(value))
        return found or self._by_id.get(variables.storage_id(value, kind_of(value)))

    def models(self) -> list[Any]:
        return [
            self.objects[node]
            for node in self._by_kind[Kind.LAYER]
            if isinstance(node, LayerNode) and node.is_model
        ]

    def first_variable(self, nodes: Iterable[Node]) -> Any:
        """That of TensorFlow or Keras, which tells whether the values are in a graph."""
        return next(
            (self.objects[n] for n in nodes if self.kind(n) is Kind.VARIABLE), None
        )

    def locate_variables(self, path_of: Callable[[Node], str | None]) -> None:
        """Tells the states what path the node of each variable has in the file."""
        for state in self.states.values():
            state.locate(lambda v: path_of(node) if (node := self.node_of(v)) else None)

    def refuse_unsavable(self, nodes: Iterable[Node], verb: str) -> None:
        if self._refusals and (refused := [n for n in nodes if n in self._refusals]):
            raise CheckpointError(
                f"Cannot {verb} {_explained(refused, self._refusals)}"
            )

    def warn_of_unsavable(self, nodes: Iterable[Node], verb: str) -> None:
        if self._warnings and (missed := [n for n in nodes if n in self._warnings]):
            errors.warn(f"This does not {verb} {_explained(missed, self._warnings)}")

    # What the adapters add to it with.

    def report(self, node: Node, reason: str, *, is_error: bool = False) -> None:
        """Notes why `node` cannot be saved. Unless it is skipped, the user is told."""
        (self._refusals if is_error else self._warnings)[node] = reason

    def note_as_new(self, node: Node, *names: str) -> None:
        self.new_edges.setdefault(node, []).extend(names)

    def attach(self, parent: Node, name: str, value: Any, key: Any = None) -> Node:
        """Makes `value` a child. Values with the same `key` object share a node."""
        parent.add(name, child := self.reach(value, parent, name, key))
        return child

    def attach_all(self, parent: Node, parts: anatomy.Parts) -> None:
        check_count(len(self.nodes) + len(parts))
        for name, value in parts:
            if name in parent.children:
                self.report(
                    parent, f"two of its keys are both written {name!r}", is_error=True
                )
            parent.children[name] = self.reach(value, parent, name)
            kind = kind_of(value)
            if kind in _NEW_KINDS or (kind is Kind.RECORD and is_config(value)):
                self.note_as_new(parent, name)

    def reach(
        self, value: Any, parent: Node | None, name: str, key: Any = None
    ) -> Node:
        """The node of `value`, which is placed under `parent` if it is new."""
        kind = kind_of(value)
        number = id(key) if key is not None else variables.storage_id(value, kind)
        node = self._by_id.get(number)
        if node is None:
            if kind is Kind.PARAMETER and held.is_plain_array(value):
                value, kind = HeldArray(value, name), Kind.ARRAY
            node = self._by_id[number] = self._typed_node(value, kind)
            node.place(parent, name)
            self.objects[node] = value
            self.nodes.append(node)
            self._by_kind[kind].append(node)
            if type(node) not in _NOT_VISITED:
                self._unvisited.append(node)
            if key is not None:
                self._alive.append(key)
        return node

    def prefer(self, variable: Any) -> None:
        """Has the node of a torch parameter stand for the Keras variable that wraps it."""
        node = self.node_of(variable)
        if node and self.kind(node) is Kind.ARRAY:
            self._alive.append(self.objects[node])
            self.objects[node] = variable
            self._by_kind[Kind.VARIABLE].append(node)

    def _typed_node(self, value: Any, kind: Kind) -> Node:
        if kind is Kind.VARIABLE or kind is Kind.ARRAY:
            return VariableNode(*variables.describe(value))
        if kind is Kind.LAYER:
            return node_for(value)
        if kind is Kind.OPTIMIZER:
            return OptimizerNode()
        state = value if isinstance(value, State) else None
        if kind is Kind.TRACKABLE:
            from ckptstructs.adapters.tensorflow import states

            state = states.of_trackable(value)
        if state is None:
            return Node()
        node = StateNode(state.attribute)
        self.states[node] = state
        if state.is_essential or kind is Kind.TRACKABLE:
            self.must_be_read.add(node)
        return node

    def visit_new_nodes(self) -> None:
        while self._unvisited:
            node = self._unvisited.popleft()
            value = self.objects[node]
            if isinstance(node, LayerNode) and kind_of(value) is Kind.LAYER:
                visit_layer(self, node, value)
            else:
                self._visit_other(node, value)

    def _visit_other(self, node: Node, value: Any) -> None:
        kind, name = kind_of(value), type(value).__name__
        if kind is Kind.SET:
            reason = "a set has no order and no keys to save its members under"
            is_old = any(kind_of(member) not in _NEW_KINDS for member in value)
            self.report(node, reason, is_error=is_old)
        elif kind is Kind.PARAMETER:
            self.report(node, f"this {name} is not built, or is not a dense tensor")
        elif kind is Kind.TRACKABLE and anatomy.has_own_tensors(value):
            reason = f"the state of this {name} cannot be checked before it is restored"
            self.report(node, reason, is_error=True)
        else:
            self.attach_all(node, anatomy.parts(value))
        if kind is Kind.DICT and any(
            " at 0x" in n and n not in value for n in node.children
        ):
            self.report(
                node, "its keys would not be the same in another run", is_error=True
            )
        elif kind is Kind.METRIC:
            add_hooks(self, node, value)
        elif kind is Kind.TORCH_MODULE and not self._is_in_module(node):
            self.add_extra_state(node, value)

    def _is_in_module(self, node: Node) -> bool:
        """Whether a torch module is part of another.

        Then the `state_dict` of that one covers it.
        """
        above = node.parent
        return above is not None and (
            self.kind(above) is Kind.TORCH_MODULE or above in self.by_position
        )

    def add_extra_state(self, node: Node, module: Any) -> None:
        if state := modules.extra_state(module):
            self.attach(node, "own_variables", state)
            self.note_as_new(node, "own_variables")


def _explained(nodes: list[Node], reasons: dict[Node, str]) -> str:
    listed = shortened(
        [f"{node.shown}: {reasons[node]}" for node in nodes], separator="; "
    )
    skip = str([node.path for node in nodes[:8]])
    skip = skip.removesuffix("]") + ", ...]" if nodes[8:] else skip
    return f"{listed}. To leave that out on purpose, pass skip={skip}."
