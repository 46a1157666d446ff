import types

import pytest

from ckptstructs import List, Mapping, audit
from tests.conformance.specimens import every_specimen, new
from tests.optional import tf
from tests.support import (
    KERAS_3,
    Block,
    Gain,
    Net,
    Variable,
    Wrapper,
    X,
    assert_same,
    built,
    dense,
    fit,
    forward,
    keras,
    needs_keras_3,
    needs_tensorflow,
    ones,
    randomised,
    values,
    variables,
)

on_every_stack = pytest.mark.stack


def late_list():
    net = Net({"stem": dense()})
    net.parts["tower"] = tower = []
    tower.append(dense())
    return net


def replaced_item():
    net = Net([dense(), dense()])
    net.parts[1] = dense()
    return net


def private_list():
    class Private(keras.layers.Layer):
        parts = property(lambda self: List(self._layers))

        def __init__(self):
            super().__init__()
            self._layers = [dense()]

        def __dir__(self):
            return [name for name in super().__dir__() if name != "parts"]

        def call(self, x):
            return forward(self._layers, x)

    return Net(List([Private(), dense()]))


def tensorflow_only(*values):
    return pytest.param(*values, marks=needs_tensorflow)


@on_every_stack
@needs_keras_3
@pytest.mark.parametrize(
    ("make", "path", "remedy"),
    [
        (late_list, "parts/tower", "Make self.parts a ckptstructs.Mapping"),
        (replaced_item, "parts", "Make self.parts a ckptstructs.List"),
        (private_list, "parts/0/_layers", "Rename self._layers"),
        tensorflow_only(
            lambda: Net([dense(), Block(tf.Variable(ones()))]),
            "parts/1/parts",
            "self.add_weight",
        ),
        tensorflow_only(
            lambda: Net([dense(), tf.Variable(ones())]), "parts/1", "ckptstructs.List"
        ),
        tensorflow_only(
            lambda: Net([dense(), Block(Gain())]), "parts/1/parts", "self.parts = "
        ),
    ],
)
def test_a_finding_is_what_keras_really_does(make, path, remedy, tmp_path):
    source, target = randomised(make()), randomised(make())
    before = values(source)

    [finding] = audit(source)

    assert_same(before, source)
    assert (finding.path, remedy in finding.remedy) == (path, True)
    assert ("not be trained" in finding.problem) == (
        fit(source) != set(variables(source))
    )
    source.save_weights(tmp_path / "net.weights.h5")
    target.load_weights(tmp_path / "net.weights.h5")
    lost = [
        p for p, value in values(source).items() if (value != values(target)[p]).any()
    ]
    assert ("would drop it" in finding.problem) == bool(lost)


@on_every_stack
def test_state_in_a_namespace():
    layer = keras.layers.Layer()
    layer.extras = types.SimpleNamespace(head=built(dense()))

    [finding] = audit({"net": layer})
    assert finding.path == "net/extras"
    assert (
        "not be trained and the model's own save_weights would drop it"
        in finding.problem
    )


@on_every_stack
@pytest.mark.parametrize("make", [dense, lambda: Variable(ones())])
def test_a_dict_that_could_swap(make):
    findings = audit(built(Net([{"a": make(), "b": make()}])))

    assert [f.path for f in findings if "by position" in f.problem] == [
        "parts/0"
    ] * KERAS_3


@on_every_stack
def test_sibling_containers():
    net = Net(Mapping(a=dense()))
    net.more, net.tower = Mapping(a=built(dense())), List([built(dense())])

    findings = audit(built(net))
    assert [finding.path for finding in findings] == ["parts", "more"] * KERAS_3
    assert all("self.parts and self.more in one" in f.remedy for f in findings)


@needs_tensorflow
def test_the_other_keras():
    other = pytest.importorskip("tf_keras" if KERAS_3 else "keras")
    if other.layers.Layer is keras.layers.Layer:
        pytest.skip("only one Keras is installed")
    ours, theirs = keras.layers.Layer(), other.layers.Layer()
    ours.head, theirs.heads = other.layers.Dense(2), List([built(dense())])

    findings = audit({"ours": ours, "theirs": theirs})
    assert [finding.path for finding in findings] == ["ours/head", "theirs/heads"]
    assert all("same Keras" in finding.remedy for finding in findings)


@on_every_stack
@needs_tensorflow
def test_a_module_as_the_host():
    assert len(audit(built(Wrapper([dense(), Gain()])))) == KERAS_3
    assert not audit(built(Wrapper(List([dense(), Gain()]))))


@every_specimen
def test_no_alarm_on_our_containers(specimen):
    assert not audit(new(specimen))


@on_every_stack
def test_no_alarm_on_an_ordinary_fitted_model():
    tied = dense()
    net = Net(
        [tied, keras.layers.Dropout(0.1), {"a": dense(), "b": keras.layers.ReLU()}]
    )
    net.tied, net.seen = tied, keras.metrics.Mean()
    fit(built(net), "adam", metrics=["mae"])

    assert not audit(net)


@on_every_stack
def test_no_alarm_on_built_in_layers():
    layers = keras.layers
    text, rnn = (
        layers.TextVectorization(output_mode="tf_idf"),
        layers.LSTM(2, stateful=True),
    )
    text.adapt(["a b"])
    stacked = layers.RNN([layers.GRUCell(2), layers.GRUCell(2)])
    attention = layers.MultiHeadAttention(2, 2, dropout=0.1)
    for layer in (rnn, stacked, both := layers.Bidirectional(layers.GRU(2))):
        layer(X[None])
    attention(X[None], X[None])

    assert not audit(
        [text, rnn, stacked, both, attention, built(layers.Normalization())]
    )


def test_no_alarm_on_an_application():
    assert not audit(
        keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None)
    )


@needs_keras_3
def test_a_dict_of_optimizers_that_could_swap():
    def findings(container, second):
        net = Net(dense())
        net.steppers = container(a=keras.optimizers.Adam(), b=second)
        return [finding.path for finding in audit(built(net))]

    assert findings(dict, keras.optimizers.Adam()) == ["steppers"]
    assert findings(dict, keras.optimizers.SGD()) == []
    assert findings(Mapping, keras.optimizers.Adam()) == []
