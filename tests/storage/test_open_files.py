"""Saves go on while files are open. That takes no effort, except on Windows."""

import os
import sys

import numpy as np
import pytest

from ckptstructs import CheckpointManager, load_weights, read_weights, save_weights
from tests.support import python

LARGE = 1 << 18


def test_a_reader_keeps_its_version_through_two_overwrites(path):
    with read_weights(save_weights({"w": np.full(LARGE, 1.0)}, path)) as first:
        for number in (2, 3):
            save_weights({"w": np.full(LARGE, float(number))}, path)
        assert (first["w"][-1], read_weights(path)["w"][-1]) == (1, 3)

    assert len(os.listdir(path.parent)) == 2


def test_a_step_that_is_being_read_is_pruned_and_set_aside(tmp_path):
    manager = CheckpointManager(root := {"w": np.ones(LARGE)}, tmp_path, keep=2)
    manager.save(1)
    with read_weights(tmp_path) as first:
        root["w"] += 1
        for step in (2, 3):
            manager.save(step)
        with read_weights(tmp_path):
            manager.rewind(2)
        assert (first["w"][-1], manager.steps) == (1, [2])


@pytest.mark.skipif(sys.platform != "win32", reason="Windows")
def test_a_file_that_another_program_holds_stops_no_run(tmp_path):
    manager = CheckpointManager({"w": np.ones(2)}, tmp_path, keep=1)
    manager.save(1)
    with next(tmp_path.glob("*-1.data*")).open("rb"):
        with pytest.warns(UserWarning, match="Step 2 is saved"):
            manager.save(2)
        manager.save(3)
    manager.save(4)

    assert [f.name[:13] for f in tmp_path.glob("*ckptstructs-*")] == [
        "ckptstructs-4"
    ] * 2


def test_two_writers_take_turns_while_a_reader_looks_on(path):
    program = (
        "import sys, numpy, ckptstructs\n"
        "for n in range(15):\n"
        f"  ckptstructs.save_weights({{k: numpy.full({LARGE}, n) for k in 'ab'}}, sys.argv[1])"
    )
    save_weights(root := {key: np.full(LARGE, 0) for key in "ab"}, path)
    writers = [python("-c", program, path) for _ in "ab"]
    while any(writer.poll() is None for writer in writers):
        load_weights(root, path)
        assert root["a"][-1] == root["b"][0]

    assert [writer.returncode for writer in writers] == [0, 0]
    assert len(os.listdir(path.parent)) == 2
