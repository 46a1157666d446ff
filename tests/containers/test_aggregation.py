"""What a container, and its host, report about the entries."""

import numpy as np
import pytest

from ckptstructs import List, Mapping
from tests.optional import tf
from tests.support import (
    ON_TENSORFLOW,
    Block,
    Gain,
    Net,
    Tally,
    Variable,
    Wrapper,
    X,
    built,
    dense,
    fit,
    keras,
    needs_keras_2,
    needs_tensorflow,
    ones,
    randomised,
    to_numpy,
    variables,
)

pytestmark = pytest.mark.stack


def every_trainable_kind():
    kinds = [dense(), Variable(ones()), List([dense()])]
    if ON_TENSORFLOW:
        kinds += [tf.Variable(ones()), Gain(), Wrapper([dense()])]
    return kinds


def test_layers_are_the_direct_entries_each_once():
    layer, inner = dense(), List([dense()])
    items = List([layer, Variable(ones()), keras.metrics.Mean(), inner, layer])

    assert items.layers == [layer, inner]


def test_a_built_host_sees_entries_added_through_another_name():
    tower = List([dense()])
    net = randomised(Net(Mapping(tower=tower)))
    tower.extend(every_trainable_kind())
    randomised(net)

    assert len(net.weights) == len(variables(net))
    assert fit(net) == set(variables(net))


def test_a_shared_entry_is_counted_once():
    shared = every_trainable_kind()
    once = len(randomised(Net(List(shared))).weights)
    net = randomised(Net(Mapping(a=List(shared + shared), b=List(shared))))

    assert len(net.weights) == len(net.trainable_weights) == once
    assert len(net.parts.variables) == once


def test_a_non_trainable_variable_stays_so_when_thawed():
    fixed = Variable(ones(), trainable=False)
    items = List([fixed, Variable(ones())])
    items.trainable = False
    assert len(items.non_trainable_weights) == 2
    items.trainable = True

    assert len(items.trainable_variables) == 1
    assert [id(v) for v in items.non_trainable_variables] == [id(fixed)]


def test_an_entry_added_to_a_frozen_container_is_frozen_with_it():
    frozen = List()
    frozen.trainable = False
    frozen.extend(every_trainable_kind())
    net = randomised(Net(Mapping(frozen=frozen, top=dense())))

    assert not frozen[0].trainable
    assert {path[0] for path in fit(net)} == {"top"}
    frozen.trainable = True
    assert fit(net) == set(variables(net))


def test_losses_of_every_sort():
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(x[0, 0] * 0 + 5)
            return x

    regularized = dense(kernel_regularizer=keras.regularizers.L2(1.0))
    penalty = Wrapper(Penalty()) if ON_TENSORFLOW else Penalty()
    net = randomised(Net(Mapping(a=List([regularized, regularized]), b=penalty)))
    net(X)

    expected = 5 + np.square(regularized.kernel.numpy()).sum()
    for owner in (net, net.parts):
        assert sum(map(to_numpy, owner.losses)) == pytest.approx(expected)


@pytest.mark.parametrize("around", [lambda parts: parts, Block])
def test_the_host_lists_each_metric_once(around):
    bare = keras.metrics.Mean(name="bare")
    parts = Mapping(a=List([bare, dense()]), b=List([bare]))
    net = built(Net(around(parts)))

    assert net.metrics == parts.metrics == [bare]


def test_the_host_lists_the_metric_of_an_entry_once():
    tally = Tally()
    net = built(Net(Mapping(deep=List([tally]))))

    assert net.metrics == net.parts.metrics == [tally.mean]


def test_the_host_lists_the_metric_of_a_model_entry():
    mean = keras.metrics.Mean()

    assert built(Net(List([Net(mean)]))).metrics == [mean]


@needs_tensorflow
def test_a_module_that_replaces_its_variable():
    gain = built(Gain())
    items = List([gain])
    assert len(items.weights) == 1
    gain.gain = tf.Variable(ones() * 7)

    assert [weight.numpy().tolist() for weight in items.weights] == [[7, 7, 7]]


@needs_tensorflow
def test_the_constraint_of_a_raw_variable_holds():
    net = Net(List([tf.Variable(ones(), constraint=tf.zeros_like)]))
    fit(built(net))

    assert not net.parts[0].numpy().any()


@needs_tensorflow
def test_a_container_is_one_argument_to_a_function():
    items = List([built(dense())])

    assert tf.nest.flatten(items) == [items]
    output = tf.function(lambda layers, x: layers[0](x))(items, X)
    np.testing.assert_allclose(output, items[0](X), 1e-5)


@needs_keras_2
def test_loading_finalizes_nested_layers(tmp_path):
    source, target = (built(Net(List([keras.layers.Normalization()]))) for _ in "ab")
    source.parts[0].adapt(X * 5 + 2)
    source.save_weights(tmp_path / "net")
    target.load_weights(tmp_path / "net")

    np.testing.assert_array_equal(target(X), source(X))


@needs_keras_2
def test_resetting_states_reaches_nested_layers():
    rnn = keras.layers.GRU(3, stateful=True)
    net = Net(List([List([rnn])]))
    net(tf.ones((1, 1, 3)))
    assert rnn.states[0].numpy().any()
    net.reset_states()

    assert not rnn.states[0].numpy().any()
