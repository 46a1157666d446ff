"""What a JAX array has besides its values, placeholders, and pytrees of any class."""

import collections

import numpy as np
import pytest

from ckptstructs import CheckpointError, load_weights, save_weights
from tests.support import needs_jax

pytestmark = needs_jax
jax = pytest.importorskip("jax")
jnp = jax.numpy


class Box:
    def __init__(self, value):
        self.value = value

    def get_state(self):
        return {"value": self.value}

    def set_state(self, state):
        self.value = state["value"]


HOLDERS = {
    "dict": (lambda array: {"a": array}, lambda held: held["a"]),
    "tuple": (lambda array: (array,), lambda held: held[0]),
    "object": (Box, lambda held: held.value),
}


def shardings():
    devices = jax.devices()
    mesh = jax.sharding.Mesh(np.array(devices), ("x",))
    for memory in devices[0].addressable_memories():
        yield jax.sharding.SingleDeviceSharding(devices[-1], memory_kind=memory.kind)
        yield jax.NamedSharding(mesh, jax.P("x"), memory_kind=memory.kind)


@pytest.mark.parametrize(("hold", "take"), HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("is_weak", [False, True])
@pytest.mark.parametrize("is_placeholder", [False, True])
def test_sharding_memory_kind_and_weak_type(hold, take, is_weak, is_placeholder, path):
    saved = jnp.full(4, 3.0) if is_weak else jnp.arange(4, dtype="float32")
    save_weights({"held": hold(saved)}, path)
    for sharding in shardings():
        like = jax.device_put(np.zeros(4, "float32"), sharding)
        if is_placeholder:
            like = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
        load_weights(root := {"held": hold(like)}, path)

        found = take(root["held"])
        assert (found.sharding, found.weak_type) == (sharding, is_weak)
        np.testing.assert_array_equal(found, saved)


def test_a_weak_array_in_a_new_place_is_weak(path):
    save_weights(
        {"a": jnp.asarray(0.5), "log": collections.deque([jnp.asarray(1)])}, path
    )
    load_weights(root := {"a": None, "log": collections.deque()}, path)

    assert (root["a"].weak_type, root["log"][0].weak_type) == (True, True)


@pytest.mark.parametrize("hold", [hold for hold, _ in HOLDERS.values()], ids=HOLDERS)
@pytest.mark.parametrize("make", [lambda: jnp.ones(2), lambda: jax.random.key(3)])
def test_a_placeholder_is_not_saved(hold, make, path):
    with pytest.raises(CheckpointError, match=r"held.*ShapeDtypeStruct"):
        save_weights({"held": hold(jax.eval_shape(make))}, path)


@jax.tree_util.register_pytree_with_keys_class
class Keyed:
    def __init__(self, unit, **parts):
        self.unit, self.parts = unit, parts

    def tree_flatten_with_keys(self):
        named = [(jax.tree_util.DictKey(k), part) for k, part in self.parts.items()]
        return named, (self.unit, tuple(self.parts))

    @classmethod
    def tree_unflatten(cls, aux, parts):
        return cls(aux[0], **dict(zip(aux[1], parts, strict=True)))


@pytest.mark.parametrize("is_there", [True, False])
def test_a_registered_class_goes_by_its_key_paths(is_there, path):
    save_weights({"tree": Keyed("m", a=jnp.ones(2), b=jnp.zeros(2))}, path)
    root = {"tree": Keyed("m", b=jnp.ones(2), a=jnp.zeros(2)) if is_there else None}

    assert sorted(load_weights(root, path).loaded) == ["tree/a", "tree/b"]
    assert root["tree"].unit == "m"
    assert {k: v.tolist() for k, v in root["tree"].parts.items()} == {
        "a": [1, 1],
        "b": [0, 0],
    }


def test_none_takes_a_frozen_dict(path):
    freeze = pytest.importorskip("flax.core").freeze
    best = freeze({"dense": {"kernel": jnp.arange(2.0), "bias": jnp.ones(1)}})
    load_weights(root := {"best": None}, save_weights({"best": best}, path))

    assert repr(root["best"]) == repr(best)
