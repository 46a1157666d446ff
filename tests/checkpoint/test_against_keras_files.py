"""What Keras's own files round-trip, ours do. Each test takes both routes."""

import contextlib
import inspect

import numpy as np
import pytest

from ckptstructs import (
    MismatchError,
    audit,
    load_weights,
    save_weights,
)
from ckptstructs.adapters.keras import hooks
from tests.checkpoint import built_ins
from tests.checkpoint.hooked import Counting, Glossary, Table
from tests.support import (
    BACKEND,
    KERAS_3,
    RNG,
    Net,
    Variable,
    X,
    Y,
    built,
    dense,
    keras,
    needs_keras_3,
    random_like,
    to_numpy,
)

pytestmark = pytest.mark.stack


def scrambled(model):
    for variable in model.variables:
        variable.assign(random_like(variable))
    return model


def numbers(variables):
    return [np.array(variable.numpy()).tobytes() for variable in variables]


def by_both_routes(source, make, folder):
    """Fresh models that Keras's saver and ours have filled."""
    stock, ours, file = make(), make(), str(folder / "stock.weights.h5")
    source.save_weights(file)
    stock.load_weights(file)
    load_weights(ours, save_weights(source, folder / "ours", fsync=False))
    return stock, ours


@pytest.mark.parametrize("name", built_ins.NAMES)
def test_built_in_layer(name, tmp_path):
    if source := built_ins.model_of(name):
        stock, ours = by_both_routes(
            scrambled(source), lambda: built_ins.model_of(name), tmp_path
        )

        assert numbers(ours.weights) == numbers(stock.weights)
        assert numbers(ours.variables) == numbers(source.variables)


@needs_keras_3
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("name", ["Dense", "EinsumDense", "Embedding"])
@pytest.mark.parametrize("mode", ["int8", "int4", "float8", "ternary", "gptq", "awq"])
def test_quantized_layer(mode, name, has_lora, tmp_path):
    policy = f"{mode}/4/2" if mode in ("gptq", "awq") else mode

    def make():
        layer = built_ins.made(name)
        config = {**layer.get_config(), "dtype": f"{policy}_from_float32"}
        layer = type(layer).from_config(config)
        model = keras.Sequential([keras.Input((4,)), layer])
        if has_lora:
            layer.enable_lora(1)
        return model

    x = np.ones((1, 4), "float32")
    try:
        source = scrambled(make())
        source.save_weights(tmp_path / "can.weights.h5")
        expected = to_numpy(source(x))
    except (ValueError, NotImplementedError, TypeError, AttributeError, KeyError):
        pytest.skip("this Keras does not offer that")
    stock, ours = by_both_routes(source, make, tmp_path)

    np.testing.assert_array_equal(to_numpy(ours(x)), expected)
    assert numbers(ours.weights) == numbers((source if has_lora else stock).weights)


OPTIMIZERS = {
    name: cls
    for name, cls in inspect.getmembers(keras.optimizers, inspect.isclass)
    if issubclass(cls, keras.optimizers.Optimizer) and name != "Optimizer"
}


def made_optimizer(name):
    if name == "LossScaleOptimizer":
        return OPTIMIZERS[name](keras.optimizers.Adam())
    if name == "MultiOptimizer":
        routes = keras.optimizers.OptimizerMap(keras.optimizers.Adam())
        routes[".*bias"] = keras.optimizers.RMSprop()
        return OPTIMIZERS[name](routes)
    return OPTIMIZERS[name]()


def untraced():
    """LossScaleOptimizer assigns inside a `cond`, which JAX refuses when it traces."""
    if BACKEND == "jax":
        return pytest.importorskip("jax").disable_jit()
    return contextlib.nullcontext()


@needs_keras_3
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, tmp_path):
    def make(is_built=True):
        model = keras.Sequential([keras.Input((3,)), dense(), dense()])
        model.compile(made_optimizer(name), "mse")
        if is_built:
            model.optimizer.build(model.trainable_variables)
        return model

    source, fresh = scrambled(make()), make(is_built=False)
    for _ in range(2):
        trained = source.trainable_variables
        gradients = [keras.ops.convert_to_tensor(random_like(v)) for v in trained]
        with untraced():
            source.optimizer.apply(gradients, trained)
    stock, ours = by_both_routes(source, make, tmp_path)
    load_weights(fresh, tmp_path / "ours")

    for model in (ours, fresh):
        assert numbers(model.optimizer.variables) == numbers(source.optimizer.variables)
        assert numbers(model.weights) == numbers(stock.weights)


@needs_keras_3
@pytest.mark.parametrize(
    "attribute",
    [
        *("_modules", "_parameters", "_buffers", "_operations", "_nodes", "_variables"),
        *("_losses_override", "_functional", "_tracked", "_private", "__dunder"),
        *(
            "loss",
            "states",
            "assets",
            "own_variables",
            "slots",
            "vars",
            "é",
            "a.b",
            "0",
        ),
    ],
)
@pytest.mark.parametrize("hold", [lambda x: x, lambda x: [x], lambda x: {"k": (x,)}])
def test_awkward_attribute(attribute, hold, tmp_path):
    def make():
        owner, layer = keras.layers.Layer(), built(dense())
        owner.built = True
        setattr(owner, attribute, hold(layer))
        model = Net(owner)
        model.built = True
        return model, layer

    try:
        (source, saved), (stock, by_keras), (ours, by_us) = make(), make(), make()
        scrambled(saved)
        source.save_weights(tmp_path / "stock.weights.h5")
        stock.load_weights(tmp_path / "stock.weights.h5")
    except (AttributeError, TypeError, KeyError, ValueError):
        pytest.skip("Keras itself breaks on that name")
    load_weights(ours, save_weights(source, tmp_path / "ours"))

    assert numbers(by_us.weights) == numbers(saved.weights)
    if numbers(by_keras.weights) != numbers(saved.weights):
        assert audit(source)


