"""Real processes on loopback, under JAX and torch."""

import functools
import itertools
import random

import numpy as np
import pytest

from ckptstructs import CheckpointWarning, load_weights, save_weights
from tests.distributed import jobs
from tests.optional import HAS_TENSORFLOW, tf
from tests.support import BACKEND, needs_jax
from tests.training.test_processes import free_loopback_addresses

pytestmark = [
    pytest.mark.stack,
    pytest.mark.skipif(BACKEND == "tensorflow", reason="JAX and torch"),
]


@pytest.fixture
def launch(start_python):
    def launch(job, folder, size=2, devices=2, **environment):
        port = free_loopback_addresses(1)[0].partition(":")[2]
        environment |= {"JAX_NUM_CPU_DEVICES": str(devices), "GLOO_SOCKET_IFNAME": "lo"}
        start = functools.partial(start_python, "-m", jobs.__name__, job, folder)
        return [start(rank, size, port, env=environment) for rank in range(size)]

    return launch


def finish(processes):
    outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert all(output.endswith("done\n") for output in outputs)


def test_a_sharded_model_loads_under_any_layout(launch, tmp_path):
    finish(launch("sharded", tmp_path))
    if BACKEND == "jax":
        finish(launch("by_others", tmp_path, size=4, devices=1))

    model = jobs.new_model()
    root = {"model": model, "rng": random.Random(), "step": 0}
    if BACKEND == "jax":
        root["list"] = [weight.value for weight in model.weights]
    with pytest.warns(CheckpointWarning, match="by 2 processes, and is loaded by 1"):
        load_weights(root, tmp_path / "w")
    load_weights(model, tmp_path / "adapters")
    jobs.assert_is(model, 1)
    for one, weight in zip(root.get("list", []), model.weights, strict=False):
        np.testing.assert_array_equal(one, 2 * weight.numpy())
    sizes = [file.stat().st_size for file in tmp_path.glob("kernels.data-*")]
    assert min(sizes) == sum(w.numpy().nbytes for w in model.weights[::2]) // 2
    if HAS_TENSORFLOW:
        key = "model/layer_with_weights-1/kernel/.ATTRIBUTES/VARIABLE_VALUE"
        found = tf.train.load_variable(str(tmp_path / "w"), key)
        np.testing.assert_array_equal(found, model.layers[1].kernel.numpy())


def test_a_sharded_fit_resumes(launch, tmp_path):
    finish(launch("model_parallel_fit", tmp_path))


@needs_jax
def test_a_sharded_fit_resumes_from_a_bucket(launch, s3):
    finish(launch("model_parallel_fit", s3.folder))


@pytest.mark.skipif(BACKEND != "torch", reason="torch")
def test_data_parallel(launch, tmp_path):
    finish(launch("data_parallel", tmp_path))


@pytest.mark.parametrize("victim", [0, 1] if BACKEND == "torch" else [1])
def test_a_process_is_killed_at_each_stage_of_a_save(victim, launch, tmp_path):
    root = {str(n): jobs.value_of(str(n), 9, 99) for n in range(4)} | {"stage": 99}
    save_weights(root, tmp_path / "w")
    for stage in itertools.count():
        processes = launch(
            "killed", tmp_path, KILL=f"{victim} {stage}", CKPTSTRUCTS_TIMEOUT="2"
        )
        told = processes[1 - victim].communicate(timeout=120)[0]
        before, code = root["stage"], processes[victim].wait(120)
        load_weights(root, tmp_path / "w")

        assert root["stage"] in (before, stage)
        for name in "0123":
            np.testing.assert_array_equal(
                root[name], jobs.value_of(name, 9, root["stage"])
            )
        if code != -9:
            break
        assert f"Process {victim} has died" in told
    assert root["stage"] == stage > 3
    assert len(list(tmp_path.iterdir())) == 3
