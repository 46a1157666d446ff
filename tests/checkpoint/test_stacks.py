"""Which layer of a Sequential or Functional model gets which weights."""

import functools
import random

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    MismatchError,
    load_weights,
    save_weights,
)
from tests.checkpoint.refusals import refused, suggested
from tests.optional import tf
from tests.support import (
    KERAS_3,
    X,
    assert_same,
    dense,
    keras,
    needs_keras_3,
    needs_tensorflow,
    random_like,
    randomised,
)


def sequence(*layers):
    return randomised(keras.Sequential([keras.Input((3,)), *layers]))


def branches(first, second, deepen):
    """Making a branch deeper moves its layer ahead in `model.layers`."""
    x = keras.Input((3,))
    ends = [first(x), second(x)]
    ends[deepen] = keras.layers.Activation("linear")(ends[deepen])
    return randomised(keras.Model(x, keras.layers.Concatenate()(ends)))


@pytest.mark.stack
def test_a_chosen_name_outranks_position(path):
    source = sequence(dense(name="a"), dense(), dense(name="b"))
    target = sequence(dense(name="b"), dense(), dense(name="a"))
    load_weights(target, save_weights(source, path))

    assert_same(source.layers[::-1], target.layers)


def test_layers_that_were_named_apart_do_not_match(path):
    source, target = (sequence(dense(), dense(name=name)) for name in ("old", "new"))
    error = refused(target, save_weights(source, path))

    load_weights(target, path, **suggested(error, "rename"))
    assert_same(source, target)


def test_made_up_names_do_not_match_by_chance(path):
    source = sequence(
        dense(name="dense_1"), dense(name="dense_2"), dense(name="dense_3")
    )
    target = sequence(dense(name="dense_2"), dense(name="dense_3"))
    error = refused(target, save_weights(source, path))

    assert error.report.unused == [
        "layer_with_weights-2/kernel",
        "layer_with_weights-2/bias",
    ]
    load_weights(target, path, skip=error.report.unused)
    assert_same(source.layers[:2], target.layers)


@pytest.mark.parametrize("make", [dense, keras.layers.BatchNormalization])
def test_an_inserted_layer_is_skipped_by_its_name(make, path):
    source, inserted = sequence(dense(), dense()), make()
    target = sequence(dense(), inserted, dense())
    load_weights(target, save_weights(source, path), skip=inserted.name)

    assert_same(source.layers, target.layers[::2])


@pytest.mark.stack
def test_reordered_branches_of_like_shape_are_ambiguous(path):
    saved, loaded = [dense(), dense()], [dense(), dense()]
    save_weights(branches(*saved, deepen=0), path)
    target = branches(*loaded, deepen=1)
    error = refused(target, path)

    load_weights(target, path, **suggested(error, "rename", 0))
    assert_same(saved, loaded)
    load_weights(target, path, **suggested(error, "rename", 1))
    assert_same(saved[::-1], loaded)


def test_reordered_branches_of_other_shapes_are_not(path):
    source, target = (
        branches(keras.layers.Dense(2), keras.layers.Dense(5), deepen)
        for deepen in (0, 1)
    )
    load_weights(target, save_weights(source, path))

    np.testing.assert_array_equal(target(X), source(X))


def towers(keys, naming):
    """Each key has an input, two layers and an output. `naming` says which carry it."""
    inputs, outputs, held = {}, {}, {}
    for key in keys:
        inputs[key] = keras.Input((3,), name=key if naming == "inputs" else None)
        held[key] = [dense(), dense(name=key if naming == "heads" else None)]
        outputs[key] = held[key][1](held[key][0](inputs[key]))
    model = keras.Model(
        list(inputs.values()), outputs if naming == "keys" else list(outputs.values())
    )
    if naming == "attribute":
        model = Towers(list(inputs.values()), list(outputs.values()), held)
    return with_random_weights(model), held


class Towers(keras.Model):
    def __init__(self, inputs, outputs, held):
        super().__init__(inputs, outputs)
        self.held = held


