"""The axes of layers' weights that are made of blocks, and so cannot grow at their end."""

from typing import Any

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.keras.layers import keras_classes


def blocks_of(layer: Any, name: str, axis: int, rank: int) -> str | None:
    """What the blocks are, if this axis of the layer's weight `name` has any."""
    kinds, is_last = " ".join(keras_classes(type(layer))), axis == rank - 1
    groups = getattr(layer, "groups", 1)
    if kinds:
        if getattr(layer, "quantization_mode", None) not in (None, "int8", "float8"):
            return "packed values"
        if is_last and ("LSTMCell" in kinds or "GRUCell" in kinds):
            return "gates"
        if "Depthwise" in kinds or "Separable" in kinds:
            is_multiplier = is_last and rank > 1 and "pointwise" not in name
            return "the filters of each channel" if is_multiplier else None
        return "groups" if "Conv" in kinds and groups > 1 and axis >= rank - 2 else None
    if any(
        is_instance(layer, "torch", f"nn.{n}")
        for n in ("LSTM", "GRU", "LSTMCell", "GRUCell")
    ):
        return "gates" if axis == 0 or "weight_hr" in name else None
    if (
        is_instance(layer, "torch", "nn.RNN")
        and layer.bidirectional
        and layer.num_layers > 1
    ):
        return "directions" if axis == 0 else None
    if is_instance(layer, "torch", "nn.MultiheadAttention"):
        return "heads" if axis == 0 else None
    if is_instance(layer, "torch", "nn.modules.conv._ConvNd") and groups > 1:
        is_depthwise = groups == layer.in_channels == layer.out_channels
        return "groups" if axis < 2 and not is_depthwise else None
    return None
