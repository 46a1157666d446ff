"""What the containers cost: `python benchmarks/containers.py`."""

import functools
import statistics
import time

import keras
import numpy as np
import tensorflow as tf
from turns import medians

from ckptstructs import List, Mapping


def appending():
    layers = [keras.layers.Dense(1) for _ in range(10_000)]

    def fill_list(count):
        items = List()
        for layer in layers[:count]:
            items.append(layer)

    def fill_mapping(count):
        heads = Mapping()
        for layer in layers[:count]:
            heads[layer.name] = layer

    for name, fill in {"List": fill_list, "Mapping": fill_mapping}.items():
        times = medians({n: functools.partial(fill, n) for n in (1_000, 10_000)}, 9)
        few, many = (times[n] / n * 1e6 for n in (1_000, 10_000))
        print(
            f"{name}: {few:.1f} us per entry at 1,000, {many:.1f} us at 10,000: "
            f"{many / few:.2f}x"
        )


class Net(keras.Model):
    def __init__(self, sequence, mapping):
        super().__init__()
        self.stages = mapping(
            {
                k: sequence(keras.layers.Dense(64, "tanh") for _ in range(4))
                for k in "abc"
            }
        )

    def call(self, x):
        for stage in self.stages.values():
            for layer in stage:
                x = layer(x)
        return x


def training_step(eagerly, pairs):
    """Compares single steps in adjacent pairs, as the difference is below the drift."""
    x = tf.constant(np.random.default_rng(0).normal(size=(64, 64)), "float32")
    steps = []
    for containers in ((list, dict), (List, Mapping)):
        net = Net(*containers)
        net(x)
        net.compile("adam", "mse")
        steps.append(net.train_step if eagerly else tf.function(net.train_step))
    ratios = []
    for pair in range(pairs):
        times = {}
        for which in (pair % 2, 1 - pair % 2):
            start = time.perf_counter()
            steps[which]((x, x))
            times[which] = time.perf_counter() - start
        ratios.append(times[1] / times[0])
    mode = "eager" if eagerly else "tf.function"
    print(f"Training step, {mode}: {statistics.median(ratios):.3f}x plain containers")


if __name__ == "__main__":
    appending()
    training_step(eagerly=False, pairs=2000)
    training_step(eagerly=True, pairs=100)
