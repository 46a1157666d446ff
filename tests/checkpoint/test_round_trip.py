"""What `save_weights` saves comes back through `load_weights`."""

import collections
import dataclasses
import types

import numpy as np
import pytest

from ckptstructs import CheckpointError, List, Mapping, load_weights, save_weights
from tests.conformance.specimens import every_specimen, new
from tests.optional import tf
from tests.support import (
    KERAS_3,
    Block,
    Net,
    Variable,
    Wrapper,
    X,
    assert_same,
    built,
    dense,
    fit,
    keras,
    needs_keras_2,
    needs_keras_3,
    needs_tensorflow,
    ones,
    random_like,
    randomised,
    to_numpy,
    values,
)

on_every_stack = pytest.mark.stack


def keys_in(path):
    keys = tf.train.load_checkpoint(str(path)).get_variable_to_shape_map()
    return {k.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for k in keys if "/" in k}


@every_specimen
def test_specimens(specimen, path):
    source, target = new(specimen), new(specimen, backwards=True)

    assert save_weights(source, path) == str(path)
    report = load_weights(target, path)

    assert_same(source, target)
    assert [*report.missing, *report.unused, *report.mismatched, *report.ignored] == []


@needs_keras_2
@every_specimen
def test_keras_2_reads_the_weights_itself(specimen, path):
    source, target = new(specimen), new(specimen, backwards=True)
    fit(source, "adam")
    target.compile("adam", "mse")
    target.load_weights(save_weights(source, path)).expect_partial()

    assert_same(source, target)


@on_every_stack
def test_every_mode(mode, path):
    def make(keys):
        net = Net({key: [dense(), keras.layers.BatchNormalization()] for key in keys})
        mode.call(net, X)
        mode.randomise(net)
        return net

    source, target = make("ab"), make("ba")
    load_weights(target, save_weights(source, path))

    assert_same(mode.values(source), mode.values(target))
    np.testing.assert_array_equal(mode.call(target, X), mode.call(source, X))


@on_every_stack
@needs_tensorflow
def test_a_session_given_by_argument_and_a_graph_that_is_final(path):
    source = {
        "a": tf.Variable([1.0, 2.0]),
        "b": tf.Variable([3.0, 4.0]),
        "c": tf.Variable("é"),
    }
    save_weights(source, path)
    with tf.Graph().as_default() as graph:
        zeros = tf.zeros(2)
        target = {
            "a": tf.Variable(zeros),
            "b": tf.Variable(zeros),
            "c": tf.Variable(""),
        }
    graph.finalize()
    session = tf.compat.v1.Session(graph=graph)

    with pytest.raises(CheckpointError, match="as session="):
        load_weights(target, path)
    with pytest.raises(CheckpointError, match="Run their initializers"):
        save_weights(target, path, session=session)
    load_weights(target, path, session=session)
    save_weights(target, path, session=session)

    for variable in source.values():
        variable.assign(tf.zeros_like(variable))
    load_weights(source, path)
    assert [v.numpy().tolist() for v in (source["a"], source["b"])] == [[1, 2], [3, 4]]
    assert source["c"].numpy().decode() == "é"


@on_every_stack
def test_keys_and_paths_read_as_the_user_wrote_the_model(path):
    stack = keras.Sequential(
        [keras.Input((3,)), keras.layers.ReLU(), dense(name="top")]
    )
    net = built(Net(Mapping({"a/b": dense(use_bias=False), "stack": stack})))
    save_weights(net, path)

    assert keys_in(path) == {
        "parts/a.Sb/kernel",
        "parts/stack/layer_with_weights-0/kernel",
        "parts/stack/layer_with_weights-0/bias",
    }
    assert set(load_weights(net, path).loaded) == {
        r"parts/a\/b/kernel",
        "parts/stack/top/kernel",
        "parts/stack/top/bias",
    }
    key = "parts/a.Sb/kernel/.ATTRIBUTES/VARIABLE_VALUE"
    saved = tf.train.load_checkpoint(str(path)).get_tensor(key)
    np.testing.assert_array_equal(saved, net.parts["a/b"].kernel.numpy())


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    layer: object


