"""Every specimen, through every way to train or look at a model."""

import shutil

import numpy as np
import pytest

from tests.conformance.specimens import MAKERS, every_specimen, new
from tests.optional import tf
from tests.support import (
    BACKEND,
    KERAS_3,
    Wrapper,
    X,
    Y,
    assert_same,
    entries,
    fit,
    keras,
    moved,
    needs_tensorflow,
    randomised,
    to_numpy,
    values,
    variables,
)

pytestmark = every_specimen


def trainable(model):
    paths = {path for path, v in variables(model).items() if v.trainable}
    assert paths
    return paths


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit(specimen, jit_compile):
    if jit_compile and BACKEND == "torch":
        pytest.skip("torch.compile takes minutes")
    model = new(specimen)

    assert fit(model, jit_compile=jit_compile) >= trainable(model)


def test_fit_builds_the_entries(specimen):
    model = MAKERS[specimen](False)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(X, Y, verbose=0)
    before = values(model)
    model.fit(X, Y, verbose=0)

    assert before.keys() == variables(new(specimen)).keys()
    assert moved(before, model) >= trainable(model)


def tape_step(model):
    before = values(model)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(X) - Y))
    weights = model.trainable_variables
    gradients = tape.gradient(loss, weights)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.assign_sub(gradient)
    return moved(before, model)


@needs_tensorflow
def test_gradient_tape(specimen):
    model = new(specimen)

    assert tape_step(model) >= trainable(model)


@needs_tensorflow
def test_a_module_as_the_host(specimen, tmp_path):
    def host(backwards):
        model = MAKERS[specimen](backwards)
        [block] = [x for x in [model, *model.layers] if hasattr(x, "parts")]
        return randomised(Wrapper(block.parts))

    source, target = host(False), host(True)

    assert tape_step(source) >= trainable(source)
    path = tf.train.Checkpoint(source).write(str(tmp_path / "host"))
    tf.train.Checkpoint(target).read(path).assert_consumed()
    assert_same(source, target)


def test_freezing_and_thawing(specimen):
    model = new(specimen)
    weights = trainable(model)
    host = keras.Sequential([keras.Input((3,)), model, keras.layers.Dense(3)])
    host.compile("sgd", "mse")

    for thawed in (False, True):
        model.trainable = thawed
        before = values(model)
        fit(host)
        assert moved(before, model) & weights == (weights if thawed else set())


@pytest.mark.usefixtures("mixed_precision")
def test_mixed_precision(specimen):
    model = new(specimen)

    assert fit(model, keras.optimizers.Adam(0.01)) >= trainable(model)
    assert {tf.as_dtype(w.dtype) for w in model.trainable_weights} == {tf.float32}


@needs_tensorflow
def test_mirrored_strategy(specimen, two_replicas, tmp_path):
    with two_replicas.scope():
        model = new(specimen)
        assert fit(model) >= trainable(model)
    model.save_weights(str(tmp_path / "net.weights.h5"))
    target = new(specimen, backwards=True)
    target.load_weights(str(tmp_path / "net.weights.h5"))

    assert_same(model, target)


@pytest.mark.skipif(not KERAS_3, reason="Keras 3")
def test_quantize(specimen, tmp_path):
    source, target = new(specimen), new(specimen, backwards=True)
    for model in (source, target):
        model.quantize("int8")
    source.save_weights(str(tmp_path / "net.weights.h5"))
    target.load_weights(str(tmp_path / "net.weights.h5"))

    for _, entry in entries(getattr(source, "parts", None) or source.layers):
        if isinstance(entry, keras.layers.Dense):
            assert entry.dtype_policy.name.startswith("int8")
    np.testing.assert_array_equal(to_numpy(target(X)), to_numpy(source(X)))


@pytest.mark.parametrize("expand_nested", [False, True])
def test_summary(specimen, expand_nested):
    model, lines = new(specimen), []
    model.summary(
        expand_nested=expand_nested, print_fn=lambda line, **_: lines.append(line)
    )

    distinct = {id(v): v for v in variables(model).values() if v.trainable}
    count = sum(np.prod(variable.shape) for variable in distinct.values())
    assert f"Trainable params: {count} " in "\n".join(lines)


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_plot_model(specimen, tmp_path):
    model = keras.Sequential([keras.Input((3,)), new(specimen)])
    keras.utils.plot_model(model, str(tmp_path / "net.png"), expand_nested=True, dpi=30)

    assert (tmp_path / "net.png").read_bytes().startswith(b"\x89PNG")
