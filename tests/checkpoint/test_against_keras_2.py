"""Has Keras 2 save a model in TensorFlow's format, and Keras 3 give the same outputs."""

import numpy as np
import pytest

from ckptstructs import MismatchError, load_weights
from tests.checkpoint.refusals import refused, suggested
from tests.optional import tf
from tests.support import KERAS_3, ON_TENSORFLOW, RNG, X, Y

if not (KERAS_3 and ON_TENSORFLOW):
    pytest.skip("needs Keras 3 on TensorFlow", allow_module_level=True)
old = pytest.importorskip("tf_keras")
new = pytest.importorskip("keras")


def shuffle(model):
    """Random weights that keep activations of a deep network in range."""
    for weight in model.weights:
        if (
            isinstance(weight, tf.Variable)
            and weight.dtype.is_floating
            and None not in weight.shape
        ):
            noise = RNG.normal(size=weight.shape)
            if weight.shape.rank > 1:
                weight.assign(noise / np.sqrt(np.prod(weight.shape[:-1])))
            else:
                centre = any(name in weight.name for name in ("gamma", "variance"))
                weight.assign(centre + np.clip(noise, -3, 3) / 10)
    for layer in model.submodules:
        if isinstance(layer, old.layers.Normalization):
            layer.finalize_state()
    return model


def assert_ports(make, x, path):
    source, target = shuffle(make(old)), make(new)
    source.save_weights(str(path))
    expected = np.array(source(x))
    assert not np.allclose(target(x), expected, rtol=1e-3, atol=1e-4)

    load_weights(target, path)

    np.testing.assert_allclose(target(x), expected, rtol=1e-3, atol=1e-4)


def conv(name, rank, **options):
    return lambda layers: getattr(layers, name)(2, 2, **options), (*[4] * rank, 2)


def attending(layer):
    return lambda x: layer(x, x)


def spectral(layers):
    class Spectral(layers.SpectralNormalization):
        # Beside Keras 3, tf_keras makes this with the wrong Keras, and rejects it.
        input_spec = None

    return Spectral(layers.Dense(2))


def cell(name):
    return lambda layers: layers.RNN(getattr(layers, name)(3)), (4, 2)