HOLDERS = {
    "_layers": lambda held: [held],
    "_metrics": lambda held: [held],
    "pair": lambda held: Pair(None, held),
    "levels": lambda held: {3: (held,)},
    "grouped": lambda held: collections.defaultdict(list, a=[held]),
    "queue": lambda held: collections.deque([held]),
    "record": Record,
    "namespace": lambda held: types.SimpleNamespace(a=held),
}


@on_every_stack
@pytest.mark.parametrize("owner", [keras.layers.Layer, tf.Module])
@pytest.mark.parametrize("name", HOLDERS)
def test_state_in_plain_structures(owner, name, path):
    def make():
        root, layer = owner(), randomised(dense())
        setattr(root, name, HOLDERS[name](layer))
        return root, layer

    (source, saved), (target, loaded) = make(), make()
    load_weights(target, save_weights(source, path))

    assert_same(saved, loaded)


@on_every_stack
def test_weights_that_no_attribute_holds(path):
    def make():
        layer = keras.layers.Layer()
        for name in ("w", "w", None, None):
            weight = layer.add_weight(name=name, shape=(3,))
            weight.assign(random_like(weight))
        return layer

    source, target = make(), make()
    load_weights(target, save_weights(source, path))

    assert_same(source, target)


@pytest.mark.parametrize(
    "dtype",
    [
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("bool", "string"),
    ],
)
def test_every_dtype_and_odd_shapes(dtype, path):
    def make(fill):
        fill = ("", "é\0")[fill] if dtype == "string" else tf.cast(fill, dtype)
        shapes = [(), (0,), (2, 0), (2, 3)]
        return [tf.Variable(tf.broadcast_to(fill, shape)) for shape in shapes]

    source, target = make(1), make(0)
    load_weights(target, save_weights(source, path))

    assert_same(source, target)


@on_every_stack
@needs_keras_3
def test_bfloat16_layers(path):
    source, target = (randomised(dense(dtype="bfloat16")) for _ in range(2))
    load_weights(target, save_weights(source, path))

    assert_same(source, target)


def test_cycles_and_shared_variables(path):
    def make():
        module = Wrapper([tf.Variable(np.random.rand(3))])
        module.itself, module.again = module, module.parts[0]
        root = [module]
        root.append({"up": root})
        return root

    source, target = make(), make()
    load_weights(target, save_weights(source, path))

    assert keys_in(path) == {"0/again"}
    assert_same(source[0].again, target[0].again)


@on_every_stack
def test_only_the_users_own_metrics_are_state(path):
    net = built(Net(Mapping(layer=dense(), seen=keras.metrics.Mean(name="seen"))))
    fit(net, metrics=["mae"])
    save_weights(net, path, skip="optimizer")

    assert keys_in(path) == {
        *("parts/layer/kernel", "parts/layer/bias"),
        *("parts/seen/total", "parts/seen/count"),
    }


@on_every_stack
@needs_keras_3
def test_dropout_carries_on_where_it_was(path):
    def make(seed):
        drop = [keras.layers.Dropout(0.5, seed=seed + n) for n in range(2)]
        return keras.Sequential([keras.Input((3,)), drop[0], dense(), drop[1]])

    source, target = make(1), make(10)
    source(X, training=True)
    load_weights(target, save_weights(source, path))

    outputs = [to_numpy(model(X, training=True)) for model in (source, target)]
    np.testing.assert_array_equal(*outputs)


@on_every_stack
@needs_keras_3
@pytest.mark.parametrize(
    "convert", [lambda d: d.enable_lora(2), lambda d: d.quantize("int8")]
)
def test_lora_and_quantized_layers(convert, path):
    def make():
        net = built(Net(List([dense()])))
        convert(net.parts[0])
        return randomised(net)

    source, target = make(), make()
    load_weights(target, save_weights(source, path))

    assert_same(source, target)
    np.testing.assert_array_equal(to_numpy(target(X)), to_numpy(source(X)))


@on_every_stack
@pytest.mark.usefixtures("mixed_precision")
def test_mixed_precision(path):
    source, target = (randomised(Net([dense()])) for _ in range(2))
    load_weights(target, save_weights(source, path))

    assert_same(source, target)


