"""An optimizer's state follows the variables that it belongs to."""

import numpy as np
import pytest

from ckptstructs import CheckpointError, MismatchError, load_weights, save_weights
from tests.optional import tf
from tests.support import (
    KERAS_3,
    Net,
    X,
    Y,
    assert_same,
    dense,
    keras,
    needs_keras_2,
    needs_tensorflow,
    randomised,
    values,
)

optimizers = keras.optimizers
on_every_stack = pytest.mark.stack


def compiled(optimizer, keys="ab", steps=0):
    net = randomised(Net({key: dense() for key in keys}))
    net.compile(optimizer, "mse", run_eagerly=True, jit_compile=False)
    for _ in range(steps):
        net.train_on_batch(X, Y)
    return net


def assert_same_next_step(source, target):
    for net in (source, target):
        net.train_on_batch(X, Y)
    assert_same(source, target)


class Halving(optimizers.schedules.LearningRateSchedule):
    """Has no config, as is common."""

    def __call__(self, step):
        return 0.1 / (1 + tf.cast(step, "float32"))


MAKERS = {
    name: getattr(optimizers, name)
    for name in dir(optimizers)
    if name[0].isupper() and "Optimizer" not in name
} | {
    "momentum": lambda: optimizers.SGD(momentum=0.9),
    "amsgrad": lambda: optimizers.Adam(amsgrad=True, use_ema=True),
    "centered": lambda: optimizers.RMSprop(momentum=0.5, centered=True),
    "schedule": lambda: optimizers.Adam(Halving()),
    "scaled": lambda: keras.mixed_precision.LossScaleOptimizer(optimizers.Adam()),
}
if hasattr(optimizers, "MultiOptimizer"):
    MAKERS["several"] = lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Adam(), {".*bias": optimizers.RMSprop()})
    )
if KERAS_3:
    MAKERS["accumulating"] = lambda: optimizers.Adam(gradient_accumulation_steps=3)
else:
    del MAKERS["Nadam"]  # Run eagerly, it keeps a count in a Python int.
    MAKERS["legacy"] = optimizers.legacy.Adam
    MAKERS["legacy momentum"] = lambda: optimizers.legacy.SGD(momentum=0.9)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[on_every_stack] * (name in ("Adam", "SGD", "scaled")))
        for name in MAKERS
    ],
)
def test_training_resumes_in_another_key_order(name, path):
    source, target = compiled(MAKERS[name](), steps=2), compiled(MAKERS[name](), "ba")
    report = load_weights(target, save_weights(source, path))

    assert not report.ignored
    assert int(target.optimizer.iterations.numpy()) == int(
        source.optimizer.iterations.numpy()
    )
    assert_same_next_step(source, target)


@on_every_stack
@needs_tensorflow
def test_two_optimizers_in_a_dict_root(path):
    def make(keys):
        net = randomised(Net({key: dense() for key in keys}))
        return {"net": net, "a": optimizers.Adam(), "b": optimizers.RMSprop()}

    def step(root):
        for key in "ab":
            weights = root["net"].parts[key].trainable_weights
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(root["net"](X))
            gradients = tape.gradient(loss, weights)
            root[key].apply_gradients(zip(gradients, weights, strict=True))

    source, target = make("ab"), make("ba")
    step(source)
    report = load_weights(target, save_weights(source, path))
    for root in (source, target):
        step(root)

    assert "a/momentums/net/parts/a/kernel" in report.loaded
    assert_same(source["net"], target["net"])


@needs_keras_2
def test_graph_mode(path):
    source = compiled(optimizers.legacy.Adam(), steps=2)
    save_weights(source, path)
    source.train_on_batch(X, Y)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        target = Net({key: dense() for key in "ba"})
        target.predict(X)
        target.compile(optimizers.legacy.Adam(), "mse")
        load_weights(target, path)
        target.train_on_batch(X, Y)
        kernel = session.run(target.parts["a"].kernel)

    np.testing.assert_allclose(kernel, source.parts["a"].kernel, 1e-5)


@on_every_stack
def test_an_optimizer_on_one_side_is_ignored(path):
    trained, bare = (
        compiled("adam", steps=1),
        randomised(Net({k: dense() for k in "ab"})),
    )

    report = load_weights(bare, save_weights(trained, path))
    assert "optimizer/momentums/parts/a/kernel" in report.ignored
    assert len(report.loaded) == 4

    before = values(list(trained.optimizer.variables))
    report = load_weights(trained, save_weights(randomised(bare), path))
    assert "optimizer/iterations" in report.ignored
    assert_same(before, list(trained.optimizer.variables))
    assert_same(bare, trained)


