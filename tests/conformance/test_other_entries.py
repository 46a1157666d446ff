"""Entries that are state, but take no part in a forward pass."""

import copy

import pytest

from ckptstructs import CheckpointWarning, List, Mapping
from tests.optional import tf
from tests.support import (
    Gain,
    Net,
    Variable,
    Wrapper,
    assert_same,
    built,
    dense,
    keras,
    needs_tensorflow,
    ones,
    randomised,
)

pytestmark = pytest.mark.stack


def reload(source, target, folder):
    source.save_weights(str(folder / "net.weights.h5"))
    target.load_weights(str(folder / "net.weights.h5"))


def test_an_optimizer(tmp_path):
    def new():
        optimizer, layer = keras.optimizers.Adam(), built(dense())
        optimizer.build(layer.weights)
        return randomised(Net(Mapping(layer=layer, optimizer=optimizer)))

    source, target = new(), new()
    reload(source, target, tmp_path)

    assert_same(source, target)
    assert len(source.weights) == 2


@needs_tensorflow
def test_tables_generators_and_unusual_variables(tmp_path):
    def new(word, number):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        table.insert([word], tf.constant([number], tf.int64))
        net = Net(dense())
        net.extras = Mapping(
            table=table,
            random=tf.random.Generator.from_seed(number),
            text=tf.Variable([word, "\0"], trainable=False),
            half=tf.Variable(tf.constant([number], tf.bfloat16)),
        )
        return built(net)

    source, target = new("é", 7), new("other", 9)
    reload(source, target, tmp_path)

    extras = target.extras
    assert extras["table"].lookup(tf.constant(["é", "other"])).numpy().tolist() == [
        7,
        -1,
    ]
    assert extras["text"].numpy().tolist() == ["é".encode(), b"\0"]
    assert float(extras["half"][0]) == 7
    assert extras["random"].normal(()) == source.extras["random"].normal(())


@needs_tensorflow
def test_state_that_keras_files_cannot_hold_is_refused(tmp_path):
    net = built(Net(List([iter(tf.data.Dataset.range(3))])))

    with pytest.raises(ValueError, match=r"Iterator.*tf\.train\.Checkpoint"):
        net.save_weights(str(tmp_path / "net.weights.h5"))


@needs_tensorflow
def test_a_module_without_a_config_is_named(tmp_path):
    with pytest.raises(NotImplementedError, match="'inner', a Wrapper"):
        Mapping(inner=Wrapper([])).get_config()


def test_a_variable_in_the_file_with_no_entry_is_reported(tmp_path):
    source, target = (
        built(Net(Mapping({key: Variable(ones()) for key in keys})))
        for keys in ("ab", "a")
    )

    with pytest.raises(ValueError, match="also holds key_b"):
        reload(source, target, tmp_path)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda items: List.from_config(items.get_config())]
)
def test_a_frozen_container_is_duplicated_frozen(duplicate):
    source = randomised(List([Variable(ones())]))
    source.trainable = False
    target = duplicate(source)

    assert_same(source, target)
    assert target[0] is not source[0]
    assert not target.trainable_weights
    target.trainable = True
    assert len(target.trainable_weights) == 1


def test_a_layer_in_the_file_with_no_entry_is_reported(tmp_path):
    source, target = (
        built(Net(Mapping({k: dense() for k in ks}))) for ks in ("ab", "a")
    )

    with pytest.warns(CheckpointWarning, match="were not loaded: 'b'"):
        reload(source, target, tmp_path)


@pytest.mark.parametrize("make", [dense, pytest.param(Gain, marks=needs_tensorflow)])
def test_an_unbuilt_entry_is_not_passed_over(make, tmp_path):
    source, target = built(Net(List([dense(), make()]))), built(Net(List([dense()])))
    target.parts.append(make())

    with pytest.raises(ValueError, match=r"[Cc]all the model|expected 0 variables"):
        reload(source, target, tmp_path)
