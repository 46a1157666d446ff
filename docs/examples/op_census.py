"""Prints each layer in a model's containers as the TensorFlow ops that it runs."""

import collections
import itertools

import keras
import tensorflow as tf

from ckptstructs import List, Mapping

CATEGORIES = {
    "activation": {"Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus"},
    "convolution": {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"},
    "pooling": {"MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"},
    "normalization": {"Rsqrt", "FusedBatchNormV3", "LRN"},
    "classification": {"Softmax", "LogSoftmax"},
    "embedding": {"ResourceGather", "GatherV2"},
    "linear": {"MatMul", "BatchMatMulV2", "BiasAdd"},
}
PLUMBING = {
    *("Placeholder", "Const", "Identity", "NoOp", "ReadVariableOp", "Cast"),
    *("Reshape", "Squeeze", "ExpandDims", "Shape", "StridedSlice", "Pack"),
}


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        layers = keras.layers
        self.parts = Mapping(
            stem=List(
                [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization()]
            ),
            body=Mapping(
                mix=layers.DepthwiseConv2D(3, activation="relu", use_bias=False),
                pools=List([layers.MaxPooling2D(), layers.AveragePooling2D(2)]),
            ),
            head=List([layers.Flatten(), layers.Dense(3, activation="softmax")]),
        )

    def call(self, x):
        for _, layer in walk(self.parts):
            x = layer(x)
        return x


def walk(entry, path=()):
    """Yields the path and the layer of everything in nested containers."""
    if isinstance(entry, List | Mapping):
        for key, inner in (
            entry.items() if isinstance(entry, Mapping) else enumerate(entry)
        ):
            yield from walk(inner, (*path, str(key)))
    else:
        yield "/".join(path), entry


def trace(layer, spec):
    """Returns the types of all ops that `layer` adds to a graph, and its output's spec."""
    graph = tf.function(lambda x: layer(x)).get_concrete_function(spec).graph
    types = [op.type for op in graph.get_operations()]
    return types, tf.TensorSpec.from_tensor(graph.outputs[0])


def category(op_type):
    return next(
        (name for name, ops in CATEGORIES.items() if op_type in ops), "arithmetic"
    )


model, spec = Net(), tf.TensorSpec((1, 12, 12, 1))
model(tf.zeros(spec.shape))
whole, _ = trace(model, spec)

census, total = {}, collections.Counter()
for path, layer in walk(model.parts):
    types, spec = trace(layer, spec)
    total.update(types)
    census[path] = [op_type for op_type in types if op_type not in PLUMBING]
    groups = itertools.groupby(census[path], category)
    described = " > ".join(f"{name}({', '.join(ops)})" for name, ops in groups)
    print(f"{path:<14}{described or '(plumbing only)'}")

assert census["stem/0"] == ["Conv2D"]
assert "Rsqrt" in census["stem/1"]
assert census["body/mix"] == ["DepthwiseConv2dNative", "Relu"]
assert [census[f"body/pools/{n}"] for n in (0, 1)] == [["MaxPool"], ["AvgPool"]]
assert census["head/0"] == []
assert [category(op) for op in census["head/1"]][:: len(census["head/1"]) - 1] == [
    "linear",
    "classification",
]

# Every trace has its own input and output. Beyond those, nothing at all may differ.
in_the_model = collections.Counter(whole)
for boundary in ("Placeholder", "Identity", "NoOp"):
    del in_the_model[boundary], total[boundary]
assert in_the_model == total
print(f"The model runs its layers' {total.total()} ops, and the containers add none.")
