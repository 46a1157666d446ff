"""A Keras model as one side of a port: its weights by layer, and running it under watch."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, cast

import numpy as np

from ckptstructs.adapters import nests
from ckptstructs.adapters.keras import active, layers, steady_paths
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.graph.dtypes import Array, Shape
from ckptstructs.graph.nodes import Node
from ckptstructs.graph.traversal import ancestors, reachable
from ckptstructs.live.walk import Walk

# These call the layers inside them in a traced loop, or change their weights first.
_WHOLE = {"RNN", "TimeDistributed", "SpectralNormalization"}
_ACTIVATED_LAST = {"Dense", "EinsumDense", "Conv", "BaseConv", "BaseConvTranspose"}
_ACTIVATED_LAST |= {"BaseDepthwiseConv", "BaseSeparableConv"}


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """One variable of the Keras model.

    `path` is its path in a layout, and `shown` the one that errors and `skip` use.
    """

    path: str
    shown: str
    name: str
    shape: Shape
    variable: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """A layer, with the weights that are paired as it is called.

    Attributes:
        is_leaf: Whether its output follows from its input and these weights alone.
    """

    layer: Any
    shown: str
    weights: list[Weight]
    is_leaf: bool

    @property
    def kinds(self) -> tuple[str, ...]:
        return layers.keras_classes(type(self.layer))

    @property
    def is_built_in(self) -> bool:
        return layers.is_built_in(self.layer)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def on_host(nested: Any) -> list[tuple[str, Array]]:
    """Each tensor in a nest, as an array with its key. Narrow floats become float32."""
    convert = (
        active.module().ops.convert_to_numpy if active.generation() == 3 else np.asarray
    )
    found = [
        (key, t if isinstance(t, np.ndarray) else np.asarray(convert(t)))
        for key, t in nests.leaves(nested, _is_tensor)
    ]
    return [
        (k, a if a.dtype.kind in "biuOSU" or a.itemsize > 2 else a.astype("f4"))
        for k, a in found
    ]


@dataclasses.dataclass
class Call:
    """One call of a unit's layer, which can be tried with any weights."""

    unit: Unit
    run: Callable[[], Any]
    arguments: Any

    def first_input(self) -> Array:
        found = on_host(nests.leaves(self.arguments, _is_tensor)[:1])
        return (
            found[0][1] if found and found[0][1].dtype.kind in "biuf" else np.zeros(0)
        )

    def output(self, *, is_activated: bool = False) -> Array:
        """Runs the call for its first output, by default before the activation, as in torch."""
        layer = getattr(self.unit.layer, "layer", self.unit.layer)
        with contextlib.ExitStack() as undo:
            if not (
                is_activated
                or _ACTIVATED_LAST.isdisjoint(layers.keras_classes(type(layer)))
            ):
                undo.callback(vars(layer).__setitem__, "activation", layer.activation)
                vars(layer)["activation"] = None
            return on_host(nests.leaves(self.run(), _is_tensor)[:1])[0][1]