def hooked(wrap=lambda layer: layer):
    held = [Counting(3), Table(), Glossary()]
    return keras.Sequential([keras.Input((2, 3)), *map(wrap, held)]), held


@pytest.mark.parametrize("wrap", [lambda layer: layer, keras.layers.TimeDistributed])
def test_what_hooks_add(wrap, tmp_path):
    def state(model):
        counting, table, glossary = (getattr(n, "layer", n) for n in model.layers)
        return counting.count, list(table.rows), glossary.words, numbers(model.weights)

    (source, (counting, table, glossary)), (ours, _) = hooked(wrap), hooked(wrap)
    counting.count, table.rows, glossary.words = 7, RNG.normal(size=5), b"\xff\0\n"
    scrambled(source).save(tmp_path / "stock.keras")
    load_weights(ours, save_weights(source, tmp_path / "ours"))

    assert state(ours) == state(source)
    custom = {cls.__name__: cls for cls in (Counting, Table, Glossary)}
    with keras.utils.custom_object_scope(custom):
        assert state(ours) == state(keras.models.load_model(tmp_path / "stock.keras"))


@needs_keras_3
def test_a_hook_does_not_merge_lora_into_its_base(path):
    (source, saved), (target, loaded) = hooked(), hooked()
    for counting, *_ in (saved, loaded):
        counting.enable_lora(1)
    saved[0].count = 7
    load_weights(target, save_weights(scrambled(source), path))

    assert (loaded[0].count, numbers(target.weights)) == (7, numbers(source.weights))


def test_a_hook_that_raises_leaves_the_model_as_it_was(path):
    class Failing(Glossary):
        def load_assets(self, folder):
            super().load_assets(folder)
            raise RuntimeError("no")

    source, target = (built(Net([Counting(3), cls()])) for cls in (Glossary, Failing))
    source.parts[0].count, source.parts[1].words = 7, b"new"
    before = numbers(target.weights)
    with pytest.raises(RuntimeError, match="no"):
        load_weights(target, save_weights(source, path))

    assert (target.parts[0].count, target.parts[1].words) == (0, b"")
    assert numbers(target.weights) == before


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{folder}/out", ""])
def test_an_assets_name_cannot_leave_its_folder(name, tmp_path, monkeypatch):
    model, _ = hooked()
    with monkeypatch.context() as patch:
        files = {name.format(folder=tmp_path): b"x"}
        patch.setattr(hooks.Assets, "_collect", lambda _: files)
        path = save_weights(model, tmp_path / "w")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    with pytest.raises(MismatchError, match="would leave its folder"):
        load_weights(model, path)
    assert not (tmp_path / "out").exists()


def test_a_fresh_feature_space(path):
    def make():
        features = {
            "size": "float_normalized",
            "age": "float_discretized",
            "colour": "string_categorical",
            "code": "integer_categorical",
        }
        return keras.utils.FeatureSpace(features, num_discretization_bins=3)

    tf = pytest.importorskip("tensorflow")
    columns = {
        "size": [1.0, 5, 9],
        "age": [1.0, 2, 8],
        "colour": [*"rgb"],
        "code": [7, 8, 9],
    }
    data = tf.data.Dataset.from_tensor_slices(columns).batch(3)
    source, target = make(), make()
    source.adapt(data)
    expected = to_numpy(source(next(iter(data))))
    load_weights(target, save_weights(source, path))

    np.testing.assert_array_equal(to_numpy(target(next(iter(data)))), expected)


class Weighted(keras.losses.Loss):
    def __init__(self):
        super().__init__(name="weighted")
        self.weight = Variable(RNG.uniform(1, 2), dtype="float32", trainable=False)

    def call(self, y, predicted):
        return self.weight * (y - predicted) ** 2


class Adjustable(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self):
        self.rate = Variable(RNG.uniform(0, 0.1), dtype="float32", trainable=False)

    def __call__(self, step):
        return self.rate + 0


def compiled(loss, rate):
    model = built(Net(dense()))
    model.compile(keras.optimizers.SGD(rate), loss)
    return model


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: [x], lambda x: {"y": x}])
def test_the_variables_of_a_loss_and_a_schedule(hold, path):
    saved, loaded = ((Weighted(), Adjustable()) for _ in "ab")
    source, target = (compiled(hold(loss), rate) for loss, rate in (saved, loaded))
    load_weights(target, save_weights(source, path))

    assert numbers([loaded[0].weight, loaded[1].rate]) == numbers(
        [saved[0].weight, saved[1].rate]
    )
    if KERAS_3:
        assert len(audit(source)) == 2


def test_those_may_be_absent_on_either_side(path):
    with_them, bare = compiled(Weighted(), Adjustable()), built(Net(dense()))

    assert "loss/weight" in load_weights(bare, save_weights(with_them, path)).ignored
    assert "loss/weight" in load_weights(with_them, save_weights(bare, path)).ignored


def test_a_hooks_extras_that_the_file_lacks_are_missing(path):
    source, target = built(Net(dense())), built(Net(Counting(3)))
    source.compile("sgd", "mse")
    source.fit(X, Y, verbose=0)

    with pytest.raises(MismatchError, match=r"missing.*parts/own_variables"):
        load_weights(target, save_weights(source, path))
