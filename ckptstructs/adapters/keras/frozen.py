"""Which variables no training step can change."""

from typing import Any

from ckptstructs.adapters.keras import layers
from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_module,
)
from ckptstructs.adapters.keras.layer_nodes import CONTAINERS, LAYERS, METRICS
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.keras.variables import VARIABLES
from ckptstructs.adapters.tensorflow.handlers import TRACKABLES
from ckptstructs.adapters.torch.handlers import PARAMETERS
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.graph.nodes import Node, OptimizerNode, VariableNode
from ckptstructs.graph.traversal import reachable
from ckptstructs.live.leaves import (
    ArrayLeaf,
)
from ckptstructs.live.walk import Walk


def untrained(live: Walk) -> set[Node | None]:
    """The variables that no optimizer would be given now.

    In Keras 2, a frozen layer's variables still call themselves trainable.
    """
    found: set[Node | None] = {
        n for n in live.of(VARIABLES) if not live.objects[n].trainable
    }
    for layer in live.objects_of(LAYERS) + live.objects_of(CONTAINERS):
        found.update(
            map(live.node_of, () if layer.trainable else layers.own_variables(layer))
        )
    return found


def trained(live: Walk) -> list[Node]:
    """The trainable weights of layers and modules."""
    frozen = untrained(live)
    modules = [n for n in live.of(TRACKABLES) if is_module(live.objects[n])]
    owners = live.of(LAYERS) + live.of(CONTAINERS) + live.of(MODULES)
    together = Node({str(n): owner for n, owner in enumerate(owners + modules)})
    blocked = live.of(OPTIMIZERS) + live.of(METRICS)
    return [
        node
        for node in reachable(together, blocked)
        if isinstance(node, VariableNode)
        and live.objects[node].trainable
        and node not in frozen
    ]


def unchanging(live: Walk) -> set[Node]:
    """The weights that `skip_frozen` leaves out. In doubt, a variable is not among them."""
    fixed: set[Node | None] = set()
    changing: set[Node | None] = set()
    for node in live.of(LAYERS) + live.of(CONTAINERS):
        layer = live.objects[node]
        weights = set(map(id, layers.trainable_when_thawed(layer)))
        for variable in layers.own_variables(layer):
            if id(variable) in weights:
                is_fixed = not (layer.trainable and variable.trainable)
            else:
                is_fixed = _has_fixed_statistics(layer)
            (fixed if is_fixed else changing).add(live.node_of(variable))
        if "SpectralNormalization" in layers.keras_classes(type(layer)):
            changing.update(reachable(node))  # It rescales the kernel, frozen or not.
    for node in live.of(PARAMETERS):
        if type(leaf := live.objects[node]) is ArrayLeaf and not leaf.trainable:
            fixed.add(node)
    for node in live.of(OPTIMIZERS):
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