def test_weights_from_before_training_load_after_it(path):
    net = compiled("adam")
    start = values(net)
    save_weights(net, path)
    net.train_on_batch(X, Y)

    assert "optimizer/iterations" in load_weights(net, path).ignored
    assert_same(start, net)


def test_an_optimizer_that_a_dict_root_names_is_required(path):
    net = compiled("adam")
    save_weights({"net": net}, path)

    with pytest.raises(
        MismatchError, match=r"missing from the file: +extra/iterations"
    ):
        load_weights({"net": net, "extra": optimizers.Adam()}, path)


def test_skipping_a_variable_skips_its_slots(path):
    source, target = compiled("adam", steps=1), compiled("adam", "ac")
    report = load_weights(
        target, save_weights(source, path), skip=["parts/b", "parts/c"]
    )

    assert "optimizer/momentums/parts/a/bias" in report.loaded
    assert "optimizer/momentums/parts/b/bias" in report.ignored
    target.train_on_batch(X, Y)
    save_weights(source, path, skip="parts/b")
    assert not [key for key, _ in tf.train.list_variables(str(path)) if "/b/" in key]


@on_every_stack
@pytest.mark.parametrize("other", ["rmsprop", lambda: optimizers.Adam(amsgrad=True)])
def test_a_failed_load_leaves_the_optimizer_unbuilt(other, path):
    save_weights(compiled("adam", steps=1), path)
    target = compiled(other() if callable(other) else other)
    before = values([target, *target.optimizer.variables])

    with pytest.raises(MismatchError, match=r'skip=\["optimizer"\]'):
        load_weights(target, path)
    assert_same(before, [target, *target.optimizer.variables])
    load_weights(target, path, skip="optimizer")
    target.train_on_batch(X, Y)


def test_slots_cannot_be_saved_without_their_variables(path):
    with pytest.raises(CheckpointError, match="optimizer: it has slots"):
        save_weights({"optimizer": compiled("adam", steps=1).optimizer}, path)


def step_on(optimizer, net):
    weights = net.trainable_weights
    optimizer.apply_gradients([(weight * 1.0, weight) for weight in weights])


@needs_tensorflow
@pytest.mark.parametrize("name", ["scaled", "several"])
def test_a_wrapper_that_trains_one_of_two_models(name, path):
    if name not in MAKERS:
        pytest.skip("this Keras has no MultiOptimizer")

    def make():
        nets = {key: randomised(Net([dense()])) for key in ("trained", "other")}
        return nets, MAKERS[name]()

    source, target = make(), make()
    step_on(source[1], source[0]["trained"])
    load_weights(target, save_weights(source, path))
    for nets, optimizer in (source, target):
        step_on(optimizer, nets["trained"])

    assert_same(source[0], target[0])


@on_every_stack
def test_a_model_that_was_frozen_after_it_was_compiled(path):
    source, target = compiled("adam", steps=2), compiled("adam", "ba")
    source.trainable = target.trainable = False
    load_weights(target, save_weights(source, path))
    source.trainable = target.trainable = True

    assert_same_next_step(source, target)


@on_every_stack
def test_the_moving_average_of_a_new_weight_starts_at_that_weight(path):
    source = compiled(optimizers.SGD(0.0, use_ema=True), steps=2)
    target = compiled(optimizers.SGD(0.0, use_ema=True), "abc")
    load_weights(target, save_weights(source, path), skip="parts/c")
    before = values(target.parts["c"])
    # `fit` ends by putting each average in its weight's place.
    target.fit(X, Y, verbose=0)

    for key, value in values(target.parts["c"]).items():
        np.testing.assert_allclose(value, before[key], 1e-5)


@needs_tensorflow
def test_moving_averages_never_overwrite_another_models_weights(path):
    def make():
        nets = {key: randomised(Net([dense()])) for key in ("trained", "other")}
        averaging = optimizers.SGD(use_ema=True, ema_overwrite_frequency=1)
        return nets | {"optimizer": averaging}

    source, target = make(), make()
    step_on(source["optimizer"], source["trained"])
    save_weights(source, path, skip="other")
    load_weights(target, path, allow_missing=True)
    before = values(randomised(target["other"]))
    step_on(target["optimizer"], target["trained"])

    assert_same(before, target["other"])
