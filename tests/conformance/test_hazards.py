"""Everyday jobs that plain lists and dicts get silently wrong on Keras 3.

The jobs that only need a specimen and a route are in `test_files` and `test_training`.
"""

import numpy as np
import pytest

from ckptstructs import List, Mapping
from tests.optional import tf
from tests.support import (
    KERAS_3,
    Block,
    Gain,
    Net,
    Variable,
    X,
    assert_same,
    dense,
    fit,
    forward,
    keras,
    needs_tensorflow,
    ones,
    randomised,
    values,
    variables,
)

pytestmark = pytest.mark.stack


def append_extend_update(net):
    block = Block(List([dense()]))
    block.parts.append(dense())
    block.parts.extend(dense() for _ in range(2))
    block.parts += [dense()]
    net.parts["stack"] = block
    net.parts.update({"top": dense()})


def setdefault(net):
    net.parts.setdefault("b", dense())


def empty_list_in_mapping(net):
    net.parts["tower"] = List()
    net.parts["tower"].append(dense())


def alias_grown_later(net):
    tower = List([dense()])
    net.parts = parts = Mapping(tower=tower)
    tower.append(dense())
    parts["top"] = dense()


def keras_variables(net):
    net.parts["gains"] = List([Variable(ones())])
    net.parts["gains"].append(Variable(ones()))


def tf_variables(net):
    net.parts["gains"] = Block(List())
    net.parts["gains"].parts.extend(tf.Variable(ones()) for _ in range(2))


def tf_modules(net):
    net.parts["gain"] = Gain()


def losses_and_updates(net):
    net.parts["norms"] = List([keras.layers.BatchNormalization()])
    net.parts["penalised"] = dense(kernel_regularizer="l2")


def shared_layer(net):
    net.parts["a"] = List([net.parts["stem"], dense(), net.parts["stem"]])


def replace_item(net):
    net.parts["tower"] = List([dense()])
    with pytest.raises(TypeError):
        net.parts["tower"][0] = dense()


def integer_key(net):
    with pytest.raises(TypeError):
        net.parts[3] = dense()


def attribute_named_layers(net):
    class Private(keras.layers.Layer):
        parts = property(lambda self: self._layers)

        def __init__(self):
            super().__init__()
            self._layers = List([dense(), dense()])

        def __dir__(self):
            return [name for name in super().__dir__() if name != "parts"]

        def call(self, x):
            return forward(self._layers, x)

    net.parts["private"] = Private()


def grown(grow):
    net = Net(Mapping(stem=dense()))
    grow(net)
    return randomised(net)


def reload(source, target, folder, **options):
    path = str(folder / ("net.weights.h5" if KERAS_3 else "net"))
    source.save_weights(path)
    target.load_weights(path, **options)


@pytest.mark.parametrize(
    "grow",
    [
        append_extend_update,
        setdefault,
        empty_list_in_mapping,
        alias_grown_later,
        keras_variables,
        pytest.param(tf_variables, marks=needs_tensorflow),
        pytest.param(tf_modules, marks=needs_tensorflow),
        losses_and_updates,
        shared_layer,
        replace_item,
        integer_key,
        pytest.param(
            attribute_named_layers,
            marks=pytest.mark.xfail(
                KERAS_3, reason="Keras 3's saver skips `_layers`", strict=True
            ),
        ),
    ],
)
def test_train_and_reload(grow, tmp_path):
    source, target = grown(grow), grown(grow)

    assert fit(source) == set(variables(source))
    assert len(source.weights) == len({id(v) for v in variables(source).values()})
    reload(source, target, tmp_path)
    assert_same(source, target)


@pytest.mark.parametrize("make", [dense, lambda: Variable(ones())])
def test_key_added(make, tmp_path):
    source, target = (
        randomised(Net(Mapping({key: make() for key in keys})))
        for keys in ("ac", "abc")
    )
    expected = values(target) | values(source)

    if KERAS_3:
        with pytest.raises(ValueError, match="could not be loaded"):
            reload(source, target, tmp_path)
    reload(source, target, tmp_path, **({"skip_mismatch": True} if KERAS_3 else {}))
    assert_same(expected, target)


def test_layer_frozen_before_load(tmp_path):
    def new():
        layers = [keras.layers.BatchNormalization(), dense(), dense()]
        return randomised(Net(List(layers)))

    source, target = new(), new()
    for layer in target.parts[:2]:
        layer.trainable = False
    reload(source, target, tmp_path)

    assert_same(source, target)
    assert {path[0] for path in fit(target)} == {2}


@needs_tensorflow
def test_checkpoint_container_alone(tmp_path):
    source, target = (randomised(List([dense(), dense()])) for _ in range(2))
    path = tf.train.Checkpoint(net=source).write(str(tmp_path / "net"))
    tf.train.Checkpoint(net=target).read(path).assert_consumed()

    assert_same(source, target)


@needs_tensorflow
def test_checkpoint_an_entry_that_keeps_a_plain_list(tmp_path):
    source, target = (
        randomised(Net(List([Block({"a": [dense(), dense()]})]))) for _ in range(2)
    )
    path = tf.train.Checkpoint(net=source).write(str(tmp_path / "net"))
    tf.train.Checkpoint(net=target).read(path).assert_consumed()

    assert_same(source, target)


@needs_tensorflow
@pytest.mark.parametrize("build", [lambda net: net(X), lambda net: net.predict(X)])
def test_read_first_then_append_and_build(build, tmp_path):
    def grow(net):
        net.parts.extend([dense(), Block(dense()), Mapping()])
        net.parts[2].update(raw=tf.Variable(ones()), module=Gain())
        return net

    source, target = randomised(grow(Net(List()))), Net(List())
    path = tf.train.Checkpoint(net=source).write(str(tmp_path / "net"))
    status = tf.train.Checkpoint(net=target).read(path)
    build(grow(target))

    status.assert_consumed()
    assert_same(source, target)


@needs_tensorflow
def test_export_a_table_two_containers_deep(tmp_path):
    class Bucket(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.lookup = keras.layers.IntegerLookup(vocabulary=[1, 0])

        def call(self, x):
            return tf.cast(self.lookup(tf.cast(x > 0, "int64")), x.dtype)

    net = randomised(Net(Mapping(tower=List([Bucket(), dense()]))))
    net.export(str(tmp_path))

    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(X), net(X), atol=1e-6)
