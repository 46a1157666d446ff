"""What Keras's own loader loads into the unchanged model, we load, with the same outputs."""

import importlib
import importlib.util
import os
import random
import re
import warnings

import h5py
import numpy as np
import pytest

from ckptstructs import CheckpointWarning, MismatchError, load_weights, read_weights
from tests.formats.foreign.writers import scrambled
from tests.support import (
    KERAS_3,
    X,
    Y,
    keras,
    needs_keras_3,
    needs_tensorflow,
    to_numpy,
)

MODELS = int(os.environ.get("CKPTSTRUCTS_TEST_MODELS", "12"))
WRITERS = [keras.layers.Layer.__module__.partition(".")[0]]
WRITERS += ["tf_keras"] * bool(KERAS_3 and importlib.util.find_spec("tf_keras"))


class Maker:
    """Makes the same model from one seed, in any Keras.

    Attributes:
        has_attributes: Whether it has alike layers under attributes or keys.
    """

    def __init__(self, k, seed):
        self.k, self.rng, self.made, self.has_attributes = (
            k,
            random.Random(seed),
            [],
            False,
        )
        self.share_named, self.has_classes = (
            self.rng.choice([0, 0, 0.5, 1]),
            seed % 3 == 2,
        )
        self.names = iter(range(999))

        class Scale(k.layers.Layer):
            def build(self, shape):
                self.a, self.b = (
                    self.add_weight(shape=(3,))
                    if hasattr(k, "ops")
                    else importlib.import_module("tensorflow").Variable(
                        np.ones(3, "f4")
                    )
                    for _ in "ab"
                )

            def call(self, x):
                return x * self.a + self.b

        class Block(k.Model):
            def __init__(self, parts, form, **options):
                super().__init__(**options)
                self.form = form
                if form == "attributes":
                    self.zeta, self.alpha = parts
                else:
                    self.parts = (
                        dict(zip("za", parts, strict=True)) if form == "dict" else parts
                    )

            def call(self, x):
                held = (
                    [self.zeta, self.alpha] if self.form == "attributes" else self.parts
                )
                first, second = map(held.get, "za") if self.form == "dict" else held
                return second(first(x))

            def get_config(self):
                return {"name": self.name}

        self.Scale, self.Block = Scale, Block

    def options(self):
        return (
            {"name": f"n{next(self.names)}x"}
            if self.rng.random() < self.share_named
            else {}
        )

    def layer(self, depth):
        rng, layers = self.rng, self.k.layers
        kind = rng.choice(
            ["dense"] * 4 + ["norm", "scale", "shared"] + ["model"] * 3 * depth
        )
        if kind == "shared" and self.made:
            return rng.choice(self.made)
        if kind == "model":
            made = self.model(depth - 1)
        elif kind == "norm":
            made = layers.BatchNormalization(**self.options())
        elif kind == "scale":
            made = self.Scale(**self.options())
        else:
            made = layers.Dense(3, "tanh", **self.options())
            self.made.append(made)
        if rng.random() < 0.2:
            made.trainable = False
        return made

    def model(self, depth):
        k, rng = self.k, self.rng
        kind = rng.choice(
            ["chain", "graph", "graph"] + ["class"] * 3 * self.has_classes
        )
        if kind == "chain":
            parts = list(
                dict.fromkeys(self.layer(depth) for _ in range(rng.randint(1, 3)))
            )
            return k.Sequential([k.Input((3,)), *parts], **self.options())
        if kind == "class":
            form = rng.choice(["attributes", "dict", "list"])
            self.has_attributes |= form != "list"
            return self.Block(
                [self.layer(depth), self.layer(depth)], form, **self.options()
            )
        tensors = [k.Input((3,))]
        for _ in range(rng.randint(2, 4)):
            tensors.append(self.layer(depth)(rng.choice(tensors)))
        ends = rng.sample(tensors[1:], len(tensors) - 1)
        total = ends[0]
        for end in ends[1:]:
            total = k.layers.Subtract()([end, total])
        return k.Model(tensors[0], total, **self.options())