@on_every_stack
@needs_tensorflow
def test_between_strategies(two_replicas, path):
    def make():
        parts = [dense(), keras.layers.BatchNormalization(), keras.metrics.Mean()]
        return randomised(Net(List(parts)))

    plain, back = make(), make()
    with two_replicas.scope():
        mirrored = make()
    load_weights(mirrored, save_weights(plain, path))
    load_weights(back, save_weights(mirrored, path))

    assert_same(plain, back)
    kernel = mirrored.parts[0].kernel
    replicas = two_replicas.experimental_local_results(
        kernel.value if KERAS_3 else kernel
    )
    assert_same([plain.parts[0].kernel] * 2, list(replicas))


REFUSED = {
    "set": (lambda: {built(dense())}, "a set has no order"),
    "clashing keys": (lambda: {1: dense(), "1": dense()}, "both written '1'"),
    "passing keys": (lambda: {object(): dense()}, "would not be the same"),
}


@pytest.mark.parametrize(("make", "reason"), REFUSED.values(), ids=REFUSED)
def test_state_that_cannot_be_saved_is_refused_by_path(make, reason, path):
    source, target = (
        {"w": Variable(ones() * n), "data": {"it": make()}} for n in (1, 2)
    )

    with pytest.raises(CheckpointError, match=f"data/it: .*{reason}.*skip="):
        save_weights(source, path)
    assert not list(path.parent.iterdir())
    save_weights(source, path, skip="data/it")
    with pytest.raises(CheckpointError, match="data/it"):
        load_weights(target, path)
    load_weights(target, path, skip="data/it")
    assert_same(source["w"], target["w"])


@on_every_stack
@pytest.mark.parametrize(
    "make",
    [
        lambda: Net([dense()]),
        lambda: {"model": Net(Block(dense())), "step": Variable(0, trainable=False)},
        lambda: keras.Sequential([dense()]),
        dense,
    ],
)
def test_an_unbuilt_model_is_not_saved(make, path):
    with pytest.raises(CheckpointError, match=r"not built\. Call the model"):
        save_weights(make(), path)


def test_wrong_roots_and_places(path):
    with pytest.raises(TypeError, match="not a str"):
        save_weights(str(path), path)
    with pytest.raises(CheckpointError, match="nothing to save"):
        save_weights({"epoch": Mapping()}, path)
    with pytest.raises(CheckpointError, match=r"outside tf\.function"):
        tf.function(lambda: save_weights(List(), path) and 0, autograph=False)()


def test_values_are_not_shared_with_the_model_that_was_loaded(path):
    save_weights(dict.fromkeys("ab", tf.Variable(ones())), path)
    target = {key: tf.Variable(ones() * 0) for key in "ab"}
    load_weights(target, path)
    target["a"].assign_add(ones())

    assert [v.tolist() for v in values(target).values()] == [[2] * 3, [1] * 3]


@pytest.mark.parametrize("name", ["assets", "own_variables"])
def test_state_that_only_a_layers_own_code_saves_can_be_skipped(name, path):
    class Plain(keras.layers.Dense):
        def save_own_variables(self, store):
            super().save_own_variables(store)

    def write_more(self, store):
        Plain.save_own_variables(self, store)
        store["calls"] = np.array(7)

    Secretive = type("Secretive", (Plain,), {f"save_{name}": write_more})
    root = {"plain": built(Plain(3)), "odd": built(Secretive(3))}

    keys = keys_in(save_weights(root, path, skip=f"odd/{name}"))
    assert not [key for key in keys if key.startswith(f"odd/{name}")]
    assert {"odd/kernel", "plain/kernel"} <= keys


def test_tensors_large_enough_for_several_threads(path):
    def make():
        sizes = [3, 300_000, 1_500_000, 2_000_000, 2_500_000]
        return [tf.Variable(tf.random.normal([size])) for size in sizes]

    source, target = make(), make()
    load_weights(target, save_weights(source, path))

    assert_same(source, target)


@pytest.mark.stack
def test_more_small_tensors_than_are_read_ahead(path):
    def make():
        # Each is 64 KiB, but for every hundredth, which is too large to count as small.
        sizes = [2**14 + (n % 100 == 0) for n in range(600)]
        return [tf.Variable(tf.random.normal([size])) for size in sizes]

    source, target = make(), make()
    load_weights(target, save_weights(source, path, fsync=False))

    assert_same(source, target)
