"""State that is not a weight: vocabularies, statistics and tables."""

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    MismatchError,
    load_weights,
    save_weights,
)
from tests.optional import tf
from tests.support import X, keras, needs_tensorflow, to_numpy

pytestmark = pytest.mark.stack
layers = keras.layers
WORDS = ["b a é", "b é line\nbreak", "b"]
LOOKUPS = {
    "strings": (layers.StringLookup, ["b", "é", "b", "line\nbreak"]),
    "one hot": (lambda: layers.StringLookup(output_mode="one_hot"), ["b", "é", "b"]),
    "integers": (layers.IntegerLookup, [70, 5, 70]),
    "text": (layers.TextVectorization, WORDS),
    "tf-idf": (lambda: layers.TextVectorization(output_mode="tf_idf"), WORDS),
    "bins": (lambda: layers.Discretization(num_bins=4), X[:, 0].tolist()),
}


@pytest.mark.parametrize(("make", "data"), LOOKUPS.values(), ids=LOOKUPS)
def test_an_adapted_layer_comes_back_in_a_fresh_one(make, data, path):
    source, target = make(), make()
    source.adapt(np.array(data))
    load_weights(target, save_weights(source, path))

    outputs = [to_numpy(layer(tf.constant(data))) for layer in (source, target)]
    np.testing.assert_array_equal(*outputs)
    assert len(np.unique(outputs[0])) > 1


@needs_tensorflow
def test_a_model_that_has_predicted_uses_what_is_loaded(path):
    def make(numbers):
        lookup, norm = layers.IntegerLookup(), layers.Normalization()
        lookup.adapt(numbers)
        norm.adapt(numbers[:, None].astype("float32"))
        return keras.Sequential([keras.Input((1,), dtype="int64"), lookup, norm])

    source, target = make(np.array([5, 5, 7])), make(np.array([7, 7, 9]))
    x = np.array([[5], [7], [9]])
    target.predict(x, verbose=0)
    load_weights(target, save_weights(source, path))

    np.testing.assert_array_equal(*(m.predict(x, verbose=0) for m in (source, target)))


def test_normalization(path):
    source, target = layers.Normalization(), layers.Normalization()
    source.adapt(X * 3 + 1)
    target.build(X.shape)
    load_weights(target, save_weights(source, path))

    np.testing.assert_array_equal(to_numpy(target(X)), to_numpy(source(X)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"max_tokens": 3}, "max_tokens=3"), ({"output_mode": "one_hot"}, "2 here")],
)
def test_a_vocabulary_that_does_not_fit(options, reason, path):
    save_weights(layers.StringLookup(vocabulary=["a", "b", "c"]), path)
    target = layers.StringLookup(vocabulary=["z"], **options)

    with pytest.raises(MismatchError, match=f"vocabulary has 4 tokens.*{reason}"):
        load_weights(target, path)
    assert target.get_vocabulary()[1:] == ["z"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
        lambda: tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "$"),
    ],
)
def test_tables(make, mode, path):
    run = mode.session.run if mode.in_graph else lambda value: value
    source, target = make(), make()
    run(source.insert(["a", "é"], tf.constant([1, 2], tf.int64)))
    run(target.insert(["stale"], tf.constant([9], tf.int64)))
    load_weights({"table": target}, save_weights({"table": source}, path))

    assert list(run(target.lookup(tf.constant(["a", "é", "stale"])))) == [1, 2, -1]


def test_a_table_of_another_type(path):
    table = tf.lookup.experimental.MutableHashTable
    save_weights({"table": table(tf.string, tf.int64, -1)}, path)

    with pytest.raises(MismatchError, match="table holds"):
        load_weights({"table": table(tf.int64, tf.int64, -1)}, path)


@needs_tensorflow
@pytest.mark.parametrize(
    "make", [layers.IntegerLookup, lambda: layers.Normalization(None)]
)
def test_a_pipeline_that_was_traced_before_the_load(make, path):
    source, target = make(), make()
    source.adapt(np.array([5, 5, 7]))
    target.adapt(np.array([7, 7, 5]))
    pipeline = tf.data.Dataset.from_tensors([5, 7]).map(target)
    load_weights(target, save_weights(target, path))

    before = target(tf.constant([5, 7]))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="go on using the old"):
            load_weights(target, save_weights(source, path))
        np.testing.assert_array_equal(target(tf.constant([5, 7])), before)

    del pipeline
    load_weights(target, path)
    np.testing.assert_array_equal(*(m(tf.constant([5, 7])) for m in (source, target)))


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("words", [["a"], ["a", "b", "c"]])
def test_a_vocabulary_of_another_size_does_not_fit(words, is_given, path):
    save_weights(layers.StringLookup(vocabulary=["x", "y"]), path)
    target = layers.StringLookup(vocabulary=words if is_given else None)
    if not is_given:
        target.adapt(np.array(words))

    with pytest.raises(
        MismatchError, match=f"3 tokens in the file, {len(words) + 1} here"
    ):
        load_weights(target, path)
    assert sorted(target.get_vocabulary()[1:]) == words