@pytest.mark.stack
@pytest.mark.parametrize("naming", ["inputs", "heads", "keys", "attribute"])
def test_unnamed_layers_stay_on_their_named_branch(naming, path):
    (source, saved), (target, loaded) = towers("ab", naming), towers("ba", naming)
    load_weights(target, save_weights(source, path))

    assert_same(saved, loaded)


@pytest.mark.parametrize("naming", ["inputs", "heads", "keys"])
def test_a_new_branch_leaves_the_others_in_place(naming, path):
    (source, saved), (target, loaded) = towers("ab", naming), towers("cba", naming)
    load_weights(target, save_weights(source, path), allow_missing=True)

    assert_same(saved, {key: loaded[key] for key in saved})


def test_a_new_head_leaves_reordered_towers_in_place(path):
    (source, saved), (whole, loaded) = towers("ab", "inputs"), towers("ba", "inputs")
    target = keras.Model(whole.inputs, [dense()(whole.outputs[0]), whole.outputs[1]])
    load_weights(target, save_weights(source, path), allow_missing=True)

    assert_same(saved, loaded)


def test_an_optimizer_alone_is_no_match(path):
    source, target = (sequence(dense(name=name)) for name in "ab")
    for model in (source, target):
        model.compile("adam", "mse")
    error = refused(
        target, save_weights(source, path), allow_missing=True, allow_unused=True
    )

    assert "No weight in the file has a place" in str(error)
    assert suggested(error, "rename") == {"rename": {"a": "b"}}


def test_the_message_does_not_claim_to_know_which_layer_was_added(path):
    save_weights(sequence(dense()), path)

    assert "If it was another" in str(refused(sequence(dense(), dense()), path))


@pytest.mark.stack
@needs_tensorflow
@pytest.mark.parametrize(
    "make", [lambda: sequence(dense(), dense()), lambda: branches(dense(), dense(), 0)]
)
def test_what_a_stock_checkpoint_holds(make, path):
    source, target = make(), make()
    source.compile("adam", "mse")
    source.train_on_batch(X, np.zeros(source(X).shape))
    tf.train.Checkpoint(source).write(str(path))

    load_weights(target, path)
    assert_same(source, target)
    if KERAS_3:
        target.compile("adam", "mse")
        assert 'skip=["optimizer"' in str(refused(target, path))


def twins_and(aux):
    """Two like branches that merge. `aux` is a further head on the second, or None."""
    x, held = keras.Input((3,)), [dense(), dense(), dense()]
    ends = [layer(x) for layer in held[:2]]
    main = held[2](keras.layers.Add()(ends))
    outputs = [aux(ends[1]), main] if aux else main
    return with_random_weights(keras.Model(x, outputs)), held


def with_random_weights(model):
    for weight in model.weights:
        weight.assign(random_like(weight))
    return model


@pytest.mark.stack
@pytest.mark.parametrize("options", [{"allow_missing": True}, {"skip": "aux"}])
def test_a_new_head_that_reorders_twins_is_ambiguous(options, path):
    (source, saved), (target, loaded) = twins_and(None), twins_and(dense(name="aux"))
    error = refused(target, save_weights(source, path), **options)

    load_weights(target, path, **options, **suggested(error, "rename"))
    assert_same(saved, loaded)


@pytest.mark.stack
def test_one_twin_without_the_other_is_ambiguous(path):
    (source, saved), (whole, loaded) = twins_and(None), twins_and(None)
    target = keras.Model(whole.input, loaded[1].output)
    error = refused(target, save_weights(source, path), allow_unused=True)

    load_weights(target, path, allow_unused=True, **suggested(error, "rename", 0))
    assert_same(saved[1], loaded[1])
    load_weights(target, path, allow_unused=True, **suggested(error, "rename", 1))
    assert_same(saved[0], loaded[1])