class KerasTwin:
    """The model, and the inputs to run it on.

    Attributes:
        nodes: Its weights, by their paths in a layout.
        weights: All of them, with those that are skipped.
        units: One for each layer that is called, unless it is inside a layer that is whole.
    """

    def __init__(self, model: Any, inputs: Any) -> None:
        self.model, self._inputs, self.live = model, inputs, Walk(model).finish()
        self.nodes = steady_paths.of_weights(self.live)
        self.weights: dict[Node, Weight] = {}
        for path, node in self.nodes.items():
            name, shape = node.name.lstrip("_"), cast(Shape, node.shape)
            variable = self.live.objects[node]
            self.weights[node] = Weight(path, node.path, name, shape, variable)
        self.transfer = transfer_for(self.live.variables())
        self.units: list[Unit] = []
        # A `Normalization` computes with copies of its statistics, and never with its count.
        deriving = [
            n
            for n in self.live.of(LAYERS)
            if layers.derives_state(type(self.live.objects[n]))
        ]
        self._deriving = {
            self.weights[c]: self.live.objects[n]
            for n in deriving
            for c in n.children.values()
            if c in self.weights
        }
        self.counters = {weight for weight in self._deriving if weight.name == "count"}

    def inputs(self) -> list[Array]:
        return [
            values for _, values in on_host(_as_tensors(self._inputs)) if values.size
        ]

    def find_units(self, skipped: Collection[Weight]) -> None:
        """Runs the model. A layer that is never called leaves its weights to one around it."""
        live, called = self.live, set[Any]()
        wholes = [
            n
            for n in live.of(LAYERS)
            if _WHOLE.intersection(layers.keras_classes(type(live.objects[n])))
        ]
        whole_of = {
            inner: whole for whole in reversed(wholes) for inner in reachable(whole)[1:]
        }
        nodes = {
            n: Unit(live.objects[n], n.shown, [], False)
            for n in live.of(LAYERS)
            if n not in whole_of
        }
        self.units = list(nodes.values())
        self.run(lambda call: called.add(call.unit))
        nodes = {node: unit for node, unit in nodes.items() if unit in called}
        owners: dict[Node, list[Weight]] = {}
        for node, weight in self.weights.items():
            above = [*ancestors(node), *filter(None, [whole_of.get(node)])]
            owner = next(filter(nodes.__contains__, above), live.root)
            owners.setdefault(owner, []).extend([] if weight in skipped else [weight])
        self.units = [
            dataclasses.replace(
                unit,
                weights=owners.get(node, []),
                is_leaf=owners.keys().isdisjoint(reachable(node)[1:]),
            )
            for node, unit in nodes.items()
        ]

    def assign(self, weight: Weight, values: Array) -> None:
        weight.variable.assign(np.ascontiguousarray(values).reshape(weight.shape))
        if weight in self._deriving:
            self._deriving[weight].finalize_state()

    def value(self, weight: Weight) -> Array:
        return self.transfer.read([weight.variable])[0]

    def snapshot(self) -> Callable[[], object]:
        """Returns what puts back all its variables, with the states that a call moves on."""
        restore = self.transfer.copy(self.live.variables())
        return lambda: [
            restore(),
            *(v.finalize_state() for v in self._deriving.values()),
        ]

    def dtype_names(self) -> set[str]:
        return {str(layer.compute_dtype) for layer in self.live.objects_of(LAYERS)}

    def run(
        self,
        before: Callable[[Call], object] | None = None,
        after: Callable[[Call, Any], object] | None = None,
    ) -> list[tuple[str, Array]]:
        """Calls the model eagerly, and these two around each unit."""
        with contextlib.ExitStack() as stack:
            for unit in self.units if before else ():
                stack.enter_context(_watched(unit, before, after))
            if torch := sys.modules.get("torch"):
                stack.enter_context(torch.no_grad())
            stateful = [n for n in self.live.nodes if getattr(n, "is_per_batch", False)]
            stack.callback(self.transfer.copy([self.live.objects[n] for n in stateful]))
            result = self.model(_as_tensors(self._inputs), training=False)
        # Keras sorts the keys of a Functional model's outputs.
        given = vars(self.model).get("_outputs_struct")
        if isinstance(given, Mapping) and isinstance(result, Mapping):
            result = {key: result[key] for key in (*given, *result) if key in result}
        return on_host(result)


def _as_tensors(inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return {key: _as_tensors(value) for key, value in inputs.items()}
    if isinstance(inputs, list | tuple):
        return type(inputs)(map(_as_tensors, inputs))
    if hasattr(inputs, "detach") and active.backend() != "torch":
        inputs = inputs.detach().cpu().numpy()
    if isinstance(inputs, np.ndarray) and active.generation() == 2:
        return sys.modules["tensorflow"].constant(inputs)
    is_numbers = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
    return (
        active.module().ops.convert_to_tensor(inputs)
        if is_numbers and active.generation() == 3
        else inputs
    )


@contextlib.contextmanager
def _watched(unit: Unit, before: Any, after: Any) -> Iterator[None]:
    """Gives the one layer a `call` of its own for a while."""
    own, method = vars(unit.layer), unit.layer.call
    earlier = {"call": own["call"]} if "call" in own else {}

    def call(*given: Any, **named: Any) -> Any:
        found = Call(unit, partial(method, *given, **named), [given, named])
        before(found)
        result = found.run()
        if after:
            after(found, result)
        return result

    own["call"] = functools.update_wrapper(call, method)
    try:
        yield
    finally:
        del own["call"]
        own.update(earlier)
