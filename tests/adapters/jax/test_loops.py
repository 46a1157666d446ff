"""Real loops with optax, which end bit for bit the same after a kill."""

import numpy as np
import pytest

from ckptstructs import (
    ArgumentError,
    CheckpointManager,
    MismatchError,
    load_weights,
    save_weights,
)
from tests.support import needs_jax

pytestmark = needs_jax
jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
eqx, nnx = pytest.importorskip("equinox"), pytest.importorskip("flax.nnx")
linen = pytest.importorskip("flax.linen")
TrainState = pytest.importorskip("flax.training.train_state").TrainState

RATE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
OPTIMIZER = optax.MultiSteps(
    optax.chain(
        optax.clip_by_global_norm(1), optax.inject_hyperparams(optax.adamw)(RATE)
    ),
    2,
)


def batch(step):
    return jax.random.normal(jax.random.key(step), (8, 4))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False)(linen.Dense(4)(x))
        return linen.Dense(1)(linen.Dropout(0.2, deterministic=False)(x))


class LinenState(TrainState):
    statistics: dict
    key: jax.Array


def linen_state(seed):
    key = jax.random.key(seed)
    made = LinenNet().init(key, batch(0))
    statistics = made["batch_stats"]
    return LinenState.create(
        apply_fn=LinenNet().apply,
        params=made["params"],
        tx=OPTIMIZER,
        statistics=statistics,
        key=key,
    )


@jax.jit
def linen_step(state, x):
    key, dropout = jax.random.split(state.key)

    def loss(params):
        variables = {"params": params, "batch_stats": state.statistics}
        y, new = state.apply_fn(variables, x, rngs={"dropout": dropout}, mutable=True)
        return (y**2).mean(), new["batch_stats"]

    grads, statistics = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, statistics=statistics, key=key)


def with_linen(make):
    run = {"state": make()}
    return run, lambda x: run.update(state=linen_step(run["state"], x))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.layers[1].kernel = self.layers[0].kernel
        self.norm, self.dropout = (
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
        )
        self.table = nnx.data(jax.random.normal(rngs(), (4,)))

    def __call__(self, x):
        return self.layers[1](self.dropout(self.norm(self.layers[0](x)))) + self.table


def nnx_run(seed):
    model = NnxNet(nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    return {"model": model, "optimizer": optimizer, "rngs": nnx.Rngs(noise=seed)}


@nnx.jit
def nnx_step(model, optimizer, rngs, x):
    x += jax.random.normal(rngs.noise(), x.shape)
    optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model))


def with_nnx(make):
    run = make()
    parts = run["model"], run["optimizer"], run["rngs"]  # The loop keeps its own names.
    return run, lambda x: nnx_step(*parts, x)


class EquinoxNet(eqx.Module):
    mlp: eqx.nn.MLP
    norm: eqx.nn.BatchNorm

    def __init__(self, key):
        self.mlp = eqx.nn.MLP(4, 4, 8, 1, key=key)
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch")

    def __call__(self, x, state):
        return self.norm(self.mlp(x), state)


def equinox_run(seed):
    model, state = eqx.nn.make_with_state(EquinoxNet)(jax.random.key(seed))
    return {
        "model": model,
        "state": state,
        "slots": OPTIMIZER.init(eqx.filter(model, eqx.is_array)),
    }


@eqx.filter_jit
def equinox_step(run, x):
    def loss(model):
        y, state = jax.vmap(model, (0, None), (0, None), "batch")(x, run["state"])
        return (y**3).mean(), state

    grads, state = eqx.filter_grad(loss, has_aux=True)(run["model"])
    updates, slots = OPTIMIZER.update(
        grads, run["slots"], eqx.filter(run["model"], eqx.is_array)
    )
    return {
        "model": eqx.apply_updates(run["model"], updates),
        "state": state,
        "slots": slots,
    }


def with_equinox(make):
    run = make()
    return run, lambda x: run.update(equinox_step(run, x))


