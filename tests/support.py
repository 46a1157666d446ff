"""Small models, and a way to find their weights that relies on no code under test."""

import importlib
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from ckptstructs import List, Mapping, UniqueNameTracker
from tests.optional import HAS_TENSORFLOW, tf

keras = tf.keras if HAS_TENSORFLOW else importlib.import_module("keras")
KERAS_PACKAGE = keras.layers.Layer.__module__.split(".")[0]
KERAS_3 = hasattr(keras, "ops")
BACKEND = keras.backend.backend()
ON_TENSORFLOW = BACKEND == "tensorflow"
Variable = keras.Variable if KERAS_3 else tf.Variable
ops = keras.ops if KERAS_3 else tf
register = keras.utils.register_keras_serializable("tests")

needs_tensorflow = pytest.mark.skipif(not ON_TENSORFLOW, reason="TensorFlow backend")
needs_jax = pytest.mark.skipif(BACKEND != "jax", reason="JAX backend")
needs_torch = pytest.mark.skipif(BACKEND != "torch", reason="torch backend")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX")
needs_keras_3 = pytest.mark.skipif(not KERAS_3, reason="Keras 3")
needs_keras_2 = pytest.mark.skipif(KERAS_3, reason="Keras 2")

REPOSITORY = pathlib.Path(__file__).parent.parent
OLD_CHECKPOINTS = REPOSITORY / "tests" / "data" / "old"
WIDTH = 3
RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, WIDTH)).astype("float32")
Y = RNG.normal(size=(8, WIDTH)).astype("float32")


def dense(**kwargs):
    return keras.layers.Dense(WIDTH, **kwargs)


def built(layer):
    layer(X)
    return layer


def ones():
    return np.ones(WIDTH, "float32")


def to_numpy(tensor):
    return np.array(ops.convert_to_numpy(tensor) if KERAS_3 else tensor)


@register
class Gain(tf.Module):
    """Creates its variable on the first call, as modules often do."""

    def __init__(self):
        super().__init__()
        self.gain = None

    def __call__(self, x):
        if self.gain is None:
            with tf.init_scope():
                self.gain = tf.Variable(ones())
        return x * tf.cast(self.gain, x.dtype)

    def get_config(self):
        return {}

    @classmethod
    def from_config(cls, config):
        return cls()


class Wrapper(tf.Module):
    """A module that holds a Keras layer."""

    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def __call__(self, x):
        return forward(self.parts, x)


@register
class Tally(keras.layers.Layer):
    """A layer that holds a metric."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.mean = keras.metrics.Mean(name="tally")

    def call(self, x):
        return forward(self.mean, x)


class _TakesParts:
    """The config of a layer or model whose constructor is given its `parts`."""

    def get_config(self):
        parts = keras.utils.serialize_keras_object(self.parts)
        return {"name": self.name, "parts": parts}

    @classmethod
    def from_config(cls, config):
        parts = keras.utils.deserialize_keras_object(config["parts"])
        return cls(parts, name=config["name"])


@register
class Block(_TakesParts, keras.layers.Layer):
    def __init__(self, parts, **kwargs):
        super().__init__(**kwargs)
        self.parts = parts

    def call(self, x, training=None):
        return forward(self.parts, x)


@register
class Net(_TakesParts, keras.Model):
    def __init__(self, parts, **kwargs):
        super().__init__(**kwargs)
        self.parts = parts

    def call(self, x, training=None):
        return forward(self.parts, x)


def is_variable(value):
    return isinstance(value, tf.Variable) or hasattr(value, "_deferred_initialize")


def entries(parts, path=()):
    """Yields (path, entry) through nested containers, whatever their key order."""
    if isinstance(parts, Mapping | UniqueNameTracker | dict):
        for key in sorted(parts.keys(), key=str):
            yield from entries(parts[key], (*path, key))
    elif isinstance(parts, List | list | tuple):
        for index, part in enumerate(parts):
            yield from entries(part, (*path, index))
    else:
        yield path, parts


def forward(parts, x):
    for _, entry in entries(parts):
        if is_variable(entry):
            x = x + ops.tanh(x * ops.cast(entry, x.dtype)) / 16
        elif isinstance(entry, keras.metrics.Metric):
            # On JAX, Keras keeps metrics out of a training step's forward pass.
            if BACKEND != "jax" and not tf.distribute.in_cross_replica_context():
                entry.update_state(x)
        elif callable(entry):
            y = entry(x)
            x = ops.cast(x, y.dtype) + ops.tanh(y) / 16
    return x


if ON_TENSORFLOW:
    forward = tf.autograph.experimental.do_not_convert(forward)


def variables(value):
    """Maps a path to every variable that is really in `value`."""
    found = {}
    for path, entry in entries(value):
        if is_variable(entry):
            own = {(): entry}
        elif hasattr(entry, "parts"):
            own = variables(entry.parts)
        elif isinstance(entry, keras.Model):
            own = variables([layer for layer in entry.layers if layer.weights])
        elif type(entry).__name__ == "SeedGenerator":
            own = {(): entry.state}
        else:
            own = {(index,): v for index, v in enumerate(entry.variables)}
        found.update({path + tail: v for tail, v in own.items()})
    return found


def values(value):
    return {path: np.array(v.numpy()) for path, v in variables(value).items()}


def random_like(variable):
    dtype = np.dtype(getattr(variable.dtype, "name", variable.dtype))
    low, high = (1, 100) if dtype.kind in "iu" else (0.1, 0.6)
    return RNG.uniform(low, high, tuple(variable.shape)).astype(dtype)


def randomised(host):
    """Builds `host`, and gives every one of its variables a new random value."""
    if isinstance(host, List | Mapping | dict):
        forward(host, ops.convert_to_tensor(X))
    else:
        host(X)
    for variable in variables(host).values():
        variable.assign(random_like(variable))
    return host


def assert_same(expected, actual):
    """Takes two hosts, or their `values`."""
    expected, actual = (
        v if type(v) is dict and all(type(key) is tuple for key in v) else values(v)
        for v in (expected, actual)
    )
    assert expected, "there are no weights to compare"
    assert expected.keys() == actual.keys()
    for path, value in expected.items():
        np.testing.assert_array_equal(actual[path], value, err_msg=str(path))


def moved(before, host):
    """The paths whose values are no longer those in `before`."""
    now = values(host)
    return {path for path in before if not np.array_equal(before[path], now[path])}


def fit(model, optimizer=None, **compile_options):
    """Compiles, fits one batch, and returns the paths of the weights that moved."""
    before = values(model)
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **compile_options)
    model.fit(X, Y, verbose=0)
    return moved(before, model)


def python(*arguments, **options):
    """Starts Python in a process of its own, where `tests` can be imported."""
    environment = {
        **os.environ,
        "PYTHONPATH": str(REPOSITORY),
        **options.pop("env", {}),
    }
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        text=True,
        **{"stdout": subprocess.PIPE, **options},
    )


def run_python(*arguments, **options):
    """Runs Python to a clean end, and returns what it printed."""
    process = python(*arguments, stderr=subprocess.PIPE, **options)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out
