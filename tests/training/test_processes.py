"""Real processes, ended by real signals."""

import contextlib
import functools
import json
import os
import random
import signal
import socket
import time

import numpy as np
import pytest

from ckptstructs import (
    CheckpointManager,
    CheckpointWarning,
    TrainingCheckpoint,
    load_weights,
)
from tests.support import KERAS_3, assert_same, values
from tests.training import scripts


@pytest.fixture
def start(start_python):
    return functools.partial(start_python, "-m", scripts.__name__)


def test_sigterm_saves_and_ends_the_process(start, tmp_path):
    assert start("terminated_run", tmp_path).wait(300) == -signal.SIGTERM
    assert CheckpointManager({}, tmp_path).steps == [4, 6]


def test_sigkill_at_random_moments(start, tmp_path):
    chance, epochs = random.Random(0), 0
    for _ in range(4):
        process = start("endless_run", tmp_path)
        assert int(process.stdout.readline()) == epochs
        # Saving takes most of this model's epoch, so that is where the kill tends to land.
        time.sleep(chance.uniform(0, 0.2))
        process.kill()
        process.wait()
        epochs = CheckpointManager({}, tmp_path).steps[-1] // scripts.BATCHES
        assert len(os.listdir(tmp_path)) <= 11

    resumed = scripts.new_model(seed=1)
    scripts.train(resumed, [TrainingCheckpoint(tmp_path, keep=2)], epochs + 1)
    whole = scripts.new_model()
    scripts.train(whole, [], epochs + 1)
    assert_same(whole, resumed)
    assert len(os.listdir(tmp_path)) == 5


def free_loopback_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def test_two_workers_lose_one_and_resume(start, tmp_path):
    def start_workers():
        cluster = {"worker": free_loopback_addresses(2)}
        configs = [
            {"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1)
        ]
        return [
            start("worker", tmp_path, env={"TF_CONFIG": json.dumps(c)}) for c in configs
        ]

    chief, other = start_workers()
    lines = [other.stdout.readline() for _ in range(3)]
    assert lines == ["whole None\n", "resumed None\n", "hanging\n"]
    other.kill()
    chief.kill()
    chief.wait()

    outputs = [
        worker.communicate(timeout=300)[0].splitlines() for worker in start_workers()
    ]
    for output in outputs:
        assert output[0] == "resumed 3"
        assert "must save the same step, not 7, 8" in output[1]
        assert "already holds step 6" in output[2]

    whole, resumed = scripts.worker_root(2), scripts.worker_root(3)
    # Keras 3 keeps batch statistics for each replica.
    told = pytest.warns(CheckpointWarning, match="by 2 processes")
    with told if KERAS_3 else contextlib.nullcontext():
        (
            load_weights(whole, tmp_path / "whole"),
            load_weights(resumed, tmp_path / "resumed"),
        )
    # A metric's partial sums are shared out anew on a restore, which rounds differently.
    for seen in (whole.pop("seen"), resumed.pop("seen")):
        expected = [6 * scripts.X.sum(), 6 * scripts.X.size]
        np.testing.assert_allclose(
            [seen.total.numpy(), seen.count.numpy()], expected, 1e-5
        )
    whole, resumed = values(whole), values(resumed)
    # So are Keras 2's moving mean and variance, which it averages over the replicas.
    for statistic in () if KERAS_3 else [("model", 1, 2), ("model", 1, 3)]:
        np.testing.assert_allclose(resumed.pop(statistic), whole.pop(statistic), 1e-5)
    assert_same(whole, resumed)
