"""`layout="torch"`: how each class of Keras names and lays out its weights in torch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ckptstructs.adapters.keras import layers, steady_paths
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.errors import ArgumentError
from ckptstructs.graph.dtypes import Array, Shape
from ckptstructs.graph.nodes import LayerNode, Node, StackNode, VariableNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import holds_weights, reachable
from ckptstructs.layouts import recurrent
from ckptstructs.layouts.layout import WeightLayout
from ckptstructs.layouts.steps import Source, to_shape
from ckptstructs.live.walk import Walk

# A variable, where it comes from below its module, and the shape of each of those keys.
_Entry = tuple[Any, Source, Shape]
_USE_PORT_WEIGHTS = "Find its layout with port_weights."


def _same(key: str, variable: Any) -> list[_Entry]:
    return (
        [] if variable is None else [(variable, Source((key,)), tuple(variable.shape))]
    )


def _weight(kernel: Any, shape: Shape, key: str = "weight") -> _Entry:
    """The entry for a kernel. torch has the outputs first, then the inputs, then the window."""
    order = [*range(2, len(shape)), 1, 0]
    return kernel, to_shape(Source((key,)), shape, order, tuple(kernel.shape)), shape


def _dense_or_convolution(layer: Any) -> list[_Entry]:
    *window, inputs, outputs = layer.kernel.shape
    return [
        _weight(layer.kernel, (outputs, inputs, *window)),
        *_same("bias", layer.bias),
    ]


def _depthwise(layer: Any) -> list[_Entry]:
    kernel = (
        layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel
    )
    *window, channels, multiplier = kernel.shape
    return [
        _weight(kernel, (channels * multiplier, 1, *window)),
        *_same("bias", layer.bias),
    ]


def _normalization(layer: Any) -> list[_Entry]:
    names = {"gamma": "weight", "beta": "bias"}
    names |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
    return [
        e for name, key in names.items() for e in _same(key, getattr(layer, name, None))
    ]


def _prelu(layer: Any) -> list[_Entry]:
    shape = tuple(layer.alpha.shape)
    if sum(size > 1 for size in shape) > 1:
        return []  # torch has a slope for each channel at most.
    flat = (int(np.prod(shape)),)
    return [(layer.alpha, to_shape(Source(("weight",)), flat, [0], shape), flat)]


def _cell(cell: Any, suffix: str = "") -> list[_Entry]:
    if getattr(cell, "reset_after", True) is False or not hasattr(
        cell, "recurrent_kernel"
    ):
        return []
    keys = {role: role + suffix for role in recurrent.ROLES}
    sources = recurrent.sources(keys, is_gru=hasattr(cell, "reset_after"))
    shapes = {
        name: tuple(getattr(cell, name).shape)[::-1] for name in recurrent.KERNELS
    }
    shapes["bias"] = shapes["kernel"][:1]
    objects = {name: getattr(cell, name) for name in shapes}
    return [
        (v, sources[name], shapes[name]) for name, v in objects.items() if v is not None
    ]


def _rnn(layer: Any, direction: str = "") -> list[_Entry]:
    cells = getattr(layer.cell, "cells", [layer.cell])
    if any("Conv" in type(cell).__name__ for cell in cells):
        return []
    return [e for n, cell in enumerate(cells) for e in _cell(cell, f"_l{n}{direction}")]


def _attention(layer: Any) -> list[_Entry]:
    parts = [layer._query_dense, layer._key_dense, layer._value_dense]
    output, width = layer._output_dense, layer._query_dense.kernel.shape[0]
    if (
        any(np.prod(p.kernel.shape[1:]) != width for p in parts)
        or len(output.kernel.shape) != 3
    ):
        return []  # nn.MultiheadAttention has heads that are together as wide as its input.
    found = [
        _weight(output.kernel, (output.kernel.shape[-1], width), "out_proj.weight")
    ]
    found += _same("out_proj.bias", output.bias)
    is_fused = all(part.kernel.shape[0] == width for part in parts)
    for number, (letter, part) in enumerate(zip("qkv", parts, strict=True)):
        third = ("slice", 0, number * width, (number + 1) * width)
        own = _weight(
            part.kernel, (width, part.kernel.shape[0]), f"{letter}_proj_weight"
        )
        fused = Source(("in_proj_weight",), (third, *own[1].steps))
        found.append((part.kernel, fused, (3 * width, width)) if is_fused else own)
        if part.bias is not None:
            steps = (third, ("reshape", tuple(part.bias.shape)))
            found.append((part.bias, Source(("in_proj_bias",), steps), (3 * width,)))
    return found


_RULES: dict[str, Callable[[Any], list[_Entry]]] = {
    **dict.fromkeys(("BaseDepthwiseConv", "DepthwiseConv"), _depthwise),
    **dict.fromkeys(("BaseSeparableConv", "SeparableConv"), lambda layer: []),
    **dict.fromkeys(
        ("Dense", "BaseConv", "BaseConvTranspose", "Conv"), _dense_or_convolution
    ),
    **dict.fromkeys(
        ("BatchNormalization", "LayerNormalization", "GroupNormalization"),
        _normalization,
    ),
    **dict.fromkeys(("LSTMCell", "GRUCell", "SimpleRNNCell"), _cell),
    "RMSNormalization": lambda layer: _same("weight", layer.scale),
    "Embedding": lambda layer: _same("weight", layer.embeddings),
    "PReLU": _prelu,
    "RNN": _rnn,
    "Bidirectional": lambda b: (
        _rnn(b.forward_layer) + _rnn(b.backward_layer, "_reverse")
    ),
    "MultiHeadAttention": _attention,
}


def layout_of(live: Walk, skipped: set[Node]) -> WeightLayout:
    """The layout of a model whose paths are those of its torch twin."""
    _refuse_flattened_images(live, skipped)
    paths = {node: path for path, node in steady_paths.of_weights(live).items()}
    weights: dict[str, Source] = {}
    shapes: dict[str, Shape] = {}
    duplicates: dict[str, str] = {}
    constants: dict[str, Array] = {}
    for node, prefix in _with_weights(live, live.root, "", skipped, ()):
        layer = live.objects[node]
        rule = _rule_for(layer) if live.handler(node) is LAYERS else None
        entries = {
            live.node_of(v): (s, shape) for v, s, shape in (rule(layer) if rule else ())
        }
        own = [n for n in reachable(node, skipped) if n in paths]
        if lacking := [n for n in own if n not in entries]:
            holder = live.objects[lacking[0].parent or node]
            raise ArgumentError(
                f'layout="torch" has no rule for {lacking[0].path}, a weight of this '
                f"{type(holder).__name__}. {_USE_PORT_WEIGHTS}"
            )
        for variable, (source, shape) in entries.items():
            if isinstance(variable, VariableNode) and variable in paths:
                source = source._replace(
                    keys=tuple(prefix + key for key in source.keys)
                )
                first = weights.setdefault(paths[variable], source)
                shapes |= dict.fromkeys(first.keys, shape)
                duplicates |= dict(
                    zip(source.keys, first.keys, strict=True)
                    if first is not source
                    else ()
                )
        if hasattr(layer, "moving_mean"):
            constants[f"{prefix}num_batches_tracked"] = np.array(0, "int64")
    duplicates = {key: other for key, other in duplicates.items() if key != other}
    return WeightLayout(weights, shapes, duplicates, constants)


def _rule_for(layer: Any) -> Callable[[Any], list[_Entry]] | None:
    return next(filter(None, map(_RULES.get, layers.keras_classes(type(layer)))), None)


def _with_weights(
    live: Walk, node: Node, prefix: str, skipped: set[Node], above: tuple[Node, ...]
) -> Iterator[tuple[Node, str]]:
    """What a rule must serve, each time that it is reached, with its prefix in torch."""
    if (
        node in skipped
        or node in above
        or node.role is not Role.WEIGHT
        or not holds_weights(node)
    ):
        return
    has_rule = live.handler(node) is LAYERS and _rule_for(live.objects[node])
    if has_rule or isinstance(node, VariableNode):
        yield node, prefix
        return
    children = dict(node.children)
    if isinstance(node, StackNode):
        children = {name: node.children[name] for name in node.attribute_names}
        listed = live.objects[node].layers
        for position, layer in enumerate(filter(None, map(live.node_of, listed))):
            is_named = isinstance(layer, LayerNode) and layer.label.chosen
            if layer in children.values() or not holds_weights(layer):
                continue
            if not (is_named or node.is_sequential or layer in skipped):
                raise ArgumentError(
                    f'layout="torch" needs the name that {layer.path} has in torch, and Keras '
                    f"has made that one up. Name the layer. Or: {_USE_PORT_WEIGHTS}"
                )
            children[live.objects[layer].name if is_named else str(position)] = layer
    for name, child in children.items():
        yield from _with_weights(
            live, child, f"{prefix}{name}.", skipped, (*above, node)
        )


def _refuse_flattened_images(live: Walk, skipped: set[Node]) -> None:
    """Raises if a weight may go by pixel here and by channel in torch."""
    objects = {
        n: live.objects[n]
        for n in reachable(live.root, skipped)
        if live.handler(n) is LAYERS
    }
    kinds = {
        node: " ".join(layers.keras_classes(type(v))) for node, v in objects.items()
    }
    is_by_pixel = any(
        "Conv" in kinds[node] and layer.data_format == "channels_last"
        for node, layer in objects.items()
    )
    is_permuted = any("Permute" in listed for listed in kinds.values())
    for node, layer in objects.items():
        axes = len(getattr(getattr(layer, "gamma", None), "shape", ()))
        is_flat = (
            is_by_pixel and not is_permuted and _meets_an_image(node, objects, kinds)
        )
        if is_flat or ("LayerNormalization" in kinds[node] and axes > 2 - is_by_pixel):
            raise ArgumentError(
                f'layout="torch" cannot tell the order of the values at {node.shown}: torch '
                f"has an image by channel, and Keras by pixel. {_USE_PORT_WEIGHTS}"
            )


def _meets_an_image(
    node: Node, objects: dict[Node, Any], kinds: dict[Node, str]
) -> bool:
    """Whether it flattens an image or makes one, or has a size that only that would explain."""
    layer = objects[node]
    if "Flatten" in kinds[node] or "Reshape" in kinds[node]:
        given = (layer.get_build_config() or {}).get("input_shape") or (0, 0, 0)
        shapes = given[1:], getattr(layer, "target_shape", (0,))
        ranks = sorted(sum(size != 1 for size in shape) for shape in shapes)
        return ranks[0] <= 1 < ranks[1]
    if "Dense" not in kinds[node]:
        return False
    sizes = {
        other: _inputs_and_outputs(objects[other], kinds[other])
        for other in objects
        if other is not node and ("Dense" in kinds[other] or "Conv" in kinds[other])
    }
    convolutions = [both for other, both in sizes.items() if "Conv" in kinds[other]]
    is_a_decoder = any(
        "ConvTranspose" in k or "UpSampling" in k for k in kinds.values()
    )
    widths = {
        getattr(other, "units", None)
        for other in objects.values()
        if other is not layer
    }
    return any(
        size not in {both[side] for both in sizes.values()} | widths
        and any(both[side] > 1 and size % both[side] == 0 for both in convolutions)
        for side, size in [(1, layer.kernel.shape[0]), (0, layer.units)][
            : 1 + is_a_decoder
        ]
    )


def _inputs_and_outputs(layer: Any, kinds: str) -> tuple[int, int]:
    shape = tuple(layer.weights[0].shape) if layer.weights else (0, 0)
    if "Depthwise" in kinds:
        return shape[-2], shape[-2] * shape[-1]
    return (shape[-1], shape[-2]) if "Transpose" in kinds else (shape[-2], shape[-1])
