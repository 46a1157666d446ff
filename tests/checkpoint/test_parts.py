"""Choosing parts of a model: patterns, functions, listings, and adapters alone."""

import re

import numpy as np
import pytest

from ckptstructs import (
    ArgumentError,
    List,
    Mapping,
    MismatchError,
    load_weights,
    named_layers,
    named_weights,
    save_weights,
)
from tests.checkpoint.refusals import refused
from tests.support import (
    Net,
    X,
    Y,
    assert_same,
    built,
    dense,
    keras,
    moved,
    needs_keras_3,
    randomised,
    to_numpy,
    values,
)

pytestmark = pytest.mark.stack


def new(keys=("a", "b", "*")):
    return randomised(Net(Mapping({key: dense() for key in keys})))


def test_a_pattern_skips_whole_paths_on_loading(path):
    source, target = new(), new()
    before = values(target)
    report = load_weights(
        target, save_weights(source, path), skip=re.compile(".*/bias")
    )

    assert moved(before, target) == {("a", 0), ("b", 0), ("*", 0)}
    assert report.ignored == ["parts/a/bias", "parts/b/bias", "parts/*/bias"]


def test_a_pattern_skips_on_saving_and_a_string_is_literal(path):
    save_weights(new(), path, skip=[re.compile("parts/a"), "parts/*"])

    report = load_weights(new(), path, allow_missing=True)
    assert report.loaded == ["parts/b/kernel", "parts/b/bias"]


def test_a_pattern_that_matches_no_whole_path_is_an_error(path):
    with pytest.raises(ArgumentError, match="must match the whole"):
        save_weights(new(), path, skip=re.compile("bias"))


def test_a_function_renames_weights_and_their_slots_follow(path):
    source, target = new(["old_a", "old_b"]), new("ba")
    for model in (source, target):
        model.compile("adam", "mse")
    source.fit(X, Y, verbose=0)
    save_weights(source, path)
    load_weights(target, path, rename=lambda name: name.replace("old_", ""))
    for model in (source, target):
        model.train_on_batch(X, Y)

    assert_same(
        [source.parts[f"old_{k}"] for k in "ab"], [target.parts[k] for k in "ab"]
    )


def test_a_function_that_leads_nowhere_or_to_one_place_twice_is_refused(path):
    save_weights(new("ab"), path)

    assert refused(new("ab"), path, rename=lambda name: f"x{name}").report.unused
    error = refused(new("a"), path, rename=lambda name: name.replace("/b/", "/a/"))
    assert len(error.report.unused) == 2


def test_listings_look_inside_containers_and_give_the_files_paths(path):
    norm, shared = keras.layers.BatchNormalization(), dense()
    inner = keras.Sequential(
        [dense(name="top"), keras.layers.Dropout(0.1, name="drop")]
    )
    model = randomised(Net(Mapping(blocks=List([shared, norm, shared]), inner=inner)))
    weights = named_weights(model)

    layers = named_layers(model)
    assert [p for p in layers if "input" not in p] == [
        *("parts/blocks/0", "parts/blocks/1"),
        *("parts/inner", "parts/inner/top", "parts/inner/drop"),
    ]
    assert layers["parts/blocks/1"] is norm
    assert sorted(map(id, weights.values())) == sorted(map(id, model.weights))
    assert {*weights} <= {*load_weights(model, save_weights(model, path)).loaded}


def tuned(base):
    """A frozen layer, a frozen and a live BatchNormalization, and a head."""
    norms = [keras.layers.BatchNormalization() for _ in "ab"]
    model = randomised(Net(Mapping(a=dense(), b=norms[0], c=norms[1], d=dense())))
    for key in "ab":
        model.parts[key].trainable = False
        if base:
            model.parts[key].set_weights(base.parts[key].get_weights())
    model.compile("adam", "mse")
    return model


def test_adapters_alone_hold_all_that_can_change(path):
    source = tuned(None)
    target = tuned(source)
    source.fit(X, Y, verbose=0)
    report = load_weights(target, save_weights(source, path, skip_frozen=True))
    for model in (source, target):
        model.train_on_batch(X, Y)

    assert_same(source, target)
    assert {name.split("/")[1] for name in report.ignored} == {"a", "b"}
    assert not {*report.ignored} & {*report.loaded}


def test_adapters_are_refused_on_another_base(path):
    source = tuned(None)
    target = tuned(source)
    target.parts["a"].bias.assign(source.parts["a"].bias.numpy() + 1e-6)
    save_weights(source, path, skip_frozen=True)

    error = refused(target, path)
    assert error.report.missing == ["parts/a/bias"]
    assert "allow_missing=True" in str(error)
    assert load_weights(target, path, allow_missing=True).missing == ["parts/a/bias"]
    assert_same(source.parts["d"], target.parts["d"])


@needs_keras_3
def test_a_lora_file_is_small_and_gives_the_same_outputs(tmp_path):
    def with_lora():
        model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(256)])
        model.layers[0]._kernel.assign(np.eye(256, dtype="float32"))
        model.layers[0].enable_lora(2)
        for weight in model.trainable_weights:
            weight.assign(keras.random.normal(weight.shape))
        return model

    source, target, x = with_lora(), with_lora(), np.ones((1, 256), "float32")
    load_weights(target, save_weights(source, tmp_path / "w", skip_frozen=True))

    np.testing.assert_array_equal(to_numpy(target(x)), to_numpy(source(x)))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 256 * 256


class Scaled(keras.layers.Layer):
    def __init__(self, attribute):
        super().__init__()
        setattr(self, attribute, self.add_weight(name=attribute, shape=(3,)))

    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("place", "attribute"), [("new", "w"), ("old", "v"), ("new", "v")]
)
def test_a_made_up_name_that_a_function_keeps_does_not_bind(place, attribute, path):
    def chain(attribute, order):
        keras.backend.clear_session()
        made = {position: Scaled(attribute) for position in order}
        layers = [made[position] for position in sorted(made)]
        return randomised(keras.Sequential([keras.Input((3,)), *layers]))

    source, target = chain("w", [0, 1]), chain(attribute, [1, 0])
    load_weights(
        {place: target},
        save_weights({"old": source}, path),
        rename=lambda p: p.replace("old/", f"{place}/").replace("/w", f"/{attribute}"),
    )

    np.testing.assert_equal(target.get_weights(), source.get_weights())


@needs_keras_3
@pytest.mark.parametrize(
    ("saved", "advice"), [(1, "enable_lora first"), (0, "before you")]
)
def test_adapters_on_one_side_only_say_when_to_enable_them(saved, advice, path):
    both = [built(dense()), built(dense())]
    both[1].enable_lora(1)

    with pytest.raises(MismatchError, match=advice):
        load_weights(both[1 - saved], save_weights(both[saved], path))
