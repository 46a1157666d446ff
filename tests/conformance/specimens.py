"""The models that go through every route. A new specimen is one function."""

import pytest

from ckptstructs import List, Mapping, UniqueNameTracker
from tests.optional import tf
from tests.support import (
    KERAS_3,
    WIDTH,
    Block,
    Gain,
    Net,
    Tally,
    Variable,
    Wrapper,
    dense,
    forward,
    keras,
    needs_tensorflow,
    ones,
    randomised,
    register,
)

AWKWARD_KEYS = [
    *("", ".", "..", "a/b", "a.b", "a_b", "a\\b", "a b", "A", "a", "0", "é", "模型"),
    *("name", "layers", "keys", "vars", "output", "self", "variables", "_losses"),
    *("key_a", ".ATTRIBUTES", "long" * 80),
]

# Each takes `mapping`, which makes a Mapping in one key order or the other.


def nested(mapping):
    rows = List([List([dense(), keras.layers.BatchNormalization()]), (dense(),)])
    return mapping(rows=rows, heads=mapping(a=dense(), b=dense()), top=dense())


def shared(mapping):
    layer, gain, tower = dense(), Variable(ones()), List([dense()])
    return mapping(
        a=List([layer, gain, layer, tower]), b=layer, c=gain, d=gain, e=tower, f=dense()
    )


def empty(mapping):
    return mapping(a=List(), b=mapping(c=mapping()), d=dense())


def awkward_keys(mapping):
    return mapping(
        layers=mapping(**{key: dense(use_bias=False) for key in AWKWARD_KEYS[::3]}),
        variables=mapping(**{key: Variable(ones()) for key in AWKWARD_KEYS}),
    )


def bare_variables(mapping):
    slots = UniqueNameTracker()
    for _ in range(2):
        slots.track(Variable(ones()), "x")
    fixed = Variable(ones(), trainable=False)
    return mapping(a=Variable(ones()), b=Variable(ones()), fixed=fixed, slots=slots)


def tensorflow_state(mapping):
    raw = tf.Variable(ones())
    return mapping(a=raw, b=tf.Variable(ones()), c=List([Gain(), raw]), d=Gain())


def layers_in_modules(mapping):
    return mapping(a=Wrapper({"x": dense(), "y": [dense()]}), b=Wrapper(List([Gain()])))


def metrics(mapping):
    means = {name: keras.metrics.Mean(name=name) for name in "ab"}
    parts = mapping(means=mapping(**means), tally=List([Tally()]), dense=dense())
    if KERAS_3:
        parts["seeds"] = mapping(**{k: keras.random.SeedGenerator(1) for k in "ab"})
    return parts


def models(mapping):
    stack = keras.Sequential([keras.Input((WIDTH,)), dense(), dense()])
    return mapping(stack=stack, net=Net(mapping(a=dense(), b=dense())))


def mixture(mapping):
    layer = dense()
    tower = List([dense(), layer, Variable(ones())])
    return mapping(a=dense(), b=layer, tower=tower, mean=keras.metrics.Mean(name="m"))


def _mapping(backwards):
    def mapping(**entries):
        return Mapping(reversed(entries.items()) if backwards else entries)

    return mapping


@register
class Owner(keras.Model):
    """Creates its containers itself, so that its config holds none of them."""

    def __init__(self, contents, backwards=False, **kwargs):
        super().__init__(**kwargs)
        self.contents = contents
        self.parts = globals()[contents](_mapping(backwards))

    def call(self, x, training=None):
        return forward(self.parts, x)

    def get_config(self):
        return {"name": self.name, "contents": self.contents, "backwards": True}


def _owned(contents):
    return lambda backwards: Owner(contents.__name__, backwards)


def _passed(contents):
    return lambda backwards: Net(contents(_mapping(backwards)))


def _in_sequential(backwards):
    block = Block(mixture(_mapping(backwards)))
    return keras.Sequential([keras.Input((WIDTH,)), dense(), block])


def _in_functional(backwards):
    inputs = keras.Input((WIDTH,))
    return keras.Model(inputs, dense()(Block(mixture(_mapping(backwards)))(inputs)))


MAKERS = {
    "nested": _owned(nested),
    "shared": _owned(shared),
    "empty": _owned(empty),
    "awkward_keys": _passed(awkward_keys),
    "bare_variables": _passed(bare_variables),
    "tensorflow_state": _passed(tensorflow_state),
    "layers_in_modules": _owned(layers_in_modules),
    "metrics": _passed(metrics),
    "models": _owned(models),
    "shared_and_passed": _passed(shared),
    "in_sequential": _in_sequential,
    "in_functional": _in_functional,
}
_TENSORFLOW_ONLY = ("tensorflow_state", "layers_in_modules")

# Between them, these reach every adapter. The others add only Python-level cases.
_ON_EVERY_STACK = ("tensorflow_state", "metrics", "in_functional")


def _marks(name):
    return [needs_tensorflow] * (name in _TENSORFLOW_ONLY) + [pytest.mark.stack] * (
        name in _ON_EVERY_STACK
    )


every_specimen = pytest.mark.parametrize(
    "specimen", [pytest.param(name, marks=_marks(name)) for name in MAKERS]
)


def new(specimen, backwards=False):
    """A built specimen with random weights; `backwards` reverses every key order."""
    return randomised(MAKERS[specimen](backwards))
