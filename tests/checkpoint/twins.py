"""Keras 3 twins of the models in `tests/data/old`, which older TensorFlows saved.

Each folder holds `ckpt`, and `expected.npz` with an input `x` (or `x0`, `x1`) and the
output `y`. A twin takes the classes to use for its lists and dicts.
"""

import keras
import numpy as np
from keras import layers as L

from tests.optional import tf
from tests.support import KERAS_3, OLD_CHECKPOINTS

# Keras 2 runs these too, when `tests/data/make_with_keras_2.py` makes the files.
ops = keras.ops if KERAS_3 else tf.experimental.numpy


def prefix(case):
    return OLD_CHECKPOINTS / case / "ckpt"


def expected(case):
    """Returns (x, y, every array in expected.npz)."""
    data = dict(np.load(OLD_CHECKPOINTS / case / "expected.npz"))
    x = (
        data["x"]
        if "x" in data
        else [data[f"x{i}"] for i in range(len(data)) if f"x{i}" in data]
    )
    return x, data["y"], data


def _built(model, width):
    model(np.ones((1, width), "float32"))
    return model


def tf19_has_mapping(List=list, Mapping=dict):
    class HasMapping(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer_dict = Mapping(output=L.Dense(7))
            self.layer_dict["norm"] = List()
            self.layer_dict["dense"] = List()
            self.layer_dict["dense"].extend([L.Dense(5), L.Dense(6)])
            for _ in range(2):
                self.layer_dict["norm"].append(L.BatchNormalization())

        def call(self, x):
            total = 0.0
            for norm, dense in zip(
                self.layer_dict["norm"], self.layer_dict["dense"], strict=True
            ):
                x = norm(dense(x))
                total += ops.sum(x)
            return self.layer_dict["output"](x) / total

    return _built(HasMapping(), 2)


def tf115_unique_names(List=list, Mapping=dict):
    def var(**kwargs):
        return keras.Variable("zeros", shape=(4,), **kwargs)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            # The keys are the names that UniqueNameTracker handed out.
            self.slots = Mapping(
                x=var(), x_1=var(), y=var(), dense=L.Dense(4), dense_1=L.Dense(4)
            )
            self.table = Mapping(
                {"scale": var(), "a/b": var(), "v1.0": var(trainable=False)}
            )

        def call(self, x):
            s, t = self.slots, self.table
            x = ops.tanh(s["dense"](x * s["x"] + s["x_1"]))
            x = s["dense_1"](x) - 2.0 * s["y"]
            return (x + t["a/b"]) * t["scale"] + 3.0 * t["v1.0"]

    return _built(Net(), 4)


def k2_sequential_cnn(List=list, Mapping=dict):
    return keras.Sequential(
        [
            keras.Input((10, 10, 3)),
            L.Conv2D(4, 3, padding="same"),
            L.BatchNormalization(),
            L.ReLU(),
            L.DepthwiseConv2D(3),
            L.Dropout(0.2),
            L.SeparableConv2D(4, 3, activation="tanh"),
            L.BatchNormalization(),
            L.MaxPooling2D(),
            L.Flatten(),
            L.Dense(3),
        ]
    )


def k2_functional_branches(List=list, Mapping=dict):
    i = keras.Input((4,))
    h = L.BatchNormalization(name="inner_bn")(
        L.Dense(4, activation="tanh", name="inner_a")(i)
    )
    inner = keras.Model(i, L.Dense(4, name="inner_b")(h), name="inner")
    a, b = keras.Input((4,)), keras.Input((4,))
    right = L.Dense(4, activation="tanh", name="right_1")(b)
    left = L.Dense(4, activation="tanh", name="left_1")(a)
    right = L.Dense(4, name="right_2")(right)
    left = L.Dense(4, name="left_2")(left)
    shared = L.Dense(4, activation="tanh", name="shared")
    both = L.Concatenate()([inner(shared(left)), shared(right)])
    return keras.Model([a, b], L.Dense(3, name="head")(both))


def k2_subclass_list_dict(List=list, Mapping=dict):
    class Block(L.Layer):
        def __init__(self):
            super().__init__()
            self.parts = Mapping(
                proj=L.Dense(4),
                norms=List([L.BatchNormalization(), L.LayerNormalization()]),
            )

        def build(self, shape):
            self.gain = self.add_weight(name="not_the_attribute_name", shape=(4,))

        def call(self, x):
            batch_norm, layer_norm = self.parts["norms"]
            return x + self.gain * layer_norm(
                ops.tanh(batch_norm(self.parts["proj"](x)))
            )

    class ListDict(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = List([Block(), Block()])
            self.grid = List(
                [List([L.Dense(4), L.Dropout(0.1), L.Dense(4)]), List([L.Dense(4)])]
            )
            self.heads = Mapping(z=L.Dense(2), a=L.Dense(2))
            self.pair = (L.Dense(4), L.Dense(4))
            self.offsets = List(
                [self.add_weight(name=f"o{i}", shape=(4,)) for i in range(2)]
            )
            self.first = self.grid[0][0]

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            for row in self.grid:
                for layer in row:
                    x = x + ops.tanh(layer(x))
            x = self.pair[0](x) * self.offsets[0] - self.pair[1](x) + self.offsets[1]
            return ops.concatenate([self.heads["z"](x), self.heads["a"](x)], -1)

    return _built(ListDict(), 4)


def k2_rnn(List=list, Mapping=dict):
    return keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            L.Embedding(11, 4),
            L.Bidirectional(L.LSTM(4, return_sequences=True, dropout=0.1)),
            L.GRU(4, return_sequences=True),
            L.TimeDistributed(L.Dense(3)),
        ]
    )


