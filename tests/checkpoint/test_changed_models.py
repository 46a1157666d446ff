"""Changes that need no argument to load, and those that no argument may make wrong."""

import contextlib

import numpy as np
import pytest

from ckptstructs import CheckpointWarning, MismatchError, load_weights, save_weights
from tests.checkpoint.refusals import refused
from tests.support import (
    Net,
    X,
    Y,
    assert_same,
    dense,
    keras,
    needs_keras_2,
    needs_keras_3,
    randomised,
    to_numpy,
)

pytestmark = pytest.mark.stack


def compiled(optimizer, is_frozen=False):
    model = randomised(Net([dense(), dense()]))
    model.parts[0].trainable = not is_frozen
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("has_stepped", [False, True])
def test_slots_of_variables_that_are_now_frozen(has_stepped, path):
    source, target = compiled("adam"), compiled("adam", is_frozen=True)
    for model in (source, target)[: 1 + has_stepped]:
        model.train_on_batch(X, Y)
    report = load_weights(target, save_weights(source, path))

    assert "optimizer/momentums/parts/0/kernel" in report.ignored
    for model in (source, target):
        model.train_on_batch(X, Y)
    assert_same(source.parts[1], target.parts[1])


def test_an_rnns_states_at_another_batch_size(path):
    def make(size):
        rnn = keras.layers.LSTM(2, stateful=True, name="rnn")
        return keras.Sequential([keras.Input((2, 3), batch_size=size), rnn])

    source, target = make(4), make(1)
    source(np.ones((4, 2, 3), "float32"))
    report = load_weights(target, save_weights(source, path))

    np.testing.assert_equal(target.get_weights(), source.get_weights())
    assert not any(to_numpy(state).any() for state in target.layers[0].states)
    assert not [name for name in report.loaded if "states" in name]


@needs_keras_2
@pytest.mark.parametrize("stepped", [[], [0], [1]])
def test_a_legacy_optimizer_that_never_took_a_step(stepped, path):
    models = [compiled(keras.optimizers.legacy.Adam()) for _ in "ab"]
    for index in stepped:
        models[index].train_on_batch(X, Y)
    load_weights(models[1], save_weights(models[0], path))

    assert_same(*models)


@needs_keras_3
@pytest.mark.parametrize("is_saved", [True, False])
def test_int8_codes_and_float_weights_never_load_as_each_other(is_saved, path):
    source, target = randomised(Net(dense())), randomised(Net(dense()))
    (source if is_saved else target).parts.quantize("int8")
    save_weights(source, path)

    with pytest.raises(MismatchError, match="quantize both alike"):
        load_weights(target, path, allow_missing=True, allow_unused=True)


@needs_keras_3
def test_a_slot_that_copies_its_weight_starts_from_the_loaded_one(path):
    class Anchored(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.anchors = [self.add_variable_from_reference(v, "a") for v in variables]
            for anchor, variable in zip(self.anchors, variables, strict=True):
                anchor.assign(variable)

    source, target = randomised(Net([dense(), dense()])), compiled(Anchored())
    target.optimizer.build(target.trainable_variables)
    load_weights(target, save_weights(source, path))

    assert_same(list(source.trainable_variables), list(target.optimizer.anchors))


def test_replacing_a_vocabulary_that_the_constructor_was_given_warns(path):
    source, target = (keras.layers.StringLookup(vocabulary=[word]) for word in "ab")
    with pytest.warns(CheckpointWarning, match="its constructor was given"):
        load_weights(target, save_weights(source, path))

    assert target.get_vocabulary()[1:] == ["a"]
    load_weights(target, path)  # The same one again is no news.


JOINS = {
    "Concatenate": lambda parts: keras.layers.Concatenate()(parts),
    "Subtract": lambda parts: keras.layers.Subtract()(parts),
    "Attention": lambda parts: keras.layers.Attention()(parts),
    "minus": lambda parts: parts[0] - parts[1],
    "plus": lambda parts: parts[0] + parts[1],
    "Multiply": lambda parts: keras.layers.Multiply()(parts),
}
BRANCHES = {
    "layers": lambda x: [dense(name="a")(x), dense(name="b")(x)],
    "activations": lambda x: [keras.layers.Activation(a)(x) for a in ("relu", "tanh")],
}


@pytest.mark.parametrize("branch", BRANCHES.values(), ids=BRANCHES)
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_inputs_that_changed_places_are_refused_unless_that_changes_nothing(
    branch, join, path
):
    def make(step):
        x = keras.Input((2, 3))
        return keras.Model(x, dense(name="top")(join(branch(x)[::step])))

    source, target, x = make(1), make(-1), X.reshape(4, 2, 3)
    save_weights(source, path)
    with contextlib.suppress(MismatchError):
        load_weights(target, path)
        np.testing.assert_allclose(to_numpy(target(x)), to_numpy(source(x)), atol=1e-6)
        return
    with pytest.raises(
        MismatchError, match=r'another order(.|\n)*rename={"top": "top"}'
    ):
        load_weights(target, path)

    assert "top/kernel" in load_weights(target, path, rename={"top": "top"}).loaded
    assert not np.allclose(to_numpy(target(x)), to_numpy(source(x)), atol=1e-6)


def test_unnamed_inputs_that_changed_places_are_refused(path):
    def make(step):
        inputs = [keras.Input((2,)), keras.Input((3,))]
        return keras.Model(inputs, dense()(keras.layers.Concatenate()(inputs[::step])))

    with pytest.raises(MismatchError, match="another order"):
        load_weights(make(-1), save_weights(make(1), path))


def test_a_message_about_a_large_model_fits_a_screen(path):
    def make(width):
        layers = [keras.layers.Dense(width) for _ in range(200)]
        return randomised(keras.Sequential([keras.Input((3,)), *layers]))

    message = str(refused(make(2), save_weights(make(3), path)))

    assert len(message) < 80 * 24
    assert message.count("\n") < 24


@pytest.mark.parametrize(
    "branch",
    [
        lambda n, x: keras.layers.Conv1D(2, 2, dilation_rate=n, padding="same")(x),
        lambda n, x: keras.layers.Dense(2)(keras.layers.MaxPooling1D(n)(x)),
        lambda n, x: keras.layers.Dense(2)(x[:, n]),
    ],
)
def test_settings_tell_twins_apart(branch, path):
    def new(order):
        x = keras.Input((6, 2))
        model = keras.Model(x, [branch(n, x) for n in order])
        model.set_weights([np.random.normal(size=w.shape) for w in model.weights])
        return model

    source, target = new([1, 2]), new([2, 1])
    load_weights(target, save_weights(source, path))

    x = np.random.normal(size=(1, 6, 2))
    for one, other in zip(source(x), target(x)[::-1], strict=True):
        np.testing.assert_array_equal(to_numpy(one), to_numpy(other))
