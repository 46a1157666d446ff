"""The object graph, which describes a live root and a checkpoint file alike.

Whoever makes a graph ends by freezing it. Matching, loading and saving only read it.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

from ckptstructs.errors import CheckpointError
from ckptstructs.graph import forms, paths
from ckptstructs.graph.dtypes import DType, Shape, Spec
from ckptstructs.graph.forms import Form
from ckptstructs.graph.labels import GraphPosition, Label
from ckptstructs.graph.roles import Role

MAX_DEPTH = 200
MAX_NODES = 1_000_000
# The suffix of the JSON that describes nested Python state, among the keys of its arrays.
DESCRIPTION = "-json"
# The suffix of the one tensor that the many small arrays of such state share.
PACKED = "-packed"
_SYMMETRIC = {"Add", "Average", "Maximum", "Minimum", "Multiply"}
_SYMMETRIC_OF_KERAS_2 = {
    f"TFOpLambda({name})"
    for name in ("_add_dispatch", "add", "add_n", "multiply", "maximum", "minimum")
}


class Node:
    """An object, with named edges to the objects and tensors that it holds.

    Attributes:
        path: The first path by which it is reached.
        form: For plain data, what it takes to make the like of it.
        facts: What an adapter has noted of the object for a later load, as JSON.
        is_torch_module: Whether other paths to its parts may have dots and wrappers.
    """

    name = path = ""
    depth = 0
    role = Role.WEIGHT
    form: Form | None = None
    facts: Mapping[str, Any] = {}
    is_torch_module = False
    # Weak, so that a graph is freed at once, and is no work for the cycle collector.
    _parent: weakref.ref[Node] | None = None

    def __init__(self, children: dict[str, Node] | None = None) -> None:
        self.children = children or {}

    @property
    def parent(self) -> Node | None:
        return self._parent() if self._parent else None

    @property
    def members(self) -> Mapping[str, Node]:
        """What a path may lead to from here: its children, or what a leaf has folded up."""
        return self.children

    @property
    def shown(self) -> str:
        return self.path if self.depth else "the root"

    @property
    def stack_edge(self) -> str | None:
        """`layer_with_weights-N` or the like, if its parent stacks this layer."""
        above = self.parent
        return above.edges.get(self) if isinstance(above, StackNode) else None

    def add(self, name: str, child: Node) -> None:
        self.children[name] = child

    def attach(self, parent: Node | None, name: str) -> None:
        """Makes that the node's own path."""
        self.name = name
        if parent is None:
            self._parent, self.depth, self.path = None, 0, ""
            return
        self._parent, self.depth = weakref.ref(parent), parent.depth + 1
        own = name if name.isidentifier() else paths.escape(name)
        self.path = f"{parent.path}/{own}" if parent.depth else own
        if self.depth > MAX_DEPTH:
            check_depth(self.depth, self.path)


class LeafNode(Node):
    """A node that holds values itself: one of those below."""


class DataNode(Node):
    """A live dict, list, record or plain value, outside any layer.

    Attributes:
        is_plain: Whether it holds only values and arrays, and so can take a file's whole.
        has_arrays: Whether there are arrays or weights in it, other than a log's scalars.
        resizes: Whether it takes the file's keys or length.
    """

    is_plain, has_arrays, resizes = True, False, False


class VariableNode(LeafNode):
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


class StateNode(LeafNode):
    """Live values whose number differs from run to run, as a table's do.

    Attributes:
        attribute: What TensorFlow's own checkpoints call these values.
    """

    def __init__(self, attribute: str) -> None:
        self.children = {}
        self.attribute = attribute


class FoldedNode(DataNode, LeafNode):
    """Live plain data that is saved as one piece, however much is in it.

    Its members get nodes only if a path leads into it.
    """

    unfold: Callable[[Node], Mapping[str, Node]] | None = None

    @functools.cached_property
    def members(self) -> Mapping[str, Node]:
        return self.unfold(self) if self.unfold else {}