def k2_transformer(List=list, Mapping=dict):
    i = keras.Input((5, 8))
    attended = L.MultiHeadAttention(2, 4, dropout=0.1, name="mha")(i, i)
    x = L.LayerNormalization(name="ln1")(L.Add()([i, attended]))
    h = L.EinsumDense(
        "abc,cd->abd", (None, 8), bias_axes="d", activation="relu", name="ff1"
    )(x)
    h = L.EinsumDense("abc,cd->abd", (None, 8), bias_axes="d", name="ff2")(h)
    return keras.Model(i, L.LayerNormalization(name="ln2")(L.Add()([x, h])))


def k2_normalization(List=list, Mapping=dict):
    """After assigning Normalization's variables, its finalize_state() must be called."""
    return keras.Sequential(
        [
            keras.Input((4, 4, 2)),
            L.Normalization(),
            L.Conv2DTranspose(4, 3, strides=2),
            L.PReLU(shared_axes=[1, 2]),
            L.GroupNormalization(2),
            L.Conv2DTranspose(4, 2),
        ]
    )


def _mlp():
    return keras.Sequential(
        [
            keras.Input((4,)),
            L.Dense(4, activation="tanh"),
            L.BatchNormalization(),
            L.Dense(4, activation="tanh"),
            L.Dense(2),
        ]
    )


def k2_training_state(List=list, Mapping=dict):
    """Checkpoint(model=, optimizer=Adam, step=) after 3 steps; the saved learning rate is 0.02.

    One more Adam step (training=True, mean squared error) on `next_x`, `next_target` gives the
    weights `next_w0`... (model.weights order) and the inference output `next_y` on `x`.
    """
    return _mlp()


def k2_training_state_legacy_adam(List=list, Mapping=dict):
    """As k2_training_state, written by optimizers.legacy.Adam (slot variables)."""
    return _mlp()


def k2_functional_op_depth_rewritten(List=list, Mapping=dict):
    """Keras 2 had two op layers here. With one Lambda, `a` and `b` change places."""
    i = keras.Input((4,))
    a, b = L.Dense(4, name="a")(i), L.Dense(4, name="b")(i)
    both = L.Concatenate()(
        [L.Activation("silu")(a), L.Lambda(lambda t: ops.rsqrt(ops.softplus(t)))(b)]
    )
    return keras.Model(i, L.Dense(2, name="head")(both))


def k2_training_state_dict_order(List=list, Mapping=dict):
    """As k2_training_state (check with `next_y`). Trap: the Adam slots are saved by position, and
    Keras 2 ordered a dict's layers by sorted key where Keras 3 keeps the insertion order."""

    class Heads(keras.Model):
        def __init__(self):
            super().__init__()
            self.heads = Mapping(z=L.Dense(2), a=L.Dense(2))

        def call(self, x):
            return ops.tanh(self.heads["z"](x)) - 2 * self.heads["a"](x)

    return _built(Heads(), 4)


def tf115_sequential_deferred(List=list, Mapping=dict):
    """Without an input shape, TF 1.15 wrote `layer-N` edges only."""
    return keras.Sequential(
        [
            keras.Input((4,)),
            L.Dense(4, activation="tanh"),
            L.Dropout(0.1),
            L.BatchNormalization(),
            L.Dense(4),
        ]
    )


CASES = {
    f.__name__: f
    for f in [
        k2_functional_branches,
        k2_functional_op_depth_rewritten,
        k2_normalization,
        k2_rnn,
        k2_sequential_cnn,
        k2_subclass_list_dict,
        k2_training_state,
        k2_training_state_dict_order,
        k2_training_state_legacy_adam,
        k2_transformer,
        tf115_sequential_deferred,
        tf115_unique_names,
        tf19_has_mapping,
    ]
}
SUBTREE = {name: "model" for name in CASES if name.startswith("k2_training_state")}
