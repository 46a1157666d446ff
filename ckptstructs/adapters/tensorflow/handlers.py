"""The handlers of TensorFlow's tensors and trackables. This does not import TensorFlow."""

import collections
import importlib
from typing import Any

from ckptstructs.adapters.imported import is_tensorflows
from ckptstructs.adapters.keras.classes import generation_of
from ckptstructs.adapters.python.objects import add_own_state
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import Node
from ckptstructs.live.handlers import UNTRACKED_TYPES, Handler, Parts, handler_for
from ckptstructs.live.leaves import ArrayHandler
from ckptstructs.live.states import state_node
from ckptstructs.live.structures import Structure
from ckptstructs.live.walk import Walk

# Where a `Checkpointable` lists the attributes that were given as `NoDependency`.
EXEMPT = "_ckptstructs_exempt"


def _adapter(name: str) -> Any:
    return importlib.import_module(f"ckptstructs.adapters.tensorflow.{name}")


class _Tensors(ArrayHandler):
    tags = ("tensorflow",)

    def claims(self, value: Any) -> bool:
        return is_tensorflows(value, "Tensor")

    def is_dense(self, array: Any) -> bool:
        return False  # It has no backend: it is saved and replaced as a plain value is.

    def to_numpy(self, array: Any) -> tuple[str, Array]:
        return "tensorflow", _adapter("arrays").as_array(array)

    def from_numpy(self, sort: str, values: Array, like: Any) -> Any:
        return _adapter("arrays").as_constant(values)


class _Trackables(Handler):
    """Handles a `tf.Module`, a table, an iterator, or whatever else TensorFlow tracks."""

    is_tracked = True

    def claims(self, value: Any) -> bool:
        return is_tensorflows(value, "__internal__.tracking.Trackable") and not (
            is_tensorflows(value, "types.experimental.Callable")
            or isinstance(value, tuple)
        )

    def parts(self, value: Any) -> Parts:
        return tracked(value)

    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        state = _adapter("states").of_trackable(value)
        return state_node(walk, state) if state else Node()

    def visit(self, walk: Walk, node: Node, value: Any) -> None:
        if has_own_tensors(value):
            name = type(value).__name__
            walk.refuse(
                node,
                f"the state of this {name} cannot be checked before it is restored",
            )
        else:
            super().visit(walk, node, value)
            add_own_state(walk, node, value)


def has_own_tensors(trackable: Any) -> bool:
    """Whether a trackable has state besides its parts, as a table does."""
    return bool(_adapter("trackables").has_own_tensors(trackable))


def tracked(trackable: Any, *, is_optimizer: bool = False) -> Parts:
    """TensorFlow's own edges, plus the attributes that it does not know how to track."""
    trackables, attributes = _adapter("trackables"), vars(trackable)
    # A Keras 2 optimizer would cache its answer, and leave out slots made later.
    edges = trackables.dependencies(trackable, plain=is_optimizer)
    # Keras 2 also adds an edge under each weight's own name, which may be None.
    named = {name: edges[name] for name in edges if name in attributes}
    named |= {name: part for name, part in edges.items() if isinstance(name, str)}
    exempt = attributes.get(EXEMPT, ())
    is_of_keras = generation_of(trackable) is not None
    for name, value in attributes.items():
        if (
            type(value) in UNTRACKED_TYPES
            or name in exempt
            or name.startswith("_self_")
        ):
            continue
        is_private = is_of_keras and name[0] == "_"
        if not (is_private or isinstance(value, trackables.Trackable)) and (
            _is_beyond_tensorflow(value)
        ):
            named[name] = value
    return list(named.items())


def _is_beyond_tensorflow(value: Any) -> bool:
    """What TensorFlow can track, but has not, was exempted on purpose."""
    if type(value) in (list, tuple, dict, collections.OrderedDict):
        return False
    handler = handler_for(value)
    return (
        generation_of(value) == 3
        or isinstance(handler, Structure)
        or handler is MODULES
    )


TRACKABLES = _Trackables()
HANDLERS = (_Tensors(), TRACKABLES)