# For each layer, how to make it from either `layers` module, and its input's shape.
LAYERS = {
    **{f"Conv{n}D": conv(f"Conv{n}D", n) for n in (1, 2, 3)},
    **{f"Conv{n}DTranspose": conv(f"Conv{n}DTranspose", n) for n in (1, 2, 3)},
    **{f"SeparableConv{n}D": conv(f"SeparableConv{n}D", n) for n in (1, 2)},
    **{
        f"ConvLSTM{n}D": conv(f"ConvLSTM{n}D", n + 1, recurrent_activation="sigmoid")
        for n in (1, 2, 3)
    },
    **{name: cell(name) for name in ("SimpleRNNCell", "GRUCell", "LSTMCell")},
    "DepthwiseConv1D": (lambda layers: layers.DepthwiseConv1D(2), (4, 2)),
    "DepthwiseConv2D": (lambda layers: layers.DepthwiseConv2D(2), (4, 4, 2)),
    "Dense": (lambda layers: layers.Dense(2), (3,)),
    "EinsumDense": (
        lambda layers: layers.EinsumDense("ab,bc->ac", 2, bias_axes="c"),
        (3,),
    ),
    "Embedding": (lambda layers: layers.Embedding(9, 2), (3,)),
    "PReLU": (lambda layers: layers.PReLU(), (9,)),
    "BatchNormalization": (lambda layers: layers.BatchNormalization(), (4,)),
    "LayerNormalization": (lambda layers: layers.LayerNormalization(), (4,)),
    "GroupNormalization": (lambda layers: layers.GroupNormalization(2), (3, 4)),
    "Normalization": (lambda layers: layers.Normalization(), (4,)),
    "SpectralNormalization": (spectral, (3,)),
    "SimpleRNN": (lambda layers: layers.SimpleRNN(3), (4, 2)),
    "GRU": (lambda layers: layers.GRU(3, dropout=0.1), (4, 2)),
    "LSTM": (lambda layers: layers.LSTM(3), (4, 2)),
    "StackedRNNCells": (
        lambda layers: layers.RNN([layers.GRUCell(3), layers.GRUCell(3)]),
        (4, 2),
    ),
    "Bidirectional": (lambda layers: layers.Bidirectional(layers.LSTM(3)), (4, 2)),
    "TimeDistributed": (lambda layers: layers.TimeDistributed(layers.Dense(2)), (4, 2)),
    "MultiHeadAttention": (
        lambda layers: attending(layers.MultiHeadAttention(2, 2)),
        (4, 2),
    ),
    "Attention": (
        lambda layers: (
            lambda x: layers.Attention(use_scale=True, score_mode="concat")([x, x])
        ),
        (4, 2),
    ),
    "AdditiveAttention": (
        lambda layers: lambda x: layers.AdditiveAttention()([x, x]),
        (4, 2),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, path):
    layer, shape = LAYERS[name]

    def make(keras):
        x = keras.Input(shape)
        return keras.Model(x, layer(keras.layers)(x))

    x = RNG.normal(size=(2, *shape)).astype("float32")
    assert_ports(make, np.abs(x) if name == "Embedding" else x, path)


def test_no_layer_with_weights_is_left_out():
    def makes_weights(cls):
        builds = [vars(base)["build"] for base in cls.__mro__ if "build" in vars(base)]
        return any("add_weight" in build.__code__.co_names for build in builds)

    both = {
        name
        for name in set(dir(old.layers)) & set(dir(new.layers))
        if name[0].isupper() and name != "Input"
    }
    classes = {getattr(new.layers, name) for name in both}

    assert {cls.__name__ for cls in classes if makes_weights(cls)} <= LAYERS.keys()


@pytest.mark.parametrize(
    ("name", "size"), [("MobileNetV2", 32), ("EfficientNetB0", 32), ("InceptionV3", 75)]
)
def test_applications(name, size, path):
    def make(keras):
        architecture = getattr(keras.applications, name)
        return architecture(
            weights=None, include_top=False, input_shape=(size, size, 3)
        )

    assert_ports(make, RNG.normal(size=(1, size, size, 3)).astype("float32"), path)


def test_a_saved_model_of_a_fitted_model(path):
    def make(keras):
        layers = keras.layers
        stack = [
            keras.Input((3,)),
            layers.Dense(3),
            layers.Dropout(0.1),
            layers.Dense(3),
        ]
        return keras.Sequential(stack)

    source, target = make(old), make(new)
    source.compile("adam", "mse", metrics=["mae"])
    source.fit(X, Y, verbose=0)
    source.save(path)
    load_weights(target, path)

    np.testing.assert_allclose(target(X), source(X), 1e-5)


def test_nested_models_that_changed_places(path):
    def make(keras):
        x = keras.Input((3,))
        ends = [
            keras.Sequential([keras.layers.Dense(3, name=n)])(x) for n in ("a", "b")
        ]
        deeper = int(keras is new)
        ends[deeper] = keras.layers.Activation("linear")(ends[deeper])
        return keras.Model(x, keras.layers.Concatenate()(ends))

    assert_ports(make, X, path)


def test_a_stateful_rnn(path):
    def make(keras):
        return keras.Sequential(
            [keras.Input((2, 3), 1), keras.layers.GRU(2, stateful=True)]
        )

    source, target = shuffle(make(old)), make(new)
    source.save_weights(str(path))
    load_weights(target, path)

    np.testing.assert_allclose(target(X[None, :2]), source(X[None, :2]), 1e-4)


def test_bins_and_a_vocabulary_that_the_file_lacks(path):
    def make(keras):
        layers = [keras.layers.Discretization(num_bins=3), keras.layers.IntegerLookup()]
        return keras.Sequential([keras.Input((3,)), *layers])

    source, target = make(old), make(new)
    source.layers[0].adapt(X)
    source.layers[1].adapt([2, 2, 1])
    source.save_weights(str(path))

    with pytest.raises(MismatchError, match=r"missing from the file: +\w+/vocabulary"):
        load_weights(target, path)
    target.layers[1].adapt([2, 2, 1])
    load_weights(target, path)
    np.testing.assert_array_equal(target(X), source(X))


def training(keras, optimizer):
    class Heads(keras.Model):
        def __init__(self):
            super().__init__()
            self.heads = {key: keras.layers.Dense(3) for key in "za"}

        def call(self, x):
            return tf.tanh(self.heads["z"](x)) - 2 * self.heads["a"](x)

    model = Heads()
    model(X)
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adagrad", {}),
]