def made(k, seed):
    maker = Maker(k, seed)
    model = maker.model(2 if seed % 2 else 1)
    model(X)
    return model, maker


def files_of(model, writer, folder):
    ways = {
        "whole.h5": model.save,
        "whole.keras": model.save,
        "a.weights.h5": model.save_weights,
    }
    if not hasattr(importlib.import_module(writer), "ops"):
        ways["weights.h5"] = model.save_weights
    for name, write in ways.items():
        try:
            write(str(folder / name))
        except (ValueError, NotImplementedError, RuntimeError, OSError, TypeError):
            continue  # Such as a subclassed model in .h5, or two weights of one name.
        yield str(folder / name)


def is_loaded_by_keras(k, seed, file, expected):
    try:
        (stock := made(k, seed)[0]).load_weights(file)
    except Exception:
        return False
    return np.allclose(to_numpy(stock(X)), expected, atol=1e-4)


def lacks_names(file, message):
    """Whether the layers in doubt were all given names, and the file stores none."""
    doubted = re.findall(r"ambiguous: +(.*)", message)
    if not (doubted and file.endswith(".weights.h5")):
        return False
    with h5py.File(file) as stored:
        has_names = stored.visititems(lambda _, item: "name" in item.attrs or None)
    paths = ", ".join(doubted).split(", ")
    return not has_names and all(re.search(r"n\d+x$", path) for path in paths)


@pytest.mark.stack
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", range(MODELS))
def test_generated_models(seed, writer, tmp_path):
    k = importlib.import_module(writer)
    if writer != "keras" and keras.backend.backend() != "tensorflow":
        pytest.skip("one backend is enough")
    warnings.filterwarnings("ignore", ".*look-alikes", CheckpointWarning)
    source = scrambled(made(k, seed)[0])
    expected, loaded = to_numpy(source(X)), 0
    for file in files_of(source, writer, tmp_path):
        is_owed = any(
            is_loaded_by_keras(one, seed, file, expected) for one in {k, keras}
        )
        target, maker = made(keras, seed)
        try:
            try:
                load_weights(target, file)
            except MismatchError as error:
                message = str(error)
                is_unrecorded = maker.has_attributes or lacks_names(file, message)
                if not (is_unrecorded and "by_position=True" in message):
                    raise
                load_weights(target, file, by_position=True)
                for offered in re.findall(r"rename=(\{.*?\})", message):
                    load_weights(
                        other := made(keras, seed)[0],
                        file,
                        rename=eval(offered),
                        by_position=True,
                    )
                    np.testing.assert_allclose(to_numpy(other(X)), expected, atol=1e-4)
        except MismatchError:
            if is_owed:
                raise
            continue
        loaded += 1
        np.testing.assert_allclose(
            to_numpy(target(X)), expected, atol=1e-4, err_msg=file
        )

    assert loaded


def old_h5(path, layers, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes, layer_names=[name.encode() for name in layers])
        for name, weights in layers.items():
            file.create_group(name).attrs["weight_names"] = [
                key.encode() for key in weights
            ]
            for key, shape in weights.items():
                file[name][key] = np.random.normal(size=shape).astype("f4")
    return str(path)


def gates(name, letters, *kernel):
    shapes = {"W": (*kernel, 3, 4), "U": (*kernel, 4, 4), "b": (4,)}
    return {
        f"{name}_{kind}_{gate}": shapes[kind] for gate in letters for kind in shapes
    }


def cudnn(name, count):
    shapes = {
        "kernel": (3, 4 * count),
        "recurrent_kernel": (4, 4 * count),
        "bias": (8 * count,),
    }
    return {f"{name}/{weight}:0": shape for weight, shape in shapes.items()}