def test_a_new_branch_does_not_get_the_weights_of_a_cut_off_layer(path):
    def chain(length):
        x, held = keras.Input((3,)), [dense() for _ in range(length)]
        return x, functools.reduce(lambda y, layer: layer(y), held, x), held

    x, y, saved = chain(4)
    save_weights(with_random_weights(keras.Model(x, y)), path)
    x, y, loaded = chain(2)
    new = keras.layers.Dense(3)
    branch = new(keras.layers.Concatenate()([x, x]))
    target = with_random_weights(keras.Model(x, [y, branch]))
    report = load_weights(target, path, allow_missing=True, allow_unused=True)

    assert_same(saved[:2], loaded)
    assert report.missing == [f"{new.name}/kernel", f"{new.name}/bias"]


def random_graph(seed, keep_every):
    """A part of the seed's graph, and its layers by their number in the whole."""
    chance, layers = random.Random(seed), []
    tensors = [keras.Input((3,))]
    for number in range(7):
        name = f"chosen_{number}" if chance.random() < 0.2 else None
        layers.append(keras.layers.Dense(chance.choice([2, 3]), name=name))
        sources = chance.sample(tensors, min(len(tensors), chance.choice([1, 1, 2])))
        joined = keras.layers.Concatenate()(sources) if sources[1:] else sources[0]
        tensors.append(layers[-1](joined))
    outputs = chance.sample(tensors[1:], 6)[::keep_every]
    model = with_random_weights(keras.Model(tensors[0], outputs))
    return model, {n: layer for n, layer in enumerate(layers) if layer in model.layers}


@pytest.mark.parametrize("keep_every", [(1, 3), (3, 1)], ids=["cut", "grown"])
def test_branches_that_come_or_go_never_misplace_a_weight(keep_every, path):
    loads = 0
    for seed in range(30):
        (source, saved), (target, loaded) = (random_graph(seed, n) for n in keep_every)
        save_weights(source, path, fsync=False)
        try:
            load_weights(target, path, allow_missing=True, allow_unused=True)
        except MismatchError as error:
            if "ambiguous" not in str(error):
                raise
            continue
        loads += 1
        common = sorted(saved.keys() & loaded.keys())
        assert_same([saved[n] for n in common], [loaded[n] for n in common])
    assert loads > 15


def test_skip_of_a_made_up_name_that_has_passed_to_another_layer(path):
    source = sequence(*(dense(name=f"dense_{n}") for n in (1, 2, 3)))
    target = sequence(*(dense(name=f"dense_{n}") for n in (1, 2)))
    save_weights(source, path)
    with pytest.raises(CheckpointError, match="one layer in the file") as raised:
        load_weights(target, path, skip="dense_2")

    load_weights(target, path, **suggested(raised.value, "skip"))
    assert_same(source.layers[::2], target.layers)
    load_weights(randomised(target), path, skip=["dense_2", "dense_3"])
    assert_same(source.layers[0], target.layers[0])


@pytest.mark.stack
@needs_keras_3
def test_a_stacked_layer_whose_parts_are_not_built(path, no_build_configs):
    class Lazy(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.parts = [dense()]

        def build(self, shape):
            """Leaves its parts to the first call."""

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return self.parts[0](x)

    save_weights(sequence(Lazy(), dense()), path)
    target = keras.Sequential([keras.Input((3,)), Lazy(), dense()])

    with pytest.raises(MismatchError, match=r"not built yet: +lazy.*/parts/0"):
        load_weights(target, path, allow_unused=True)


def test_a_weight_of_the_model_itself_that_no_attribute_holds(path):
    class Scaled(keras.Sequential):
        def __init__(self):
            super().__init__([dense()])
            self.add_weight(name="scale", shape=(3,))

    source, target = Scaled(), Scaled()
    for model in (source, target):
        model(X)
        for weight in model.weights:
            weight.assign(random_like(weight))

    load_weights(target, save_weights(source, path))

    assert len(target.weights) == 3
    for ours, theirs in zip(target.get_weights(), source.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
