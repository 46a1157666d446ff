"""The object graph, which describes a live model and a checkpoint file alike."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence, Set
from typing import cast

from ckptstructs.errors import CheckpointError
from ckptstructs.graph import paths
from ckptstructs.graph.dtypes import DType, Shape, Spec
from ckptstructs.graph.labels import Label, Place
from ckptstructs.graph.wiring import Call

MAX_DEPTH = 200
MAX_NODES = 1_000_000
# The suffix of the JSON that describes nested Python state, among the keys of its arrays.
DESCRIPTION = "-json"
# That of the one tensor which its many small arrays share.
PACKED = "-packed"


class Node:
    """An object, with named edges to the objects and tensors that it holds."""

    parent: Node | None = None
    name = ""
    depth = 0
    _path: str | None = None
    # The edges whose state need not have a counterpart on the other side.
    optional: Set[str] = frozenset()
    # Those among them for which a load then warns.
    lenient: Set[str] = frozenset()
    # Further names that a path may use, since earlier releases did.
    aliases: Mapping[str, Node] = {}

    def __init__(self, children: dict[str, Node] | None = None) -> None:
        self.children = children or {}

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
        if not isinstance(self.parent, StackNode):
            return None
        return self.parent.edges.get(self)

    def add(self, name: str, child: Node) -> None:
        self.children[name] = child

    def excuse(self, *names: str, with_warning: bool = False) -> None:
        """Lets the state under these edges be on one side only."""
        self.optional = _grown(self.optional, names)
        if with_warning:
            self.lenient = _grown(self.lenient, names)

    def place(self, parent: Node | None, name: str, path: str | None = None) -> None:
        self.parent, self.name, self._path = parent, name, path
        self.depth = depth = 0 if parent is None else parent.depth + 1
        if depth > MAX_DEPTH:
            check_depth(depth, self.path)


def _grown(names: Set[str], more: Collection[str]) -> Set[str]:
    """Adds names to a set.

    In place if it can be, since a dict of a million keys excuses each in turn.
    """
    grown = names if isinstance(names, set) else set(names)
    grown.update(more)
    return grown


class TensorNode(Node):
    """A node that holds values itself: one of those below."""


class VariableNode(TensorNode):
    """A live variable.

    Attributes:
        shape: None if even its rank may change, and with None for each size that may.
        own_name: The name that it was made with, less any scope.
        is_frozen: Whether no optimizer would be given it now.
        is_per_batch: Whether its shape follows the batch size, as an RNN's states do.
    """

    is_frozen = False
    is_per_batch = False

    def __init__(
        self, dtype: DType, shape: tuple[int | None, ...] | None, own_name: str = ""
    ) -> None:
        self.children = {}
        self.dtype, self.shape, self.own_name = dtype, shape, own_name

    @property
    def size(self) -> int:
        """In bytes, or 0 if its shape may change."""
        known = self.shape is not None and None not in self.shape
        return math.prod(cast(Shape, self.shape)) * self.dtype.width if known else 0


class StateNode(TensorNode):
    """Live values whose number differs from run to run, as a table's do.

    Attributes:
        attribute: What TensorFlow's own checkpoints call these values.
    """

    def __init__(self, attribute: str) -> None:
        self.children = {}
        self.attribute = attribute


class StoredNode(TensorNode):
    """Values in a file.

    Attributes:
        keys: The keys of its tensors, by suffix. A variable has the one suffix "".
        spec: That of the tensor with the suffix "", if there is one.
        full_name: The variable's name when it was saved, with its layers' names.
    """

    def __init__(
        self, keys: dict[str, str], spec: Spec | None, full_name: str = ""
    ) -> None:
        self.children = {}
        self.keys, self.spec, self.full_name = keys, spec, full_name
        self.shape = spec.shape if spec else None


class LeftOutNode(StoredNode):
    """A frozen weight, of which the file holds just the checksum."""

    def __init__(self, spec: Spec, checksum: int) -> None:
        super().__init__({}, spec)
        self.checksum = checksum


class LayerNode(Node):
    """A Keras layer. In an object graph, only those of a stack are known to be layers.

    The attributes below are known only in loading a file that has no object graph. A
    list, a dict or a scope then counts as a layer too.

    Attributes:
        family: Its class, as `labels.family_of` gives it, or "".
        is_live: Whether it is on the model's side.
        stored_as: Its variables, by their names in Keras 3's files.
        set_by_hooks: Its other variables, if its own code loads it.
        is_keyed: Whether it is a dict, or in a file one of our containers.
        is_ordered: Whether the order of the layers that it holds says what they are.
        sublayers: The live layers that it holds, in the order in which Keras lists them.
    """

    family = ""
    stored_as: Mapping[str, Node] = {}
    set_by_hooks: Sequence[Node] = ()
    is_live = is_keyed = is_ordered = False
    sublayers: Sequence[LayerNode] = ()

    label = Label(None)
    is_built = True
    is_model = False
    # Whether it had weights, and the save that wrote this file skipped them.
    is_left_out = False


class StackNode(LayerNode):
    """A Sequential or Functional model, whose layers have no attributes to name them.

    Attributes:
        stack: The layers in order, each under its edge name on disk.
        attribute_names: Which of the children are attributes.
        wiring: Its calls. Only a file from format version 2 on has them.
        places: What format version 1 had in place of that, for a Functional model.
    """

    is_model = True
    is_sequential = False
    stack: Mapping[str, LayerNode] = {}
    edges: Mapping[Node, str] = {}  # The other way round.
    attribute_names: Collection[str] = ()
    wiring: Sequence[Call] = ()
    places: Mapping[LayerNode, Place] = {}

    def add(self, name: str, child: Node) -> None:
        """Whatever is added to its layers is an attribute."""
        super().add(name, child)
        if name not in self.attribute_names:
            self.attribute_names = [*self.attribute_names, name]

    def stack_layers(self, layers: Mapping[str, LayerNode]) -> None:
        """Makes each layer a child by its own name, where that is known and free."""
        self.stack, attributes, self.children = layers, self.children, {}
        self.edges = {layer: edge for edge, layer in reversed(list(layers.items()))}
        for edge, layer in layers.items():
            name = layer.label.name
            taken = (
                name in self.children or attributes.get(name or "", layer) is not layer
            )
            self.children[edge if taken or not name else name] = layer
        self.children.update(attributes)
        self.attribute_names = attributes.keys()


class OptimizerNode(Node):
    """An optimizer. Its children are its own variables, such as the step count.

    Attributes:
        slots: By slot name, and by the variable that each serves.
        algorithm: `Adam` or the like. An old file may not say.
        hyperparameters: The plain numbers that a legacy optimizer keeps in variables.
    """

    algorithm: str | None = None
    is_built = True
    slots: Mapping[tuple[str, Node], Node] = {}
    hyperparameters: Mapping[str, float] = {}
    # Two indexes, which `place_slots` makes.
    slots_by_path: Mapping[str, Node] = {}
    variable_of: Mapping[Node, Node] = {}

    def place_slots(self) -> None:
        above = f"{self.path}/" if self.parent else ""
        for (name, variable), slot in self.slots.items():
            slot.place(self, name, f"{above}{paths.escape(name)}/{variable.path}")
        self.slots_by_path = {slot.path: slot for slot in self.slots.values()}
        self.variable_of = {
            slot: variable for (_, variable), slot in self.slots.items()
        }


def check_depth(depth: int, path: str) -> None:
    if depth > MAX_DEPTH:
        raise CheckpointError(
            f"Objects are nested more than {MAX_DEPTH} deep, which is the limit, "
            f"under {paths.printable(path[:80])}..."
        )


def check_count(count: int) -> None:
    if count > MAX_NODES:
        raise CheckpointError(
            f"There are over {MAX_NODES:,} objects, which is the limit."
        )