OLD = {
    "lstm gates": (lambda L: L.LSTM(4), (5, 3), gates("lstm_1", "icfo")),
    "gru gates": (lambda L: L.GRU(4, reset_after=False), (5, 3), gates("gru_1", "zrh")),
    "both ways": (
        lambda L: L.Bidirectional(L.LSTM(4)),
        (5, 3),
        gates("forward_lstm_1", "icfo") | gates("backward_lstm_1", "icfo"),
    ),
    "conv lstm": (
        lambda L: L.ConvLSTM2D(4, 2),
        (2, 3, 3, 3),
        gates("convlstm2d_1", "icfo", 2, 2),
    ),
    "cudnn lstm": (lambda L: L.LSTM(4), (5, 3), cudnn("cu_dnnlstm", 4)),
    "cudnn gru": (lambda L: L.GRU(4), (5, 3), cudnn("cu_dnngru", 3)),
    "conv1d": (lambda L: L.Conv1D(4, 2), (5, 3), {"c_W": (2, 1, 3, 4), "c_b": (4,)}),
    "conv1d of theano": (
        lambda L: L.Conv1D(4, 2),
        (5, 3),
        {"c_W": (4, 3, 2, 1), "c_b": (4,)},
    ),
    "channels first": (
        lambda L: L.Conv2D(3, 3, data_format="channels_first"),
        (3, 4, 4),
        {"c_W": (3, 3, 3, 3), "c_b": (3,)},
    ),
    "transposed": (
        lambda L: L.Conv2DTranspose(3, 2),
        (4, 4, 3),
        {"c_W": (2, 2, 3, 3), "c_b": (3,)},
    ),
    "embedding": (lambda L: L.Embedding(5, 4), (2,), {"embedding_1_W": (5, 4)}),
    "statistics": (
        lambda L: L.BatchNormalization(),
        (3,),
        {
            f"bn_1_{name}": (3,)
            for name in ("gamma", "beta", "running_mean", "running_std")
        },
    ),
    "unnamed": (
        lambda L: L.BatchNormalization(),
        (3,),
        {f"param_{n}": (3,) for n in range(4)},
    ),
}


@pytest.mark.parametrize(("make", "shape", "weights"), OLD.values(), ids=OLD)
def test_old_layouts_are_converted_as_keras_2_converts_them(
    make, shape, weights, tmp_path
):
    older = pytest.importorskip("tf_keras") if KERAS_3 else keras
    file = old_h5(tmp_path / "old.h5", {"layer_1": weights})
    stock, ours = (
        k.Sequential([k.Input(shape), make(k.layers)]) for k in (older, keras)
    )
    stock.load_weights(file)
    load_weights(ours, file)

    np.testing.assert_equal(ours.get_weights(), stock.get_weights())


def test_theanos_kernels_are_flipped_but_not_its_dense_ones(tmp_path):
    layers = {"c": {"c/kernel": (2, 3, 2, 4)}, "d": {"d/kernel": (4, 4)}}
    file = old_h5(tmp_path / "old.h5", layers, backend="theano", keras_version="2.1.3")

    with h5py.File(file) as stored, read_weights(file) as ours:
        assert list(ours) == ["c/kernel", "d/kernel"]
        np.testing.assert_equal(ours["c/kernel"], stored["c/c/kernel"][:][::-1, ::-1])
        np.testing.assert_equal(ours["d/kernel"], stored["d/d/kernel"][:])


def compiled(k, optimizer, order="ab", frozen=""):
    x = k.Input((3,))
    heads = {
        name: k.layers.Dense(3, name=name, trainable=name not in frozen)(x)
        for name in "ab"
    }
    model = k.Model(x, k.layers.Add()([heads[name] for name in order]))
    model.compile(optimizer(k.optimizers), "mse", jit_compile=False)
    return model


