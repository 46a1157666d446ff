"""An entry added after training began must not go untrained in silence."""

import pytest

from ckptstructs import CheckpointWarning, List, Mapping
from tests.optional import tf
from tests.support import (
    Block,
    Net,
    X,
    Y,
    dense,
    fit,
    keras,
    needs_keras_2,
    needs_tensorflow,
    randomised,
    variables,
)

pytestmark = pytest.mark.stack


def expect_warning():
    return pytest.warns(CheckpointWarning, match="Compile the model again")


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize("key", ["full", "empty"])
def test_after_fit(key, run_eagerly):
    net = randomised(Net(Mapping(full=List([dense()]), empty=List())))
    fit(net, run_eagerly=run_eagerly)

    with expect_warning() as caught:
        net.parts[key].append(dense())
    net.parts[key].append(dense())

    assert [warning.filename for warning in caught] == [__file__]
    assert fit(randomised(net)) == set(variables(net))
    with expect_warning():
        net.parts[key].append(dense())


def test_from_a_callback():
    net = randomised(Net(List([dense()])))
    net.compile("sgd", "mse")

    class Grow(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            net.parts.append(dense())

    with expect_warning():
        net.fit(X, Y, verbose=0, callbacks=[Grow()])


def test_as_an_error_the_warning_leaves_the_container_unchanged():
    net = randomised(Net(List([dense()])))
    fit(net)

    with pytest.raises(CheckpointWarning):
        net.parts.append(dense())
    assert len(net.parts) == 1


@needs_tensorflow
def test_after_a_gradient_tape():
    net = randomised(Net(List([dense()])))
    with tf.GradientTape():
        net(X)

    with expect_warning():
        net.parts.append(dense())


@needs_tensorflow
def test_after_predict_has_traced_the_model():
    net = randomised(Net(List([dense()])))
    net.predict(X, verbose=0)

    with expect_warning():
        net.parts.append(dense())


@needs_keras_2
def test_after_fit_in_graph_mode():
    with tf.Graph().as_default(), tf.compat.v1.Session():
        net = Net(List([dense()]))
        net.compile("sgd", "mse")
        net.fit(X, Y, verbose=0)

        with expect_warning():
            net.parts.append(dense())


def test_building_and_inspecting_are_not_training(tmp_path):
    parts = List([dense()])
    inputs = keras.Input((3,))
    model = keras.Model(inputs, Block(parts)(inputs))
    model(X)
    model.compile("sgd", "mse")
    model.summary(print_fn=lambda *args, **kwargs: None)
    model.save_weights(str(tmp_path / "net.weights.h5"))
    assert (len(model.trainable_weights), model.losses) == (2, [])

    parts.append(dense())

    assert fit(randomised(model)) == set(variables(model))


def test_growing_during_the_first_trace_is_in_time():
    class Grower(keras.layers.Layer):
        def build(self, shape):
            self.parts = List()
            while len(self.parts) < 2:
                self.parts.append(dense())
                self.parts[-1].build(shape)

        def call(self, x):
            return self.parts[1](self.parts[0](x))

    net = Net(List([Grower()]))
    net.compile("sgd", "mse")
    net.fit(X, Y, verbose=0)

    assert len(net.trainable_weights) == 4