LOOPS = {
    "linen": (linen_state, with_linen, jax.eval_shape),
    "NNX": (nnx_run, with_nnx, nnx.eval_shape),
    "Equinox": (equinox_run, with_equinox, eqx.filter_eval_shape),
}


def bits(tree):
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    data = (
        jax.random.key_data(a)
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)
        else a
        for a in leaves
    )
    return [
        (jax.typeof(a), np.asarray(d).tobytes())
        for a, d in zip(leaves, data, strict=True)
    ]


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("resumes_into", ["values", "shapes"])
def test_killed_twice(name, resumes_into, tmp_path):
    make, begin, shapes_of = LOOPS[name]
    unbroken, step = begin(lambda: make(0))
    for number in range(1, 8):
        step(batch(number))

    for seed, until in enumerate([3, 4, 7]):
        is_abstract = seed and resumes_into == "shapes"
        start = shapes_of if is_abstract else lambda function: function()
        run, step = begin(lambda: start(lambda: make(seed)))  # noqa: B023
        manager = CheckpointManager(run, tmp_path)
        for number in range((manager.restore() or 0) + 1, until + 1):
            step(batch(number))
            manager.save(number)

    assert bits(run) == bits(unbroken)


def test_nnx_is_restored_in_place_and_stays_tied(path):
    source, target = NnxNet(nnx.Rngs(0)), NnxNet(nnx.Rngs(1))
    kernel = target.layers[0].kernel
    load_weights(target, save_weights(source, path))

    assert target.layers[0].kernel is target.layers[1].kernel is kernel
    assert bits(target) == bits(source)
    source.layers[1].kernel = nnx.Param(kernel[...] + 1)
    with pytest.raises(MismatchError, match="is shared here"):
        load_weights(target, save_weights(source, path))


def test_a_root_that_cannot_change_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match=r'run = \{"state": state\}'):
        CheckpointManager(linen_state(0), tmp_path)
    with pytest.raises(MismatchError, match=r'run = \{"state": state\}'):
        load_weights(linen_state(0), save_weights(linen_state(0), tmp_path / "w"))


@pytest.mark.parametrize("is_nnx", [False, True])
def test_a_new_injected_rate_is_another_run_and_replaces_the_saved_one(
    is_nnx, tmp_path
):
    def start(rate):
        optimizer = optax.inject_hyperparams(optax.sgd)(rate, momentum=0.5)
        if is_nnx:
            module = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
            return {"o": nnx.Optimizer(module, optimizer, wrt=nnx.Param)}
        return {"o": optimizer.init(jax.numpy.ones(2))}

    def settings(run):
        return (run["o"].opt_state if is_nnx else run["o"]).hyperparams

    manager = CheckpointManager(run := start(0.5), tmp_path)
    # As a loop does that changes its settings as it goes.
    for name in ("learning_rate", "momentum"):
        settings(run)[name] = jax.tree.map(lambda x: x / 2, settings(run)[name])
    manager.save(1)
    with pytest.raises(MismatchError, match=r"learning_rate was 0\.5, and is 0\.125"):
        CheckpointManager(start(0.125), tmp_path).restore()

    for rate, resume, expected in [(0.5, "same", 0.25), (0.125, "always", 0.125)]:
        CheckpointManager(run := start(rate), tmp_path, resume=resume).restore()
        assert settings(run)["learning_rate"][...] == expected
        assert settings(run)["momentum"][...] == 0.25


def test_a_metric_that_is_nan_holds_no_step_back(tmp_path):
    run = {
        "w": jax.numpy.ones(1),
        "metrics": nnx.MultiMetric(loss=nnx.metrics.Average()),
    }
    manager = CheckpointManager(run, tmp_path, keep=1)
    for step, loss in enumerate([1.0, np.nan, 1.0]):
        run["metrics"].update(values=loss)
        manager.save(step)

    assert manager.steps == [2]
