import numpy as np
import pytest

import ckptstructs
from ckptstructs import List, Mapping
from tests.optional import tf
from tests.support import (
    KERAS_3,
    ON_TENSORFLOW,
    Block,
    Wrapper,
    built,
    dense,
    keras,
    needs_keras_3,
    needs_tensorflow,
)

pytestmark = pytest.mark.stack


def no_dependency(value):
    pytest.importorskip("tensorflow")
    return ckptstructs.NoDependency(value)


REFUSED = {
    "number": (lambda: 3, "int cannot be checkpointed"),
    "none": (lambda: None, "NoneType cannot be checkpointed"),
    "array": (lambda: np.ones(2), "ndarray cannot be checkpointed"),
    "tensor": (lambda: tf.ones(2), "cannot be checkpointed"),
    "function": (lambda: tf.function(abs), "cannot be checkpointed"),
    "class": (lambda: keras.layers.Dense, "class Dense. Add an instance"),
    "set": (lambda: {dense()}, "set cannot be checkpointed"),
    "list": (lambda: [dense()], r"Wrap it: ckptstructs.List\("),
    "empty list": (list, r"Wrap it: ckptstructs.List\("),
    "wrapped list": (lambda: Block([dense()]).parts, r"ckptstructs.List\("),
    "dict": (lambda: {"a": dense()}, r"Wrap it: ckptstructs.Mapping\("),
    "wrapped dict": (lambda: Wrapper({"a": dense()}).parts, r"ckptstructs.Mapping\("),
    "in a tuple": (lambda: (dense(), [dense()]), "item 1 of entry"),
    "exempted": (lambda: no_dependency(dense()), "NoDependency"),
}


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_key_and_leaves_no_trace(make, message):
    first = built(dense())
    items, heads = List([first]), Mapping(first=first)

    with pytest.raises(ValueError, match=message) as by_list:
        items.extend([built(dense()), make()])
    with pytest.raises(ValueError, match=message) as by_mapping:
        heads.update(fine=built(dense()), wrong=make())

    assert "entry 2" in str(by_list.value)
    assert "entry 'wrong'" in str(by_mapping.value)
    for container in (items, heads):
        assert (len(container), len(container.weights)) == (1, 2)


def test_a_generator_that_fails_adds_nothing():
    def layers():
        yield dense()
        raise RuntimeError

    items = List()
    with pytest.raises(RuntimeError):
        items.extend(layers())
    assert not items


@pytest.mark.parametrize(
    "around",
    [
        lambda items: items,
        lambda items: (items,),
        lambda items: Mapping(deep=List([items])),
        lambda items: Block(items),
        pytest.param(Wrapper, marks=needs_tensorflow),
    ],
)
def test_a_container_cannot_be_inside_itself(around):
    items = List()

    with pytest.raises(ValueError, match="inside itself"):
        items.append(around(items))
    assert not items


@needs_tensorflow
@pytest.mark.parametrize("around", [lambda layer: layer, Wrapper])
def test_a_layer_of_the_other_keras(around):
    other = pytest.importorskip("tf_keras" if KERAS_3 else "keras")
    if other.layers.Layer is keras.layers.Layer:
        pytest.skip("only one Keras is installed")

    with pytest.raises(ValueError, match=r"Dense of Keras \d.*TF_USE_LEGACY_KERAS"):
        List([around(other.layers.Dense(2))])


def test_state_cannot_hide_in_an_attribute():
    heads = Mapping()
    heads.note = "plain values are fine"

    with pytest.raises(TypeError, match=r"'depth'.*as an entry"):
        heads.depth = dense()
    assert not hasattr(heads, "depth")


@pytest.mark.skipif(ON_TENSORFLOW, reason="other backends")
@pytest.mark.parametrize("make", [lambda: tf.Variable(1.0), tf.Module])
def test_tensorflow_state_on_another_backend(make):
    with pytest.raises(ValueError, match="backend cannot train"):
        List([make()])


@needs_keras_3
@needs_tensorflow
def test_a_variable_that_keras_cannot_train():
    def of_any_length(trainable):
        return tf.Variable([1.0], shape=[None], trainable=trainable)

    with pytest.raises(ValueError, match="trainable=False"):
        List([of_any_length(True)])
    assert len(List([of_any_length(False)])) == 1
