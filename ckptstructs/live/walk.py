"""The one walk over live objects, which saving, loading and auditing share."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from ckptstructs.errors import CheckpointError, shortened
from ckptstructs.graph.nodes import (
    FoldedNode,
    LeafNode,
    Node,
    VariableNode,
    check_count,
)
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import freeze
from ckptstructs.live.handlers import Content, Handler, Parts, handler_for, registered
from ckptstructs.live.slots import Edits, Holder, Slot
from ckptstructs.live.states import State

FIT, USERS_STATE = "_fit", "state"
_DEEPEST_PLAIN = 50
_NOT_PLAIN = Content(is_plain=False)


@dataclasses.dataclass
class FitRoot:
    """A model, with what the callback keeps under its edge `FIT`. Its own paths stay."""

    model: Any
    states: Mapping[str, State]
    users_state: Any = None


class Scan:
    """Tells the `Content` of any value, and looks into each structure just once."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Content, Any]] = {}
        self._depth = 0

    def __call__(self, value: Any) -> Content:
        handler = handler_for(value)
        if not hasattr(handler, "members"):
            return handler.content(value, self)
        if found := self._found.get(id(value)):
            return found[0]
        if self._depth > _DEEPEST_PLAIN:
            return _NOT_PLAIN
        # That is what it counts as inside itself. The value is kept, so that its id is.
        self._found[id(value)] = _NOT_PLAIN, value
        self._depth += 1
        try:
            self._found[id(value)] = handler.content(value, self), value
        finally:
            self._depth -= 1
        return self._found[id(value)][0]


