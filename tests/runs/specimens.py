"""Every built-in layer, loss and optimizer, and models of a user's own, with their settings.

Run as a program, it prints those of each, so that two processes can be compared.
"""

import functools
import inspect
import json
import random
import sys
import tempfile
import time

import numpy as np

from ckptstructs import List, Mapping
from ckptstructs.adapters.keras import settings
from ckptstructs.live.walk import Walk
from tests.optional import HAS_TENSORFLOW
from tests.support import BACKEND, KERAS_3, Net, keras

L = keras.layers
# What to give each parameter that has no default.
ARGUMENTS = {
    **dict.fromkeys(["units", "filters", "input_dim", "output_dim", "n", "size"], 4),
    **dict.fromkeys(["num_heads", "key_dim", "head_dim", "num_query_heads"], 2),
    **dict.fromkeys(
        ["num_key_value_heads", "kernel_size", "pool_size", "output_size"], 2
    ),
    **dict.fromkeys(["height", "width", "num_bins", "num_tokens", "decay_steps"], 4),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor"], 0.2),
    **dict.fromkeys(["scale", "initial_learning_rate", "decay_rate"], 0.5),
    "first_decay_steps": 5,
    "activation": "relu",
    "axes": 1,
    "dims": (2, 1),
    "target_shape": (-1,),
    "equation": "...b,bc->...c",
    "output_shape": (4,),
    "value_range": (0, 1),
    "boundaries": [3],
    "values": [0.1, 0.2],
    "max_number": 3,
}
OBJECTS = {
    "layer": lambda: L.LSTM(2),
    "cell": lambda: L.GRUCell(2),
    "cells": lambda: [L.GRUCell(2)],
    "layers": lambda: [L.Dense(2)],
    "function": lambda: lambda x: x * 2,
    "inner_optimizer": keras.optimizers.Adam,
}
# These need a module or a function of another framework, or are mere bases.
NOT_MADE = {
    "LearningRateSchedule",
    *("TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TFSMLayer", "InputSpec"),
    *(
        "MultiOptimizer",
        "OptimizerMap",
        "Optimizer",
        "Reduction",
        "DenseFeatures",
        "SequenceFeatures",
    ),
}
SHAPES = [(2, 4), (2, 4, 4), (2, 4, 4, 4), (2, 4, 4, 4, 4), (2, 4, 4, 4, 4, 4)]


def classes(module):
    found = (getattr(module, name) for name in sorted(set(dir(module)) - NOT_MADE))
    return list(dict.fromkeys(cls for cls in found if inspect.isclass(cls)))


def made(cls, **more):
    parameters = inspect.signature(cls.__init__).parameters.values()
    needed = [
        p.name
        for p in parameters
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    optional = {
        "InputLayer": {"shape" if KERAS_3 else "input_shape": (4,)},
        "CategoryEncoding": {"num_tokens": 4},
        "Discretization": {"num_bins": 4},
        "RandomPosterization": {"factor": 4},
    }
    given = {
        n: OBJECTS[n]() if n in OBJECTS else ARGUMENTS[n]
        for n in needed[1:]
        if n not in more
    }
    return cls(**given | optional.get(cls.__name__, {}) | more)


def built_in_layers():
    for cls in classes(L):
        try:
            yield made(cls)
        except ImportError:
            assert not HAS_TENSORFLOW


def build(layer):
    """Builds it for the first shape that it takes, if there is one."""
    for shape in SHAPES:
        try:
            layer(keras.Input(batch_shape=shape))
        except Exception:
            continue
        break
    return layer


class Own(keras.layers.Layer):
    """It holds all that differs between two starts of one script."""

    def __init__(self, gain, options, folder, tokenizer, activation, **others):
        super().__init__(**others)
        self.gain, self.options, self.folder = gain, options, folder
        self.tokenizer, self.activation = tokenizer, activation
        self.made_at, self.words = time.time(), {"a", "b", "c"}

    def call(self, inputs):
        return inputs * self.gain


class OwnLoss(keras.losses.Loss):
    def __init__(self, margin):
        super().__init__()
        self.margin = margin

    def call(self, truth, guess):
        return guess * self.margin


def own_layer(gain=2.0, activation=lambda x: x):
    options = {"epochs": random.random()}
    return Own(
        gain,
        options,
        tempfile.gettempdir() + f"/{random.random()}",
        object(),
        activation,
    )


def focal(gamma):
    seen = [time.time()]

    def loss(truth, guess):
        seen.append(guess)
        return (truth - guess) ** gamma if "a" in {"a", "b", "c"} else 0

    return loss


def own_models():
    start = keras.initializers.Constant(np.random.normal(size=(3, 2)))
    yield Net([own_layer(), L.Embedding(3, 2, embeddings_initializer=start)])
    yield Net(Mapping({key: L.Dense(ord(key)) for key in {"a", "b", "c"}}))
    inner = keras.Sequential(
        [
            L.Dense(3),
            L.Lambda(lambda x: x + 1),
            L.Dropout(0.1, seed=random.randrange(99)),
        ]
    )
    x = keras.Input((4,))
    yield keras.Model(x, L.Add()([inner(x), L.Dense(3)(x) * 2]))
    yield Net(List([L.Normalization(mean=random.random(), variance=1.0)]))
    if BACKEND == "torch":
        yield Net([L.TorchModuleWrapper(sys.modules["torch"].nn.Linear(2, 2))])


def all_settings():
    for _ in range(random.randrange(9)):  # So that the made-up names differ.
        L.Dense(1), L.Lambda(abs), L.Add(), keras.Sequential(), keras.optimizers.Adam()
    found = {}
    for layer in built_in_layers():
        found[f"unbuilt {type(layer).__name__}"] = settings.of_layers(Walk(layer))
        found[type(layer).__name__] = settings.of_layers(Walk(build(layer)))
    for number, model in enumerate(own_models()):
        found[f"own {number}"] = settings.of_layers(Walk(model))
    losses = [*map(made, classes(keras.losses)), OwnLoss(1.0), focal(2), "mse"]
    model = Net([L.Dense(1)])
    for number, loss in enumerate(
        [*losses, functools.partial(focal(3)), lambda a, b: a]
    ):
        model.compile("sgd", loss)
        found[f"loss {number}"] = settings.of_loss(model)
    optimizers = list(map(made, classes(keras.optimizers)))
    optimizers += [
        keras.optimizers.SGD(made(c)) for c in classes(keras.optimizers.schedules)
    ]
    for number, optimizer in enumerate(
        [*optimizers, keras.optimizers.SGD(lambda: 0.1)]
    ):
        found[f"optimizer {number}"] = settings.of_optimizer(optimizer)
    return found


if __name__ == "__main__":
    random.seed(), np.random.seed()
    print(json.dumps(all_settings()))
