"""`load_into_new`. The oracle is making the model as usual, and then loading."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CorruptCheckpointError,
    List,
    MismatchError,
    load_into_new,
    load_weights,
    read_weights,
    save_weights,
)
from tests.formats.foreign.writers import WRITERS, scrambled
from tests.support import KERAS_3, X, Y, keras, needs_keras_3, to_numpy

pytestmark = pytest.mark.stack
IS_PUT_OFF = KERAS_3 and hasattr(keras.Variable, "_initialize_with_initializer")
L = keras.layers


class Counted(keras.initializers.Initializer):
    """Notes the name of each weight that it fills."""

    calls = []  # noqa: RUF012

    def __init__(self, name):
        self.name = name

    def __call__(self, shape, dtype=None):
        Counted.calls.append(self.name)
        return keras.initializers.RandomNormal(seed=len(self.name))(shape, dtype)

    def get_config(self):
        return {"name": self.name}


@pytest.fixture(autouse=True)
def calls():
    Counted.calls = []
    return Counted.calls


def dense(name, units=3):
    return L.Dense(units, kernel_initializer=Counted(name), name=name)


class Block(L.Layer):
    """Keras builds it by tracing its call."""

    def __init__(self):
        super().__init__(name="block")
        self.inner, self.drop = dense("inner"), L.Dropout(0.5, seed=1)

    def call(self, x):
        return x + self.drop(self.inner(x))


def stack(units=3):
    layers = [dense("body"), Block(), L.BatchNormalization(), dense("head", units)]
    return keras.Sequential([keras.Input((3,)), *layers])


def compiled():
    (model := stack()).compile("adam", "mse", jit_compile=False)
    return model


def assert_equal(one, other):
    assert len(one.weights) > 0
    np.testing.assert_equal(one.get_weights(), other.get_weights())


def assert_initialised(calls, *names):
    assert sorted(calls) == sorted(names) or not IS_PUT_OFF


def test_no_initializer_runs_and_the_model_trains_and_saves_like_any_other(path, calls):
    (source := scrambled(compiled())).train_on_batch(X, Y)
    save_weights(source, path)
    calls.clear()
    model = load_into_new(compiled, path)
    assert_initialised(calls)
    assert {type(v) for v in model.weights} == {type(v) for v in source.weights}

    load_weights(usual := compiled(), path)
    for one in (model, usual):
        one.train_on_batch(X, Y)
    assert_equal(model, usual)
    assert_equal(load_into_new(stack, save_weights(model, path)), usual)


@needs_keras_3
@pytest.mark.parametrize("kind", [*WRITERS, "safetensors"])
def test_any_format(kind, tmp_path, calls):
    source = scrambled(stack())
    write = WRITERS.get(kind, lambda m, at: save_weights(m, at / "m.safetensors"))
    file = write(source, tmp_path)
    calls.clear()

    assert_equal(load_into_new(stack, file), source)
    assert_initialised(calls)


@pytest.mark.parametrize("options", [{"skip": "head"}, {"grow": "head"}])
def test_what_the_file_does_not_fill_is_initialised_as_usual(options, path, calls):
    save_weights(scrambled(stack()), path)
    load_weights(usual := stack(5), path, **options)
    calls.clear()

    assert_equal(load_into_new(lambda: stack(5), path, **options), usual)
    assert_initialised(calls, "head")


READS = {
    "numpy": lambda model: model.layers[0].kernel.numpy(),
    "get_weights": lambda model: model.get_weights()[0],
    "an operation": lambda model: to_numpy(model.layers[0].kernel * 1),
    "a call": lambda model: to_numpy(model(X)),
    "predict": lambda model: model.predict_on_batch(X),
}


def in_another_thread(model):
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: to_numpy(model.layers[0].kernel * 1)).result()


def in_a_file(model):
    with read_weights(save_weights(model, "memory://bucket/made")) as file:
        return file["body/kernel"]


READS |= {"another thread": in_another_thread, "a save": in_a_file}


@pytest.mark.parametrize("skip_frozen", [False, True])
def test_what_make_has_loaded_stays(skip_frozen, tmp_path):
    base, others = save_weights(scrambled(stack()), tmp_path / "base"), []

    def make():
        others.append(stack())
        for model in (others[-1], made := stack()):
            load_weights(model, base)
        made.get_layer("body").trainable = False
        return made

    scrambled((tuned := make()).get_layer("head"))
    path = save_weights(tuned, tmp_path / "tuned", skip_frozen=skip_frozen)

    assert_equal(load_into_new(make, path, skip=() if skip_frozen else "body"), tuned)
    assert_equal(*others)


@pytest.mark.parametrize("kind", ["closure", "array"])
def test_an_initializer_is_as_it_was_when_its_weight_was_made(kind, path):
    def make():
        layers, values = [], np.zeros((3, 3), "float32")
        for number in range(3):
            values += 1

            def closure(shape, dtype=None):
                return np.full(shape, number, "float32")  # noqa: B023

            start = (
                closure if kind == "closure" else keras.initializers.Constant(values)
            )
            layers.append(L.Dense(3, kernel_initializer=start, name=f"d{number}"))
            layers[-1].build((None, 3))
        return keras.Sequential([keras.Input((3,)), *layers])

    assert_equal(load_into_new(make, save_weights(make(), path), skip="d0"), make())


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_make_reads_real_values(read, path):
    source, seen = scrambled(stack()), []

    def make():
        seen.append(np.array(read(model := stack())))
        return model

    assert_equal(load_into_new(make, save_weights(source, path)), source)
    np.testing.assert_allclose(seen[0], read(stack()), atol=1e-6)


def test_what_make_assigns_or_keeps_elsewhere_stays(path):
    others = []

    def make():
        others.append(stack())
        (model := stack()).layers[-1].kernel.assign(np.full((3, 3), 7, "float32"))
        return model

    model = load_into_new(make, save_weights(scrambled(stack()), path), skip="head")
    assert (model.layers[-1].kernel.numpy() == 7).all()
    assert_equal(others[0], stack())


def damage(prefix):
    [file] = prefix.parent.glob(f"{prefix.name}.data-*")
    kernel = load_into_new(stack, prefix).layers[0].kernel.numpy().tobytes()
    assert kernel in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(kernel, kernel[::-1]))


@pytest.mark.parametrize("error", [KeyError, MismatchError, CorruptCheckpointError])
def test_after_a_failure_keras_is_as_it_was(error, path, calls):
    made, units = [], 5 if error is MismatchError else 3
    save_weights(scrambled(stack()), path)
    if error is CorruptCheckpointError:
        damage(path)

    def make():
        made.append(stack(units))
        return {}["none"] if error is KeyError else made[0]

    with pytest.raises(error):
        load_into_new(make, path)
    calls.clear()
    dense("next").build((None, 3))
    assert calls == ["next"]
    assert_equal(made[0], stack(units))


def test_a_damaged_step_is_passed_over(tmp_path):
    manager = CheckpointManager(source := scrambled(stack()), tmp_path)
    manager.save(1)
    expected = source.get_weights()
    scrambled(source)
    manager.save(2)
    damage(next(tmp_path.glob("*2.index")).with_suffix(""))
    with pytest.warns(UserWarning, match="damaged"):
        model = load_into_new(stack, tmp_path)

    np.testing.assert_equal(model.get_weights(), expected)


def test_the_models_of_other_threads_are_made_as_usual(path, calls):
    def make():
        calls.clear()
        thread = threading.Thread(target=dense("other").build, args=[(None, 3)])
        thread.start()
        thread.join()
        assert calls == ["other"]
        return stack()

    source = scrambled(stack())
    assert_equal(load_into_new(make, save_weights(source, path)), source)


def test_a_frozen_base_that_make_draws_is_checked(path):
    def make():
        (model := stack()).layers[0].trainable = False
        return model

    scrambled((source := make()).layers[-1])
    save_weights(source, path, skip_frozen=True)
    assert_equal(load_into_new(make, path), source)


def test_bad_arguments(path):
    with pytest.raises(ValueError, match="call load_weights"):
        load_into_new(stack(), path)
    with pytest.raises(TypeError, match="skipp"):
        load_into_new(pytest.fail, path, skipp="head")


class Net(keras.Model):
    def __init__(self, first=None, call=lambda net, x, training: x):
        super().__init__()
        self.function = call
        self.blocks = List(
            [first or dense("first"), Block(), keras.Sequential([dense("last")])]
        )

    def call(self, x, training=None):
        x = self.function(self, x, training)
        for block in self.blocks:
            x = block(x)
        return x


def with_an_extra():
    net = Net(call=lambda net, x, training: net.extra(x) if training else x)
    net.extra = dense("extra")
    return net


IDS = np.ones((8, 2), "int32")
UNBUILT = {
    "subclassed": (Net, X),
    "sequential": (lambda: keras.Sequential([dense("a"), Block()]), X),
    "a layer": (Block, X),
    "tokens": (lambda: Net(L.Embedding(4, 3)), IDS),
    "a dict": (lambda: Net(call=lambda net, x, _: x["a"] + x["b"]), {"a": X, "b": X}),
    "a list": (lambda: Net(call=lambda net, x, _: x[0] + x[1]), [X, X]),
    "a layer for training": (with_an_extra, X),
}


@pytest.mark.parametrize(("make", "x"), UNBUILT.values(), ids=UNBUILT)
def test_a_checkpoint_builds_its_model(make, x, path, calls):
    (source := make())(x, training=True)
    save_weights({"model": scrambled(source)}, path)
    load_weights(model := make(), path, subtree="model")
    assert_equal(model, source)

    calls.clear()
    model = load_into_new(lambda: {"model": make()}, path)["model"]
    assert_initialised(calls)
    np.testing.assert_allclose(to_numpy(model(x)), to_numpy(source(x)), atol=1e-6)


def test_an_unbuilt_model_gets_its_optimizer_and_trains_on(path):
    def make():
        (net := Net()).compile("adam", "mse", jit_compile=False)
        return net

    (source := make()).train_on_batch(X, Y)
    model = load_into_new(make, save_weights(source, path))
    gc.collect()
    assert model.optimizer.iterations.numpy() == 1
    before = model.get_weights()
    model.train_on_batch(X, Y)
    assert not any(map(np.array_equal, before, model.get_weights()))


def test_a_model_that_its_config_cannot_build_is_refused(path):
    class Odd(Block):
        def get_build_config(self):
            return {"input_shape": "none"}

    (source := Odd())(X)
    with pytest.raises(CheckpointError, match="Call the model on a batch"):
        load_weights(Odd(), save_weights(source, path))