class Walk:
    """The graph of all state that is reachable from a root.

    Optimizers get their contents only from `finish`, so that a load can first build them.

    Attributes:
        nodes: Every node, nearest first.
        objects: The live object that each node stands for.
        states: The `State` of each `StateNode`.
        slots: Where the value of each `DataNode` is held.
        holders: For each structure whose members have nodes, what changes them.
        in_root: The node of each structure that its places in the root share, by its id.
        notes: What handlers keep for the length of the walk, by its class.
        inseparable: Pairs of states that are saved and loaded together, or not at all.
        edges_to: For a node that several edges lead to, all but the first of those.
    """

    def __init__(
        self,
        root: Any,
        *,
        is_loading: bool = False,
        is_joint: bool = False,
        is_of_a_run: bool = False,
    ) -> None:
        """`is_joint` is for a save that several processes make together.

        `is_of_a_run` is for a manager's step, from which a loop must go on exactly.
        """
        self.is_loading, self.is_joint = is_loading, is_joint
        self.is_of_a_run = is_of_a_run
        self.notes: dict[type, Any] = {}
        self.inseparable: list[tuple[Node, Node]] = []
        self.nodes: list[Node] = []
        self.objects: dict[Node, Any] = {}
        self.states: dict[Node, State] = {}
        self.slots: dict[Node, list[Slot]] = {}
        self.holders: dict[Node, Holder] = {}
        self.in_root: dict[int, Node] = {}
        self.edges_to: dict[Node, list[tuple[Node | None, str]]] = {}
        self.scan, self.edits = Scan(), Edits()
        self._refusals: dict[Node, str] = {}
        self._recast: Mapping[Role, Role] = {}
        self._by_id: dict[Hashable, Node] = {}
        self._handlers: dict[Node, Handler] = {}
        self._by_handler: dict[Handler, list[Node]] = defaultdict(list)
        self._unvisited: deque[Node] = deque()
        top = root.model if isinstance(root, FitRoot) else root
        self.root = self._node_for_root(top, None, "")
        self.visit_new_nodes()
        if isinstance(root, FitRoot):
            self._add_fit(root)
        for handler in registered():
            handler.complete(self)

    def _node_for_root(self, root: Any, parent: Node | None, name: str) -> Node:
        check_root(root)
        return self.node_for(root, parent, name, Slot())

    def _add_fit(self, root: FitRoot) -> None:
        holder = self.attach(self.root, FIT, object())
        # A load that does not ask for any of it passes it over.
        if not self.is_loading:
            holder.role = Role.FIT
        for name, state in root.states.items():
            self.attach(holder, name, state).role = Role.FIT
        if root.users_state is not None:
            holder.add(
                USERS_STATE, self._node_for_root(root.users_state, holder, USERS_STATE)
            )
        self.visit_new_nodes()

    def recast(self, roles: Mapping[Role, Role]) -> None:
        """Gives the nodes of these roles another, from now on."""
        self._recast = roles
        for node in self.nodes if roles else ():
            node.role = roles.get(node.role, node.role)

    def finish(self) -> "Walk":
        for handler in registered():
            handler.finish(self)
        self.recast(self._recast)
        freeze(self.nodes)
        return self

    # What a walk has found.

    def handler(self, node: Node) -> Handler:
        return self._handlers[node]

    def of(self, handler: Handler) -> list[Node]:
        """The nodes of that handler. The list grows as the walk goes on."""
        return self._by_handler[handler]

    def objects_of(self, handler: Handler) -> list[Any]:
        return [self.objects[node] for node in self._by_handler[handler]]

    def variables(self) -> list[Any]:
        return [self.objects[n] for n in self.nodes if isinstance(n, VariableNode)]

    def node_of(self, value: Any) -> Node | None:
        return self._by_id.get(id(value)) or self._by_id.get(
            handler_for(value).identity(value, None)
        )

    def locate_variables(self, path_of: Callable[[Node], str | None]) -> None:
        """Tells the states what path the node of each variable has in the file."""
        for state in self.states.values():
            state.locate(lambda v: path_of(node) if (node := self.node_of(v)) else None)

    def separated(self, taken: Collection[Node]) -> Iterator[tuple[Node, str]]:
        """Yields each of these nodes that must not be taken without another, with why."""
        for pair in self.inseparable:
            for one, other in (pair, pair[::-1]):
                if one in taken and other not in taken:
                    yield one, f"would disagree with {other.shown}, which is left out"

    def raise_refusals(
        self, nodes: Iterable[Node], verb: str, cause: Exception | None = None
    ) -> None:
        if not (
            self._refusals and (refused := [n for n in nodes if n in self._refusals])
        ):
            return
        reasons = [f"{node.shown}: {self._refusals[node]}" for node in refused]
        message = f"Cannot {verb} {shortened(reasons, separator='; ')}."
        if parts := [repr(node.path) for node in refused if node.depth]:
            listed = ", ".join(parts[:8] + ["..."] * (len(parts) > 8))
            message += f" To leave that out on purpose, pass skip=[{listed}]."
        raise CheckpointError(message) from cause

    # What the handlers add to it with.

    def refuse(self, node: Node, reason: str) -> None:
        """Notes why `node` cannot be saved. Unless it is skipped, the call raises."""
        self._refusals[node] = reason

    def attach(self, parent: Node, name: str, value: Any) -> Node:
        parent.add(name, child := self.node_for(value, parent, name))
        return child

    def attach_all(self, parent: Node, parts: Parts) -> None:
        self.make_room(len(parts))
        for name, value in parts:
            if name in parent.children:
                self.refuse(parent, f"two of its keys are both written {name!r}")
            parent.children[name] = self.node_for(value, parent, name)

    def make_room(self, count: int) -> None:
        check_count(len(self.nodes) + count)

    def node_for(
        self, value: Any, parent: Node | None, name: str, slot: Slot | None = None
    ) -> Node:
        """The node of `value`, which gets its path from `parent` if it is new."""
        handler = handler_for(value)
        identity = handler.identity(value, slot)
        node = self._by_id.get(identity) or handler.node(self, value, slot)
        if node in self._handlers:
            self.edges_to.setdefault(node, []).append((parent, name))
            return node
        if identity is not None:
            self._by_id[identity] = node
        node.attach(parent, name)
        if self._recast:
            node.role = self._recast.get(node.role, node.role)
        self.nodes.append(node)
        self.objects.setdefault(node, value)
        self._handlers[node] = handler
        self._by_handler[handler].append(node)
        if not isinstance(node, LeafNode):
            self._unvisited.append(node)
        return node

    def fold(self, slot: Slot, role: Role = Role.VALUE) -> FoldedNode:
        node = FoldedNode()
        node.role, node.has_arrays, self.slots[node] = role, role is Role.ARRAY, [slot]
        return node

    def replace_object(self, node: Node, value: Any) -> None:
        """Has a node stand for another object of the same identity."""
        self.objects[node], self._handlers[node] = value, handler_for(value)
        self._by_handler[self._handlers[node]].append(node)

    def release_replaced(self) -> None:
        """Lets go of the structures that a load has rebuilt, and so of their old arrays."""
        self.scan = Scan()
        for node, holder in self.holders.items():
            self.objects[node] = holder.value

    def visit_new_nodes(self) -> None:
        while self._unvisited:
            node = self._unvisited.popleft()
            self._handlers[node].visit(self, node, self.objects[node])


def check_root(root: Any) -> None:
    """Raises for a root that no load could fill, such as a number."""
    handler = handler_for(root)
    if not handler.can_be_root(root):
        raise TypeError(
            "The root must be a model, layer, container, module or other object with "
            f"state, or a dict of them, not a {type(root).__name__}."
        )
