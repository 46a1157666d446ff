"""The model with which TF 1.9 showed what its containers were for."""

import numpy as np
import pytest

import ckptstructs
from ckptstructs import List, Mapping
from tests.optional import tf
from tests.support import (
    KERAS_3,
    OLD_CHECKPOINTS,
    assert_same,
    keras,
    needs_keras_2,
    needs_tensorflow,
    ops,
    variables,
)

pytestmark = pytest.mark.stack
INPUT = np.array([[1.0, 2.0], [-1.0, 0.5]], "float32")


class HasMapping(keras.Model):
    def __init__(self, order=("norm", "dense")):
        super().__init__()
        self.layer_dict = Mapping(output=keras.layers.Dense(7))
        for key in order:
            self.layer_dict[key] = List()
        self.layer_dict["dense"].extend(
            [keras.layers.Dense(5), keras.layers.Dense(6, kernel_regularizer="l2")]
        )
        for _ in range(2):
            self.layer_dict["norm"].append(keras.layers.BatchNormalization())

    def call(self, x, training=None):
        total = 0.0
        layers = self.layer_dict
        for norm, dense in zip(layers["norm"], layers["dense"]):  # noqa: B905
            x = norm(dense(x))
            total += ops.sum(x) if KERAS_3 else ops.reduce_sum(x)
        return layers["output"](x) / total


def test_the_host_sees_everything(mode):
    model = HasMapping()
    mode.call(model, INPUT)

    assert model.layers == [model.layer_dict]
    assert len(model.layer_dict.layers) == 3
    held = {id(variable) for variable in variables(model.layer_dict).values()}
    for owner in (model, model.layer_dict):
        assert len(owner.weights) == 14
        assert {id(weight) for weight in owner.weights} == held
        assert len(owner.trainable_weights) == 10
        assert len(owner.non_trainable_weights) == 4
        assert len(owner.losses) == 1


def test_updates(mode):
    model = HasMapping()
    model(ops.convert_to_tensor(INPUT), training=True)

    expected = 4 if mode.in_graph and not KERAS_3 else 0
    assert len(model.layer_dict.updates) == expected
    if not KERAS_3:
        assert len(model.updates) == expected


@needs_tensorflow
def test_the_mapping_is_the_checkpoint_dependency(mode):
    model = HasMapping()
    mode.call(model, INPUT)

    children = tf.train.TrackableView.children
    assert children(model)["layer_dict"] is model.layer_dict
    assert list(children(model.layer_dict)) == ["output", "norm", "dense"]
    assert list(children(model.layer_dict["norm"])) == ["0", "1"]
    listed = {id(found) for found in ckptstructs.list_objects(model)}
    assert listed >= {id(weight) for weight in model.weights}


@pytest.mark.parametrize("order", [("norm", "dense"), ("dense", "norm")])
def test_round_trip(mode, order, tmp_path):
    source, target = HasMapping(), HasMapping(order)
    for model in (source, target):
        mode.call(model, INPUT)
        mode.randomise(model.layer_dict)
    saved = mode.values(source.layer_dict)

    mode.stock_round_trip(source, target, tmp_path)

    assert_same(saved, mode.values(target.layer_dict))
    np.testing.assert_array_equal(mode.call(target, INPUT), mode.call(source, INPUT))


@needs_keras_2
def test_stock_keras_2_reads_what_tf_1_9_wrote(mode):
    folder = OLD_CHECKPOINTS / "tf19_has_mapping"
    expected = np.load(folder / "expected.npz")
    model = HasMapping()
    mode.call(model, expected["x"])

    model.load_weights(str(folder / "ckpt")).assert_existing_objects_matched()

    np.testing.assert_allclose(mode.call(model, expected["x"]), expected["y"], 1e-4)
