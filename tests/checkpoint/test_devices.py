"""Values go straight to and from each backend's memory, and stay where they were."""

import importlib

import numpy as np
import pytest

from ckptstructs import load_weights, save_weights
from tests.optional import tf
from tests.support import (
    BACKEND,
    RNG,
    Net,
    X,
    Y,
    assert_same,
    dense,
    keras,
    needs_jax,
    needs_keras_3,
    needs_tensorflow,
    needs_torch,
    randomised,
    to_numpy,
    values,
)

pytestmark = pytest.mark.stack
backend = importlib.import_module(BACKEND)


def variable(shape=(4, 6), dtype="float32"):
    numbers = RNG.uniform(0, 100, shape) * (RNG.uniform(size=shape) < 0.5)
    return keras.Variable(np.float32(numbers), dtype=dtype, trainable=False)


@needs_keras_3
@pytest.mark.parametrize(
    "dtype",
    [
        *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "bool"),
        *("int8", "uint8", "int16", "int32", "uint32", "int64"),
    ],
)
def test_each_type_of_keras(dtype, path):
    def root():
        shapes = [(), (0,), (4, 6), (4, 6), (300, 301)]
        cast = (keras.ops.cast(variable(shape).value, dtype) for shape in shapes)
        return [keras.Variable(value, dtype=dtype, trainable=False) for value in cast]

    def contents(made):
        return [to_numpy(keras.ops.cast(v.value, "float32")).tolist() for v in made]

    source, target = root(), root()
    types = [v.value.dtype for v in target]
    load_weights(target, save_weights(source, path))

    assert contents(target) == contents(source)
    assert [v.value.dtype for v in target] == types


@pytest.mark.parametrize("width", [3, 200])
def test_models_loaded_from_one_file_train_apart_and_alike(width, path):
    def model():
        layers = [keras.layers.Dense(n) for n in (width, width, width, 3)]
        made = randomised(keras.Sequential([keras.Input((3,)), *layers]))
        made.compile(keras.optimizers.SGD(1e-12 if width > 3 else 1e-3), "mse")
        return made

    source, trained, idle = model(), model(), model()
    before = values(source)
    for target in (trained, idle):
        load_weights(target, save_weights(source, path))
    for each in (source, trained):
        each.fit(X, Y, epochs=2, shuffle=False, verbose=0)

    assert_same(source, trained)
    assert_same(before, idle)


@needs_tensorflow
@pytest.mark.parametrize("size", [3, 100_000])
def test_a_tensor_that_was_read_before_a_load_keeps_its_values(size, path):
    with tf.device("CPU:1"):
        target = tf.Variable(tf.zeros(size))
    earlier = target.read_value()
    load_weights([target], save_weights([tf.Variable(tf.ones(size))], path))

    assert (earlier.numpy().max(), target.numpy().min()) == (0, 1)
    assert target.device.endswith("CPU:1")


def placements():
    jax = backend
    first, second = jax.devices()
    mesh = jax.sharding.Mesh(np.array([first, second]), ("x",))

    def over(*axes):
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
        return lambda value: jax.device_put(value, sharding)

    def loosely_on_second(value):
        with jax.default_device(second):
            return jax.numpy.array(np.array(value))

    on_second = lambda value: jax.device_put(value, second)  # noqa: E731
    return [
        over("x"),
        over(None, "x"),
        over(),
        on_second,
        loosely_on_second,
        lambda v: v,
    ]


@needs_jax
@pytest.mark.parametrize("shape", [(4, 6), (400, 600)])
def test_a_sharding_that_was_set_by_hand_stays(shape, path):
    def root(places):
        made = [variable(shape) for _ in places]
        for new, place in zip(made, places, strict=True):
            new._value = place(new.value)
        return made

    source, target = root(placements()[::-1]), root(placements())
    before = [(v.value.sharding, v.value.committed) for v in target]
    load_weights(target, save_weights(source, path))

    assert all(v.value._npy_value is None for v in source), "a host copy lives on"
    assert [(v.value.sharding, v.value.committed) for v in target] == before
    assert_same(source, target)


@needs_jax
def test_a_model_parallel_layout_stays(path):
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*kernel"] = ("model", None)

    def layer():
        made = keras.layers.Dense(3)
        made.build((None, 4))
        return made

    with keras.distribution.ModelParallel(layout_map=layouts).scope():
        target = layer()
    source, sharding = layer(), target.kernel.value.sharding
    load_weights(target, save_weights(source, path))

    assert not sharding.is_fully_replicated
    assert target.kernel.value.sharding == sharding
    assert_same(source, target)


@needs_torch
def test_torch_keeps_its_parameters_and_notices_the_change(path):
    source, target = randomised(Net([dense()])), randomised(Net([dense()]))
    parameters = [(id(p), p.data_ptr()) for p in target.parameters()]
    loss = target(backend.ones(1, 3, requires_grad=True)).sum()
    load_weights(target, save_weights(source, path))

    assert [(id(p), p.data_ptr()) for p in target.parameters()] == parameters
    assert_same(source, target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@needs_torch
def test_transposed_and_tied_parameters(path):
    def root():
        tied = backend.nn.Parameter(backend.rand(4, 6))
        transposed = backend.nn.Parameter(backend.rand(6, 4).T)
        return [keras.Variable(value) for value in (transposed, tied, tied)]

    source, target = root(), root()
    load_weights(target, save_weights(source, path))

    assert target[0].value.stride() == (1, 4)
    assert_same(source, target)
