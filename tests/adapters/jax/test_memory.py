"""A large load frees each array as it replaces it, whatever kind of pytree holds that."""

import weakref

import pytest

from ckptstructs import load_weights, save_weights, threads
from ckptstructs.checkpoint import apply
from tests.support import needs_jax

pytestmark = needs_jax
jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
eqx, nnx = pytest.importorskip("equinox"), pytest.importorskip("flax.nnx")
TrainState = pytest.importorskip("flax.training.train_state").TrainState


def arrays(seed):
    return [jax.random.normal(key, (4, 4)) for key in jax.random.split(seed, 6)]


TREES = {
    "dict": lambda seed: dict(zip("abcdef", arrays(seed), strict=True)),
    "list": arrays,
    "tuples": lambda seed: tuple((array,) for array in arrays(seed)),
    "optax": lambda seed: optax.ScaleByAdamState(None, tuple(arrays(seed)), None),
    "TrainState": lambda seed: TrainState.create(
        apply_fn=None, params={"w": arrays(seed)}, tx=optax.adam(0.1)
    ),
    "Equinox": lambda seed: eqx.nn.MLP(4, 4, 4, 3, key=seed),
    "NNX": lambda seed: [nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for _ in range(3)],
}


def matrices(root):
    return [leaf for leaf in jax.tree.leaves(root) if getattr(leaf, "ndim", 0) == 2]


@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
def test_old_arrays_are_gone_before_the_load_ends(make, path, monkeypatch):
    monkeypatch.setattr(apply, "UNDONE_UP_TO_BYTES", 0)
    monkeypatch.setattr(threads, "BATCH_BYTES", 1)
    saved, root = ({"tree": make(jax.random.key(seed))} for seed in (0, 1))
    save_weights(saved, path)
    old, alive = list(map(weakref.ref, matrices(root))), []

    def count():
        alive.append(sum(array() is not None for array in old))

    monkeypatch.setattr(apply.memory, "trimmer", lambda: count)
    load_weights(root, path)

    assert alive[0] > 0
    assert alive[-1] == 0
    for one, other in zip(matrices(saved), matrices(root), strict=True):
        assert (one == other).all()