class StoredNode(LeafNode):
    """Values in a file.

    Attributes:
        keys: The keys of its tensors, by suffix. A variable has the one suffix "".
        spec: The type and shape of the tensor with the suffix "", if there is one.
        full_name: The variable's name when it was saved, with its layers' names.
        describe: For nested state, what reads its description.
        specs: For nested state, the specs of the file's tensors, by key.
        by_class: For a kernel of Keras 1, what it is to a layer of some class and data format.
    """

    describe: Callable[[], Any] | None = None
    specs: Mapping[str, Spec] = {}
    by_class: Mapping[str, StoredNode] = {}

    def __init__(
        self, keys: dict[str, str], spec: Spec | None, full_name: str = ""
    ) -> None:
        self.children = {}
        self.keys, self.spec, self.full_name = keys, spec, full_name
        self.shape = spec.shape if spec else None

    @functools.cached_property
    def split(self) -> forms.Split | None:
        try:
            return forms.split(self.describe()) if self.describe else None
        except (LookupError, TypeError, ValueError):
            return None  # A load says what is wrong with the description.

    @functools.cached_property
    def members(self) -> Mapping[str, Node]:
        if not self.split:
            return self.children
        found = {name: self._member(part) for name, part in self.split.members.items()}
        for name, member in found.items():
            member.attach(self, name)
        return found

    def _member(self, description: Any) -> Node:
        if description in (forms.SETTING, forms.SKIPPED):
            absent = Node()
            absent.form = description
            return absent
        is_array = isinstance(description, dict) and "dtype" in description
        if key := is_array and self.keys.get(str(description.get("key"))):
            member = StoredNode({"": key}, self.specs[key])
            member.form = {"type": "array", "of": description.get("of")}
        else:
            member = StoredNode(self.keys, None)
            member.describe, member.specs = lambda: description, self.specs
        has_arrays = is_array or (self.role is Role.ARRAY and _is_nested(description))
        member.role = Role.ARRAY if has_arrays else Role.VALUE
        return member


def _is_nested(description: Any) -> bool:
    return isinstance(description, dict | list)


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


class Call(NamedTuple):
    """One use of a layer or an operation. A model lists each after those that feed it.

    Attributes:
        layer: None for an operation that is no layer.
        kind: The class of Keras that it is or extends, or "" for one of the user's own.
        detail: Its very class, with its activation or, for an input, its shape.
        sources: For each argument, the position of a call and which of its outputs.
        key: Its key, if it is in a dict of inputs.
        ends: An item for each model output that it gives: the dict key, or "".
        serial: Grows in the order in which the calls were made, if Keras tells that.
        settings: A digest of its plain config and arguments, to tell twins apart.
    """

    layer: LayerNode | None
    kind: str
    detail: str
    sources: tuple[tuple[int, int], ...] = ()
    key: str = ""
    ends: tuple[str, ...] = ()
    serial: int | None = None
    settings: str = ""

    @property
    def is_symmetric(self) -> bool:
        """Whether the order of its arguments is no part of the wiring."""
        return self.kind in _SYMMETRIC or self.detail in _SYMMETRIC_OF_KERAS_2


class StackNode(LayerNode):
    """A Sequential or Functional model, whose layers have no attributes to name them.

    Attributes:
        stack: The layers in order, each under its edge name on disk.
        attribute_names: Which of the children are attributes.
        wiring: Its calls. Only a file from format version 2 on has them.
        positions: Where each layer stands, for a Functional model and a file with no wiring.
    """

    is_model = True
    is_sequential = False
    stack: Mapping[str, LayerNode] = {}
    edges: Mapping[Node, str] = {}  # The other way round.
    attribute_names: Collection[str] = ()
    wiring: Sequence[Call] = ()
    positions: Mapping[LayerNode, GraphPosition] = {}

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
        listed: Its variables, in the order in which Keras's own files have them.
        options: Which of the settings that add slots it has.
    """

    role = Role.OPTIMIZER
    algorithm: str | None = None
    is_built = True
    slots: Mapping[tuple[str, Node], Node] = {}
    hyperparameters: Mapping[str, float] = {}
    listed: Sequence[Node] = ()
    options: Sequence[str] = ()
    # Two indexes, which `attach_slots` makes.
    slots_by_path: Mapping[str, Node] = {}
    variable_of: Mapping[Node, Node] = {}

    def attach_slots(self) -> None:
        above = f"{self.path}/" if self.parent else ""
        for (name, variable), slot in self.slots.items():
            slot.attach(self, name)
            slot.path = f"{above}{paths.escape(name)}/{variable.path}"
        self.slots_by_path = {slot.path: slot for slot in self.slots.values()}
        self.variable_of = {
            slot: variable for (_, variable), slot in self.slots.items()
        }


def form_of(node: Node) -> Form | None:
    """The form of a node, also of one that a file has folded."""
    return node.split.form if isinstance(node, StoredNode) and node.split else node.form


def free_name(taken: Collection[str], stem: str) -> str:
    name, count = stem, 0
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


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
