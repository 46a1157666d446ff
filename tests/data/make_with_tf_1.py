"""Makes the `tf19_*` or `tf115_*` checkpoints: `python make_with_tf_1.py FOLDER`.

Run it on TensorFlow 1.9 with Python 3.6, and on 1.15 with Python 3.7. Those in `old/`
have other random values, and are kept as they are.
"""

import os
import sys

import numpy as np
import tensorflow as tf

structures, layers = tf.contrib.checkpoint, tf.keras.layers
RNG = np.random.RandomState(0)


class HasMapping(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.layer_dict = structures.Mapping(
            output=layers.Dense(7),
            norm=structures.List([layers.BatchNormalization() for _ in range(2)]),
            dense=structures.List([layers.Dense(5), layers.Dense(6)]),
        )

    def call(self, x):
        parts, total = self.layer_dict, 0.0
        for n in range(2):
            x = parts["norm"][n](parts["dense"][n](x))
            total += tf.reduce_sum(x)
        return parts["output"](x) / total


class UniqueNames(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.slots = structures.UniqueNameTracker()
        self.table = structures.Mapping()
        for key in ("scale", "a/b", "v1.0"):
            self.table[key] = tf.Variable(tf.zeros(4), trainable=key != "v1.0")
        self.held = structures.NoDependency(
            [self.slots.track(tf.Variable(tf.zeros(4)), name) for name in "xxy"]
            + [self.slots.track(layers.Dense(4), "dense") for _ in range(2)]
        )

    def call(self, x):
        (gain, shift, y, first, second), table = self.held, self.table
        x = second(tf.tanh(first(x * gain + shift))) - 2.0 * y
        return (x + table["a/b"]) * table["scale"] + 3.0 * table["v1.0"]


def deferred():
    """It has no input shape."""
    middle = [layers.Dropout(0.1), layers.BatchNormalization()]
    return tf.keras.Sequential([layers.Dense(4, "tanh"), *middle, layers.Dense(4)])


def make(case, model, width):
    folder = os.path.join(sys.argv[1], case)
    x = RNG.uniform(-1, 1, (3, width)).astype("float32")
    model(tf.constant(x))
    for weight in model.weights:
        weight.assign(RNG.uniform(0.1, 0.6, weight.shape.as_list()).astype("float32"))
    model.save_weights(os.path.join(folder, "ckpt"))
    np.savez(os.path.join(folder, "expected.npz"), x=x, y=model(tf.constant(x)).numpy())


if __name__ == "__main__":
    tf.enable_eager_execution()
    if tf.__version__.startswith("1.9."):
        make("tf19_has_mapping", HasMapping(), 2)
    else:
        make("tf115_unique_names", UniqueNames(), 4)
        make("tf115_sequential_deferred", deferred(), 4)