OPTIMIZERS = {
    "adam": lambda o: o.Adam(0.1, amsgrad=True),
    "by name": lambda o: "rmsprop",
    "sgd": lambda o: o.SGD(0.3),
    "schedule": lambda o: o.Adam(o.schedules.ExponentialDecay(0.1, 1, 0.5)),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training_goes_on_from_a_keras_file(optimizer, writer, tmp_path):
    source, target = (
        compiled(importlib.import_module(writer), optimizer),
        compiled(keras, optimizer),
    )
    source.train_on_batch(X, Y)
    source.save(file := str(tmp_path / "m.keras"))
    load_weights(target, file)
    for model in (source, target):
        model.train_on_batch(X, Y)

    np.testing.assert_allclose(to_numpy(target(X)), to_numpy(source(X)), atol=1e-5)
    assert target.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize(
    "change",
    [
        {"order": "ba"},
        {"frozen": "b"},
        {"optimizer": lambda o: o.Adam(0.1, use_ema=True)},
    ],
)
def test_the_optimizer_of_another_model_is_not_loaded(change, tmp_path):
    options = {"optimizer": OPTIMIZERS["adam"], "frozen": "a" * ("frozen" in change)}
    (source := compiled(keras, **options)).train_on_batch(X, Y)
    source.save(file := str(tmp_path / "m.keras"))

    with pytest.warns(CheckpointWarning, match="optimizer is not loaded"):
        load_weights(target := compiled(keras, **options | change), file)
    assert target.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_a_flat_file_loads_into_blocks(name, tmp_path):
    def stack(*parts):
        return keras.Sequential([keras.Input((3,)), *parts])

    def dense(*names):
        return [keras.layers.Dense(3, name=name) for name in names]

    source = scrambled(stack(*dense("a", "b", None, "c")))
    target = stack(stack(*dense("a", "b")), *dense(None), stack(*dense("c")))
    source.save(str(tmp_path / name))
    load_weights(target, tmp_path / name)

    np.testing.assert_equal(target.get_weights(), source.get_weights())


def test_gamma_never_lands_in_beta(tmp_path):
    def net(**options):
        norm = keras.layers.LayerNormalization(**options)
        return keras.Sequential(
            [keras.Input((2, 3)), keras.layers.TimeDistributed(norm), norm]
        )

    (source := scrambled(net(center=False))).save(file := str(tmp_path / "m.keras"))
    load_weights(same := net(center=False), file)

    np.testing.assert_equal(same.get_weights(), source.get_weights())
    with pytest.raises(
        MismatchError, match=r"(?s)missing.*beta.*only in the file.*gamma"
    ):
        load_weights(net(scale=False), file)


@needs_keras_3
def test_a_keras_file_that_was_saved_as_a_folder(tmp_path):
    def net(words):
        lookup = keras.layers.IntegerLookup(max_tokens=4)
        lookup.adapt(np.array(words))
        return keras.Sequential(
            [keras.Input((1,), dtype="int64"), lookup, keras.layers.Embedding(4, 2)]
        )

    (source := net([1, 2, 3])).save(tmp_path / "m", zipped=False)
    [asset] = [file for file in (tmp_path / "m/assets").rglob("*") if file.is_file()]
    asset.with_name(f"._{asset.name}").write_bytes(b"\0\5\x16\7")
    load_weights(target := net([7, 8, 9]), tmp_path / "m")

    assert target.layers[0].get_vocabulary() == source.layers[0].get_vocabulary()


@needs_keras_3
def test_loss_scaling_comes_from_a_keras_file(tmp_path):
    source, target = (
        compiled(keras, lambda o: o.LossScaleOptimizer(o.Adam(0.1), 4.0, 2))
        for _ in "ab"
    )
    for _ in range(3):
        source.train_on_batch(X, Y)
    source.save(file := str(tmp_path / "m.keras"))
    load_weights(target, file)

    found = [[v.numpy() for v in m.optimizer.variables[2:]] for m in (source, target)]
    np.testing.assert_equal(*found)
    assert target.optimizer.dynamic_scale.numpy() == 8


@needs_keras_3
@needs_tensorflow
def test_a_lookup_does_not_keep_the_optimizer_out(tmp_path):
    def make():
        layers = (
            keras.layers.IntegerLookup(vocabulary=[1, 2]),
            keras.layers.Embedding(3, 2),
        )
        model = keras.Sequential([keras.Input((), dtype="int64"), *layers])
        model.compile("adam", "mse", jit_compile=False)
        return model

    (source := make()).optimizer.build(source.trainable_weights)
    for number, variable in enumerate(source.optimizer.variables, 1):
        variable.assign(np.full(variable.shape, number))
    source.save(file := str(tmp_path / "m.keras"))
    load_weights(target := make(), file)

    np.testing.assert_equal(
        *(
            [to_numpy(v) for v in model.optimizer.variables]
            for model in (source, target)
        )
    )
