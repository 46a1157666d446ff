"""What an earlier version saved must open, whole, in this one."""

import pytest
import tensorflow as tf

import ckptstructs
from ckptstructs.containers.base import Container
from tests.goldens.specimen import OWN_FOLDER, expected, new
from tests.support import assert_same, keras, needs_tensorflow

pytestmark = [pytest.mark.stack, needs_tensorflow]


def test_weights_file():
    model = new()
    model.load_weights(str(OWN_FOLDER / "v1.weights.h5"))

    assert_same(expected(model), model)


def test_keras_file():
    model = keras.models.load_model(OWN_FOLDER / "v1.keras")

    assert_same(expected(new()), model)
    assert model.parts["tower"][1] is model.parts["A/é"]


def test_stock_checkpoint():
    model = new()
    tf.train.Checkpoint(model=model).read(
        str(OWN_FOLDER / "v1-stock")
    ).assert_consumed()

    assert_same(expected(model), model)


def test_every_public_container_is_in_the_goldens():
    public = [getattr(ckptstructs, name) for name in ckptstructs.__all__]
    containers = {c for c in public if isinstance(c, type) and issubclass(c, Container)}
    parts = new().parts

    assert containers <= {type(parts), *map(type, parts.values())}
