"""Makes the `k2_*` checkpoints: `python -m tests.data.make_with_keras_2 FOLDER`.

Run it on TensorFlow 2.15. Those in `old/` have other random values, and are kept
as they are.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.checkpoint import twins
from tests.support import RNG, random_like

LEARNING_RATE = 0.02


def with_op_layers():
    x = keras.Input((4,))
    a, b = layers.Dense(4, name="a")(x), layers.Dense(4, name="b")(x)
    ends = [layers.Activation("silu")(a), tf.math.rsqrt(tf.math.softplus(b))]
    return keras.Model(x, layers.Dense(2, name="head")(layers.Concatenate()(ends)))


def batch(rows, shape=(4,)):
    return RNG.uniform(-1, 1, (rows, *shape)).astype("float32")


def inputs_of(model):
    if not model.inputs:
        return [batch(3)]
    return [
        batch(3, x.shape[1:]) if x.dtype.is_floating else RNG.integers(0, 11, (3, 5))
        for x in model.inputs
    ]


def train_step(model, optimizer):
    x, target = batch(8), batch(8, (2,))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - target) ** 2)
    trained = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, trained), trained, strict=True))
    return {"next_x": x, "next_target": target}


def save_in_mid_run(model, x, prefix, optimizers):
    """Returns the output after three steps, and all that follows from a fourth."""
    optimizer = optimizers.Adam(LEARNING_RATE)
    for _ in range(3):
        train_step(model, optimizer)
    step = tf.Variable(3, dtype="int64")
    tf.train.Checkpoint(model=model, optimizer=optimizer, step=step).write(prefix)
    found = {"y": model(x), "step": 3, "learning_rate": LEARNING_RATE}
    found |= train_step(model, optimizer)
    weights = {f"next_w{n}": weight.numpy() for n, weight in enumerate(model.weights)}
    return {**found, **weights, "next_y": model(x)}


def make(case, folder):
    model = with_op_layers() if "op_depth" in case else twins.CASES[case]()
    for weight in model.weights:
        weight.assign(random_like(weight))
    for layer in model.layers:
        layer.finalize_state()
    inputs, prefix = inputs_of(model), str(folder / "ckpt")
    x = inputs if inputs[1:] else inputs[0]
    if case in twins.SUBTREE:
        optimizers = keras.optimizers.legacy if "legacy" in case else keras.optimizers
        found = save_in_mid_run(model, x, prefix, optimizers)
    else:
        model.save_weights(prefix)
        found = {"y": model(x)}
    named = {f"x{n}": one for n, one in enumerate(x)} if inputs[1:] else {"x": x}
    np.savez(folder / "expected.npz", **named, **found)


if __name__ == "__main__":
    for case in twins.CASES:
        if case.startswith("k2_"):
            make(case, pathlib.Path(sys.argv[1], case))
