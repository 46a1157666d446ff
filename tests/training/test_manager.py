import math
import os
import pathlib
import shutil

import numpy as np
import pytest

from ckptstructs import (
    CheckpointManager,
    CheckpointWarning,
    CorruptCheckpointError,
    MismatchError,
    load_weights,
    save_weights,
)
from tests.optional import tf
from tests.support import Variable, run_python

pytestmark = pytest.mark.stack


class Counter:
    """A root whose one weight is the step that it was saved at."""

    def __init__(self, folder, size=3, **options):
        self.weight = Variable(np.full(size, -1, "float32"))
        self.manager = CheckpointManager({"w": self.weight}, folder, **options)

    def set(self, number):
        self.weight.assign(np.full(self.weight.shape, number, "float32"))

    def save(self, *steps, **options):
        for step in steps:
            self.set(step)
            self.manager.save(step, **options)
        return self

    def restore(self, *step):
        restored = self.manager.restore(*step)
        assert set(self.weight.numpy()) == {-1 if restored is None else restored}
        return restored


def flip(folder, step):
    [file] = folder.glob(f"*-{step}.data-*")
    data = file.read_bytes()
    file.write_bytes(data.replace(np.float32(step).tobytes() * 3, bytes(12)))


def truncate_index(folder, step):
    os.truncate(next(folder.glob(f"*-{step}.index")), 20)


def lose_index(folder, step):
    next(folder.glob(f"*-{step}.index")).unlink()


def lose_data(folder, step):
    next(folder.glob(f"*-{step}.data-*")).unlink()


every_damage = pytest.mark.parametrize(
    "damage", [flip, truncate_index, lose_index, lose_data]
)


def test_the_newest_are_kept_and_a_new_manager_carries_on(tmp_path):
    folder = tmp_path / "run"
    assert Counter(folder).restore() is None
    assert not folder.exists()
    Counter(folder, keep=2).save(0, 9, 10)
    moved = pathlib.Path(shutil.move(folder, tmp_path / "moved"))

    later = Counter(moved, keep=2)
    assert (later.restore(), later.restore(9)) == (10, 9)
    assert later.save(11).manager.steps == [10, 11]
    assert len(os.listdir(moved)) == 5
    assert tf.train.latest_checkpoint(moved) == str(moved / "ckptstructs-11")
    load_weights({"w": later.weight}, moved)
    with pytest.raises(
        FileNotFoundError, match=r"No step 9 among those kept \(10, 11\)"
    ):
        later.restore(9)


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_the_best_is_kept_too(mode, best, tmp_path):
    scores = [math.nan, 5, 1, 1, 9, math.nan, None, 4]
    for step, score in enumerate(scores):
        counter = Counter(tmp_path, keep=1, monitor="score", mode=mode)
        metrics = {"score": tf.constant(score or 0.0), "curve": [1, 2]}
        counter.save(step, metrics=score and metrics)
        assert (counter.manager.best_step is None) == (step == 0)

    assert counter.manager.steps == [best, 7]
    assert counter.restore(counter.manager.best_step) == best
    with pytest.raises(ValueError, match=r"'score' is not among.*'loss'"):
        counter.save(8, metrics={"loss": 1})


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": 1.5},
        {"monitor": "x"},
        {"mode": "min"},
        {"monitor": "x", "mode": "auto"},
    ],
)
def test_wrong_options(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        Counter(tmp_path, **options)


@pytest.mark.parametrize("wait", [True, False])
def test_steps_only_go_up(wait, tmp_path):
    counter = Counter(tmp_path).save(5)

    for step in (5, 4):
        with pytest.raises(ValueError, match="already holds step 5"):
            counter.save(step, wait=wait)
    for step in (-1, 6.5, "7", True):
        with pytest.raises(ValueError, match="whole number"):
            counter.manager.save(step, wait=wait)
    counter.manager.save(tf.Variable(6))
    assert counter.manager.steps == [5, 6]
    assert counter.restore(5) == 5


@every_damage
def test_a_damaged_step_gives_way_to_the_one_before(damage, tmp_path):
    Counter(tmp_path).save(1, 4, 5)
    for step in (4, 5):
        damage(tmp_path, step)
    counter = Counter(tmp_path, keep=2)

    with pytest.raises(CorruptCheckpointError):
        counter.restore(5)
    with pytest.warns(CheckpointWarning, match=r"Restoring step 1 instead.*-5.*-4"):
        assert counter.restore() == 1
    assert counter.save(2).manager.steps == [1, 2]
    assert len(os.listdir(tmp_path)) == 5


@every_damage
def test_it_never_starts_over_by_itself(damage, tmp_path):
    Counter(tmp_path).save(1, 2)
    with pytest.raises(MismatchError):
        Counter(tmp_path, size=4).restore()
    for step in (1, 2):
        damage(tmp_path, step)

    with pytest.raises(CorruptCheckpointError, match="Every checkpoint"):
        Counter(tmp_path).restore()


def test_it_deletes_only_what_it_wrote(tmp_path):
    counter = Counter(tmp_path, keep=1)
    for name in ("ckpt-1", "ckptstructs-1", "ckptstructs-2-copy"):
        save_weights({"w": counter.weight}, tmp_path / name)
    (tmp_path / "ckptstructs-3.txt").write_text("notes")
    others = set(os.listdir(tmp_path))

    with pytest.warns(CheckpointWarning, match=r"Starting over: ckpt-1\.index"):
        assert counter.restore() is None
    counter.save(2, 3, 4)

    assert others < set(os.listdir(tmp_path))
    assert counter.manager.steps == [4]


@pytest.mark.parametrize("size", [3, 5_000_000])
def test_later_updates_do_not_leak_into_a_background_save(size, tmp_path):
    counter = Counter(tmp_path, size)
    for step in (1, 2, 3):
        counter.save(step, wait=False)
        counter.weight.assign_add(np.full(size, 100, "float32"))

    assert [counter.restore(step) for step in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("ask", [lambda c: c.manager.wait(), lambda c: c.save(3)])
def test_a_background_failure_is_raised_once_and_loses_nothing(ask, tmp_path):
    counter = Counter(tmp_path, keep=1).save(1)
    (tmp_path / ".ckptstructs-2.ckptstructs-staging").write_text("in the way")
    counter.save(2, wait=False)

    with pytest.raises(FileExistsError):
        ask(counter)
    counter.manager.wait()
    assert counter.restore() == 1


def test_a_pending_save_finishes_at_exit(tmp_path):
    save = f"Counter({str(tmp_path)!r}, 10**7).save(1, wait=False)"
    run_python("-c", f"from {__name__} import Counter; {save}")

    assert Counter(tmp_path, 10**7).restore() == 1
