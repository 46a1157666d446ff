"""Runs each recipe as the manual gives it, and checks what it leaves against an oracle."""

import re
import shutil

import numpy as np
import pytest

from ckptstructs import CheckpointManager, read_weights
from tests.formats.foreign.writers import numbers
from tests.optional import tf
from tests.support import (
    KERAS_3,
    REPOSITORY,
    RNG,
    keras,
    needs_jax,
    needs_keras_3,
    needs_tensorflow,
    needs_torch,
)
from tests.training.test_processes import free_loopback_addresses

VERSION = tuple(map(int, keras.__version__.split(".")[:2])) if KERAS_3 else ()
pytestmark = [pytest.mark.stack, needs_keras_3]
SECTIONS = dict(
    section.split("\n", 1)
    for section in (REPOSITORY / "docs/recipes.md").read_text().split("\n## ")[1:]
)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def code_of(title, language="python"):
    return re.search(rf"```{language}\n(.*?)```", SECTIONS[title], re.DOTALL)[1]


def run(title, *edit):
    """`edit` is a piece of the code, and what takes its place."""
    code, names = code_of(title), {}
    assert not edit or edit[0] in code
    keras.utils.set_random_seed(0)
    exec(compile(code.replace(*edit) if edit else code, title, "exec"), names)
    return names


def cut_and_through(title, *edit):
    """The names of a run that is cut short and resumed, and of one that is not."""
    through = run(title)
    shutil.rmtree("runs")
    run(title, *edit)
    return run(title), through


def test_each_has_a_test():
    tests = (REPOSITORY / "tests/test_recipes.py").read_text()

    assert [title for title in SECTIONS if f'"{title}"' not in tests] == []


def test_adapters():
    made = run("Fine-tune with adapters")

    assert numbers(made["served"].weights) == numbers(made["model"].weights)
    with read_weights("runs/adapters") as file:
        assert "body/lora_kernel_b" in file
        assert "body/kernel" not in file


@pytest.mark.skipif(VERSION < (3, 16), reason="Its shuffle cannot be reproduced")
def test_preemptible():
    resumed, through = cut_and_through("A preemptible job", "epochs=5", "epochs=2")

    assert resumed["model"].history.epoch == [2, 3, 4]
    assert numbers(resumed["model"].weights) == numbers(through["model"].weights)


@needs_torch
def test_torch_loop():
    resumed, through = cut_and_through("A torch loop", "< 30", "< 14")
    assert numbers(resumed["model"].weights) == numbers(through["model"].weights)


@needs_torch
@pytest.mark.parametrize("step", [5, 15])
def test_a_spike_in_the_torch_loop(step):
    spike = f"run['step'] == {step} and data.initial_seed() == 0"
    made = run("A torch loop", "not loss < 1000", spike)
    assert made["data"].initial_seed() != 0
    assert [int(slots["step"]) for slots in made["optimizer"].state.values()] == [
        30,
        30,
    ]


@needs_jax
def test_jax_loop():
    resumed, through = cut_and_through("A stateless JAX loop", "< 30", "< 14")

    assert numbers(resumed["model"].weights) == numbers(through["model"].weights)
    assert abs(through["model"].layers[0].kernel.numpy() - 1).mean() < 0.6


@needs_jax
def test_several_hosts(start_python):
    shared = {
        "FIRST_HOST": free_loopback_addresses(1)[0],
        "HOSTS": "2",
        "FOLDER": "run",
    }
    hosts = [
        start_python("-c", code_of("Several hosts"), env={**shared, "RANK": rank})
        for rank in "01"
    ]
    assert [host.wait(240) for host in hosts] == [0, 0]

    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
    assert CheckpointManager(model, "run").restore() == 4


def test_bucket(s3, monkeypatch):
    monkeypatch.setenv("FOLDER", s3.folder)
    made = run("A bucket")

    assert numbers(made["copy"].weights) == numbers(made["model"].weights)


@needs_tensorflow
def test_lstm_cell():
    kernel, bias, x = (RNG.normal(size=s).astype("f") for s in ((7, 16), 16, (5, 2, 3)))
    names = [f"rnn/basic_lstm_cell/{name}" for name in ("kernel", "bias")]
    tf.raw_ops.SaveV2(
        prefix="tf1/model.ckpt",
        tensor_names=names,
        shape_and_slices=["", ""],
        tensors=[kernel, bias],
    )
    state, unused = tf.zeros((2, 4)), tf.zeros(4)
    expected = tf.raw_ops.BlockLSTM(
        **{"seq_len_max": tf.constant(5, "int64"), "x": x, "w": kernel, "b": bias},
        **{"cs_prev": state, "h_prev": state, "cell_clip": -1},
        **dict.fromkeys(["wci", "wcf", "wco"], unused),
    ).h[-1]

    lstm = run("TensorFlow 1's LSTM cell")["lstm"]

    np.testing.assert_allclose(lstm(x.transpose(1, 0, 2)), expected, atol=1e-5)