@pytest.mark.parametrize(
    ("module", "name", "options"),
    [
        (module, *optimizer)
        for module in (old.optimizers, old.optimizers.legacy)
        for optimizer in OPTIMIZERS
        if hasattr(module, optimizer[0])
    ],
)
def test_training_resumes(module, name, options, path):
    source = training(old, getattr(module, name)(0.03, **options))
    source.fit(X, Y, epochs=3, verbose=0)
    source.save_weights(str(path))
    target = training(new, getattr(new.optimizers, name)(**options))
    load_weights(target, path)

    for model in (source, target):
        model.train_on_batch(X, Y)
    np.testing.assert_allclose(target(X), source(X), atol=1e-5)


@pytest.mark.parametrize("module", [old.optimizers, old.optimizers.legacy])
@pytest.mark.parametrize("here", ["Nadam", "Adam"])
def test_other_optimizers_are_refused_by_name(module, here, path):
    source = training(old, module.Nadam())
    source.fit(X, Y, verbose=0)
    source.save_weights(str(path))
    target = training(new, getattr(new.optimizers, here)())

    with pytest.raises(MismatchError, match="cannot resume Nadam"):
        load_weights(target, path)
    load_weights(target, path, skip="optimizer")
    np.testing.assert_allclose(target(X), source(X), atol=1e-6)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_cudnn_layer_is_refused_by_name(name, path):
    source = getattr(
        pytest.importorskip("tf_keras.api._v1.keras.layers"), f"CuDNN{name}"
    )(2)
    target = getattr(new.layers, name)(2)
    for layer in (source, target):
        layer.build((None, 4, 3))
    tf.train.Checkpoint(rnn=source, w=tf.Variable(1.0)).write(str(path))

    with pytest.raises(MismatchError, match=f"rnn is a CuDNN{name} in the file"):
        load_weights(
            {"rnn": target, "w": tf.Variable(0.0)},
            path,
            allow_missing=True,
            allow_unused=True,
        )


def test_unnamed_twins_beside_named_layers_that_changed_places(path):
    def make(keras, keys):
        x, dense = keras.Input((3,)), keras.layers.Dense
        return keras.Model(x, [dense(1, name=key)(dense(3)(x)) for key in keys])

    make(old, "ab").save_weights(str(path))

    load_weights(make(new, "ab"), path)
    with pytest.raises(MismatchError, match="may have changed places"):
        load_weights(make(new, "ba"), path)
    with pytest.raises(MismatchError, match="may have changed places"):
        load_weights(make(new, "bc"), path, skip=["a", "c"])


@pytest.mark.parametrize("side_by_side", [True, False])
def test_twins_whose_names_the_file_lacks(side_by_side, path):
    def make(keras):
        class Scale(keras.layers.Layer):
            def __init__(self, name):
                super().__init__(name=name)
                self.w = self.add_weight(shape=(3,), initializer="uniform", name="w")

            def call(self, x):
                return x * self.w

        x, one, other = keras.Input((3,)), Scale("one"), Scale("other")
        y = [one(x), other(x)] if side_by_side else other(one(x))
        return keras.Model(x, y)

    source, target, options = make(old), make(new), {}
    source.save_weights(str(path))
    if side_by_side:
        options = suggested(refused(target, path), "rename", 1)
    load_weights(target, path, **options)

    np.testing.assert_array_equal(target.get_weights(), source.get_weights())


def test_a_new_twin_is_ambiguous_until_it_is_skipped(path):
    x, saved = old.Input((3,)), old.layers.Dense(3)
    old.Model(x, saved(x)).save_weights(str(path))
    x, added, kept = new.Input((3,)), new.layers.Dense(3), new.layers.Dense(3)
    target = new.Model(x, [added(x), kept(x)])

    assert "ambiguous" in str(refused(target, path, allow_missing=True))
    load_weights(target, path, skip=added.name)
    np.testing.assert_array_equal(kept.kernel, saved.kernel)


def test_one_twin_without_the_other_is_ambiguous(path):
    x, twins = old.Input((3,)), [old.layers.Dense(3), old.layers.Dense(3)]
    old.Model(x, [layer(x) for layer in twins]).save_weights(str(path))
    x, layer = new.Input((3,)), new.layers.Dense(3)
    target = new.Model(x, layer(x))
    error = refused(target, path, allow_unused=True)

    for which, twin in enumerate(twins[::-1]):
        load_weights(
            target, path, allow_unused=True, **suggested(error, "rename", which)
        )
        np.testing.assert_array_equal(layer.kernel, twin.kernel)
