"""Which variables no training step can change."""

from typing import Any

from ckptstructs.adapters.keras import layers
from ckptstructs.adapters.kinds import LAYERS, Kind, generation_of, is_module
from ckptstructs.adapters.walk import Walk
from ckptstructs.graph.nodes import Node, OptimizerNode, VariableNode
from ckptstructs.graph.traversal import reach


def mark_untrained(live: Walk) -> None:
    """Sets `is_frozen`. In Keras 2, a frozen layer's variables still call themselves trainable."""
    for node in live.of_kind(Kind.VARIABLE):
        if isinstance(node, VariableNode):
            node.is_frozen = not live.objects[node].trainable
    for layer in live.objects_of(Kind.LAYER) + live.objects_of(Kind.CONTAINER):
        for variable in () if layer.trainable else layers.own_variables(layer):
            if isinstance(own := live.node_of(variable), VariableNode):
                own.is_frozen = True


def trained(live: Walk) -> list[Node]:
    """The trainable weights of layers and modules. A root's other variables may be anything."""
    mark_untrained(live)
    modules = [n for n in live.of_kind(Kind.TRACKABLE) if is_module(live.objects[n])]
    owners = [n for kind in (*LAYERS, Kind.TORCH_MODULE) for n in live.of_kind(kind)]
    together = Node({str(n): owner for n, owner in enumerate(owners + modules)})
    blocked = live.of_kind(Kind.OPTIMIZER) + live.of_kind(Kind.METRIC)
    return [
        node
        for node in reach(together, blocked)
        if isinstance(node, VariableNode)
        and live.objects[node].trainable
        and not node.is_frozen
    ]


def unchanging(live: Walk) -> set[Node]:
    """The weights that `skip_frozen` leaves out. In doubt, a variable is not among them."""
    fixed: set[Node | None] = set()
    changing: set[Node | None] = set()
    for node in live.of_kind(Kind.LAYER) + live.of_kind(Kind.CONTAINER):
        layer = live.objects[node]
        weights = set(map(id, layers.trainable_when_thawed(layer)))
        for variable in layers.own_variables(layer):
            if id(variable) in weights:
                is_fixed = not (layer.trainable and variable.trainable)
            else:
                is_fixed = _has_fixed_statistics(layer)
            (fixed if is_fixed else changing).add(live.node_of(variable))
        if "SpectralNormalization" in layers.keras_classes(type(layer)):
            changing.update(reach(node))  # It rescales the kernel, frozen or not.
    for node in live.of_kind(Kind.ARRAY):
        array = live.objects[node]
        if live.kind(node) is Kind.ARRAY and array.is_parameter and not array.trainable:
            fixed.add(node)
    for node in live.of_kind(Kind.OPTIMIZER):
        # A model that was frozen after it was compiled may still be trained by that.
        if isinstance(node, OptimizerNode) and generation_of(live.objects[node]) != 3:
            changing.update(node.variable_of.values())
    return {
        node
        for node in fixed - changing
        if isinstance(node, VariableNode) and not node.is_per_batch
    }


def _has_fixed_statistics(layer: Any) -> bool:
    """Whether those of its variables that no optimizer trains stay as they are too."""
    if not layers.is_built_in(layer):
        return False
    is_quantized = getattr(layer, "quantization_mode", None) not in (None, "float8")
    return is_quantized or (layers.is_stock(layer) and not layer.trainable)
