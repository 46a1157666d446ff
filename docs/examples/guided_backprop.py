"""Guided backpropagation and Grad-CAM for a VGG-style network, eagerly and in a graph.

Writes `guided_backprop.png`: a row each of images, guided gradients and Grad-CAM maps.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import ckptstructs
from ckptstructs import List, Mapping

SIZE = 16
INNER_LAYER = ("block2", 0)


def shapes(count, rng):
    """Noisy pictures of a horizontal bar, a vertical bar or a square."""
    images = rng.normal(0, 0.1, (count, SIZE, SIZE, 1)).astype("float32")
    labels = rng.integers(3, size=count)
    for image, label in zip(images, labels, strict=True):
        height, width = [(2, 8), (8, 2), (5, 5)][label]
        top, left = rng.integers(SIZE - height), rng.integers(SIZE - width)
        image[top : top + height, left : left + width] += 1
    return images, labels


class Classifier(keras.Model):
    def __init__(self):
        super().__init__()
        self.backbone = Mapping()
        for name, width in {"block1": 8, "block2": 16}.items():
            self.backbone[name] = List(
                keras.layers.Conv2D(width, 3, padding="same") for _ in range(2)
            )
        self.head = keras.layers.Dense(3)

    def call(self, x):
        return self.trace(x, tf.nn.relu)[0]

    def trace(self, x, relu):
        """Returns the logits, and each convolution's activations by key."""
        activations = {}
        for name, block in self.backbone.items():
            for index, conv in enumerate(block):
                x = activations[name, index] = relu(conv(x))
            x = tf.nn.avg_pool2d(x, 2, 2, "VALID")
        return self.head(tf.reduce_mean(x, (1, 2))), activations


def guide(gradient, inputs):
    """Lets a gradient through only where it and the input are both positive."""
    return tf.where((gradient > 0) & (inputs > 0), gradient, tf.zeros_like(gradient))


@tf.custom_gradient
def guided_relu(x):
    return tf.nn.relu(x), lambda gradient: guide(gradient, x)


@tf.RegisterGradient("GuidedRelu")
def guided_relu_gradient(op, gradient):
    return guide(gradient, op.inputs[0])


def grad_cam(activations, gradients):
    importance = tf.reduce_mean(gradients, (1, 2), keepdims=True)
    return tf.nn.relu(tf.reduce_sum(importance * activations, -1, keepdims=True))


def explain_eagerly(model, images):
    images = tf.constant(images)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        guided_score = tf.reduce_max(model.trace(images, guided_relu)[0], -1)
        logits, activations = model.trace(images, tf.nn.relu)
        score = tf.reduce_max(logits, -1)
    inner = activations[INNER_LAYER]
    cam = grad_cam(inner, tape.gradient(score, inner))
    return tape.gradient(guided_score, images).numpy(), cam.numpy()


def explain_in_a_graph(fill, images):
    """`fill(model, session)` gives the graph's own model its weights."""
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        model = Classifier()
        batch = tf.compat.v1.placeholder("float32", (None, SIZE, SIZE, 1))
        logits, activations = model.trace(batch, tf.nn.relu)
        with graph.gradient_override_map({"Relu": "GuidedRelu"}):
            guided_logits, _ = model.trace(batch, tf.nn.relu)
        inner = activations[INNER_LAYER]
        [guided] = tf.gradients(tf.reduce_max(guided_logits, -1), batch)
        [gradients] = tf.gradients(tf.reduce_max(logits, -1), inner)
        fill(model, session)
        return session.run((guided, grad_cam(inner, gradients)), {batch: images})


def write_png(path, *rows):
    def scaled(maps):
        maps = tf.abs(tf.image.resize(maps, (SIZE * 6, SIZE * 6), "nearest"))
        maps /= tf.reduce_max(maps, (1, 2), keepdims=True) + 1e-12
        return tf.concat(tf.unstack(maps), 1)

    picture = tf.cast(255 * tf.concat([scaled(row) for row in rows], 0), "uint8")
    tf.io.write_file(path, tf.io.encode_png(picture))


keras.utils.set_random_seed(0)
images, labels = shapes(512, np.random.default_rng(0))
model = Classifier()
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
accuracy = model.fit(images, labels, epochs=8, verbose=0).history["accuracy"][-1]
print(f"Accuracy: {accuracy:.0%}")
assert accuracy > 0.9

samples, weights = images[:6], model.get_weights()
expected = explain_eagerly(model, samples)
assert all(np.abs(maps).max() > 0 for maps in expected)


def copy_from_memory(twin, session):
    pairs = zip(twin.weights, weights, strict=True)
    session.run([weight.value.assign(value) for weight, value in pairs])


with tempfile.TemporaryDirectory() as folder:
    path = ckptstructs.save_weights(model, f"{folder}/shapes")
    reloaded = Classifier()
    reloaded(samples)
    ckptstructs.load_weights(reloaded, path)
    results = {
        "graph, before the reload": explain_in_a_graph(copy_from_memory, samples),
        "eager, after the reload": explain_eagerly(reloaded, samples),
        "graph, after the reload": explain_in_a_graph(
            lambda twin, session: ckptstructs.load_weights(twin, path, session=session),
            samples,
        ),
    }

for name, result in results.items():
    for maps, reference in zip(result, expected, strict=True):
        np.testing.assert_allclose(maps, reference, atol=1e-4 * np.abs(reference).max())
    print(f"Agrees with the first eager result: {name}")
write_png("guided_backprop.png", samples, *expected)
