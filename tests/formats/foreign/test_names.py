"""Files and dicts that go by names: TensorFlow 1's, safetensors, and arrays by path."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from ckptstructs import (
    CheckpointWarning,
    List,
    Mapping,
    MismatchError,
    load_weights,
    named_weights,
    read_weights,
)
from ckptstructs.cli.main import main
from tests.formats.foreign.writers import numbers, scrambled
from tests.optional import HAS_TENSORFLOW, tf
from tests.support import (
    RNG,
    WIDTH,
    Net,
    assert_same,
    built,
    dense,
    keras,
    randomised,
    values,
)

pytestmark = pytest.mark.stack
needs_a_saver = pytest.mark.skipif(not HAS_TENSORFLOW, reason="TensorFlow writes them")


def saved_by_name(path, scopes, names=("kernel", "bias"), partitions=1):
    """Trains a step with TensorFlow 1's Adam. Returns each scope's two arrays."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        cut = v1.fixed_size_partitioner(partitions) if partitions > 1 else None
        made = {}
        for scope in scopes:
            with v1.variable_scope(scope, partitioner=cut):
                shapes = zip(names, [(WIDTH, WIDTH), (WIDTH,)], strict=True)
                made[scope] = [
                    tf.convert_to_tensor(v1.get_variable(*s)) for s in shapes
                ]
        loss = sum(tf.reduce_sum(v**2) for both in made.values() for v in both)
        step = v1.train.AdamOptimizer().minimize(loss, v1.train.create_global_step())
        session.run(v1.global_variables_initializer())
        session.run(step)
        v1.train.Saver().save(session, str(path), write_meta_graph=False)
        return session.run(made)


def chain(*names):
    return keras.Sequential([keras.Input((WIDTH,)), *(dense(name=n) for n in names)])


def assert_holds(model, saved):
    for layer, arrays in zip(model.layers, saved, strict=True):
        assert numbers(layer.weights) == [array.tobytes() for array in arrays]


@needs_a_saver
@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize(
    "names", [("kernel", "bias"), ("weights", "biases"), ("W", "b")]
)
def test_scopes_are_layer_names(names, partitions, path):
    saved = saved_by_name(path, ["dnn/left", "dnn/right"], names, partitions)
    model = chain("right", "left")

    report = load_weights(model, path)

    assert_holds(model, [saved["dnn/right"], saved["dnn/left"]])
    assert {"global_step", "beta1_power", f"dnn/left/{names[0]}/Adam"} < {
        *report.ignored
    }


@needs_a_saver
def test_numbered_scopes_go_in_order_and_slots_are_missed(path):
    saved = saved_by_name(path, ["dense", *(f"dense_{n}" for n in range(1, 11))])
    model = chain(*[None] * 11)
    model.compile("adam", "mse")

    with pytest.warns(CheckpointWarning, match="optimizer"):
        load_weights(model, path)

    assert_holds(model, saved.values())


@needs_a_saver
def test_alike_scopes_in_no_order_need_a_rename(path):
    saved = saved_by_name(path, ["critic/dense", "actor/dense"])
    model = chain("first", "second")

    with pytest.raises(MismatchError):
        load_weights(model, path)
    load_weights(model, path, rename={"critic/dense": "first", "actor/dense": "second"})

    assert_holds(model, saved.values())


@needs_a_saver
def test_a_variables_row_does_not_count_its_slots(path, capsys):
    saved_by_name(path, ["fc"])

    assert main(["inspect", str(path)]) == 0

    row = next(r for r in capsys.readouterr().out.splitlines() if "kernel" in r)
    assert row.endswith(" 36 B")


def keyed(keys):
    return Net(Mapping({key: List([dense(), dense()]) for key in keys}))


def arrays_of(model, separator="/"):
    named = named_weights(model).items()
    return {path.replace("/", separator): np.array(v.numpy()) for path, v in named}


@pytest.mark.parametrize("separator", "/.")
@pytest.mark.parametrize("shards", [1, 3])
def test_safetensors_go_by_path(separator, shards, tmp_path):
    source, target = randomised(keyed("ab")), built(keyed("ba"))
    arrays = arrays_of(source, separator)
    files = {
        p: f"model-0000{n % shards}-of-0000{shards}.safetensors"
        for n, p in enumerate(arrays)
    }
    for name in set(files.values()):
        save_file(
            {p: a for p, a in arrays.items() if files[p] == name}, tmp_path / name
        )
    if shards > 1:
        index = json.dumps({"weight_map": files})
        (tmp_path / "model.safetensors.index.json").write_text(index)

    load_weights(target, tmp_path)

    assert_same(source, target)


def test_a_torch_weight_is_never_taken_for_a_kernel(tmp_path):
    arrays = {"fc.weight": np.eye(WIDTH, dtype="f"), "fc.bias": np.ones(WIDTH, "f")}
    save_file(arrays, tmp_path / "model.safetensors")

    with pytest.raises(MismatchError, match=r"(?s)fc/kernel.*fc/weight"):
        load_weights(chain("fc"), tmp_path)


def test_a_dict_of_arrays_takes_the_roots_own_paths():
    source, target = randomised(keyed(["a.b", "c/d"])), built(keyed(["c/d", "a.b"]))

    report = load_weights(target, arrays_of(source))

    assert_same(source, target)
    assert set(report.loaded) == set(named_weights(target))


def test_a_dict_may_hold_the_very_variables_that_it_changes():
    model = scrambled(chain("a", "b"))
    named, before = named_weights(model), numbers(model.weights)
    swapped = {f"{'ba'[p[0] == 'b']}{p[1:]}": variable for p, variable in named.items()}

    load_weights(model, swapped)

    assert numbers(model.weights) == before[2:] + before[:2]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"parts/a/0/kernel": np.ones((2, 2))}, MismatchError, r"is \(2, 2\)"),
        ({"parts/a/0/kernal": np.ones((3, 3))}, MismatchError, "kernal"),
        ({"parts/a/0/bias": {"nested": 1}}, TypeError, "flat dict"),
        ({3: np.ones(3)}, TypeError, "paths"),
    ],
)
def test_a_wrong_dict_changes_nothing(change, error, message):
    target = randomised(keyed("a"))
    before = values(target)

    with pytest.raises(error, match=message):
        load_weights(target, arrays_of(randomised(keyed("a"))) | change)

    assert_same(before, target)


def test_a_part_of_the_paths_needs_allow_missing(tmp_path):
    model, bias = chain("a", "b"), RNG.normal(size=WIDTH).astype("f")
    save_file({"b/bias": bias}, tmp_path / "one.safetensors")

    with pytest.raises(MismatchError, match="allow_missing"):
        load_weights(model, read_weights(tmp_path))
    load_weights(model, read_weights(tmp_path), allow_missing=True)

    assert numbers(model.weights)[3] == bias.tobytes()
