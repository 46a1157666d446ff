"""The object graph, which describes a live model and a checkpoint file alike."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from ckptstructs.errors import ArgumentError, CheckpointError
from ckptstructs.graph import paths

if TYPE_CHECKING:
    from ckptstructs.graph.labels import Label, Place

MAX_DEPTH = 200
MAX_NODES = 1_000_000


class Node:
    """An object or a tensor. Most nodes keep most of the defaults below."""

    parent: Node | None = None
    name = ""
    depth = 0
    _path: str | None = None

    # Whether the node holds values itself, as a variable or a table does.
    is_tensor = False
    # The edges whose state need not have a counterpart on the other side.
    optional: frozenset[str] = frozenset()

    # A Sequential or Functional model's layers, each under its edge name on disk.
    stack: dict[str, Node] | None = None
    attribute_names: Collection[str] = ()  # Which of its children are attributes.
    places: dict[Node, Place] | None = None  # Only a Functional model has them.
    label: Label | None = None

    # Only an optimizer has slots: by slot name and by the variable that they serve.
    slots: dict[tuple[str, Node], Node] | None = None
    algorithm: str | None = None
    is_built = True

    def __init__(self) -> None:
        self.children: dict[str, Node] = {}

    @property
    def path(self) -> str:
        """The first path by which the node is reached."""
        if self._path is None:
            above = self.parent
            name = paths.escape(self.name)
            self._path = f"{above.path}/{name}" if above and above.parent else name
        return self._path

    @property
    def shown(self) -> str:
        return self.path if self.parent else "the root"

    @property
    def stack_edge(self) -> str | None:
        """`layer_with_weights-N` or the like, if its parent stacks this layer."""
        stack = self.parent.stack if self.parent else None
        return next((e for e, layer in (stack or {}).items() if layer is self), None)

    def place(self, parent: Node | None, name: str, path: str | None = None) -> None:
        self.parent, self.name, self._path = parent, name, path
        self.depth = parent.depth + 1 if parent else 0
        if self.depth > MAX_DEPTH:
            raise CheckpointError(
                f"Objects are nested more than {MAX_DEPTH} deep, which is the limit, "
                f"under {self.path[:80]}..."
            )

    def place_slots(self) -> None:
        for (name, variable), slot in (self.slots or {}).items():
            above = f"{self.path}/" if self.parent else ""
            slot.place(self, name, f"{above}{paths.escape(name)}/{variable.path}")

    def stack_layers(self, layers: dict[str, Node]) -> None:
        """Makes each layer a child by its own name, where that is known and free."""
        self.stack, attributes, self.children = layers, self.children, {}
        for edge, layer in layers.items():
            name = layer.label.name if layer.label else None
            taken = (
                name in self.children or attributes.get(name or "", layer) is not layer
            )
            self.children[edge if taken or not name else name] = layer
        self.children.update(attributes)
        self.attribute_names = attributes.keys()


def dismantle(nodes: Iterable[Node]) -> None:
    """Breaks the cycles, which is quicker than having the collector find them."""
    for node in nodes:
        node.parent = None


def check_count(count: int) -> None:
    if count > MAX_NODES:
        raise CheckpointError(
            f"There are over {MAX_NODES:,} objects, which is the limit."
        )


def reach(
    root: Node,
    blocked: Collection[Node] = (),
    follow: Callable[[Node, str], bool] | None = None,
) -> list[Node]:
    """Each node that can be reached without entering a blocked one, nearest first.

    An optional edge is taken only if `follow` is None or says so. A slot is reached
    if both its optimizer and its variable are.
    """
    found = [] if root in blocked else [root]
    seen = {root, *blocked}
    for node in found:
        for name, child in node.children.items():
            if child not in seen and (
                follow is None or name not in node.optional or follow(node, name)
            ):
                seen.add(child)
                found.append(child)
    for optimizer in [node for node in found if node.slots]:
        found += [
            slot
            for (_, variable), slot in (optimizer.slots or {}).items()
            if variable in seen and variable not in blocked and slot not in blocked
        ]
    return found


def required_tensors(root: Node) -> list[Node]:
    return [node for node in reach(root, (), lambda *_: False) if node.is_tensor]


def holds_required_state(node: Node) -> bool:
    for name, child in node.children.items():
        if child.is_tensor and name not in node.optional:
            return True  # Nearly every layer, and far quicker than a search.
    return bool(required_tensors(node))


def find(root: Node, path: str, *, disk_names: bool = False) -> Node | None:
    """The node at `path`. `disk_names` also accepts `layer_with_weights-N`."""
    node = root
    for name in paths.split(path):
        child = node.children.get(name)
        if child is None and disk_names and node.stack:
            child = node.stack.get(name)
        if child is None and name:  # A stray slash is no key, unless it is one.
            return next(
                (s for s in (node.slots or {}).values() if s.path == path), None
            )
        node = child or node
    return node


def as_paths(argument: str | Iterable[str] | None, name: str) -> list[str]:
    listed = [argument] if isinstance(argument, str) else list(argument or ())
    for path in listed:
        if not isinstance(path, str):
            raise TypeError(f"{name} takes paths like 'heads/depth', not {path!r}.")
    return listed


def no_such_path(argument: str, path: str, where: str, *roots: Node) -> ArgumentError:
    close = difflib.get_close_matches(path, set(_all_paths(roots)), n=3)
    tops = sorted({paths.escape(name) for root in roots for name in root.children})
    advice = f"Did you mean {' or '.join(map(paths.quoted, close))}?"
    return ArgumentError(
        f"{argument} names {paths.quoted(path)}, which is not in {where}. "
        + (advice if close else f"Paths there start with: {', '.join(tops[:12])}.")
    )


def _all_paths(roots: Iterable[Node]) -> Iterator[str]:
    return (node.path for root in roots for node in reach(root)[1:5000])
